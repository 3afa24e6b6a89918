"""The lora recipe: an adapter, by default on long streams of events."""

from pathlib import Path
from typing import Annotated, Any, Literal, override

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from raymill.config import causal
from raymill.config.schema import VARIES
from raymill.demos import lora as demo
from raymill.recipes.causal import CausalRecipe

_FULL_RATE = 2e-5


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
    def _rate_of_full_fine_tuning(cls, values: Any) -> Any:
        """An adapter's learning rate would wreck pretrained weights."""
        model, train = (values.get(key, {}) if isinstance(values, dict) else None for key in ("model", "train"))
        if isinstance(model, dict) and isinstance(train, dict) and model.get("lora", {}) is None:
            random = model.get("from_scratch") or (
                str(model.get("name")).startswith("arch:") and not model.get("init_from")
            )
            return values if random else values | {"train": {"lr": _FULL_RATE} | train}
        return values


class Lora(CausalRecipe[Config]):
    schema, prefers = Config, "songs"

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)
