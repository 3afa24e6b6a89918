"""The lora recipe: an adapter, by default on long streams of events."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from raymill.config import causal
from raymill.config.schema import VARIES, with_defaults
from raymill.demos.lora import write as write_demo
from raymill.recipes.causal import CausalRecipe

_FULL_LR = 2e-5


class Data(causal.Data):
    max_length: Annotated[int, Field(ge=2)] = 384
    """The most tokens of a block, or of a pack of text."""


class Model(causal.Pretrained):
    name: str = "openai-community/gpt2"
    lora: causal.Lora | None = causal.Lora()


class Train(causal.Train):
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 64
    lr: PositiveFloat = Field(default=1e-3, json_schema_extra=VARIES)
    """The peak learning rate. On pretrained weights without an adapter, the default is 2e-5."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    decay_norms: bool = False


class Config(causal.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()

    @model_validator(mode="before")
    @classmethod
    def _lr_of_full_fine_tuning(cls, values: Any) -> Any:
        """An adapter's learning rate would wreck pretrained weights."""
        match values:
            case {"model": {"lora": None} as model}:
                is_new = str(model.get("name")).startswith("arch:") and not model.get("init_from")
                if not (is_new or model.get("from_scratch")):
                    return with_defaults(values, train={"lr": _FULL_LR})
        return values


class Lora(CausalRecipe[Config]):
    schema, prefers = Config, "songs"
    demo = staticmethod(write_demo)
