"""The training loop, for all recipes and both engines. Every worker runs it, and callbacks do all else."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from raymill import storage
from raymill.data.loading import Loader, Step, ahead
from raymill.engine import hardware, memory
from raymill.engine.job import Host, Job
from raymill.engine.recipe import Batch
from raymill.engine.run_state import Run
from raymill.errors import InputError
from raymill.run import lock as ownership


def train(job: Job, host: Host) -> dict[str, Any] | None:
    """Trains to the end, from the latest checkpoint if there is one. The main worker returns the summary."""
    ownership.check_visible(job.config.output, job.owner)
    with (
        memory.explained(job.config),
        hardware.deterministic(job.config.train.deterministic),
        closing(Run(job, host)) as run,
        closing(_batches(run)) as batches,
    ):
        storage.end_listing()
        run.call("on_start")
        while run.step < run.steps:
            began = time.perf_counter()
            batch = next(batches)
            run.progress.data_wait_seconds += time.perf_counter() - began
            bad = batch if isinstance(batch, InputError) else None
            # One small exchange, so that all workers take the same turn below and read the same clock.
            stop, leave, run.clock = run.world.maximum(
                run.stopping, bool(bad) or host.stop_requested(), run.progress.seconds
            )
            if stop:
                break
            if leave or isinstance(batch, InputError):
                raise run.leave(bad)
            if run.train_step(batch, began):
                run.call("on_step")
        batches.close()
        run.trainer.drop_graphs()
        run.call("on_end")
        return run.summary


def _batches(run: Run) -> Generator[Step[Batch] | InputError]:
    """This worker's share of each step that is left. For a GPU, a thread pins the next while this one trains."""
    while True:
        execution = run.trainer.execution
        loader = Loader(run.job.corpus.train, run.job.plan, execution.micro_batch_size, run.world.rank, run.world.size)
        with closing(run.host.stream(loader, range(run.step, run.steps))) as stream:
            staged = (step if isinstance(step, InputError) else run.trainer.stage(step) for step in stream)
            with closing(ahead(staged) if run.world.device.type == "cuda" else staged) as batches:
                for batch in batches:
                    yield batch
                    if run.trainer.execution != execution:  # the step has failed, and is read again
                        break
                else:
                    return
