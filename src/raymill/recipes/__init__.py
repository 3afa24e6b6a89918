"""The recipes, and how one is found by name."""

import difflib
from typing import TYPE_CHECKING, Any

from raymill.config.loading import import_class
from raymill.errors import InputError, blame

if TYPE_CHECKING:
    from raymill.engine.recipe import Recipe

BUILT_IN = {
    "sft": "raymill.recipes.sft:Sft",
    "dpo": "raymill.recipes.dpo:Dpo",
    "multipack": "raymill.recipes.multipack:Multipack",
    "distill": "raymill.recipes.distill:Distill",
    "lora": "raymill.recipes.lora:Lora",
    "seq2seq": "raymill.recipes.seq2seq:Seq2Seq",
    "gpt": "raymill.recipes.gpt:Gpt",
}


def find(name: object) -> "type[Recipe[Any, Any]]":
    if not isinstance(name, str) or (name not in BUILT_IN and ":" not in name):
        nearest = difflib.get_close_matches(str(name), BUILT_IN, 1)
        problem = "required" if name is None else f"{name!r} is unknown"
        choices = f"choose {', '.join(BUILT_IN)}, or my_package.module:MyRecipe"
        raise InputError(f"recipe: {problem}; {f'did you mean {nearest[0]}?' if nearest else choices}")
    from raymill.engine.recipe import Recipe

    with blame("recipe"):
        return import_class(BUILT_IN.get(name, name), Recipe)  # type: ignore[type-abstract]
