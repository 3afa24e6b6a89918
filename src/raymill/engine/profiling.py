"""`train.profile`: a trace that Perfetto and chrome://tracing open."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from raymill import storage

_SKIPPED_STEPS, _TRACED_STEPS = 5, 3


@contextmanager
def profiled(location: str | None, steps: int) -> Iterator[Callable[[], None]]:
    """Gives what is to be called after each step."""
    if location is None or not steps:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            storage.write_bytes(location, Path(folder, "trace.json").read_bytes())

    skipped = max(0, min(_SKIPPED_STEPS, steps - _TRACED_STEPS))
    with warnings.catch_warnings(action="ignore"):  # about a run too short to warm up in
        schedule = torch.profiler.schedule(wait=0, warmup=skipped, active=_TRACED_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
