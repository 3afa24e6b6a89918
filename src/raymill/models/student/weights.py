"""A student on disk: its own `model/` folder, or a `.pt` file of a plain PyTorch script."""

import argparse
import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy._core import multiarray
from torch import Tensor

from raymill import storage
from raymill.errors import InputError, blame, refuse_newer
from raymill.models.student.model import Shape, Student
from raymill.sources.teacher_vectors.token_map import MAP, TokenMap

NOTES, WEIGHTS = "student.json", "model.safetensors"
_TEACHER = "teacher.json"
FORMAT = 2
_SINCE_FORMAT_2 = ("post_norm", "eps", "compact", "token_types")
_MAX_PT_BYTES = 4 << 30
_STATE_KEYS = ("state_dict", "best_state", "model")
_POSITIONS = "position_embedding.weight"
# What training scripts keep beside their weights: numpy's numbers and random state, paths, and parsed arguments.
_HARMLESS: list[Any] = [
    *(np.ndarray, np.dtype, PosixPath, (PosixPath, "pathlib.PosixPath"), argparse.Namespace),
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
    *(
        (getattr(multiarray, name), f"numpy.{package}.multiarray.{name}")
        for name in ("scalar", "_reconstruct")
        for package in ("core", "_core")
    ),
]


def write_assets(folder: Path, shape: Shape, token_map: TokenMap, unseen: Sequence[int] = ()) -> None:
    token_map.write(str(folder))
    # In the oldest format that holds it, so that a stored run's assets can be made again.
    values = {key: value for key, value in asdict(shape).items() if key not in _SINCE_FORMAT_2}
    notes = {"format": 1, "shape": values} if Shape(**values) == shape else {"format": FORMAT, "shape": asdict(shape)}
    storage.write_json(str(folder / NOTES), notes | {"unseen": list(unseen)})


def write_teacher(folder: Path, teacher: dict[str, Any]) -> None:
    if teacher:
        storage.write_json(str(folder / _TEACHER), teacher)


def read_teacher(folder: str) -> dict[str, Any]:
    """What the student's data said of its teacher."""
    return storage.read_json(location) if storage.exists(location := storage.join(folder, _TEACHER)) else {}


def write_state(folder: Path, state: Mapping[str, Tensor]) -> None:
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(dict(state), {"format": "pt"}))


def read_assets(folder: str) -> tuple[Shape, TokenMap, list[int]]:
    """The shape, the token map, and the tokens that are read as [UNK] because training does not show them."""
    location = storage.join(folder, NOTES)
    if not storage.exists(location):
        raise InputError(f"{folder} holds no student: it has no {NOTES}")
    notes = storage.read_json(location)
    try:
        refuse_newer(location, notes["format"], FORMAT)
        return Shape(**notes["shape"]), TokenMap.read(folder), notes["unseen"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{location} is damaged: {error}") from error


def save(model: Student, folder: Path) -> None:
    write_assets(folder, replace(model.shape, compact=False), model.token_map)
    write_teacher(folder, model.teacher)
    write_state(folder, model.weights())


@dataclass(frozen=True)
class Saved:
    location: str
    state: Mapping[str, Tensor]
    heads: int | None  # which the weights do not show
    token_map: TokenMap | None
    stored: Shape | None = None  # a `.pt` file has none

    def shape(self, heads: int) -> Shape:
        """`heads` stands in if the file does not say."""
        if self.stored:
            return self.stored
        with blame(f"{self.location}: not a student's weights; it lacks a matrix", KeyError, ValueError):
            (vocab, hidden), (positions, _), (width, _), (feed_forward, _) = (
                self.state[f"{name}.weight"].shape
                for name in ("token_embedding", "position_embedding", "projection", "encoder.layers.0.linear1")
            )
        layers = sum(name.endswith(".linear1.weight") for name in self.state)
        return Shape(vocab, positions, hidden, self.heads or heads, feed_forward, layers, width)

    def load_into(self, model: Student) -> None:
        """Positions past the saved ones keep their random start."""
        saved = self.state[_POSITIONS]
        positions = torch.cat([saved, model.position_embedding.weight.detach()[len(saved) :]])
        try:
            model.load_state_dict({**self.state, _POSITIONS: positions})
        except RuntimeError as error:
            raise InputError(f"{self.location} does not fit the student: {' '.join(str(error).split()):.400}") from None


def _unpickle(location: str) -> Any:
    if (size := storage.stat(location).size) > _MAX_PT_BYTES:
        raise InputError(f"{location} has {size:,} bytes, and a student's file may have {_MAX_PT_BYTES:,}")
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(io.BytesIO(storage.read_bytes(location)), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{location}: is damaged, or holds more than tensors and plain values") from error


def _read_pt(location: str) -> Saved:
    content = _unpickle(location)
    content = content if isinstance(content, dict) else {}
    found = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
    state = {str(name): weight for name, weight in found.items() if isinstance(weight, Tensor)}
    if "token_embedding.weight" not in state:
        raise InputError(f"{location}: has no token_embedding.weight under {', '.join(_STATE_KEYS)} or at its top")
    if not all(weight.isfinite().all() for weight in state.values()):
        raise InputError(f"{location}: its weights hold NaN or infinity")
    sections = [vars(item) if isinstance(item, argparse.Namespace) else item for item in (content, *content.values())]
    heads = next((item["heads"] for item in sections if isinstance(item, dict) and "heads" in item), None)
    folder, ids = storage.parent(location), state.pop("token_id_map", content.get("token_id_map"))
    if ids is not None:
        return Saved(location, state, heads, TokenMap.of(np.asarray(ids), f"the token_id_map in {location}"))
    return Saved(location, state, heads, TokenMap.read(folder) if storage.exists(storage.join(folder, MAP)) else None)


def read(location: str) -> Saved:
    if not storage.is_folder(location):
        return _read_pt(location)
    shape, token_map, _ = read_assets(location)
    file = storage.join(location, WEIGHTS)
    with blame(f"{file} is damaged", safetensors.SafetensorError):
        return Saved(location, safetensors.torch.load(storage.read_bytes(file)), shape.heads, token_map, shape)
