"""Trials on Ray Tune, in processes that are reused from one to the next."""

import logging
import os
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback

from raymill.cluster.mailbox import open_mailbox
from raymill.cluster.resources import Placement
from raymill.cluster.session import Session, environment, secrets_for_workers
from raymill.cluster.training import in_thread, post_until
from raymill.config import Scale

# Tune wants some resource for each trial, and one that only drives its workers must take nothing that they need.
_SMALLEST_REQUEST = {"memory": 1 << 20}
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # only the older output can be turned off
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
}


class Trials(Protocol):
    """The driver's side of a sweep."""

    def next(self) -> tuple[int, Callable[[Any], None]] | None:
        """A trial's number, and what runs it when it is given the mailbox."""

    def ended(self, number: int, crashed: bool) -> None: ...

    def hear(self, message: Any) -> None: ...


class _Searcher(tune.search.Searcher):
    def __init__(self, trials: Trials, stopping: Callable[[], bool]) -> None:
        super().__init__("unused", "min")
        self._trials, self._stopping = trials, stopping
        self._numbers: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Any:
        if self._stopping() or (trial := self._trials.next()) is None:
            return self.FINISHED
        self._numbers[trial_id] = trial[0]
        return {"run": trial[1]}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._trials.ended(self._numbers[trial_id], error)

    def get_state(self) -> dict[str, Any]:
        return {}  # a sweep resumes from its own folder

    def save(self, checkpoint_path: str) -> None:
        pass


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
    trials: Trials, session: Session, placement: Placement, scale: Scale, concurrency: int, stopping: Callable[[], bool]
) -> None:
    """`placement` is that of each of a trial's workers."""
    request = placement.request if scale.workers == 1 else _SMALLEST_REQUEST
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with open_mailbox() as mailbox, environment(_TUNE_SETTINGS):

        def trial(config: dict[str, Any], mailbox: Any, secrets: dict[str, str]) -> None:
            os.environ.update(secrets)
            config["run"](mailbox)

        # Parameters go through the object store, and not into Tune's files.
        trainable = tune.with_parameters(trial, mailbox=mailbox, secrets=secrets_for_workers())
        idle = _WhenIdle(stopping)
        fit = in_thread(
            lambda: tune.run(
                tune.with_resources(trainable, request),
                name=uuid.uuid4().hex,
                search_alg=_Searcher(trials, stopping),
                num_samples=-1,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                max_failures=scale.restarts,
                raise_on_failed_trial=False,
                stop=idle,
                callbacks=[idle, _Silent()],
                storage_path=session.bookkeeping,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
        )
        for messages in post_until(fit, mailbox, stopping):
            for message in messages:
                trials.hear(message)
        fit.result()
