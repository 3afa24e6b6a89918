"""Checkpoints on disk. docs/resuming.md describes the format."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raymill import storage
from raymill.errors import InputError, refuse_newer
from raymill.ops import dtensor

FORMAT = 2
STATE, METRICS = "state.json", "metrics.csv"
# Tensors are cut into files of about this size, so that reading or writing one takes little extra memory.
_FILE_BYTES = 128 << 20
_NAME, _MANIFEST = re.compile(r"step-(\d{8,})"), re.compile(r"manifest-\d+\.json")


class Damaged(InputError):
    """A checkpoint that was once complete no longer is."""


def share(state: Mapping[str, Tensor], rank: int, writers: int) -> dict[str, range]:
    """The rows that a writer takes of tensors that every worker holds: one of `writers` equal stretches of bytes."""
    total, passed, rows = sum(tensor.nbytes for tensor in state.values()), 0, {}
    for name, tensor in state.items():
        count = len(torch.atleast_1d(tensor))
        edges = ((total * at // writers - passed) * count // max(1, tensor.nbytes) for at in (rank, rank + 1))
        rows[name] = (
            range(*(min(max(edge, 0), count) for edge in edges)) if tensor.nbytes else range(count * (not rank))
        )
        passed += tensor.nbytes
    return rows


def snapshot(state: Mapping[str, Tensor], is_main: bool, shared: Mapping[str, range]) -> dict[str, Tensor]:
    """Host copies of the slices that this worker writes, each under `name@offset` along the tensor's first axis.

    These are its `shared` rows and its own under FSDP. The main worker writes all other tensors.
    """
    pieces = {}
    for name, tensor in state.items():
        first, local = dtensor.first_row(tensor), torch.atleast_1d(dtensor.local(tensor).detach())
        rows = shared.get(name, range(len(local) if is_main or first is not None else 0))
        count = max(1, _FILE_BYTES * len(local) // max(1, local.nbytes))
        for at in rows[::count]:
            piece = local[at : min(at + count, rows.stop)]
            pieces[f"{name}@{(first or 0) + at}"] = piece.to("cpu", copy=True).contiguous()
    return pieces


def _files(pieces: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    while pieces:
        file: dict[str, Tensor] = {}
        size = 0
        while pieces and size < _FILE_BYTES:
            key = next(iter(pieces))
            file[key] = pieces.pop(key)
            size += file[key].nbytes
        yield file


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    location: str

    @classmethod
    def of(cls, folder: str, step: int) -> "Checkpoint":
        return cls(step, storage.join(folder, f"step-{step:08d}"))

    @classmethod
    def at(cls, location: str) -> "Checkpoint | None":
        named = _NAME.fullmatch(storage.name(location))
        return cls(int(named[1]), location) if named else None

    @classmethod
    def all(cls, folder: str) -> list["Checkpoint"]:
        """Oldest first, complete or not."""
        return sorted(found for name in storage.list_names(folder) if (found := cls.at(storage.join(folder, name))))

    def write(
        self, pieces: dict[str, Tensor], others: Mapping[str, bytes], rank: int, writers: int, attempt: str
    ) -> None:
        """Writes one worker's part, and its manifest last. Empties `pieces` as it goes."""
        listed: dict[str, Any] = {}

        def put(name: str, content: bytes, **notes: Any) -> None:
            storage.write_bytes(storage.join(self.location, name), content)
            listed[name] = {"bytes": len(content), "crc32": zlib.crc32(content), **notes}

        for number, file in enumerate(_files(pieces)):
            lengths = {key: len(piece) for key, piece in file.items()}
            put(f"tensors-{rank}-{number}.safetensors", safetensors.torch.save(file), rows=lengths)
        for name, content in others.items():
            put(name, content)
        manifest = {"format": FORMAT, "writers": writers, "attempt": attempt, "files": listed}
        storage.write_json(storage.join(self.location, f"manifest-{rank}.json"), manifest)

    def manifests(self) -> set[str]:
        return set(filter(_MANIFEST.fullmatch, storage.list_names(self.location)))

    def _manifest(self, name: str) -> tuple[int, str | None, dict[str, Any]]:
        content = storage.read_bytes(location := storage.join(self.location, name))
        try:
            manifest = json.loads(content)
            refuse_newer(self.location, manifest["format"], FORMAT)
            return int(manifest["writers"]), manifest.get("attempt"), dict(manifest["files"])
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{location} is damaged") from error

    def files(self) -> dict[str, Any] | None:
        """What the manifests list, or None if some worker did not finish writing."""
        if not storage.exists(storage.join(self.location, "manifest-0.json")):
            return None
        writers, attempt, listed = self._manifest("manifest-0.json")
        names = [f"manifest-{rank}.json" for rank in range(1, writers)]
        if names and not self.manifests().issuperset(names):
            return None
        with ThreadPoolExecutor(storage.REMOTE_THREADS) as pool:
            for _, its_attempt, files in pool.map(self._manifest, names):
                if its_attempt != attempt:  # a worker that outlived a restart wrote it, perhaps with other rows
                    return None
                listed |= files
        return listed

    def _listed(self) -> dict[str, Any]:
        if (listed := self.files()) is None:
            raise Damaged(f"{self.location} is not a complete checkpoint")
        return listed

    def _checked(self, name: str, notes: Mapping[str, Any]) -> bytes:
        location = storage.join(self.location, name)
        if not storage.exists(location):
            raise Damaged(f"{location} is missing")
        content = storage.read_bytes(location)
        if (len(content), zlib.crc32(content)) != (notes.get("bytes"), notes.get("crc32")):
            raise Damaged(f"{location} is damaged")
        return content

    def verify(self) -> None:
        for name, notes in self._listed().items():
            self._checked(name, notes)

    def read(self, name: str) -> bytes:
        return self._checked(name, self._listed().get(name, {}))

    def state(self) -> dict[str, Any] | None:
        """None if the checkpoint is unfinished, or damaged in its manifests or state."""
        with suppress(Damaged):
            return json.loads(self.read(STATE))
        return None

    @torch.no_grad()
    def load_into(self, state: Mapping[str, Tensor]) -> None:
        """Fills this worker's slice of each tensor, however the writers had split it."""
        targets = {name: (dtensor.first_row(t) or 0, torch.atleast_1d(dtensor.local(t))) for name, t in state.items()}
        missing = {name: len(local) for name, (_, local) in targets.items()}
        for file, notes in self._listed().items():
            pieces: dict[str, Tensor] = {}
            for key, count in notes.get("rows", {}).items():
                name, _, offset = key.rpartition("@")
                if name not in targets:
                    continue
                first, local = targets[name]
                start, stop = max(first, int(offset)), min(first + len(local), int(offset) + count)
                if start < stop:
                    pieces = pieces or safetensors.torch.load(self._checked(file, notes))
                    if pieces[key].shape[1:] == local.shape[1:]:
                        local[start - first : stop - first] = pieces[key][start - int(offset) : stop - int(offset)]
                        missing[name] -= stop - start
        # A run that moves to a card without bf16 starts its loss scale afresh.
        if lacking := [name for name, count in missing.items() if count and not name.startswith("scaler/")]:
            raise InputError(f"{self.location} does not fit the model: it has no {lacking[0]} of this shape")

    def delete(self) -> None:
        # The manifest goes first, so that what a crash leaves counts as unfinished and not as damaged.
        storage.delete(storage.join(self.location, "manifest-0.json"))
        storage.delete(self.location)


def prune(folder: str, keep: int, best: int | None) -> None:
    """Keeps the latest complete checkpoints, whatever is being written after them, and the best."""
    kept, spared = 0, {best}
    for checkpoint in reversed(Checkpoint.all(folder)):
        if kept < keep and (state := checkpoint.state()):
            kept += 1
            # A resume would start here, and needs the best step as this checkpoint knows it, which may not be `best`.
            spared.add(state["progress"]["best_step"] if kept == 1 else None)
        elif kept and checkpoint.step not in spared:
            checkpoint.delete()
