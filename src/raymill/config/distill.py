"""distill's keys and defaults."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raymill.config import schema
from raymill.config.causal import HubNameOrLocation
from raymill.config.schema import Fraction, listed, with_defaults

POSITIONS = 256
MAX_POSITIONS = 8192
SIZES = ("hidden", "heads", "feed_forward", "layers")
# The defaults for a student of a teacher's layers.
_TUNED: dict[str, dict[str, Any]] = {
    "model": {"dropout": 0.0},
    "train": {"epochs": 12, "batch_size": 32, "lr": 1e-3, "schedule": "linear", "warmup": 0.02, "cosine_weight": 1.0},
}


class Data(schema.Data):
    unk_rate: Fraction = 0.25
    """The share of the rare tokens that each epoch shows as [UNK], which every unseen token will map to."""


class Model(schema.Model):
    init_from: schema.Location | None = None
    """Start from an earlier run, its `model/`, one of its checkpoints, or a `.pt` file with the same token map."""
    teacher_layers: Annotated[list[int], BeforeValidator(listed), Field(min_length=1, max_length=128)] | None = None
    """The student starts as these layers of its teacher, counted from 0 or back from -1. null: a small new student."""
    teacher: HubNameOrLocation | None = None
    """The transformers model that gives the layers, and `export` its tokenizer and pooling; by default the data's."""
    hidden: Annotated[int, Field(ge=1, le=8192)] = 256
    """The small student's width. Its output has the teacher's."""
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
    def _check_sizes(self) -> Self:
        changed = [key for key in (*SIZES, "positions") if getattr(self, key) != Model.model_fields[key].default]
        if self.teacher_layers and changed:
            raise ValueError(f"{changed[0]} is for the small student; leave it out, or set teacher_layers to null")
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

    in_starter: ClassVar = {"model.teacher_layers": [0, -1]} | {
        f"{section}.{key}": value for section, keys in _TUNED.items() for key, value in keys.items()
    }
    not_in_starter: ClassVar = tuple(f"model.{key}" for key in (*SIZES, "positions"))

    @model_validator(mode="before")
    @classmethod
    def _tune_for_teacher_layers(cls, values: Any) -> Any:
        match values:
            case {"model": {"teacher_layers": layers}} if layers is not None:
                return with_defaults(values, **_TUNED)
        return values
