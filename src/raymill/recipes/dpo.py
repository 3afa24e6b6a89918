"""The dpo recipe: learning from preferences."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, override

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from raymill.config import causal
from raymill.config.schema import VARIES, Location
from raymill.data import prefixes
from raymill.data.examples import Arrays
from raymill.demos.dpo import write as write_demo
from raymill.engine.recipe import Batch, Goal
from raymill.models.causal.model import CausalLM
from raymill.objectives import preference
from raymill.objectives.next_token import token_losses
from raymill.recipes import sft
from raymill.recipes.causal import CausalRecipe
from raymill.recipes.token_data import PreferenceData


class Lora(sft.Lora):
    dropout: Annotated[float, Field(ge=0, le=0)] = 0.0
    """None: the model must give the reference's own log-probabilities until it has learnt something."""


class Model(sft.Model):
    init_from: Location | None = None
    """The run to start from, usually of sft, in place of `name`."""
    lora: Lora | None = None
    teacher: None = None
    """Not in this recipe."""


class Train(sft.Train):
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 16
    """The pairs of a step, over all workers."""
    lr: PositiveFloat = Field(default=5e-6, json_schema_extra=VARIES)
    """The peak learning rate. With an adapter, the default is 5e-5."""
    beta: PositiveFloat = 0.1
    """How strongly the model is held to its reference, which is the model that it starts from."""


class Export(causal.Export):
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """The type of whole weights in `model/` and in an export. 16 bits round away much of DPO's small updates."""


class Config(sft.Config):
    not_in_starter: ClassVar = [*sft.Config.not_in_starter, "data.max_length", "data.text_column", "model.teacher"]
    not_in_starter += ["data.completion_column"]
    adapter_lr: ClassVar = 5e-5

    output: Location = Field(default="runs/dpo", validate_default=True)
    model: Model = Model()
    train: Train = Train()
    export: Export = Export()


class Dpo(CausalRecipe[Config]):
    schema, prefers, needs_reference = Config, "chats", True
    demo = staticmethod(write_demo)
    reader, answers = PreferenceData, 2
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", ("train.beta",)),
        "val_reward_accuracy": Goal("max"),
        "val_reward_margin": Goal("max", ("train.beta",)),
    }

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> CausalLM:
        model = super().build(assets, frozen)
        model.objective, model.regularized = preference.Preference(self.config.train.beta), False
        return model

    @override
    def reference(self, model: CausalLM, arrays: Arrays, device: torch.device) -> Tensor:
        batch = Batch(prefixes.merged(arrays) if model.shares_prefixes(False) else arrays, device)
        return preference.log_probs(token_losses(model.predict(batch)[0], batch), batch).view(-1, 2)

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        names = {"reward_accuracy": "right", "reward_margin": "margin", "chosen_reward": "chosen"}
        return {name: sums[total] / sums["count"] for name, total in names.items()}

    @override
    def show(self, assets: Path, example: Any) -> str:
        chosen, rejected = (CausalRecipe.show(self, assets, answer) for answer in example)
        return f"chosen: {chosen}\nrejected: {rejected}"
