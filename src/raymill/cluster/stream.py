"""One worker's steps as an ordered Ray Data stream."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raymill.cluster import resources
from raymill.cluster.datasets import from_calls
from raymill.data.loading import Chunk, Loader, Step, Stream, prefetch
from raymill.errors import InputError

# Ray Data plans all of a Dataset's tasks before it runs one.
_CHUNKS_PER_DATASET = 4096
_READERS = 2
_NODE = "ray.io/node-id"
_BUFFERED_BYTES = 64 << 20
_ALIGNMENT = 16


def _encode(chunk: Chunk) -> pa.Table:
    """One row: all arrays in one buffer, which the worker then reads in the object store without a copy."""
    pieces, size = [np.zeros(0, np.uint8)], 0

    def place(array: np.ndarray) -> tuple[int, str, tuple[int, ...]]:
        nonlocal size
        pieces.extend([np.zeros(-size % _ALIGNMENT, np.uint8), np.ravel(array).view(np.uint8)])
        size += len(pieces[-2]) + array.nbytes
        return size - array.nbytes, array.dtype.str, array.shape

    def describe(step: Step) -> dict[str, Any]:
        batches = [{name: place(array) for name, array in batch.items()} for batch in step.micro_batches]
        return vars(step) | {"micro_batches": batches}

    header = json.dumps([describe(loaded) if isinstance(loaded, Step) else str(loaded) for loaded in chunk])
    return pa.table({"header": [header], "content": pa.LargeListArray.from_arrays([0, size], np.concatenate(pieces))})


def _decode(table: pa.Table) -> Chunk:
    content = table["content"][0].values.to_numpy()

    def step(fields: dict[str, Any]) -> Step:
        batches = [
            {name: np.ndarray(shape, dtype, content, offset) for name, (offset, dtype, shape) in batch.items()}
            for batch in fields["micro_batches"]
        ]
        return replace(Step(**fields), micro_batches=batches)

    return [
        InputError(item) if isinstance(item, str) else step(item) for item in json.loads(table["header"][0].as_py())
    ]


@lru_cache(4)
def _fetch(loader: "ray.ObjectRef[Loader]") -> Loader:
    """Kept, so that a reading process builds each of the plan's windows once."""
    return ray.get(loader)


def _read(loader: "ray.ObjectRef[Loader]", steps: range) -> Iterator[pa.Table]:
    yield _encode(_fetch(loader).load(steps))


def _readers(training: Sequence[str]) -> tuple[dict[str, Any], int]:
    """Where this worker's steps are read, and by how many tasks: on its share of the CPU nodes, or else beside it."""
    here = {"label_selector": {_NODE: ray.get_runtime_context().get_node_id()}}
    if not (cpus := resources.reader_nodes(training)):
        return here, _READERS
    there = {"label_selector": {_NODE: f"in({','.join(cpus)})"}, "fallback_strategy": [here]}  # if all are lost
    return there, max(_READERS, int(sum(cpus.values())) // len(training))


def _read_with_ray(training: Sequence[str], loader: Loader, parts: list[range]) -> Iterator[Chunk]:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    shared = ray.put(loader)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_BUFFERED_BYTES
    )
    for at in range(0, len(parts), _CHUNKS_PER_DATASET):
        some, (where, readers) = parts[at : at + _CHUNKS_PER_DATASET], _readers(training)
        reads = [partial(_read, shared, part) for part in some]
        dataset = from_calls(reads, num_cpus=0, concurrency=min(readers, len(reads)), **where)
        tables = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        for part, chunk in zip(some, map(_decode, tables), strict=True):
            # The reader's node may lack a file that the worker's has.
            yield loader.load(part) if isinstance(chunk[-1], InputError) else chunk


def stream(training: Sequence[str], loader: Loader, steps: range) -> Stream:
    """The steps in order. `training` has each worker's node.

    Closing it does not wait for Ray Data, which may be stuck after a node was lost.
    """
    loader = replace(loader, nodes=len(resources.reader_nodes(training) or set(training)))
    return prefetch(loader, steps, partial(_read_with_ray, training), wait=False)
