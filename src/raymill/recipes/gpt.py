"""The gpt recipe: a language model from scratch."""

from pathlib import Path
from typing import Any, override

from raymill.config.gpt import Config
from raymill.data.index import Indexer
from raymill.demos.gpt import write as write_demo
from raymill.models.causal import bpe, gpt_model
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import ModelSpec, load_tokenizer
from raymill.recipes.causal import CausalRecipe
from raymill.sources import discovery


class Gpt(CausalRecipe[Config]):
    schema, prefers = Config, "stream"
    demo = staticmethod(write_demo)

    @override
    def spec_for(self, indexer: Indexer, found: discovery.Found) -> ModelSpec:
        data = self.config.data
        if self.start:
            gpt_model.check_start(self.config, spec := super().spec_for(indexer, found))
            return spec
        if data.tokenizer:
            return gpt_model.new_spec(self.config, load_tokenizer("data.tokenizer", data.tokenizer))
        merges, fraction = data.merges * (found.kind in ("stream", "songs")), 0.0 if found.val else data.val_fraction
        options = bpe.BpeSettings(data.text_column, fraction, merges, found.kind == "songs", indexer.version)
        return gpt_model.new_spec(self.config, bpe.train(indexer, found.train, options))

    @override
    def wrap(self, lm: Any, assets: Path, base: str | None) -> CausalLM:
        return gpt_model.GptModel(lm, assets, self.config.model)
