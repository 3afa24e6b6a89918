"""Reading and writing a whole model."""

import copy
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from raymill import storage
from raymill.data.fingerprints import pinned_model
from raymill.errors import InputError
from raymill.models.causal import spec, vocabulary
from raymill.models.causal.model import CausalLM


def read_architecture(assets: Path) -> Any:
    if not (assets / spec.ADAPTER).exists():
        return transformers.AutoConfig.from_pretrained(assets)
    # With a config.json beside an adapter, transformers would look for whole weights there.
    fields = dict(spec.read_notes(assets)["architecture"])
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def _pretrained(key: str, name: str, architecture: Any, dtype: torch.dtype, where: dict[str, Any]) -> Any:
    with spec.loading(key, name):
        folder = spec.readable(name)
        original = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **where)
        architecture.get_text_config().vocab_size = original.get_text_config().vocab_size
        # The hub's kernels would be fetched unasked, and would replace our layers' `forward` at each `train()`.
        options = {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
        lm, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=architecture, dtype=dtype, **options, **where
        )
    if unfilled := sorted({*found["missing_keys"], *(mismatch[0] for mismatch in found["mismatched_keys"])}):
        raise InputError(
            f"{key}: {name} has no weights of the right shape for {unfilled[0]}. "
            "model.overrides that change the shape need model.from_scratch"
        )
    return lm


def _stored_dtype(name: str, where: dict[str, Any]) -> torch.dtype:
    """The type that loses nothing of the weights. Their config may name another than their files have."""
    with suppress(OSError, TypeError, ValueError, SafetensorError):
        types = {weight().get_dtype() for weight in spec.stored_weights(name, where["revision"]).values()}
        return {("BF16",): torch.bfloat16, ("F16",): torch.float16}.get(tuple(types), torch.float32)
    return torch.float32


def load(assets: Path, key: str, name: str | None, dtype: torch.dtype, trained: bool) -> Any:
    """The transformers model that the assets describe, with the weights at `name` or random ones.

    Weights that are to be `trained` in 16 bits come in their files' type. They then stay mapped from those files,
    and take no memory of the host's on their way to a GPU.
    """
    architecture = read_architecture(assets)
    size = architecture.get_text_config().vocab_size
    where = {"revision": spec.read_notes(assets).get("revision", "main")}
    if name is None or torch.get_default_device().type == "meta":
        with spec.loading("model.overrides", f"a {architecture.model_type} model"):
            lm = transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.float32 if trained else dtype)
            if name:  # under FSDP, all workers must stop generating at the same tokens
                with suppress(OSError):
                    lm.generation_config = transformers.GenerationConfig.from_pretrained(spec.readable(name), **where)
        return lm
    if trained and dtype != torch.float32:
        dtype = _stored_dtype(name, where)
    lm = _pretrained(key, name, architecture, dtype, where)
    new_rows = assets / spec.NEW_ROWS
    vocabulary.resize(lm, size, storage.read_json(str(new_rows)) if new_rows.exists() else None)
    return lm


def copy_assets(model: CausalLM, folder: Path) -> None:
    """The tokenizer, the processors' settings and the notes."""
    others = (
        "*.safetensors*",
        "config.json",
        "generation_config.json",
        spec.ADAPTER,
        spec.NEW_ROWS,
        "export",
        *("config.yaml", "summary.json", "checkpoints"),  # beside the model in a checkpoint of Ray's
        ".*",
    )
    shutil.copytree(model.assets, folder, ignore=shutil.ignore_patterns(*others), dirs_exist_ok=True)
    notes = {key: item for key, item in model.notes.items() if key not in ("architecture", "base")}
    storage.write_json(str(folder / spec.NOTES), notes)


def _with_other_modalities(model: CausalLM, dtype: torch.dtype) -> Any:
    """Of some multimodal models, transformers loads the language model alone. This is the original around it."""
    if (
        not model.original
        or spec.is_multimodal(model.lm.config)
        or not spec.is_multimodal(read_architecture(model.assets))
    ):
        return model.lm
    with spec.loading("model.name", model.original):
        location = pinned_model(model.original, model.notes["base"]) if "base" in model.notes else model.original
        where = {"dtype": dtype, "use_kernels": False, "revision": model.notes.get("revision", "main")}
        whole = transformers.AutoModelForImageTextToText.from_pretrained(spec.readable(location), **where)
    decoder = model.lm.get_decoder()
    whole.set_submodule(next(name for name, part in whole.named_modules() if type(part) is type(decoder)), decoder)
    whole.set_output_embeddings(model.lm.get_output_embeddings())
    whole.config.text_config = model.config
    return whole


def _rounded(lm: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The state with its weights in this type. Tied weights stay one tensor."""
    state, exempt = lm.state_dict(keep_vars=True), lm._keep_in_fp32_modules_strict or ()
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in state.items():
        rounds = isinstance(tensor, nn.Parameter) and not any(part in name for part in exempt)
        if tensor not in copies:
            copies[tensor] = tensor.detach().to("cpu", dtype) if rounds and tensor.dtype != dtype else tensor.detach()
    return {name: copies[tensor] for name, tensor in state.items()}


def save_settings(model: CausalLM, folder: Path) -> None:
    """All but the weights. Unlike `save_pretrained`, it takes whatever generation config the original came with."""
    copy_assets(model, folder)
    settings = copy.deepcopy(model.lm.generation_config)
    # Training ends each example with the tokenizer's EOS, which the original model may not stop at.
    settings.eos_token_id = model.end_tokens
    settings.to_json_file(folder / "generation_config.json")


def save(model: CausalLM, folder: Path, dtype: torch.dtype) -> None:
    with model.unpacked(), vocabulary.joined(model.lm), spec.quietly():
        lm = _with_other_modalities(model, dtype)
        own, lm.generation_config = lm.generation_config, transformers.GenerationConfig()
        try:
            lm.save_pretrained(folder, state_dict=_rounded(lm, dtype))
        finally:
            lm.generation_config = own
    architecture = storage.read_json(str(folder / "config.json"))
    for section in (architecture, *(value for value in architecture.values() if isinstance(value, dict))):
        if "dtype" in section:
            section["dtype"] = str(dtype).removeprefix("torch.")
    storage.write_json(str(folder / "config.json"), architecture)
    save_settings(model, folder)
