"""The callbacks that every run has, in the order in which they run."""

import copy
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from raymill import storage
from raymill.callbacks.checkpointing import Checkpoints, EarlyStopping, LastCheckpoint
from raymill.callbacks.evaluation import CatchUp, Evaluate, Preview
from raymill.callbacks.final_model import FinalModel
from raymill.config import Config
from raymill.config.loading import import_class
from raymill.engine.callback import Callback
from raymill.engine.run_state import Run
from raymill.errors import InputError, blame

_LOG_SECONDS = 0.5
_UNTRACED_STEPS, _TRACED_STEPS = 5, 3


class Log(Callback):
    """Sends rows to metrics.csv and the driver. Reading a loss waits for the device, so not each step does it."""

    _logged_at = -float("inf")

    def on_step(self, run: Run) -> None:
        if run.clock > self._logged_at + _LOG_SECONDS or run.ends_epoch or run.progress.evaluated_step == run.step:
            run.publish()
            self._logged_at = run.clock


class Compile(Callback):
    """Says when `train.compile` has had no effect."""

    def on_start(self, run: Run) -> None:
        self._first_step = run.step

    def on_end(self, run: Run) -> None:
        unused = run.trainer.execution.compile and not run.trainer.speed_ups()["compiled"]
        if run.config.train.compile and unused and self._first_step < run.step:
            run.say("train.compile: this model or its batches cannot be compiled")


class Profile(Callback):
    """`train.profile`: a trace of a few early steps, which Perfetto and chrome://tracing open."""

    _profiler: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        def write(profiler: torch.profiler.profile) -> None:
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(f"{folder}/trace.json")
                storage.write_bytes(run.folder / "profile.json", Path(folder, "trace.json").read_bytes())

        if run.config.train.profile and run.is_main and run.step < run.steps:
            untraced = max(0, min(_UNTRACED_STEPS, run.steps - run.step - _TRACED_STEPS))
            with warnings.catch_warnings(action="ignore"):  # about a run too short to warm up in
                schedule = torch.profiler.schedule(wait=0, warmup=untraced, active=_TRACED_STEPS, repeat=1)
            profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
            self._profiler = run.cleanup.enter_context(profiler)

    def on_step(self, run: Run) -> None:
        if self._profiler:
            self._profiler.step()


def of_user(config: Config, given: Sequence[Callback]) -> list[Callback]:
    """Those of `train.callbacks`, and then those that were passed in."""
    if wrong := [callback for callback in given if not isinstance(callback, Callback)]:
        raise InputError(f"callbacks: {wrong[0]!r} is no instance of raymill.Callback")
    with blame("train.callbacks", TypeError):
        return [*(import_class(name, Callback)() for name in config.train.callbacks), *given]


def for_workers(callbacks: Sequence[Callback], copied: bool) -> list[Callback]:
    """Those with a hook other than `on_report`. With `copied`, it checks that they can go to other processes."""
    hooks = [name for name in vars(Callback) if name.startswith("on_") and name != "on_report"]
    chosen = [each for each in callbacks if any(getattr(type(each), n) is not getattr(Callback, n) for n in hooks)]
    with blame("callbacks: one cannot be sent to the workers; open files and connections in `on_start`", TypeError):
        return copy.deepcopy(chosen) if copied else chosen


def around(others: Sequence[Callback]) -> list[Callback]:
    """The built-in callbacks around `others`, which see a step's evaluation and run before it is logged and saved."""
    before = [evaluator := Evaluate(), EarlyStopping(), LastCheckpoint()]
    return [*before, *others, CatchUp(evaluator), Preview(), Log(), Checkpoints(), Compile(), Profile(), FinalModel()]
