"""One worker's steps as an ordered Ray Data stream."""

import json
import logging
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import safetensors.numpy

from raymill.cluster.datasets import from_calls
from raymill.data.loading import Loaded, Loader, Step, Stream, chunks
from raymill.errors import InputError

# Ray Data plans all of a Dataset's tasks before it runs one.
_CHUNKS_PER_DATASET = 4096
_READERS = 2
_BUFFERED_BYTES = 32 << 20


def _encode(loaded: Loaded) -> tuple[str, bytes]:
    if isinstance(loaded, InputError):
        return json.dumps(str(loaded)), b""
    batches = enumerate(loaded.micro_batches)
    arrays = {f"{at}/{name}": np.asarray(array, order="C") for at, batch in batches for name, array in batch.items()}
    facts = [loaded.number, len(loaded.micro_batches), loaded.real, loaded.examples, loaded.tokens]
    return json.dumps(facts), safetensors.numpy.save(arrays)


def _decode(header: str, content: bytes) -> Loaded:
    facts = json.loads(header)
    if isinstance(facts, str):
        return InputError(facts)
    step = Step(facts[0], [{} for _ in range(facts[1])], *facts[2:])
    for key, array in safetensors.numpy.load(content).items():
        at, _, name = key.partition("/")
        step.micro_batches[int(at)][name] = array
    return step


@lru_cache(4)
def _fetch(loader: "ray.ObjectRef[Loader]") -> Loader:
    """Kept, so that a reading process builds each of the plan's windows once."""
    return ray.get(loader)


def _read(loader: "ray.ObjectRef[Loader]", steps: range) -> Iterator[pa.Table]:
    headers, contents = zip(*map(_encode, _fetch(loader).load(steps)), strict=True)
    yield pa.table({"header": headers, "content": pa.array(contents, pa.large_binary())})


def _tables(loader: Loader, parts: list[range]) -> Iterator[pa.Table]:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    shared, here = ray.put(loader), {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_BUFFERED_BYTES
    )
    for at in range(0, len(parts), _CHUNKS_PER_DATASET):
        reads = [partial(_read, shared, part) for part in parts[at : at + _CHUNKS_PER_DATASET]]
        dataset = from_calls(reads, num_cpus=0, concurrency=_READERS, label_selector=here)
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


def _pump(tables: Iterator[pa.Table], ready: "queue.Queue[Any]", closed: threading.Event) -> None:
    def offer(item: object) -> None:
        while not closed.is_set():
            with suppress(queue.Full):
                return ready.put(item, timeout=0.2)
        return None

    try:
        for table in tables:
            offer([_decode(row["header"], row["content"]) for row in table.to_pylist()])
            if closed.is_set():
                return
        offer(None)
    except Exception as error:
        offer(error)


def stream(loader: Loader, steps: range) -> Stream:
    """The steps in order. The first is read here, which says how many make a task."""
    (first,) = loader.load(steps[:1])
    if isinstance(first, InputError):
        yield first
        return
    ready: queue.Queue[Any] = queue.Queue(1)
    closed = threading.Event()
    tables = _tables(loader, list(chunks(steps[1:], loader.chunk_steps(first))))
    threading.Thread(target=_pump, args=(tables, ready, closed), name="raymill-stream", daemon=True).start()
    try:
        yield first
        while (loaded := ready.get()) is not None:
            if isinstance(loaded, Exception):
                raise loaded
            yield from loaded
    finally:
        closed.set()
