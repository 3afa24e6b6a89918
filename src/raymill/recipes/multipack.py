"""The multipack recipe: a causal language model on packed examples."""

from pathlib import Path
from typing import Annotated, Any, override

from pydantic import Field, PositiveFloat, PositiveInt

from raymill.config import causal
from raymill.demos import multipack as demo
from raymill.recipes.causal import CausalRecipe


class Data(causal.Data):
    max_length: Annotated[int, Field(ge=2)] = 1536
    """The tokens of a pack. A longer example gets a pack to itself, and longer plain text is split."""


class Model(causal.Pretrained):
    name: str = "Qwen/Qwen3-0.6B"


class Train(causal.Train):
    batch_size: PositiveInt = 1
    lr: PositiveFloat = 1e-5
    clip: PositiveFloat | None = None


class Config(causal.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()


class Multipack(CausalRecipe[Config]):
    schema, eval_every = Config, 25

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
