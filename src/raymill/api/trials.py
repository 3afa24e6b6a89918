"""One trial of a sweep, in a process of Ray Tune's that has run others before it."""

import copy
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from raymill import process, storage
from raymill.api.training import prepare_run
from raymill.callbacks import defaults, trackers
from raymill.callbacks.pruning import Rungs
from raymill.cluster import resources, training
from raymill.cluster.mailbox import stop_orders
from raymill.cluster.resources import Placement
from raymill.cluster.session import Session
from raymill.data.index import map_in_processes, version_of
from raymill.engine import hardware, loop
from raymill.engine.callback import Callback, Report, broadcast
from raymill.engine.distributed import World
from raymill.engine.job import Host, Job
from raymill.engine.recipe import Recipe
from raymill.errors import InputError, Interrupted, RaymillError, status_of
from raymill.run import lock
from raymill.run.folder import RunFolder


@dataclass(frozen=True)
class TrialContext:
    session: Session
    placement: Placement
    working_folder: str  # the user's, against which trackers resolve their own paths
    callbacks: Sequence[Callback] = ()


def _train(number: int, job: Job, listeners: Sequence[Callback], context: TrialContext, mailbox: Any) -> None:
    def report(news: Report) -> None:
        mailbox.post.remote((number, news))
        broadcast([tracking, *listeners], news)

    tracking = trackers.Trackers(job.config, lambda notice: report(Report(notices=[notice])))
    with stop_orders(mailbox) as ordered, tracking:
        if job.config.scale.workers > 1:
            training.train(job, context.session, context.placement, report, ordered.is_set)
            return
        torch.set_num_threads(context.placement.threads)
        device = hardware.local_device(context.placement.device)
        hardware.start_afresh(device, context.placement.gpus)
        loop.train(job, Host(World(device), report, ordered.is_set, engine="ray"))


def run_trial(
    number: int, recipe: Recipe[Any, Any], fingerprint: str, rungs: Rungs, context: TrialContext, mailbox: Any
) -> None:
    """The outcome goes to the trial's summary. If this raises, Tune calls it again in a new process."""
    process.claim()
    folder = RunFolder(recipe.config.output)
    if folder.read_summary().get("status") == "failed":
        return
    with suppress(OSError):  # another node need not have it
        os.chdir(context.working_folder)
    try:
        with lock.own(folder.location) as owner:
            job = prepare_run(recipe, owner, lambda _: None, map_in_processes, version=version_of(fingerprint))
            if isinstance(job, Job):
                RunFolder(storage.parent(rungs.folder)).check_same_data(fingerprint, job.fingerprint)
                own = defaults.of_user(job.config, copy.deepcopy(context.callbacks))
                callbacks = defaults.around([*defaults.for_workers(own, copied=job.config.scale.workers > 1), rungs])
                _train(number, replace(job, callbacks=callbacks), own, context, mailbox)
    except RaymillError as error:
        facts = {"status": status_of(error), "error": str(error), "bad_input": isinstance(error, InputError)}
        folder.write_summary(facts)
        if isinstance(error, Interrupted) and resources.on_draining_node():
            raise
    except Exception as error:
        facts = {"status": "failed", "error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        folder.write_summary(facts)
        raise  # the process, or its GPU context, may be unfit for the next trial
