"""What sft, dpo, multipack, lora and gpt have in common: indexing the data, and building and saving the model."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import nn

from raymill import storage
from raymill.config import causal as settings
from raymill.data import prefixes
from raymill.data.examples import Arrays, Corpus, Examples
from raymill.data.fingerprints import pinned_model
from raymill.data.index import Indexer
from raymill.engine.hardware import DTYPES
from raymill.engine.recipe import Goal, Recipe
from raymill.errors import InputError
from raymill.models.causal import (
    quantization,
    teacher,
    verification,
    vocabulary,
    weights,
)
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import ModelSpec, read_notes
from raymill.objectives.teacher_logits import TeacherLogits
from raymill.recipes.causal_generation import CausalGeneration
from raymill.recipes.causal_start import StartingPoint
from raymill.recipes.token_data import TokenData
from raymill.run.folder import RunFolder
from raymill.sources import discovery
from raymill.sources.encoding import load_encoder
from raymill.sources.tokens import token_ids

_LEAST_ADDED_LR = 1e-3
_TRIED_WHOLE = 200_000_000  # parameters up to which the weights too are written before the first step
_CHOOSING_KEYS = (
    "data.prompt_column",
    "data.completion_column",
    "data.chat",
    "data.text_column",
    "data.path_column",
    "data.transcript_column",
    "data.direction",
    "data.locales",
    "data.genres",
)
_TOKENIZER_KEYS = (
    "model.chat_template",
    "model.name",
    "model.init_from",
    "data.merges",
    "data.tokenizer",
    "data.extend_tokenizer",
    "data.codebooks",
)


class CausalRecipe[C: settings.Config](CausalGeneration[C]):
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", (*_TOKENIZER_KEYS, "model.teacher")),
        "val_accuracy": Goal("max", _TOKENIZER_KEYS),
        **dict.fromkeys(("val_bits_per_byte", "val_wer", "val_cer"), Goal("min")),
    }
    reader: ClassVar[type[TokenData]] = TokenData
    answers: ClassVar[int] = 1
    """How many sequences an example has. With shared prefixes, they stay side by side."""
    mixes = True
    validation_keys = (*Recipe.validation_keys, *_CHOOSING_KEYS)

    @property
    def starting_point(self) -> StartingPoint:
        return StartingPoint(self.config, self.start)

    @property
    @override
    def first_weights(self) -> str | None:
        return self.starting_point.first_weights

    def spec_for(self, indexer: Indexer, found: discovery.Found) -> ModelSpec:
        return self.starting_point.pinned_spec(indexer.version)

    @override
    def index(self, indexer: Indexer) -> Corpus:
        data = self.reader(indexer, self.config.data, self.prefers)
        found = data.choose()
        spec = self.spec_for(indexer, discovery.pooled(found, "stream", "songs"))
        if indexer.version > 2:
            self.starting_point.choose_template(spec)
        train, val = data.examples(found, spec)
        self.starting_point.choose_trained_tokens(spec)
        spec.notes.pop("teacher", None)
        if name := self.config.model.teacher:
            longest = max(max(each.max_length(), 1) - 1 for each in (train, val or train))
            spec.notes["teacher"] = teacher.pin(name, spec, longest) | (self.starting_point.stored("teacher") or {})
        return Corpus(train, val, indexer.share(spec.write))

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        data = self.reader(indexer, self.config.data, self.prefers)
        return data.validation(location, self.starting_point.spec(indexer.version))

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> CausalLM:
        start = self.starting_point
        lora, adapter, base = start.lora, start.adapter(), start.base(read_notes(assets).get("base"))
        # An adapter that is not trained on is merged into the weights, which 16 bits would round away.
        lm = weights.load(assets, start.key, base, frozen if lora or not adapter else torch.float32, trained=not lora)
        if adapter or lora:
            from raymill.models.causal import adapters  # peft takes seconds to import

            adapters.restore(lm, adapter, lora) if adapter else adapters.add(lm, lora)  # type: ignore[arg-type]
        model = self.wrap(lm, assets, base if lora else None)
        model.original = base
        if getattr(self.config.model, "quantize", None):
            quantization.quantize(model.blocks)
        first, replaced = model.notes.get("added_from"), model.notes.get("trained_tokens", []) if lora else []
        if first is not None or replaced:
            vocabulary.split(lm, first, replaced)
        if stops := model.notes.get("stop_tokens"):
            lm.generation_config.eos_token_id = [*model.end_tokens, *stops]
        if (name := self.config.model.teacher) and self.computes_loss:
            model.objective = TeacherLogits(teacher.load(name, model.notes.get("teacher", {}), frozen))
        return model

    @override
    def origin(self, assets: str) -> object:
        return self.starting_point.identity(assets)

    @override
    def verify(self, model: CausalLM) -> str | None:
        own = verification.verify(model, self.starting_point.key)
        return (verification.verify(model.teacher, teacher.KEY) if model.teacher else None) or own

    def wrap(self, lm: Any, assets: Path, base: str | None) -> CausalLM:
        return CausalLM(lm, assets, base)

    @override
    def blocks(self, model: CausalLM) -> list[nn.Module]:
        return model.blocks + (model.teacher.blocks if model.teacher else [])

    @override
    def share_prefixes(self, model: CausalLM, passes: list[Arrays], training: bool) -> list[Arrays] | None:
        return prefixes.regrouped(passes, self.answers) if model.shares_prefixes(training) else None

    @override
    def steady(self, model: CausalLM, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        return model.steady(arrays, device, dtype, even=self.prefers == "stream" or bool(model.notes.get("songs")))

    @override
    def rates(self, model: CausalLM) -> dict[nn.Parameter, float]:
        train = self.config.train
        lr = getattr(train, "added_lr", None) or (max(train.lr, _LEAST_ADDED_LR) if self.first_weights else train.lr)
        return {layer.added: lr for layer in vocabulary.layers(model.lm) if hasattr(layer, "added")}

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        nats = sums.get("cross_entropy", sums["loss"])
        found = {"accuracy": sums["right"] / sums["count"]} if "right" in sums else {}
        if sums.get("bytes"):
            found["bits_per_byte"] = nats / math.log(2) / sums["bytes"]
        if sums.get("words"):
            found |= {"wer": sums["word_errors"] / sums["words"], "cer": sums["character_errors"] / sums["characters"]}
        return found

    @override
    def show(self, assets: Path, example: np.ndarray) -> str:
        decode = partial(load_encoder(str(assets)).backend.decode, skip_special_tokens=False)
        learnt = (example >= 0) & (np.arange(len(example)) > 0)  # nothing predicts the first token
        starts = np.flatnonzero(np.diff(learnt, prepend=True))
        runs = [decode(run.tolist()) for run in np.split(token_ids(example), starts[1:])]
        return "".join(f"⟦{text}⟧" if number % 2 else text for number, text in enumerate(runs))

    def _whole_dtype(self, model: CausalLM) -> torch.dtype:
        asked = "fp32" if self.keeps_precision else self.config.export.dtype
        if asked != "auto":
            return DTYPES[asked]
        base = getattr(torch, model.notes.get("dtype", "float32"))
        return base if base in DTYPES.values() else torch.float32

    @override
    def saved_dtype(self, model: CausalLM) -> torch.dtype:
        return torch.float32 if model.base else self._whole_dtype(model)

    @override
    def save(self, model: CausalLM, folder: Path) -> None:
        if model.base:
            from raymill.models.causal import adapters

            if (pin := model.notes.get("base")) and storage.name(model.base) == "model" and model.base.startswith("/"):
                # Plain peft loads whatever lies at the base's path, so that path must outlast a lengthened run.
                with suppress(OSError, InputError):
                    RunFolder(storage.parent(model.base)).keep_model()
                model.base = pinned_model(model.base, pin, lasting=True)
            adapters.save(model, folder)
        else:
            weights.save(model, folder, self._whole_dtype(model))

    @override
    def try_saving(self, model: CausalLM, assets: Path, folder: Path) -> None:
        sharded = hasattr(model, "unshard")
        if sharded or (not model.base and sum(map(torch.numel, model.parameters())) > _TRIED_WHOLE):
            weights.save_settings(model, folder)
        else:
            self.save(model, folder)

    @override
    def export(self, model: CausalLM, folder: Path) -> None:
        if model.base:
            from raymill.models.causal import adapters

            quantization.dequantize(model.lm)
            adapters.merge(model.lm)
        weights.save(model, folder, self._whole_dtype(model))
