"""One trial, of a sweep or of a user's Tuner, in a process of Ray Tune's that may have run others before it."""

import copy
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from raymill import process, storage
from raymill.api.indexing import index_for_trials
from raymill.api.sweep_requests import Template
from raymill.api.training import prepare_run
from raymill.callbacks import defaults, trackers
from raymill.callbacks.tune import AtEvaluations, AtRungs
from raymill.cluster import resources, training
from raymill.cluster.reports import final_metrics
from raymill.cluster.resources import Placement
from raymill.cluster.session import Session
from raymill.cluster.trainable import Result, Trial, trainable_class
from raymill.config.loading import ConfigSource, flatten, read_values
from raymill.config.schema import CHANGEABLE
from raymill.data.index import map_in_processes, version_of
from raymill.engine import changes, hardware
from raymill.engine.callback import Callback, Order, Report, broadcast
from raymill.engine.distributed import World
from raymill.engine.job import Host, Job
from raymill.engine.recipe import Recipe
from raymill.errors import InputError, Interrupted, RaymillError, blame, notify, status_of
from raymill.run import lock, snapshots
from raymill.run.folder import FINISHED, RunFolder

type Ask = Callable[[Result], Order]


@dataclass(frozen=True)
class Context:
    session: Session
    callbacks: Sequence[Callback]
    placement: Placement | None = None  # of each worker; by default what Tune has given the trial
    working_folder: str = field(default_factory=os.getcwd)  # the user's, against which trackers resolve their paths

    def enter(self) -> None:
        process.claim()
        with suppress(OSError):  # another node need not have it
            os.chdir(self.working_folder)

    def train(
        self, job: Job, pause: Callback, tell: Callable[[Report], None], stopping: Callable[[], bool], ask: Ask
    ) -> Result:
        """The last row of metrics.csv, and the summary. `pause` is the callback that asks the scheduler."""
        scale, row, left = job.config.scale, dict[str, float](), False
        own = defaults.of_user(job.config, copy.deepcopy(self.callbacks))
        job = replace(job, callbacks=defaults.around([*defaults.for_workers(own, copied=scale.workers > 1), pause]))

        def report(news: Report) -> None:
            nonlocal row
            row = news.latest_row(row)
            tell(news)
            broadcast([tracking, *own], news)

        def ask_with_row(result: Result) -> Order:
            nonlocal left
            left = (order := ask(row | result)) == "leave"
            return order

        with trackers.Trackers(job.config, lambda notice: report(Report(notices=[notice]))) as tracking:
            if scale.workers > 1:
                placement = self.placement or resources.place(scale, self.session)
                driver = training.Driver(job, self.session, placement, report, lambda: left or stopping(), ask_with_row)
                summary = driver.train()
            else:
                placement = self.placement or resources.held()
                torch.set_num_threads(placement.threads)
                hardware.start_afresh(device := hardware.local_device(placement.device), placement.gpus)
                summary = (
                    changes.train(job, Host(World(device), report, stopping, engine="ray", ask=ask_with_row)) or {}
                )
        return row | summary


def _continuing(recipe: Recipe[Any, Any]) -> Recipe[Any, Any]:
    """A trial that has inherited a checkpoint is the run that wrote it, with its own values from that step on."""
    config, state = recipe.config, RunFolder(recipe.config.output).newest_state()
    if not state or config.train.changes:
        return recipe
    step, stored = state["progress"]["step"], state["config"]["train"]
    first = dict(config.train) | {name: stored[name] for name in (*CHANGEABLE, "changes") if name in stored}
    train = config.train.model_validate(first)
    own, before, now = (each.model_dump(mode="json") for each in (config.train, train.at(step - 1), train.at(step)))
    if any(own[name] != now[name] for name in CHANGEABLE):
        change = {"step": step} | {name: own[name] for name in CHANGEABLE if own[name] != before[name]}
        train = train.model_copy(update={"changes": [*train.changes_before(step), change]})
    return type(recipe)(config.model_copy(update={"train": train}))


@dataclass(frozen=True, repr=False)
class SweepTrial:
    recipe: Recipe[Any, Any]
    fingerprint: str  # of its data, as the driver found it
    rungs: AtRungs


def run_trial(
    context: Context, config: Result, report: Callable[[Report], None], stopping: Callable[[], bool], ask: Ask
) -> Result:
    """A sweep's trial, or one generation of it. The outcome goes to its summary.

    If this raises, Tune calls it again in a new process.
    """
    trial: SweepTrial = config["trial"]
    folder, rungs, at_rung = RunFolder(trial.recipe.config.output), trial.rungs, dict[str, Any]()

    def pause(result: Result) -> Order:
        at_rung.update(result)
        return "leave"

    context.enter()
    try:
        if folder.read_summary().get("status") not in (*FINISHED, "failed", "diverged"):
            with lock.own(folder.location) as owner:
                recipe, version = _continuing(trial.recipe), version_of(trial.fingerprint)
                job = prepare_run(recipe, owner, lambda _: None, map_in_processes, version=version)
                assert isinstance(job, Job)
                sweep = RunFolder(storage.parent(storage.parent(folder.location)))
                sweep.check_same_data(trial.fingerprint, job.fingerprint)
                context.train(job, rungs, report, stopping, pause if rungs.pauses else ask)
    except RaymillError as error:
        facts = {"status": status_of(error), "error": str(error), "bad_input": isinstance(error, InputError)}
        folder.write_summary({"status": "waiting", "steps": at_rung.get("step")} if at_rung else facts)
        if isinstance(error, Interrupted) and not at_rung:
            if resources.on_draining_node():
                raise
            return {"done": True}
    except Exception as error:
        facts = {"status": "failed", "error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        folder.write_summary(facts)
        raise  # the process, or its GPU context, may be unfit for the next trial
    return {rungs.metric: (at_rung or folder.read_summary()).get(rungs.metric), "done": not rungs.pauses}


def _point(config: Result) -> Result:
    """Tune's samplers give numpy's numbers."""
    return {key: value.item() if isinstance(value, np.generic) else value for key, value in flatten(config).items()}


class _TunersTrial(Trial):
    """It reports each evaluation, and Tune's checkpoints are snapshots of its run folder."""

    def __init__(self, template: Template, context: Context, config: Result, name: str) -> None:
        self._template, self._context, self._config = template, context, config
        self._folder = RunFolder(storage.join(template.recipe.config.output, "trials", name))

    def run(self, ask: Ask) -> Result:
        self._context.enter()
        folder, where = self._folder, {"output": self._folder.location}
        with blame("param_space"):
            recipe = _continuing(self._template.at(_point(self._config), folder.location))
        job = prepare_run(recipe, owner := lock.take(folder.location), lambda _: None, map_in_processes)
        if not isinstance(job, Job):
            return final_metrics(job, folder) | {"done": True}
        try:
            last = self._context.train(job, AtEvaluations(), lambda _: None, bool, lambda row: ask(row | where))
        except BaseException as error:
            with suppress(RaymillError, OSError):
                lock.check_still_owned(folder.location, owner)
                folder.write_summary({"status": status_of(error), "error": str(error)})
            if not isinstance(error, Interrupted):
                raise
            return {"done": True}
        return final_metrics(last, folder) | {"done": True}

    def save(self, folder: str) -> None:
        finished, state = self._folder.read_summary().get("status") in FINISHED, self._folder.newest_state()
        if finished or state:
            snapshots.write(self._folder, folder, state["progress"]["step"] if state and not finished else None)

    def load(self, folder: str) -> None:
        if (snapshot := RunFolder(folder)).newest_state():
            lock.take(self._folder.location)
            snapshots.inherit(snapshot, self._folder)


def trainable(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    datasets: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> type:
    """A `Trainable` for a Tuner whose `param_space` has keys such as `train.lr`. Trials run in `output`/trials."""
    template = Template(read_values(config, overrides), datasets)
    base, root = template.recipe.config, RunFolder(template.recipe.config.output)
    trackers.check_installed(base)
    defaults.of_user(base, callbacks)
    if root.read_summary():
        raise InputError(f"output: {root.location} holds a run or a sweep; choose another folder")
    root.check_free_or_run()
    with lock.own(root.location):
        template.datasets.store(base, notify)
        with suppress(InputError):  # `param_space` may mend it; else each trial says it
            index_for_trials(template.at({}), root)

    def request(point: Result) -> list[dict[str, float]]:
        with blame("param_space"):
            return resources.of_trial(template.at(_point(point)).config.scale)

    return trainable_class(partial(_TunersTrial, template, Context(Session(), callbacks)), request)
