"""`raymill sweep`: check the space, hand the trials to Ray Tune, and keep the best."""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from raymill import storage
from raymill.api.loading import with_start
from raymill.api.signals import stop_requests
from raymill.api.sweep_requests import Request, check_same_sweep, first_that_works, read_sweep
from raymill.api.training import describe, index, mapper_for, recording_failure
from raymill.callbacks import defaults, trackers
from raymill.callbacks.pruning import Rungs, missing_metric
from raymill.config.loading import ConfigSource, to_yaml
from raymill.data.fingerprints import Mapper
from raymill.data.index import version_of
from raymill.engine.callback import Callback
from raymill.errors import InputError, Interrupted, RaymillError, blame
from raymill.reporting.page import write_report
from raymill.run import lock
from raymill.run.folder import FINISHED, RunFolder
from raymill.sweeps.board import Board
from raymill.sweeps.folder import SweepFolder, Trial
from raymill.sweeps.space import Point, Space

if TYPE_CHECKING:
    from raymill.api.trials import TrialContext


class _Driver:
    """Gives Ray Tune its trials, and records how they end."""

    def __init__(self, request: Request, space: Space, folder: SweepFolder, board: Board, mapper: Mapper) -> None:
        self._request, self._space, self._folder, self._board, self._mapper = request, space, folder, board, mapper
        self._version = version_of(folder.root.read_summary().get("first_fingerprint"))
        self._fingerprints: dict[str, str] = {}
        # Failed trials run again, as the user may have removed the cause.
        self._unfinished = [trial for trial in folder.trials if not trial.ended or trial.status == "failed"]
        self._said: set[str] = set()
        self.context: TrialContext | None = None
        self.fatal: InputError | None = None  # an error that every trial would meet

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished) or len(self._folder.trials) < self._space.trials

    def index(self, point: Point) -> str:
        """Fills the shared cache, so that trials which start together do not each do it."""
        recipe = self._request.at(point)
        key = repr((recipe.config.data, getattr(recipe.config.model, "name", None), recipe.config.model.init_from))
        if key not in self._fingerprints:
            try:
                job, indexer = index(
                    with_start(recipe, self._folder.root), recipe.config.data.cache, self._mapper, self._version
                )
            finally:
                self._folder.root.forget_start()
            if not job.corpus.val:
                raise InputError("a sweep needs validation data: set data.val_path or data.val_fraction")
            for notice in (*indexer.all_notices(), describe(job).rpartition(";")[0]):
                if notice not in self._said:
                    self._said.add(notice)
                    self._board.say(notice)
            self._fingerprints[key] = job.fingerprint
        return self._fingerprints[key]

    def _take(self) -> Trial | None:
        if self._unfinished:
            return self._unfinished.pop(0)
        point = self._space.point(self._folder.trials) if self.has_work else None
        return None if point is None else self._folder.add(point)

    def next(self) -> tuple[int, Callable[[Any], None]] | None:
        from raymill.api.trials import run_trial

        assert self.context
        sweep, folder = self._request.sweep, self._folder
        while trial := self._take():
            try:
                recipe = self._request.at(trial.point, trial.folder.location)
                fingerprint = self.index(trial.point)
            except InputError as error:
                trial.folder.write_summary({"status": "failed", "error": str(error), "bad_input": True})
                self.ended(trial.number, False)
                continue
            trial.summary = trial.folder.write_summary({"status": "waiting"})
            name = storage.name(trial.folder.location)
            rungs = Rungs(folder.root / "rungs", name, tuple(sweep.rungs), sweep.keep, sweep.metric, folder.mode)
            return trial.number, partial(run_trial, trial.number, recipe, fingerprint, rungs, self.context)
        return None

    def ended(self, number: int, crashed: bool) -> None:
        trial, best = self._folder.trials[number - 1], self._folder.best
        trial.summary = trial.folder.read_summary()
        if crashed and not trial.ended:
            error = "its process died; if it ran out of memory, lower sweep.concurrency or train.micro_batch_size"
            trial.summary = trial.folder.write_summary({"status": "failed", "error": error})
        if trial.summary.get("error", "").startswith("sweep.metric"):
            self.fatal = InputError(trial.summary["error"])
        elif trial.complete and trial.metric not in trial.summary:
            self.fatal = missing_metric(trial.metric, trial.summary)
        for other in (trial, best):
            self._folder.drop_checkpoints(other)
        self._folder.write_table()
        self._board.ended(trial)

    def hear(self, message: Any) -> None:
        self._board.progress(*message)


def _conclude(
    folder: SweepFolder, facts: Mapping[str, Any], planned: int, stopped: bool, timed_out: bool
) -> dict[str, Any]:
    open_ended = len(folder.trials) < planned or not all(trial.ended for trial in folder.trials)
    status = "interrupted" if open_ended and stopped else "out_of_time" if open_ended and timed_out else "finished"
    summary = folder.write_results(
        {**facts, "status": "failed" if status == "finished" and not folder.best else status}
    )
    write_report(folder.root)
    if status == "interrupted" or (status == "out_of_time" and not folder.best):
        cause = "stopped" if stopped else "sweep.time_budget ran out before any trial had finished"
        raise Interrupted(f"{cause}; the same command goes on from there")
    if not folder.best:
        first = next((trial.summary for trial in folder.trials if "error" in trial.summary), {})
        kind = InputError if first.get("bad_input") else RaymillError
        raise kind(f"no trial gave a {folder.metric}: {first.get('error', 'see trials.csv')}")
    return summary


def _open(request: Request, mode: str) -> SweepFolder:
    folder = SweepFolder(request.recipe.config.output, request.sweep.metric, mode)
    folder.check_whole()
    if any(trial.status in (*FINISHED, "diverged") or trial.folder.newest_state() for trial in folder.trials):
        check_same_sweep(request, folder.root)
    else:  # nothing was learnt, so the sweep may begin again with any config
        folder.root.write_summary({"sweep": True, "status": "waiting"})
        for name in ("trials", "rungs"):
            storage.delete(folder.root / name)
        folder.trials.clear()
    return folder


def _run(
    request: Request, driver: _Driver, board: Board, trials: int, callbacks: Sequence[Callback]
) -> tuple[bool, bool]:
    """Whether the user stopped the sweep, and whether its time ran out."""
    if not driver.has_work:
        return False, False
    from raymill.api.trials import TrialContext
    from raymill.cluster import resources, session, tuning

    settings, scale = request.sweep, request.recipe.config.scale
    with session.connect(scale.workers) as ray, stop_requests() as asked:
        deadline = time.monotonic() + (settings.time_budget or float("inf"))
        placement, concurrency = resources.share(scale, ray, settings.gpus, min(settings.concurrency or trials, trials))
        driver.context = TrialContext(ray, placement, os.getcwd(), callbacks)
        board.say(f"{trials:,} trials, {concurrency} at a time, each on {scale.workers} × {placement}")

        def stopping() -> bool:
            return asked.is_set() or time.monotonic() > deadline or driver.fatal is not None

        tuning.run_trials(driver, ray, placement, scale, concurrency, stopping)
        if driver.fatal:
            raise driver.fatal
        return asked.is_set(), time.monotonic() > deadline


def sweep(config: ConfigSource, overrides: Sequence[str] = (), *, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Runs, or resumes, the sweep that a config file or mapping describes. Returns its summary."""
    request, space = read_sweep(config, overrides)
    base, root = request.recipe.config, RunFolder(request.recipe.config.output)
    trackers.check_installed(base)
    defaults.of_user(base, callbacks)
    with blame("callbacks: one cannot be copied for each trial", TypeError):
        copy.deepcopy(callbacks)
    root.check_free_or_run(sweep=True)
    with ExitStack() as stack:
        mapper = mapper_for(base, stack)
        stack.enter_context(lock.own(root.location))
        folder, earlier = _open(request, space.mode), root.read_summary()
        board = stack.enter_context(closing(Board(folder, space.trials)))
        driver = _Driver(request, space, folder, board, mapper)
        fingerprint = first_that_works(partial(driver.index, point) for point in space.draws(0))
        root.check_same_data(earlier.get("first_fingerprint", fingerprint), fingerprint)
        facts = {"sweep": True, "metric": request.sweep.metric, "mode": space.mode, "first_fingerprint": fingerprint}
        section = request.sweep.model_dump(mode="json", exclude_none=True)
        storage.write_bytes(root.config, to_yaml(base.model_dump(mode="json") | {"sweep": section}).encode())
        root.write_summary(earlier | facts | {"status": "running"})
        with recording_failure(root):
            stopped, timed_out = _run(request, driver, board, space.trials, callbacks)
        return _conclude(folder, facts, space.trials, stopped, timed_out)
