"""The multipack recipe: a causal language model on packed examples."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from raymill.config import causal
from raymill.demos.multipack import write as write_demo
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
    demo = staticmethod(write_demo)
