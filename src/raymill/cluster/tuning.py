"""Trials on Ray Tune, in processes that are reused from one to the next."""

import logging
import os
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback

from raymill import storage
from raymill.cluster.mailbox import open_mailbox, stop_orders
from raymill.cluster.resources import SMALLEST_REQUEST, Placement
from raymill.cluster.schedulers import Asha, Pbt, Population, Rungs
from raymill.cluster.session import Session, environment, secrets_for_workers
from raymill.cluster.trainable import Result, Trial, trainable_class
from raymill.cluster.training import in_thread, post_until
from raymill.config import Config
from raymill.config.sweep import Sweep
from raymill.engine.callback import Order, Report

# Runs a trial of Tune's config, with ways to report, to learn that it must stop, and to ask its scheduler.
type Runner = Callable[[Result, Callable[[Report], None], Callable[[], bool], Callable[[Result], Order]], Result]

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # only the older output can be turned off
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
}


class Trials(Population, Protocol):
    """The driver's side of a sweep."""

    sweep: Sweep
    mode: str

    @property
    def rungs(self) -> Rungs: ...

    def next(self) -> int | None:
        """The number of a trial that is to run."""

    def died(self, number: int) -> None:
        """Its process has died as often as it may."""

    def ended(self, number: int) -> None: ...

    def hear(self, number: int, report: Report) -> None: ...


@dataclass(frozen=True)
class _Trial(Trial):
    shared: "ray.ObjectRef[tuple[Runner, dict[str, str], Any]]"  # in the object store, and not in Tune's files
    config: Result

    def __post_init__(self) -> None:
        for name in ("ray.tune", "ray.train"):  # they would tell the user of each empty checkpoint
            logging.getLogger(name).setLevel(logging.WARNING)

    def run(self, ask: Callable[[Result], Order]) -> Result:
        (runner, secrets, mailbox), number = ray.get(self.shared), self.config["number"]
        os.environ.update(secrets)

        def verdict(result: Result) -> Order:
            order = ask(result)
            return ray.get(mailbox.take_order.remote(number)) or order

        with stop_orders(mailbox) as ordered:
            return runner(self.config, lambda news: mailbox.post.remote((number, news)), ordered.is_set, verdict)


class _Searcher(tune.search.Searcher):
    """The sweep's own points, which are a function of its seed and its folder, so that it resumes without a pickle."""

    def __init__(self, trials: Trials, stopping: Callable[[], bool]) -> None:
        super().__init__(trials.sweep.metric, trials.mode)
        self._trials, self._stopping = trials, stopping
        self._live: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Any:
        if self._stopping() or (number := self._trials.next()) is None:
            # Once the search has finished, Tune keeps no process for a paused trial.
            return None if self._live and self._trials.sweep.scheduler == "pbt" else self.FINISHED
        self._live[trial_id] = number
        return self._trials.config_of(number)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error:
            self._trials.died(self._live[trial_id])
        self._trials.ended(self._live.pop(trial_id))

    def get_state(self) -> dict[str, Any]:
        return {}  # a sweep resumes from its own folder

    def save(self, checkpoint_path: str) -> None:
        pass


class _Restarts(tune.Callback):
    """A trial is marked as failed before its last start, so that it ends in order, and PBT can replace it."""

    def __init__(self, trials: Trials, most: int) -> None:
        self._trials, self._most, self._deaths = trials, most, Counter[tuple[int, int]]()

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._deaths[key := (trial.config["number"], self._trials.generation)] += 1
        if self._deaths[key] > self._most:
            self._trials.died(key[0])


class _Silent(TrialProgressCallback):
    """Takes the place of Tune's own, which prints at any verbosity."""

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        pass


class _WhenIdle(tune.Stopper, tune.Callback):
    """Running trials stop by themselves, at a checkpoint. This ends the wait for those that have no place yet."""

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self._stopping, self._busy = stopping, False

    def __reduce__(self) -> Any:
        return _WhenIdle, (bool,)  # Tune pickles its stopper, and `stopping` cannot be pickled

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._busy = any(trial.status == trial.RUNNING for trial in trials)

    def stop_all(self) -> bool:
        return self._stopping() and not self._busy


def run_trials(
    trials: Trials,
    runner: Runner,
    config: Config,
    session: Session,
    placement: Placement,
    concurrency: int,
    stopping: Callable[[], bool],
) -> None:
    """`placement` is that of each of a trial's workers."""
    sweep, scale, name = trials.sweep, config.scale, uuid.uuid4().hex
    request, is_pbt = placement.request if scale.workers == 1 else SMALLEST_REQUEST, sweep.scheduler == "pbt"
    # Every node must see the checkpoints by which Tune pauses a trial, empty as they are.
    files = storage.join(config.output, ".tune") if is_pbt else storage.join(session.bookkeeping, name)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with open_mailbox() as mailbox, environment(_TUNE_SETTINGS):
        shared, idle = ray.put((runner, secrets_for_workers(), mailbox)), _WhenIdle(stopping)
        scheduler = None
        if is_pbt:
            scheduler = Pbt(sweep, trials.mode, config.seed, trials, lambda: 0 if stopping() else concurrency)
        elif sweep.rungs:
            scheduler = Asha(sweep, trials.mode, trials.rungs, lambda n: ray.get(mailbox.order.remote(n, "prune")))
        fit = in_thread(
            lambda: tune.run(
                trainable_class(lambda values, _: _Trial(shared, values), lambda _: [request]),
                name=name,
                search_alg=_Searcher(trials, stopping),
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=None if is_pbt else concurrency,  # it would count the paused ones
                reuse_actors=True,
                max_failures=(scale.restarts + 2) * (len(sweep.rungs) + 1 if is_pbt else 1),
                raise_on_failed_trial=False,
                stop=idle,
                callbacks=[idle, _Restarts(trials, scale.restarts), _Silent()],
                storage_path=files,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
        )
        for messages in post_until(fit, mailbox, stopping):
            for message in messages:
                trials.hear(*message)
        fit.result()
    storage.delete(files)
