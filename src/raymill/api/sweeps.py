"""`raymill sweep`: check the space, hand the trials to Ray Tune, and keep the best."""

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from raymill import storage
from raymill.api.indexing import check_source_of, describe, index_for_trials, mapper_for
from raymill.api.signals import stop_requests
from raymill.api.sweep_requests import Request, check_same_sweep, first_that_works, read_sweep
from raymill.api.training import recording_failure
from raymill.callbacks import defaults, trackers
from raymill.callbacks.tune import AtRungs, missing_metric
from raymill.config.loading import ConfigSource, to_yaml
from raymill.data.fingerprints import Mapper
from raymill.data.index import version_of
from raymill.engine.callback import Callback, Report
from raymill.errors import InputError, Interrupted, RaymillError, blame
from raymill.reporting.page import write_report
from raymill.run import lock
from raymill.run.folder import FINISHED, RunFolder
from raymill.sweeps.board import Board
from raymill.sweeps.folder import SweepFolder, Trial
from raymill.sweeps.population import Generations
from raymill.sweeps.space import Point, Space


class _Driver:
    """Gives Ray Tune its trials, and records how they end."""

    def __init__(self, request: Request, space: Space, folder: SweepFolder, board: Board, mapper: Mapper) -> None:
        self._request, self._space, self._folder, self._board, self._mapper = request, space, folder, board, mapper
        self.sweep, self.mode, self.rungs = request.sweep, folder.mode, folder
        self._version = version_of(folder.root.read_summary().get("first_fingerprint"))
        self._fingerprints: dict[str, str] = {}
        self._generations = Generations(folder, self.sweep) if self.sweep.scheduler == "pbt" else None
        # Failed trials run again, as the user may have removed the cause. Under PBT all run up to the next rung.
        self._unfinished = [t for t in folder.trials if self._rung or not t.ended or t.status == "failed"]
        self._said: set[str] = set()
        self.fatal: RaymillError | None = None  # an error that every trial would meet

    @property
    def generation(self) -> int:
        return self._generations.current if self._generations else 1

    @property
    def _rung(self) -> float | None:
        return self._generations.rung if self._generations else None

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished) or len(self._folder.trials) < self._space.trials

    def index(self, point: Point) -> str:
        """The fingerprint of a point's data."""
        recipe = self._request.at(point)
        key = repr((recipe.config.data, getattr(recipe.config.model, "name", None), recipe.config.model.init_from))
        if key not in self._fingerprints:
            job, indexer = index_for_trials(recipe, self._folder.root, self._mapper, self._version)
            if not job.corpus.val:
                raise InputError("a sweep needs validation data: set data.val_path or data.val_fraction")
            check_source_of(job, "sweep.metric", self.sweep.metric)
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

    def next(self) -> int | None:
        while trial := self._take():
            try:
                self._request.at(trial.point, trial.folder.location)
                self.index(trial.point)
            except InputError as error:
                if self._generations:  # a population cannot go on without it
                    self.fatal = InputError(f"trial {trial.number}: {error}")
                trial.folder.write_summary({"status": "failed", "error": str(error), "bad_input": True})
                self.ended(trial.number)
                continue
            if not trial.ended or trial.status == "failed":
                trial.summary = trial.folder.write_summary({"status": "waiting"})
            return trial.number
        return None

    def config_of(self, number: int) -> dict[str, Any]:
        from raymill.api.trials import SweepTrial

        trial, sweep = self._folder.trials[number - 1], self.sweep
        shares = tuple(filter(None, [self._rung]) if self._generations else sweep.rungs)
        rungs = AtRungs(shares, sweep.metric, pauses=bool(self._rung))
        work = SweepTrial(self._request.at(trial.point, trial.folder.location), self.index(trial.point), rungs)
        return {"number": number, "trial": work} | {key: trial.point[key] for key in sweep.mutable}

    def evolve(self, values: dict[int, float | None], copies: dict[int, tuple[int, dict[str, Any]]]) -> None:
        assert self._generations
        for trial in self._folder.trials:
            self._read(trial)
        if self.fatal:
            return
        self._generations.end(values, copies)
        self._folder.write_table()
        self._board.evolved(self.generation - 1, values, {number: parent for number, (parent, _) in copies.items()})

    def hear(self, number: int, report: Report) -> None:
        if not (self.generation > 1 and any(notice.startswith("resuming from") for notice in report.notices)):
            self._board.progress(number, report)

    def died(self, number: int) -> None:
        trial = self._folder.trials[number - 1]
        if not self._read(trial).ended:
            error = "its process died; if it ran out of memory, lower sweep.concurrency or train.micro_batch_size"
            trial.folder.write_summary({"status": "failed", "error": error})

    def _read(self, trial: Trial) -> Trial:
        trial.summary = trial.folder.read_summary()
        if trial.summary.get("error", "").startswith("sweep.metric"):
            self.fatal = InputError(trial.summary["error"])
        elif trial.complete and trial.metric not in trial.summary:
            self.fatal = missing_metric(trial.metric, trial.summary)
        return trial

    def ended(self, number: int) -> None:
        best, trial = self._folder.best, self._read(self._folder.trials[number - 1])
        if self._rung and trial.ended:  # Tune has given it up, and the others would wait for it for ever
            self.fatal = self.fatal or RaymillError(f"trial {number}: {trial.summary.get('error')}")
        if not self._rung:
            self._folder.drop_checkpoints([trial, best])
        self._folder.write_table()
        self._board.ended(trial)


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
    from raymill.api.trials import Context, run_trial
    from raymill.cluster import resources, session, tuning

    settings, scale = request.sweep, request.recipe.config.scale
    with session.connect(scale.workers) as ray, stop_requests() as asked:
        deadline = time.monotonic() + (settings.time_budget or float("inf"))
        placement, concurrency = resources.share(scale, ray, settings.gpus, min(settings.concurrency or trials, trials))
        runner = partial(run_trial, Context(ray, callbacks, placement))
        board.say(f"{trials:,} trials, {concurrency} at a time, each on {scale.workers} × {placement}")

        def stopping() -> bool:
            return asked.is_set() or time.monotonic() > deadline or driver.fatal is not None

        tuning.run_trials(driver, runner, request.recipe.config, ray, placement, concurrency, stopping)
        if driver.fatal:
            raise driver.fatal
        return asked.is_set(), time.monotonic() > deadline


def sweep(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    datasets: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Runs, or resumes, the sweep that a config file or mapping describes. Returns its summary."""
    request, space = read_sweep(config, overrides, datasets)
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
        request.datasets.store(base, board.say)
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
