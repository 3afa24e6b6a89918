"""The gpt recipe."""

from functools import partial
from pathlib import Path
from typing import Any, override

from raymill import storage
from raymill.data import splits
from raymill.data.examples import Corpus, Examples
from raymill.data.files import DataFile, list_files, with_suffix
from raymill.data.index import Indexer
from raymill.errors import InputError
from raymill.formats import tables
from raymill.recipes.causal.encoding import Encoder
from raymill.recipes.causal.model import CausalLM
from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.causal.source import Source, load_tokenizer
from raymill.recipes.gpt import bpe, demo, model, texts
from raymill.recipes.gpt.settings import Config
from raymill.recipes.gpt.windows import Stream, StreamSettings, Windows, index_streams


class Gpt(CausalRecipe[Config]):
    schema = Config

    @override
    def index(self, indexer: Indexer) -> Corpus:
        data = self.config.data
        files, val_files = splits.choose(indexer, data, partial(_find, indexer))
        fraction = 0.0 if val_files else data.val_fraction
        if self.start:
            source = self.source_to_train(indexer)
            model.check_start(self.config, source)
        elif data.tokenizer:
            source = model.new_source(self.config, load_tokenizer("data.tokenizer", data.tokenizer))
        else:
            source = model.new_source(self.config, bpe.train(indexer, files, data.text_column, fraction, data.merges))
        source.notes["chat"] = False
        train, held_out = self._streams(indexer, files, fraction, source)
        if len(train) <= data.max_length:
            raise InputError(
                f"data.path: {data.path} is shorter than one window: it gives {len(train):,} tokens to train on, "
                f"and data.max_length is {data.max_length:,}"
            )
        held_out = self._streams(indexer, val_files, 0.0, source)[0] if val_files else held_out
        val = Windows(held_out, data.max_length, ring=False) if len(held_out) > 1 else None
        return Corpus(Windows(train, data.max_length, ring=True), val, indexer.share(source.write))

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        files = splits.validation_files(indexer, partial(_find, indexer), "--data", location)
        stream, _ = self._streams(indexer, files, 0.0, self.open_source(indexer))
        return Windows(stream, self.config.data.max_length, ring=False)

    def _streams(self, indexer: Indexer, files: list[DataFile], fraction: float, source: Source) -> list[Stream]:
        data, tokenizer = self.config.data, source.tokenizer
        if self.row_length(source) < data.max_length:
            raise InputError(f"data.max_length is {data.max_length:,}, and the model's context is {source.context:,}")
        opening = "".join(tokenizer.convert_ids_to_tokens(Encoder.of(tokenizer).opening))
        dtype = "<u2" if len(tokenizer) <= 1 << 16 else "<i4"
        folder = indexer.share(source.write_tokenizer)
        settings = StreamSettings(
            folder, data.text_column, fraction, opening, tokenizer.eos_token, dtype, indexer.version
        )
        return index_streams(indexer, files, settings)

    @override
    def wrap(self, lm: Any, assets: Path, base: str | None) -> CausalLM:
        return model.GptModel(lm, assets, self.config.model)

    @override
    def preview(self, model: CausalLM) -> str:
        return self.continue_text(model, self.config.generate.prompt)

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)


def _find(indexer: Indexer, key: str, location: str) -> tuple[splits.Files, splits.Files]:
    """A file that is named, or matched by its ending as in `src/**/*.py`, is text whatever that ending is."""
    is_file = storage.exists(location) and not storage.is_folder(location)
    by_ending = not storage.exists(location) and storage.name(location).rpartition("*")[2].startswith(".")
    files = indexer.find(key, location, ("",) if is_file or (by_ending and list_files(location)) else texts.SUFFIXES)
    if unread := with_suffix(files, (".json", ".csv", ".tsv")):
        raise InputError(f"{key}: {unread[0].location}: save records as .jsonl or .parquet, or name a text file .txt")
    if with_suffix(files, tables.SUFFIXES):  # a data set from the hub describes itself
        files = [file for file in files if storage.name(file.name).lower() != "readme.md"]
    return splits.by_name(indexer, files)
