"""The lora recipe: an adapter, by default on long streams of events."""

from pathlib import Path
from typing import Any, override

from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.lora import demo
from raymill.recipes.lora.settings import Config


class Lora(CausalRecipe[Config]):
    schema, prefers = Config, "songs"

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
