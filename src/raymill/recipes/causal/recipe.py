"""What multipack, lora and gpt have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import nn

from raymill import storage
from raymill.data.examples import Arrays, Corpus, Examples, split
from raymill.data.files import DataFile, fingerprint, list_files, with_suffix
from raymill.data.index import Indexer
from raymill.engine.recipe import Goal, Recipe
from raymill.errors import InputError
from raymill.recipes.causal import sampling, settings, text, vocabulary, weights
from raymill.recipes.causal.encoding import load_encoder
from raymill.recipes.causal.model import CausalLM
from raymill.recipes.causal.source import ADAPTER, Source, base_of, is_location
from raymill.recipes.causal.tokens import token_ids

_LEAST_ADDED_RATE = 1e-3
_CHOOSING_KEYS = ("data.text_column", "data.path_column", "data.transcript_column", "data.locales", "data.genres")
_TOKENIZER_KEYS = ("model.name", "model.init_from", "data.merges", "data.tokenizer", "data.extend_tokenizer")


class CausalRecipe[C: settings.Config](Recipe[C, CausalLM]):
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", _TOKENIZER_KEYS),
        "val_accuracy": Goal("max", _TOKENIZER_KEYS),
        "val_bits_per_byte": Goal("min"),
    }
    validation_keys = (*Recipe.validation_keys, *_CHOOSING_KEYS)

    @property
    def _key(self) -> str:
        return "model.init_from" if self.start else "model.name"

    @property
    def _weights(self) -> str | None:
        """Where the first weights are, unless they are random."""
        model = self.config.model
        if self.start or not isinstance(model, settings.Pretrained):
            return self.start
        return None if model.from_scratch or model.name.startswith("arch:") else model.name

    def open_source(self) -> Source:
        model = self.config.model
        source = Source.open(self._key, self.start or getattr(model, "name", ""), model.overrides)
        if not source.notes.get("chat"):  # this run's data may make it a chat model
            source.notes.pop("chat", None)
        return source if self._weights else replace(source, notes={})

    def row_length(self, source: Source) -> int:
        """The most tokens of one piece of plain text."""
        return min(self.config.data.max_length, source.context or self.config.data.max_length)

    def index_text(self, indexer: Indexer, files: Sequence[DataFile], source: Source) -> tuple[Examples, np.ndarray]:
        data = self.config.data
        options = text.TextSettings(
            indexer.share(source.write_tokenizer), data.text_column, self.row_length(source), source.context
        )
        examples, documents = text.index_text(indexer, files, options)
        source.notes.setdefault("chat", text.holds_chats(files))
        return replace(examples, pack_length=data.max_length), documents

    def corpus(self, indexer: Indexer, source: Source, train: Examples, documents: np.ndarray | None) -> Corpus:
        """Adds the validation data: `data.val_path`, or a share of the documents."""
        data = self.config.data
        if data.val_path:
            return Corpus(
                train, self.examples_at(indexer, "data.val_path", data.val_path, source), indexer.share(source.write)
            )
        return Corpus(*split(train, data.val_fraction, documents), indexer.share(source.write))

    @abstractmethod
    def examples_at(self, indexer: Indexer, key: str, location: str, source: Source) -> Examples:
        """The validation examples at a location."""

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        return self.examples_at(indexer, "--data", location, self.open_source())

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> CausalLM:
        lora, base = getattr(self.config.model, "lora", None), self._weights
        start = storage.local_folder(self.start) if self.start else None
        adapter = start if start and (start / ADAPTER).exists() else None
        base = base_of(adapter) if adapter else base
        lm = weights.load(assets, self._key, base, frozen if lora else torch.float32)
        if adapter or lora:
            from raymill.recipes.causal import adapters  # peft takes seconds to import

            adapters.restore(lm, adapter, lora) if adapter else adapters.add(lm, lora)  # type: ignore[arg-type]
        model = self.wrap(lm, assets, base if lora else None)
        if (first := model.notes.get("added_from")) is not None:
            vocabulary.split(lm, first)
        return model

    @override
    def origin(self, assets: str) -> object:
        # By content, so that neither a newer library nor an edited model card strands a run.
        tokenizer = storage.read_json(storage.join(assets, "tokenizer.json"))
        template = storage.join(assets, "chat_template.jinja")
        base = self._weights if getattr(self.config.model, "lora", None) else None
        frozen = with_suffix(list_files(base), (".safetensors", ".bin")) if base and is_location(base) else []
        tokens = tokenizer["model"]["vocab"], [token["content"] for token in tokenizer["added_tokens"]]
        return tokens, storage.exists(template) and storage.read_bytes(template), fingerprint(frozen)

    def wrap(self, lm: Any, assets: Path, base: str | None) -> CausalLM:
        return CausalLM(lm, assets, base)

    @override
    def blocks(self, model: CausalLM) -> list[nn.Module]:
        return model.blocks

    @override
    def steady(self, model: CausalLM, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        return model.steady(arrays, device, dtype)

    @override
    def rates(self, model: CausalLM) -> dict[nn.Parameter, float]:
        train = self.config.train
        rate = getattr(train, "added_lr", None) or (max(train.lr, _LEAST_ADDED_RATE) if self._weights else train.lr)
        return {layer.added: rate for layer in vocabulary.layers(model.lm) if hasattr(layer, "added")}

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        per_byte = {"bits_per_byte": sums["loss"] / math.log(2) / sums["bytes"]} if sums.get("bytes") else {}
        return {"accuracy": sums["right"] / sums["count"], **per_byte}

    @override
    def show(self, assets: Path, example: np.ndarray) -> str:
        decode = partial(load_encoder(str(assets)).backend.decode, skip_special_tokens=False)
        learnt = (example >= 0) & (np.arange(len(example)) > 0)  # nothing predicts the first token
        starts = np.flatnonzero(np.diff(learnt, prepend=True))
        runs = [decode(run.tolist()) for run in np.split(token_ids(example), starts[1:])]
        return "".join(f"⟦{text}⟧" if number % 2 else text for number, text in enumerate(runs))

    @override
    def save(self, model: CausalLM, folder: Path) -> None:
        if model.base:
            from raymill.recipes.causal import adapters

            adapters.save(model, folder)
        else:
            weights.save(model, folder)

    @override
    def export(self, model: CausalLM, folder: Path) -> None:
        if model.base:
            from raymill.recipes.causal import adapters

            adapters.merge(model.lm)
        weights.save(model, folder)

    def continue_text(self, model: CausalLM, prompt: str, **options: Any) -> str:
        """A chat model's answer to a prompt, or else the prompt and what follows it."""
        encoder, chat = model.encoder, self.config.generate.chat
        if model.notes.get("chat") if chat is None else chat:
            (ids,) = encoder.ids([encoder.render([{"role": "user", "content": prompt}], True)])
            return str(encoder.backend.decode(sampling.sample(model, ids, self.config.generate, **options)))
        ids = encoder.opening + encoder.ids([prompt])[0] or [encoder.eos]
        tokens = ids + sampling.sample(model, ids, self.config.generate, **options)
        # Decoded together, as a token's spacing can depend on the one before.
        return prompt + str(encoder.backend.decode(tokens)[len(encoder.backend.decode(ids)) :])

    @override
    def generate(self, model: CausalLM, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        if output:
            raise InputError("--output: this recipe prints its result")
        for prompt in inputs or [self.config.generate.prompt]:
            yield self.continue_text(model, prompt)
