"""The gpt recipe: a language model from scratch."""

from pathlib import Path
from typing import Any, override

from raymill.data.index import Indexer
from raymill.recipes.causal import discovery
from raymill.recipes.causal.model import CausalLM
from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.causal.source import Source, load_tokenizer
from raymill.recipes.gpt import bpe, demo, model
from raymill.recipes.gpt.settings import Config


class Gpt(CausalRecipe[Config]):
    schema, prefers = Config, "stream"

    @override
    def source_for(self, indexer: Indexer, found: discovery.Found) -> Source:
        data = self.config.data
        if self.start:
            model.check_start(self.config, source := super().source_for(indexer, found))
            return source
        if data.tokenizer:
            return model.new_source(self.config, load_tokenizer("data.tokenizer", data.tokenizer))
        merges, fraction = data.merges * (found.kind in ("stream", "songs")), 0.0 if found.val else data.val_fraction
        options = bpe.BpeSettings(data.text_column, fraction, merges, found.kind == "songs", indexer.version)
        return model.new_source(self.config, bpe.train(indexer, found.train, options))

    @override
    def wrap(self, lm: Any, assets: Path, base: str | None) -> CausalLM:
        return model.GptModel(lm, assets, self.config.model)

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
