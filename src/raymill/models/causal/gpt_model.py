"""gpt's keys as one of transformers' architectures, and what those lack: dropout in llama, a balancing loss by row."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raymill.config.gpt import Config, Model
from raymill.engine.recipe import Batch, Sums
from raymill.errors import InputError
from raymill.models.causal.model import CausalLM, Objective
from raymill.models.causal.spec import ModelSpec
from raymill.objectives.load_balancing import switch_loss
from raymill.ops.cpu import dropout

_SHAPE = {"arch", "hidden", "heads", "layers", "feed_forward", "experts"}
_GPT2_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")


def _dropouts(model_type: str, rate: float) -> dict[str, float]:
    return dict.fromkeys(_GPT2_DROPOUTS if model_type == "gpt2" else ("attention_dropout",), rate)


def new_spec(config: Config, tokenizer: Any) -> ModelSpec:
    model = config.model
    wide = model.feed_forward or 2 * model.hidden
    fields: dict[str, Any] = {
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": config.data.max_length,
    }
    if model.arch == "gpt":
        model_type = "gpt2"
        fields["n_inner"] = wide
    else:
        # Qwen3 is LLaMA with normalised queries and keys, which bears a higher learning rate.
        model_type = "qwen3_moe" if model.experts else "qwen3"
        fields |= {"num_key_value_heads": model.heads, "head_dim": model.hidden // model.heads}
        fields["intermediate_size"] = wide
    if model.experts:
        # Renormalised, the one chosen expert's weight would always be 1, and the router would get no gradient.
        fields |= {"num_local_experts": model.experts, "num_experts_per_tok": 1, "norm_topk_prob": False}
        fields["moe_intermediate_size"] = wide
    spec = ModelSpec.new(model_type, tokenizer, fields | _dropouts(model_type, model.dropout), model.overrides)
    return replace(spec, notes={"shape": model.model_dump(include=_SHAPE) | {"feed_forward": wide}})


def check_start(config: Config, spec: ModelSpec) -> None:
    """An earlier model keeps its shape, and takes this run's dropout."""
    for key, earlier in spec.notes.get("shape", {}).items():
        if getattr(config.model, key) not in (earlier, Model.model_fields[key].default):
            raise InputError(f"model.{key}: the model that the run starts from has {earlier}")
    architecture = spec.architecture
    for name, rate in _dropouts(architecture.model_type, config.model.dropout).items():
        setattr(architecture, name, config.model.overrides.get(name, rate))


class GptModel(CausalLM):
    def __init__(self, lm: Any, assets: Path, settings: Model) -> None:
        super().__init__(lm, assets)
        self._dropout, self._balance = settings.dropout, settings.balance
        self._routed: list[Tensor] | None = None
        for name, layer in lm.named_modules():
            if settings.dropout and name.endswith((".embed_tokens", ".self_attn.o_proj", ".mlp")):
                if lm.config.model_type != "gpt2":
                    layer.register_forward_hook(self._drop)
            elif name.endswith(".mlp.gate") and self.packed:
                layer.register_forward_hook(self._note_routing)

    def shares_prefixes(self, training: bool) -> bool:
        return super().shares_prefixes(training) and not (training and (self._dropout or not self._static_shapes))

    def _drop(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return dropout(output, self._dropout if layer.training else 0.0)

    def _note_routing(self, layer: nn.Module, inputs: Any, output: tuple[Tensor, ...]) -> None:
        if self._routed is not None:
            self._routed.append(output[0])

    def forward(self, batch: Batch, objective: Objective | None = None) -> Sums:
        # Only this pass is noted: not the one that gradient checkpointing repeats, nor generation.
        routed = self._routed = list[Tensor]()
        sums = super().forward(batch, objective)
        self._routed = None
        if not (routed and self.training):
            return sums
        row_of = (batch["positions"] == 0).cumsum(0) - 1
        return {**sums, "penalty": self._balance * switch_loss(torch.stack(routed), row_of, batch["lengths"])}
