"""Runs the teacher over rows of ids, in batches of similar length, and writes their shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from raymill import storage
from raymill.errors import InputError
from raymill.prepare.distill.teacher import OnnxTeacher, Teacher, TeacherFiles, failing
from raymill.sources.teacher_vectors.dataset import STARTED
from raymill.sources.teacher_vectors.shards import MASK, TARGETS, TEACHER_IDS, is_finite

# The padded tokens that one more call of the teacher is worth, on CPU and on GPU.
_CALL_COST = {False: 8, True: 2048}


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.npz"


def like_lengths(lengths: np.ndarray, most: int, call_cost: int) -> Iterator[list[int]]:
    """Batches of at most `most` rows and `call_cost` padded tokens, longest first."""
    batch: list[int] = []
    padding = 0
    for row in np.argsort(-lengths, kind="stable").tolist():
        padding += lengths[batch[0]] - lengths[row] if batch else 0
        if len(batch) == most or padding > call_cost:
            yield batch
            batch, padding = [], 0
        batch.append(row)
    yield batch


def _padded(rows: list[np.ndarray], dtype: type | str) -> np.ndarray:
    padded = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _inputs(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    ids = _padded(rows, np.int64)
    return ids, (np.arange(ids.shape[1]) < np.array([[len(row)] for row in rows])).astype(np.int64)


@dataclass(frozen=True)
class Labelling:
    """What a process needs to make shards."""

    source: TeacherFiles
    output: str
    dtype: str
    batch_size: int


def _open_teacher(source: TeacherFiles, device: str, threads: int) -> Teacher:
    weights, _ = source.files()
    if weights.suffix.lower() != ".onnx":
        from raymill.prepare.distill.hub_teacher import TransformersTeacher

        return TransformersTeacher(source, device)
    if source.layer is not None:
        raise InputError(f"--layer: {weights} is an ONNX file, whose output is fixed")
    return OnnxTeacher(weights, device, threads)


class Labeller:
    """Takes tables of `sample`, `shard` and `ids`. Several threads may call it."""

    def __init__(self, work: Labelling, device: str, threads: int) -> None:
        if not storage.exists(storage.join(work.output, STARTED)):
            raise InputError(f"--output: a worker cannot see {work.output}; choose a shared folder or a URI")
        self._work, self._teacher = work, _open_teacher(work.source, device, threads)
        self._lanes = ThreadPoolExecutor(self._teacher.lanes, "raymill-teacher")

    def close(self) -> None:
        self._lanes.shutdown(cancel_futures=True)

    def _label(self, rows: list[np.ndarray], samples: np.ndarray, batch: list[int]) -> np.ndarray:
        ids, mask = _inputs([rows[row] for row in batch])
        name, size = self._teacher.name, f"{ids.shape[0]} (--batch-size) by {ids.shape[1]} (--max-tokens)"
        with failing(name, f"fails on a batch of {size} tokens"), np.errstate(over="ignore"):
            vectors = self._teacher.vectors(ids, mask)
            stored = vectors.astype(self._work.dtype)
        for slot, row in enumerate(batch):
            if not is_finite(stored[slot, : len(rows[row])]):
                fits = is_finite(vectors[slot, : len(rows[row])])
                problem = "values too large for float16; use --teacher-dtype float32" if fits else "NaN or infinity"
                raise InputError(f"--teacher: for sample {samples[row]}, {name} returns {problem}")
        return stored

    def __call__(self, table: pa.Table) -> int:
        rows, shards = list(table["ids"].to_numpy()), table["shard"].to_numpy()
        lengths, teacher = np.array([len(row) for row in rows]), self._teacher
        batches = list(
            like_lengths(lengths, self._work.batch_size if teacher.batched else 1, _CALL_COST[teacher.on_gpu])
        )
        results = self._lanes.map(partial(self._label, rows, table["sample"].to_numpy()), batches)
        vectors = {
            row: found[: lengths[row]]
            for batch, result in zip(batches, results, strict=True)
            for row, found in zip(batch, result, strict=True)
        }
        for shard in np.unique(shards).tolist():
            members = np.flatnonzero(shards == shard).tolist()
            ids, mask = _inputs([rows[row] for row in members])
            arrays = {
                TEACHER_IDS: ids,
                MASK: mask,
                TARGETS: _padded([vectors[row] for row in members], self._work.dtype),
            }
            with storage.open_output(storage.join(self._work.output, shard_name(shard))) as file:
                np.savez(file, allow_pickle=False, **arrays)
        return len(rows)
