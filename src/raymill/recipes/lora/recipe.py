"""The lora recipe."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any, override

import numpy as np

from raymill import storage
from raymill.data import splits
from raymill.data.examples import Corpus, Examples
from raymill.data.files import DataFile
from raymill.data.index import Indexer
from raymill.errors import InputError
from raymill.recipes.causal import prompts
from raymill.recipes.causal.encoding import Encoder
from raymill.recipes.causal.model import CausalLM
from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.causal.source import Source
from raymill.recipes.lora import blocks, composing, demo, extension, layout, pretokenized, songs
from raymill.recipes.lora.layout import Layout
from raymill.recipes.lora.settings import Config

_PREVIEW_TOKENS = 48


class Lora(CausalRecipe[Config]):
    schema = Config

    @override
    def index(self, indexer: Indexer) -> Corpus:
        data, source, layouts = self.config.data, self.source_to_train(indexer), dict[str, Layout]()
        files, val_files = splits.choose(indexer, data, partial(self._find, indexer, layouts))
        found = replace(layouts["data.path"], train=files, val=val_files)
        val_kind = layouts.get("data.val_path", found).kind
        if not found.train:
            chosen = f" of data.genres ({', '.join(data.genres)})" if data.genres else ""
            raise InputError(f"data.path: {data.path} holds no training data{chosen}")
        if data.extend_tokenizer:
            self._extend(indexer, found if val_kind == "songs" else replace(found, val=[]), source)
        train, documents = self._examples(indexer, found.kind, found.train, source)
        source.notes["songs"] = found.kind == "songs"
        if found.kind == "songs" and len(train):
            first_block = source.tokenizer.decode(train.read(np.array([0]), 0)[0][:-1], skip_special_tokens=True)
            source.notes["first_events"] = composing.header(first_block.split())
        val = self._examples(indexer, val_kind, found.val, source)[0] if found.val else None
        return self.corpus(indexer, source, train, documents, val)

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        layouts: dict[str, Layout] = {}
        files = splits.validation_files(indexer, partial(self._find, indexer, layouts), "--data", location)
        return self._examples(indexer, layouts["--data"].kind, files, self.open_source(indexer))[0]

    def _find(
        self, indexer: Indexer, layouts: dict[str, Layout], key: str, location: str
    ) -> tuple[splits.Files, splits.Files]:
        found = layouts[key] = layout.find(indexer, key, location, self.config.data.genres)
        if key != "data.path" and not (found.val or found.train):
            raise InputError(f"{key}: {location} holds no examples")
        return found.train, found.val

    def _extend(self, indexer: Indexer, found: Layout, source: Source) -> None:
        if found.kind != "songs":
            raise InputError(f"data.extend_tokenizer: needs songs of events, and {self.config.data.path} holds none")
        listed = [event for file in found.event_lists for event in songs.listed_events(file)]
        if found.event_lists:
            indexer.depend_on(found.event_lists)  # they decide the ids, so a resumed run must have the same
        spellings = blocks.spellings(indexer, found.train + found.val, self.config.data.text_column, listed)
        extension.extend(source, spellings)

    def _examples(
        self, indexer: Indexer, kind: str, files: Sequence[DataFile], source: Source
    ) -> tuple[Examples, np.ndarray]:
        if kind == "text":
            return self.index_text(indexer, files, source)
        length = self.row_length(source)
        if kind == "ids":
            return pretokenized.index_ids(
                indexer, files, pretokenized.IdSettings(len(source.tokenizer), length, source.context, indexer.version)
            )
        encoder, tokenizer = Encoder.of(source.tokenizer), indexer.share(source.write_tokenizer)
        opening, column = encoder.opening or [encoder.eos], self.config.data.text_column
        return blocks.index_songs(indexer, files, blocks.BlockSettings(tokenizer, column, length, opening, encoder.eos))

    @override
    def preview(self, model: CausalLM) -> str | None:
        if not model.notes.get("songs"):
            return None
        settings = self.config.generate
        short = settings.model_copy(update={"length": min(settings.length, _PREVIEW_TOKENS)})
        return " ".join(composing.compose(model, settings.prompt.split(), short))

    @override
    def generate(self, model: CausalLM, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        settings = self.config.generate
        if not (model.notes.get("songs") or settings.ban):
            yield from super().generate(model, inputs, output)
            return
        if output and len(inputs) > 1:
            raise InputError("--output: names the file of one song, and there are several inputs")
        if output and PurePath(output).suffix.lower() not in ("", ".txt"):
            raise InputError(f"--output: a song is written as text, one event a line; name a .txt file, not {output}")
        if output and storage.exists(output):
            raise InputError(f"--output: {output} exists")
        for prompt in inputs or [settings.prompt]:
            is_file = bool(inputs) and prompt.lower().endswith(".txt")
            if inputs and not is_file and prompts.file_named(prompt):
                raise InputError(f"{prompt}: a song is read from a .txt file with one event a line")
            events = songs.read_events(storage.resolve(prompt)) if is_file else prompt.split()
            song = "\n".join(composing.compose(model, events, settings))
            if output:
                storage.write_bytes(output, f"{song}\n".encode())
            yield output or song

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
