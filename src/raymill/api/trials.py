"""One trial, of a sweep or of a user's Tuner, in a process of Ray Tune's that may have run others before it."""

import copy
import math
import os
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from raymill import process, storage
from raymill.api.datasets import Datasets
from raymill.api.loading import load_recipe, with_start
from raymill.api.sweep_requests import Request, recipe_at
from raymill.api.training import index, mapper_for, prepare_run, recording_failure
from raymill.callbacks import defaults, trackers
from raymill.callbacks.tune import AtEvaluations, AtRungs
from raymill.cluster import mailbox as mail
from raymill.cluster import resources, session, training
from raymill.cluster.reports import final_metrics
from raymill.cluster.resources import Placement
from raymill.cluster.trainable import Result, trainable_class
from raymill.config.loading import ConfigSource, flatten, read_values
from raymill.config.schema import CHANGEABLE
from raymill.data.index import map_in_processes, version_of
from raymill.engine import changes, hardware
from raymill.engine.callback import Callback, Order, Report, broadcast
from raymill.engine.distributed import World
from raymill.engine.job import Host, Job
from raymill.engine.recipe import Recipe
from raymill.errors import Diverged, InputError, Interrupted, RaymillError, blame, notify, status_of
from raymill.run import lock, snapshots
from raymill.run.folder import COMPLETE, RunFolder
from raymill.sweeps.folder import POINT, trial_folder

type Ask = Callable[[Result], Order]
# Tune may start a paused trial again while its last process is still saving.
_LOCK_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class TrialContext:
    session: session.Session
    callbacks: Sequence[Callback]
    placement: Placement | None = None  # of each worker; by default what Tune has given the trial
    working_folder: str = field(default_factory=os.getcwd)  # the user's, against which paths are resolved
    secrets: dict[str, str] = field(default_factory=session.secrets_for_workers)

    def enter(self) -> None:
        process.claim()
        os.environ.update(self.secrets)
        with suppress(OSError):  # another node need not have it
            os.chdir(self.working_folder)


def _continuing(recipe: Recipe[Any, Any]) -> Recipe[Any, Any]:
    """A trial that has inherited a checkpoint is the run that wrote it, with its own values from that step on."""
    config, state = recipe.config, RunFolder(recipe.config.output).newest_state()
    if not state:
        return recipe
    step, wanted, stored = state["progress"]["step"], config.train.model_dump(mode="json"), state["config"]["train"]
    first = wanted | {name: stored[name] for name in CHANGEABLE} | {"changes": stored.get("changes", [])}
    train = type(config.train).model_validate(first)
    now, own = (each.at(step).model_dump(mode="json") for each in (train, config.train))
    if changed := {name: own[name] for name in CHANGEABLE if own[name] != now[name]}:
        before = train.at(step - 1).model_dump(mode="json")
        changed = {name: own[name] for name in CHANGEABLE if own[name] != before[name]}
        train = train.model_copy(update={"changes": [*train.changes_before(step), {"step": step, **changed}]})
    return type(recipe)(config.model_copy(update={"train": train}))


def _train(job: Job, context: TrialContext, pause: Callback, host: Host) -> dict[str, Any]:
    """`host` has the trial's ways to report, stop and ask."""
    scale, left, row = job.config.scale, threading.Event(), dict[str, float]()
    own = defaults.of_user(job.config, copy.deepcopy(context.callbacks))
    job = replace(job, callbacks=defaults.around([*defaults.for_workers(own, copied=scale.workers > 1), pause]))

    def report(news: Report) -> None:
        for latest in news.rows[-1:]:
            if latest["step"] != row.get("step"):
                row.clear()
            row.update(latest)
        host.report(news)
        broadcast([tracking, *own], news)

    def ask(result: Result) -> Order:
        if (order := host.ask(row | result)) == "leave":
            left.set()
        return order

    tracking = trackers.Trackers(job.config, lambda notice: report(Report(notices=[notice])))
    placement = context.placement or resources.of_trial(scale, context.session)
    with tracking:
        if scale.workers > 1:
            stopping = lambda: left.is_set() or host.stop_requested()  # noqa: E731
            summary = training.train(job, context.session, placement, report, stopping, ask=ask)
        else:
            torch.set_num_threads(placement.threads)
            device = hardware.local_device(placement.device)
            hardware.start_afresh(device, placement.gpus)
            summary = changes.train(job, Host(World(device), report, host.stop_requested, engine="ray", ask=ask)) or {}
    return row | summary
