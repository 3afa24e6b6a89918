"""Runs the teacher over texts, in batches of similar length, and writes their shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from raymill import storage
from raymill.errors import InputError
from raymill.prepare.distill.teacher import OnnxTeacher, Teacher, TeacherFiles, failing
from raymill.prepare.framework import refuse_unless_shared
from raymill.sources.teacher_vectors.dataset import STARTED
from raymill.sources.teacher_vectors.shards import MASK, TARGETS, TEACHER_IDS, is_finite

# One more call of the teacher takes as long as this many tokens of padding: on a CPU (False) and on a GPU (True).
_CALL_COST = {False: 8, True: 2048}


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.npz"


def like_lengths(lengths: np.ndarray, most: int, call_cost: int) -> Iterator[list[int]]:
    """Batches of at most `most` texts and `call_cost` padded tokens, longest first."""
    batch: list[int] = []
    padding = 0
    for text in np.argsort(-lengths, kind="stable").tolist():
        padding += lengths[batch[0]] - lengths[text] if batch else 0
        if len(batch) == most or padding > call_cost:
            yield batch
            batch, padding = [], 0
        batch.append(text)
    yield batch


def _padded(texts: list[np.ndarray], dtype: type | str) -> np.ndarray:
    padded = np.zeros((len(texts), max(map(len, texts)), *texts[0].shape[1:]), dtype)
    for target, text in zip(padded, texts, strict=True):
        target[: len(text)] = text
    return padded


def _inputs(texts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    ids = _padded(texts, np.int64)
    return ids, (np.arange(ids.shape[1]) < np.array([[len(text)] for text in texts])).astype(np.int64)


def _open_teacher(source: TeacherFiles, device: str, threads: int) -> Teacher:
    weights, _ = source.files()
    if not source.is_onnx():
        from raymill.prepare.distill.hub_teacher import TransformersTeacher

        return TransformersTeacher(source, device)
    if source.layer is not None:
        raise InputError(f"--layer: {weights} is an ONNX file, whose output is fixed")
    return OnnxTeacher(weights, device, threads)


class Labeller:
    """Takes tables of `sample`, `shard` and `ids`. Several threads may call it."""

    def __init__(
        self, source: TeacherFiles, output: str, dtype: str, batch_size: int, device: str, threads: int
    ) -> None:
        refuse_unless_shared(output, STARTED)
        self._output, self._dtype, self._teacher = output, dtype, _open_teacher(source, device, threads)
        self._batch_size = batch_size if self._teacher.batched else 1
        self._threads = ThreadPoolExecutor(self._teacher.threads, "raymill-teacher")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _label(self, texts: list[np.ndarray], samples: np.ndarray, batch: list[int]) -> np.ndarray:
        ids, mask = _inputs([texts[text] for text in batch])
        name, size = self._teacher.name, f"{ids.shape[0]} (--batch-size) by {ids.shape[1]} (--max-tokens)"
        with failing(f"--teacher: {name} fails on a batch of {size} tokens"), np.errstate(over="ignore"):
            vectors = self._teacher.vectors(ids, mask)
            stored = vectors.astype(self._dtype)
        for slot, text in enumerate(batch):
            if not is_finite(stored[slot, : len(texts[text])]):
                fits = is_finite(vectors[slot, : len(texts[text])])
                problem = "values too large for float16; use --teacher-dtype float32" if fits else "NaN or infinity"
                raise InputError(f"--teacher: for sample {samples[text]}, {name} returns {problem}")
        return stored

    def __call__(self, table: pa.Table) -> int:
        texts, shards = list(table["ids"].to_numpy()), table["shard"].to_numpy()
        lengths = np.array([len(text) for text in texts])
        batches = list(like_lengths(lengths, self._batch_size, _CALL_COST[self._teacher.on_gpu]))
        results = self._threads.map(partial(self._label, texts, table["sample"].to_numpy()), batches)
        vectors = {
            text: found[: lengths[text]]
            for batch, result in zip(batches, results, strict=True)
            for text, found in zip(batch, result, strict=True)
        }
        for shard in np.unique(shards).tolist():
            members = np.flatnonzero(shards == shard).tolist()
            ids, mask = _inputs([texts[text] for text in members])
            arrays = {TEACHER_IDS: ids, MASK: mask, TARGETS: _padded([vectors[text] for text in members], self._dtype)}
            with storage.open_output(storage.join(self._output, shard_name(shard))) as file:
                np.savez(file, allow_pickle=False, **arrays)
        return len(texts)
