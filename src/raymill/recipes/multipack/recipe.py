"""The multipack recipe: a causal language model on packed examples."""

from pathlib import Path
from typing import Any, override

from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.multipack import demo
from raymill.recipes.multipack.settings import Config


class Multipack(CausalRecipe[Config]):
    schema, eval_every = Config, 25

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
