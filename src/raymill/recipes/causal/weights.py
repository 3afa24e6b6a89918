"""Reading and writing a whole model."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from raymill import storage
from raymill.errors import InputError
from raymill.recipes.causal import source, vocabulary
from raymill.recipes.causal.model import CausalLM


def read_architecture(assets: Path) -> Any:
    if not (assets / source.ADAPTER).exists():
        return transformers.AutoConfig.from_pretrained(assets)
    # With a config.json beside an adapter, transformers would look for whole weights there.
    fields = dict(source.read_notes(assets)["architecture"])
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def _pretrained(key: str, name: str, architecture: Any, dtype: torch.dtype, where: dict[str, Any]) -> Any:
    with source.loading(key, name):
        folder = source.readable(name)
        original = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **where)
        architecture.vocab_size = original.vocab_size
        lm, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=architecture, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **where
        )
    if unfilled := sorted({*found["missing_keys"], *(mismatch[0] for mismatch in found["mismatched_keys"])}):
        raise InputError(
            f"{key}: {name} has no weights of the right shape for {unfilled[0]}. "
            "model.overrides that change the shape need model.from_scratch"
        )
    return lm


def load(assets: Path, key: str, name: str | None, dtype: torch.dtype) -> Any:
    """The transformers model that the assets describe, with the weights at `name` or random ones."""
    architecture = read_architecture(assets)
    size = architecture.vocab_size
    where = {"revision": source.read_notes(assets).get("revision", "main")}
    if name is None or torch.get_default_device().type == "meta":
        with source.loading("model.overrides", f"a {architecture.model_type} model"):
            lm = transformers.AutoModelForCausalLM.from_config(architecture, dtype=dtype)
            if name:  # under FSDP, all workers must stop generating at the same tokens
                with suppress(OSError):
                    lm.generation_config = transformers.GenerationConfig.from_pretrained(source.readable(name), **where)
        return lm
    lm = _pretrained(key, name, architecture, dtype, where)
    new_rows = assets / source.NEW_ROWS
    vocabulary.resize(lm, size, storage.read_json(str(new_rows)) if new_rows.exists() else None)
    return lm


def copy_assets(model: CausalLM, folder: Path) -> None:
    """The tokenizer and the notes."""
    others = ("*.safetensors*", "*config.json", source.NEW_ROWS, "export")
    shutil.copytree(model.assets, folder, ignore=shutil.ignore_patterns(*others), dirs_exist_ok=True)
    shutil.copy(model.assets / "tokenizer_config.json", folder)
    storage.write_json(
        str(folder / source.NOTES), {key: item for key, item in model.notes.items() if key != "architecture"}
    )


def save(model: CausalLM, folder: Path) -> None:
    copy_assets(model, folder)
    with model.unpacked() as lm, vocabulary.joined(lm), source.quietly():
        # Training ends each example with the tokenizer's EOS, which the original model may not stop at.
        lm.generation_config.eos_token_id = model.end_tokens
        lm.save_pretrained(folder)
