"""LoRA through peft, saved so that plain peft loads it, added tokens included."""

import warnings
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from transformers.pytorch_utils import Conv1D

from raymill import storage
from raymill.config.causal import Lora
from raymill.errors import InputError, blame
from raymill.models.causal import spec, vocabulary, weights
from raymill.models.causal.model import CausalLM

_WEIGHTS = "adapter_model.safetensors"
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_PREFIX, _ADDED = "base_model.model.", ".token_adapter.trainable_tokens_delta"


def _unfit_layers(lm: Any) -> list[str]:
    """Those of other modalities, routers that return a tuple, and what Mamba's kernels read directly."""
    multimodal = spec.is_multimodal(lm.config)
    language = set(lm.get_decoder().modules() if multimodal else lm.modules())
    return [
        name
        for name, layer in lm.named_modules()
        if "Linear" in str(type(layer).__mro__)
        and layer is not lm.get_output_embeddings()
        and (
            layer not in language
            or "Router" in type(layer).__name__
            or (name.endswith(".out_proj") and lm.config.model_type in _MAMBAS)
        )
    ]


def _linear_layers(lm: Any) -> list[str]:
    head, unfit = lm.get_output_embeddings(), set(_unfit_layers(lm))
    linear = (
        name for name, layer in lm.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    )
    return [name for name in linear if name not in unfit]


def _check_targets(lm: Any, targets: list[str]) -> None:
    layers = _linear_layers(lm)
    # peft is content when any one of the targets matches.
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(f"model.lora.targets: no layer named {target!r} can be adapted; choose from {known}")


def _inject(lm: Any, config: Any) -> None:
    config.fan_in_fan_out = any(isinstance(layer, Conv1D) for layer in lm.modules())
    with blame("model.lora", ValueError), warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(config, lm)
    for weight in lm.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def add(lm: Any, lora: Lora) -> None:
    """Freezes the model and gives it a new adapter."""
    has_default = lm.config.model_type in peft.LoraModel.target_module_mapping
    every = lora.targets == ["all-linear"] or not (lora.targets or has_default)
    if not every:
        _check_targets(lm, lora.targets or [])
    targets = "all-linear" if every else lora.targets
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora.r, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
    )
    config.exclude_modules = _unfit_layers(lm) or None
    _inject(lm, config)


def _layer_names(lm: Any) -> list[str]:
    """Of the embedding, and of the head unless it is tied."""
    names = {layer: name for name, layer in lm.named_modules()}
    return [names[layer] for layer in vocabulary.layers(lm)[: 1 if vocabulary.is_tied(lm) else 2]]


def _adapts(lm: Any, config: Any, targets: list[str]) -> bool:
    if targets != ["all-linear"]:
        return set(targets) == set(config.target_modules)
    # peft turns some targets of a mixture of experts into `target_parameters`, under other names.
    return bool(config.target_parameters) or all(
        check_target_module_exists(config, name) for name in _linear_layers(lm)
    )


@torch.no_grad()
def restore(lm: Any, folder: Path, lora: Lora | None) -> None:
    """Loads an adapter that `save` wrote: to train it on, or with `lora` null merged into the weights."""
    config = peft.LoraConfig.from_pretrained(folder)
    tokens, config.trainable_token_indices, config.inference_mode = config.trainable_token_indices, None, False
    if lora:
        if (lora.r, lora.alpha) != (config.r, config.lora_alpha):
            raise InputError(f"model.lora: the adapter in {folder} has r {config.r} and alpha {config.lora_alpha}")
        if lora.targets and not _adapts(lm, config, lora.targets):
            adapted = ", ".join(sorted(config.target_modules))
            raise InputError(f"model.lora.targets: the adapter in {folder} adapts {adapted}")
        config.lora_dropout = lora.dropout
    _inject(lm, config)
    if torch.get_default_device().type != "meta":
        with spec.loading("model.init_from", str(folder)):
            stored = {
                name.removeprefix(_PREFIX): rows
                for name, rows in safetensors.torch.load_file(folder / _WEIGHTS).items()
            }
        for name in _layer_names(lm):
            if (rows := stored.pop(name + _ADDED, None)) is not None:
                weight = lm.get_submodule(name).weight
                weight[tokens[name]] = rows.to(weight)
        peft.set_peft_model_state_dict(lm, stored)
    if not lora:
        merge(lm)
        lm.requires_grad_(True)


def merge(lm: Any) -> None:
    for name, layer in list(lm.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            lm.set_submodule(name, layer.get_base_layer())
    del lm.peft_config


def save(model: CausalLM, folder: Path) -> None:
    lm = model.lm
    stored = peft.get_peft_model_state_dict(lm, save_embedding_layers=False)
    config = peft.LoraConfig.from_peft_type(**lm.peft_config["default"].to_dict())
    config.base_model_name_or_path, config.inference_mode = model.base, True
    # A folder's notes may name the commit of the hub model from which it was fine-tuned.
    config.revision = None if spec.is_location(model.base or "") else model.notes.get("revision")
    if isinstance(embedding := lm.get_input_embeddings(), vocabulary.ExtendedEmbedding):
        names, tokens = _layer_names(lm), [*embedding.replaced, *range(len(embedding.weight), model.config.vocab_size)]
        stored |= {name + _ADDED: lm.get_submodule(name).added for name in names}
        config.trainable_token_indices = dict.fromkeys(names, tokens)
    weights.save_settings(model, folder)
    architecture = whole if spec.is_multimodal(whole := weights.read_architecture(model.assets)) else lm.config
    storage.write_json(str(folder / spec.NOTES), model.notes | {"architecture": architecture.to_diff_dict()})
    config.save_pretrained(folder)
    tensors = {_PREFIX + name: rows.detach().cpu().contiguous() for name, rows in stored.items()}
    safetensors.torch.save_file(tensors, folder / _WEIGHTS, {"format": "pt"})
