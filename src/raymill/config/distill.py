"""distill's keys and defaults."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from raymill.config import schema
from raymill.config.schema import Fraction

POSITIONS = 256
MAX_POSITIONS = 8192


class Data(schema.Data):
    unk_rate: Fraction = 0.25
    """The share of the rare tokens that each epoch shows as [UNK], which every unseen token will map to."""


class Model(schema.Model):
    init_from: schema.Location | None = None
    """Start from an earlier run, its `model/`, one of its checkpoints, or a `.pt` file with the same token map."""
    hidden: Annotated[int, Field(ge=1, le=8192)] = 256
    """The student's width. Its output has the teacher's."""
    heads: PositiveInt = 8
    """Attention heads."""
    feed_forward: Annotated[int, Field(ge=1, le=32768)] = 768
    """The inner width of each feed-forward block."""
    layers: Annotated[int, Field(ge=1, le=128)] = 4
    """Encoder layers."""
    positions: Annotated[int, Field(ge=2, le=MAX_POSITIONS)] = POSITIONS
    """The size of the position table. It grows to cover the longest stored text."""
    dropout: Fraction = 0.1
    """On attention weights, inside the feed-forward blocks, and on both residual branches."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) is no multiple of heads ({self.heads})")
        return self


class Train(schema.Train):
    epochs: PositiveInt = 10
    lr: PositiveFloat = 3e-4
    patience: PositiveInt | None = 5
    cosine_weight: NonNegativeFloat = 0.1
    """The loss of a token is its mean squared error, plus this times one minus its cosine."""


class Export(schema.Section):
    batched: bool = False
    """The ONNX files take `[B, S]` and return `[B, S, W]`, in place of `[1, S]` and `[S, W]`."""


class Config(schema.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()
    export: Export = Export()
