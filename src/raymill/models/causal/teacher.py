"""`model.teacher`: a frozen causal model with the student's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from raymill import storage
from raymill.data.fingerprints import model_fingerprint, pinned_model
from raymill.errors import InputError, blame
from raymill.models.causal import weights
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import ADAPTER, ModelSpec, is_location, readable

KEY = "model.teacher"


def pin(name: str, student: ModelSpec, longest: int) -> dict[str, Any]:
    """What tells this teacher from any other, once it is known to suit the student and the longest example."""
    if is_location(name) and storage.exists(storage.join(name, "summary.json")):
        raise InputError(f"{KEY}: {name} is a run; name its model/ or export/ folder")
    spec = ModelSpec.open(KEY, name, {})
    if (Path(readable(name)) / ADAPTER).exists():
        raise InputError(f"{KEY}: {name} is an adapter; name the folder that `raymill export` makes of it")
    ours, theirs = student.tokenizer.get_vocab(), spec.tokenizer.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token = min(differing, key=lambda item: item[1])[0]
        raise InputError(
            f"{KEY}: {name} has another tokenizer than the model: {token!r} is {theirs.get(token, 'unknown')} to it, "
            f"and {ours.get(token, 'unknown')} to the model. Choose a teacher of the same family"
        )
    if spec.context and longest > spec.context:
        raise InputError(f"{KEY}: its context is {spec.context:,} tokens, and an example has {longest:,}")
    return {"weights": model_fingerprint(name)} if is_location(name) else {"revision": spec.notes["revision"]}


def load(name: str, pinned: dict[str, Any], dtype: torch.dtype) -> CausalLM:
    with blame(KEY):
        name = pinned_model(name, pinned["weights"]) if "weights" in pinned else name
    spec = ModelSpec.open(KEY, name, {})
    spec.notes = {"revision": pinned.get("revision", "main")}
    with tempfile.TemporaryDirectory(prefix="raymill-") as folder:
        spec.write(assets := Path(folder))
        model = CausalLM(weights.load(assets, KEY, name, dtype, trained=False), assets)
        model.encoder  # noqa: B018  (it is read while the folder exists)
    model.regularized = False
    return model
