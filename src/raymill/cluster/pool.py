"""Work spread over the cluster: in tasks, or if it needs a loaded model, in a Ray Data actor pool."""

import json
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import ray.data  # now, as importing it resets the level of its log

from raymill.cluster import in_trial
from raymill.cluster.resources import Placement
from raymill.cluster.session import secrets_for_workers
from raymill.data.index import map_in_processes
from raymill.errors import InputError, RaymillError

_MOST_TASKS = 16384  # submitted at a time
_ROWS_A_CALL = 512

# Does one table's work, and returns a small value that JSON can hold, such as the number of its rows.
type Worker = Callable[[pa.Table], Any]


def map_in_tasks(calls: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    """Indexing on a cluster. A head without CPUs, or with all of them taken, does the work itself."""
    if in_trial() or ray.available_resources().get("CPU", 0) < 1:
        return map_in_processes(calls)
    return _in_order(calls)


def _in_order(calls: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    task, waiting = ray.remote(lambda call: call()), iter(calls)
    running = deque(task.remote(call) for call in islice(waiting, _MOST_TASKS))
    try:
        while running:
            running.extend(task.remote(call) for call in islice(waiting, 1))
            yield ray.get(running.popleft())
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, RaymillError | OSError) else error) from None
    finally:
        for reference in running:
            ray.cancel(reference)


class _Actor:
    """Bad input comes back as a value, as Ray would bury it in a traceback."""

    def __init__(self, make: Callable[[], Worker], tables: "list[ray.ObjectRef[pa.Table]]") -> None:
        self._make, self._tables = make, tables
        self._worker: Worker | None = None

    def __call__(self, batch: pa.Table) -> pa.Table:
        table = ray.get(self._tables[batch["number"][0].as_py()])
        try:
            self._worker = self._worker or self._make()
            return pa.table({"done": [json.dumps(self._worker(table))], "problem": [""], "bad_input": [False]})
        except (InputError, OSError) as error:
            return pa.table({"done": [""], "problem": [str(error)], "bad_input": [isinstance(error, InputError)]})


def map_in_actors(
    make: Callable[[], Worker], tables: Sequence[pa.Table], workers: int, placement: Placement
) -> Generator[Any]:
    """Gives each table to one of `workers` that `make` builds, and yields their results as they come.

    A table whose actor is lost goes to another, so doing it twice must be harmless.
    """
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    # Ray gives GPUs only to work with a fixed batch size, so the Dataset holds the tables' numbers, one to a batch.
    dataset = ray.data.from_arrow([pa.table({"number": [number]}) for number in range(len(tables))]).map_batches(
        _Actor,
        fn_constructor_args=(make, [ray.put(table) for table in tables]),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(tables))),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        runtime_env={"env_vars": {"OMP_NUM_THREADS": str(placement.threads), **secrets_for_workers()}},
    )
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    for results in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in results.to_pylist():
            if result["problem"]:
                raise (InputError if result["bad_input"] else OSError)(result["problem"])
            yield json.loads(result["done"])


def map_batches_in_pool(
    dataset: Any, worker: type, arguments: tuple[Any, ...], device: str, count: int
) -> "ray.data.Dataset":
    """Tables of rows through `count` instances of `worker`, or else through as many as there are GPUs or CPUs."""
    if not isinstance(dataset, ray.data.Dataset):
        raise InputError(f"dataset: should be a Ray Dataset, not {type(dataset).__name__}")
    has = ray.cluster_resources() if ray.is_initialized() else {}
    on_gpu = device == "cuda" or (device == "auto" and "GPU" in has)
    # An actor on each CPU would leave none for reading.
    most = max(1, int(has.get("GPU", 0) if on_gpu else has.get("CPU", 0) - 1))
    pool = ray.data.ActorPoolStrategy(min_size=count or 1, max_size=count or most)
    request: dict[str, Any] = (
        {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": 1 if has.get("CPU", 0) > pool.max_size else 0}
    )
    options: dict[str, Any] = {"batch_size": _ROWS_A_CALL, "batch_format": "pyarrow", "fn_constructor_args": arguments}
    return dataset.map_batches(worker, compute=pool, **options, **request)
