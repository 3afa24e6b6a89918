"""The teacher: finding its files, and running it in onnxruntime or transformers."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raymill import storage
from raymill.errors import InputError, RaymillError, blame
from raymill.models.student import runtime

# In the order of preference, in a folder or on the hub.
_WEIGHTS = (
    "bert.int8.onnx",
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
    *("model.onnx", "onnx/model.onnx"),
)
# Gives the teacher's file of a name, if it has one.
type Fetch = Callable[[str], Path | None]


@contextmanager
def failing(what: str) -> Iterator[None]:
    """Like `blame`, for onnxruntime and the hub, whose errors share no class but `Exception`."""
    try:
        yield
    except RaymillError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {' '.join(str(error).split()):.400}") from error


def _in_folders(folders: list[str], name: str) -> Path | None:
    location = next(filter(storage.exists, (storage.join(folder, name) for folder in folders)), None)
    return None if location is None else storage.local_file(location)


def _on_hub(key: str, repository: str, name: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    with (
        failing(f"{key}: {repository} is no file or folder, and the hub does not give it"),
        suppress(EntryNotFoundError),
    ):
        return Path(huggingface_hub.hf_hub_download(repository, name))
    return None


@dataclass(frozen=True)
class TeacherFiles:
    """A teacher as the user named it. Each process finds its files, so that a hub name works on any node."""

    name: str  # a location, or a name on the hub
    layer: int | None = None
    key: str = "--teacher"  # where the user named it, for messages

    @classmethod
    def of(cls, typed: str | os.PathLike[str], layer: int | None) -> "TeacherFiles":
        text, location = os.fspath(typed), storage.resolve(typed)
        if storage.exists(location):
            return cls(location, layer)
        if text.startswith(("/", ".", "~")) or text.lower().endswith(".onnx") or text.count("/") > 1:
            raise InputError(f"--teacher: {location} does not exist")
        return cls(text, layer)

    @property
    def on_hub(self) -> bool:
        return not (self.name.startswith("/") or storage.is_remote(self.name))

    def is_onnx(self) -> bool:
        return self.files()[0].suffix.lower() == ".onnx"

    def config(self) -> dict[str, Any]:
        """Its config.json; empty if there is none."""
        values = storage.read_json(str(file)) if (file := self.files()[1]("config.json")) else None
        return values if isinstance(values, dict) else {}

    def tokenizer_folder(self) -> str:
        """The folder with its tokenizer, or its name on the hub."""
        if self.on_hub or storage.is_folder(self.name):
            return self.name
        folder = storage.parent(self.name)
        above = folder.endswith("/onnx") and not storage.exists(storage.join(folder, "tokenizer.json"))
        return storage.parent(folder) if above else folder

    def files(self) -> tuple[Path, Fetch]:
        """The weights, and how to get the files that go with them."""
        names: tuple[str, ...] = _WEIGHTS
        if self.on_hub:
            fetch: Fetch = partial(_on_hub, self.key, self.name)
        elif storage.is_folder(self.name):
            fetch = partial(_in_folders, [self.name])
        elif self.name.lower().endswith(".onnx"):
            folder, names = storage.parent(self.name), (storage.name(self.name),)
            # The hub's layout keeps the tokenizer one folder up.
            fetch = partial(_in_folders, [folder, storage.parent(folder)] if folder.endswith("/onnx") else [folder])
        else:
            raise InputError(f"{self.key}: {self.name} should be an .onnx file, a folder or a name on the hub")
        if weights := next(filter(None, map(fetch, names)), None):
            return weights, fetch
        raise InputError(f"{self.key}: found none of {', '.join(names)} in a folder or hub model named {self.name}")

    def weights(self) -> list[Path]:
        """All files that hold its tensors. The first may be only an index of shards, or a graph with external data."""
        first, fetch = self.files()
        if first.suffix != ".json":
            return [first, *sorted(first.parent.glob(f"{glob.escape(first.name)}[._]data"))]
        with blame(f"{self.key}: {first} is damaged", AttributeError, KeyError, TypeError):
            names = sorted(set(storage.read_json(str(first))["weight_map"].values()))
            return [first, *filter(None, map(fetch, names))]


class Teacher(ABC):
    name: str
    on_gpu: bool
    batched: bool = True  # whether it takes several texts at once
    threads: int = 1  # how many calls are worth making at a time

    @abstractmethod
    def vectors(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """`[texts, tokens, width]`."""


class OnnxTeacher(Teacher):
    def __init__(self, file: Path, device: str, threads: int) -> None:
        self.name = str(file)
        # One thread a call and several calls at once: threads that share a batch would wait for each other.
        with failing(f"--teacher: {file} is no readable ONNX model"):
            self._session = runtime.open_session(file, 1, device)
        self.on_gpu = runtime.on_gpu(self._session)
        self.threads = 2 if self.on_gpu else threads
        inputs = {given.name: given for given in self._session.get_inputs()}
        named = {*inputs, runtime.TYPES} == set(runtime.INPUTS)
        if not named or any(given.type != "tensor(int64)" for given in inputs.values()):
            found = ", ".join(f"{name} ({given.type})" for name, given in inputs.items())
            wanted = f"input_ids, attention_mask and perhaps {runtime.TYPES}, as int64"
            raise InputError(f"--teacher: {file} takes {found}; it should take {wanted}")
        probe = np.ones((1, 3), np.int64)
        with failing(f"--teacher: {file} fails on a text of 3 tokens"):
            shape = runtime.run(self._session, probe, probe).shape
        if shape[:-1] not in ((1, 3), (3,)):
            raise InputError(f"--teacher: {file} returns shape {shape} for 3 tokens; it should give a vector for each")
        self.batched = len(shape) == 3 and not any(given.shape[:1] == [1] for given in inputs.values())
        if self.batched:  # a dynamically quantised model takes its scales from the whole batch
            ids, mask = np.arange(1, 17).reshape(2, 8), np.ones((2, 8), np.int64)
            with failing(f"--teacher: {file} fails on two texts of 8 tokens"):
                together, alone = self.vectors(ids, mask), [self.vectors(one[None], mask[:1])[0] for one in ids]
            self.batched = not np.abs(together - alone).max() > 1e-4 * np.abs(together).max()

    def vectors(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return runtime.run(self._session, ids, mask).reshape(*ids.shape, -1)
