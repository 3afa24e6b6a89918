"""What sft, dpo, multipack, lora and gpt have in common."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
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
from raymill.data.files import list_files, with_suffix
from raymill.data.fingerprints import model_fingerprint, pinned_model, sampled_fingerprint
from raymill.data.index import Indexer
from raymill.engine.hardware import DTYPES
from raymill.engine.recipe import Goal, Recipe, Scores, Scoring
from raymill.errors import InputError, blame
from raymill.models.causal import (
    chat_tokens,
    composing,
    prompts,
    quantization,
    sampling,
    speaking,
    teacher,
    transcription,
    verification,
    vocabulary,
    weights,
)
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import ADAPTER, NOTES, ModelSpec, base_of, is_location, read_notes
from raymill.objectives.teacher_logits import TeacherLogits
from raymill.recipes.token_data import TokenData
from raymill.run.folder import RunFolder
from raymill.sources import discovery, prompt_files
from raymill.sources.encoding import load_encoder
from raymill.sources.shapes import Columns
from raymill.sources.tokens import token_ids

_LEAST_ADDED_RATE, _PREVIEW_TOKENS = 1e-3, 48
_TRIED_WHOLE = 200_000_000  # parameters up to which the weights too are written before the first step
_NO_EFFECT_ON_LOGITS = re.compile(r".*(dropout|drop|_aux_loss_coef|_token_id)|use_cache|output_router_logits")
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


def _refuse_overrides(overrides: Mapping[str, Any], changed: ModelSpec, original: ModelSpec) -> None:
    ours, theirs = (spec.architecture.get_text_config() for spec in (changed, original))
    for name in overrides:
        field = "rope_parameters" if name == "rope_theta" else name
        if getattr(ours, field, None) != getattr(theirs, field, None) and not _NO_EFFECT_ON_LOGITS.fullmatch(name):
            raise InputError(
                f"model.overrides.{name}: peft would load the adapter on the base model without it. "
                "Set it in the config.json of a copy of the base model, or set model.lora to null"
            )


class CausalRecipe[C: settings.Config](Recipe[C, CausalLM]):
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", (*_TOKENIZER_KEYS, "model.teacher")),
        "val_accuracy": Goal("max", _TOKENIZER_KEYS),
        **dict.fromkeys(("val_bits_per_byte", "val_wer", "val_cer"), Goal("min")),
    }
    prefers: ClassVar[discovery.Kind] = "records"
    """How files are read that could be of two kinds."""
    answers: ClassVar[int] = 1
    """To each prompt."""
    mixes = True
    validation_keys = (*Recipe.validation_keys, *_CHOOSING_KEYS)

    @property
    def _key(self) -> str:
        return "model.init_from" if self.start else "model.name"

    @property
    @override
    def first_weights(self) -> str | None:
        model = self.config.model
        if self.start or not isinstance(model, settings.Pretrained):
            return self.start
        return None if model.from_scratch or model.name.startswith("arch:") else model.name

    def open_spec(self, indexer: Indexer) -> ModelSpec:
        model = self.config.model
        if adapter := self._adapter():
            self._base(read_notes(adapter).get("base"))
        spec = ModelSpec.open(self._key, self.start or getattr(model, "name", ""), model.overrides)
        if not spec.notes.get("chat"):  # this run's data may make it a chat model
            spec.notes.pop("chat", None)
        spec = spec if self.first_weights else replace(spec, notes={}, processors={})
        # gpt has a balancing loss of its own.
        spec.notes["balanced"] = indexer.version > 1 and isinstance(model, settings.Pretrained)
        return spec

    def _adapter(self) -> Path | None:
        has_one = self.start and storage.exists(storage.join(self.start, ADAPTER))
        return storage.local_folder(self.start) if self.start and has_one else None

    def _base(self, pin: str | None = None) -> str | None:
        """Where the whole weights are that the model starts from, or that its adapter adapts."""
        base = base_of(adapter) if (adapter := self._adapter()) else self.first_weights
        with blame("it would start from another model"):
            return pinned_model(base, pin) if base and pin else base

    def spec_for(self, indexer: Indexer, found: discovery.Found) -> ModelSpec:
        """With its first weights pinned: by what a run that has begun has stored, or else as they are now."""
        spec, base = self.open_spec(indexer), self._base()
        if indexer.version == 1:
            return spec
        if getattr(self.config.model, "lora", None) and self.config.model.overrides:
            _refuse_overrides(
                self.config.model.overrides, spec, ModelSpec.open(self._key, self.first_weights or "", {})
            )
        if base and is_location(base):
            pin = spec.notes.get("base") or (RunFolder(self.config.output).sound_asset(NOTES) or {}).get("base")
            spec.notes["base"] = pin or model_fingerprint(base)
        return spec

    @override
    def index(self, indexer: Indexer) -> Corpus:
        data = TokenData(indexer, self.config.data, self.prefers, self.answers > 1)
        spec = self.spec_for(indexer, discovery.pooled(found := data.choose(), "stream", "songs"))
        if indexer.version > 2:
            self._choose_template(spec)
        train, val = data.examples(found, spec)
        if not self._adapter():  # which has chosen its own
            self._choose_trained_tokens(spec)
        spec.notes.pop("teacher", None)
        if name := self.config.model.teacher:
            longest = max(max(each.max_length(), 1) - 1 for each in (train, val or train))
            stored = (RunFolder(self.config.output).sound_asset(NOTES) or {}).get("teacher")
            spec.notes["teacher"] = teacher.pin(name, spec, longest) | (stored or {})
        return Corpus(train, val, indexer.share(spec.write))

    def _choose_template(self, spec: ModelSpec) -> None:
        model = self.config.model
        if model.chat_template and (model.init_from or not self.start):  # a trained model has it already
            chat_tokens.use_template(spec, model.chat_template)
        if "strftime_now" in str(spec.tokenizer.chat_template):  # a run that resumes tomorrow needs the same examples
            stored = RunFolder(self.config.output).sound_asset(NOTES) or {}
            spec.notes["today"] = stored.get("today") or date.today().isoformat()

    def _choose_trained_tokens(self, spec: ModelSpec) -> None:
        """An adapter also trains the embeddings of the template's control tokens that its base has never learnt."""
        spec.notes.pop("trained_tokens", None)
        if getattr(self.config.model, "lora", None) and "stop_tokens" in spec.notes and (base := self._base()):
            written = [
                token
                for text, token in spec.tokenizer.get_added_vocab().items()
                if text.strip() and text in str(spec.tokenizer.chat_template)
            ]
            tokens = [
                token
                for token in sorted({*written, *spec.notes["stop_tokens"]})
                if token < spec.notes.get("added_from", math.inf)
            ]
            spec.notes["trained_tokens"] = chat_tokens.untrained(base, spec.notes.get("revision", "main"), tokens)

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        return TokenData(indexer, self.config.data, self.prefers, self.answers > 1).validation(
            location, self.open_spec(indexer)
        )

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> CausalLM:
        lora, adapter = getattr(self.config.model, "lora", None), self._adapter()
        base = self._base(read_notes(assets).get("base"))
        # An adapter that is not trained on is merged into the weights, which 16 bits would round away.
        lm = weights.load(assets, self._key, base, frozen if lora or not adapter else torch.float32, trained=not lora)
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
        # By content, so that neither a newer library nor an edited model card strands a run.
        tokenizer, notes = (storage.read_json(storage.join(assets, name)) for name in ("tokenizer.json", NOTES))
        template = storage.join(assets, "chat_template.jinja")
        tokens = tokenizer["model"]["vocab"], [token["content"] for token in tokenizer["added_tokens"]]
        base = self.first_weights if getattr(self.config.model, "lora", None) else None
        if pin := notes.get("base"):
            self._base(pin)
            base = self.start if self._adapter() else None
        frozen = with_suffix(list_files(base), (".safetensors", ".bin")) if base and is_location(base) else []
        known = tokens, storage.exists(template) and storage.read_bytes(template), sampled_fingerprint(frozen)
        return (*known, pin) if pin else known

    @override
    def verify(self, model: CausalLM) -> str | None:
        own = verification.verify(model, self._key)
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
        rate = getattr(train, "added_lr", None) or (
            max(train.lr, _LEAST_ADDED_RATE) if self.first_weights else train.lr
        )
        return {layer.added: rate for layer in vocabulary.layers(model.lm) if hasattr(layer, "added")}

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        nats = sums.get("cross_entropy", sums["loss"])
        per_byte = {"bits_per_byte": nats / math.log(2) / sums["bytes"]} if sums.get("bytes") else {}
        edits = (
            {"wer": ("word_errors", "words"), "cer": ("character_errors", "characters")} if sums.get("words") else {}
        )
        return {
            **({"accuracy": sums["right"] / sums["count"]} if "right" in sums else {}),
            **per_byte,
            **{n: sums[a] / sums[b] for n, (a, b) in edits.items()},
        }

    @override
    def show(self, assets: Path, example: np.ndarray) -> str:
        decode = partial(load_encoder(str(assets)).backend.decode, skip_special_tokens=False)
        learnt = (example >= 0) & (np.arange(len(example)) > 0)  # nothing predicts the first token
        starts = np.flatnonzero(np.diff(learnt, prepend=True))
        runs = [decode(run.tolist()) for run in np.split(token_ids(example), starts[1:])]
        return "".join(f"⟦{text}⟧" if number % 2 else text for number, text in enumerate(runs))

    def _whole_dtype(self, model: CausalLM) -> torch.dtype:
        asked = "fp32" if self.keeps_precision else self.config.export.dtype
        base = getattr(torch, model.notes.get("dtype", "float32"))
        return DTYPES[asked] if asked != "auto" else base if base in DTYPES.values() else torch.float32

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

    @override
    def scoring(self, assets: Path) -> Scoring | None:
        notes = read_notes(assets)
        is_speech = "speech" in notes and not notes["speech"].get("speaks")
        return Scoring(self.config.generate.max_examples, transcription.GROUP) if is_speech else None

    @override
    def score(self, model: CausalLM, examples: list[np.ndarray]) -> Scores:
        return transcription.score(model, examples)

    @override
    def preview(self, model: CausalLM) -> str | None:
        keys = self.config.generate
        if model.notes.get("songs"):
            short = keys.model_copy(update={"length": min(keys.length, _PREVIEW_TOKENS)})
            return composing.preview(model, short)
        shows_text = self.prefers == "stream" and "speech" not in model.notes
        return sampling.continue_texts(model, [keys.prompt], keys)[0] if shows_text else None

    @override
    def generate(self, model: CausalLM, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        keys = self.config.generate
        if model.notes.get("songs") or keys.ban:
            return composing.compose_songs(model, inputs, output, keys)
        if model.notes.get("speech", {}).get("speaks"):
            return speaking.speak(model, inputs, output, keys)
        if output and "first_events" in model.notes:  # songs were one source of a mixture
            return composing.compose_songs(model, inputs, output, keys)
        if output:
            raise InputError("--output: this model's result is printed, unless --data names records to answer")
        if "speech" in model.notes:
            return transcription.transcribe_files(model, inputs, keys)
        asked = prompts.read(inputs, self._columns(model)) or [keys.prompt]
        return iter(sampling.continue_texts(model, asked, keys, echo=self.prefers != "chats"))

    def _columns(self, model: CausalLM) -> Columns:
        return Columns.of(self.config.data, sampling.is_chat(model, self.config.generate))

    @property
    @override
    def prompt_columns(self) -> list[str]:
        return prompt_files.columns_of(Columns.of(self.config.data))

    @override
    def prompt(self, model: CausalLM, record: dict[str, Any]) -> sampling.Prompt:
        if model.notes.get("songs") or "speech" in model.notes:
            raise InputError("only a model of text answers records")
        return sampling.encode(model, prompt_files.prompt_of(record, self._columns(model)), self.config.generate)

    @override
    def answer(self, model: CausalLM, prompts: Mapping[int, Any]) -> Iterator[tuple[int, str]]:
        return sampling.answers(model, prompts, self.config.generate)

    @override
    def among(self, examples: Examples) -> Callable[[Any], bool]:
        found = set[bytes]()
        for example in examples.read(np.arange(len(examples)), 0):
            tokens = example[0] if self.answers > 1 else example
            answered = np.flatnonzero((tokens[:-1] < 0) & (tokens[1:] >= 0))[-1:]
            found.update(token_ids(tokens[: end + 1]).astype(np.int32).tobytes() for end in answered)
        return lambda prompt: np.array(prompt.ids, np.int32).tobytes() in found
