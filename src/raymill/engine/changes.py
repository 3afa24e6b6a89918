"""`train.changes`: at each, the run saves and resumes with the new values, just as a trial of PBT does."""

import copy
import gc
from dataclasses import replace
from typing import Any

from raymill.config import Train
from raymill.engine import loop
from raymill.engine.callback import Callback
from raymill.engine.job import Host, Job
from raymill.engine.run_state import Run
from raymill.run.folder import RunFolder


class _Changed(Exception):
    pass


class _Watch(Callback):
    def __init__(self, train: Train, step: int) -> None:
        self._train, self._passed = train, len(train.changes_before(step + 1))

    def on_step(self, run: Run) -> None:
        if len(self._train.changes_before(run.step + 1)) != self._passed and run.step < run.steps and not run.pruned:
            run.save_and_wait()
            raise _Changed(run.step)

    on_start = on_step  # the latest checkpoint may have been damaged


def train(job: Job, host: Host) -> dict[str, Any] | None:
    """As `loop.train`."""
    config = job.config
    if not config.train.changes:
        return loop.train(job, host)
    state = host.world.gather(host.world.is_main and RunFolder(config.output).newest_state())[0]
    step, pins = state["progress"]["step"] if state else 0, job.pins | {"config": config.model_dump(mode="json")}
    while True:
        recipe = copy.copy(job.recipe)
        recipe.config = config.model_copy(update={"train": config.train.at(step)})
        callbacks = [*job.callbacks, _Watch(config.train, step)]
        try:
            return loop.train(replace(job, recipe=recipe, pins=pins, callbacks=callbacks), host)
        except _Changed as change:
            (step,) = change.args
        gc.collect()  # two models may not fit
