"""Builds a worker's `TrainStep` in the way that is stored with the run, or else chooses one."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from raymill import storage
from raymill.data.fingerprints import digest
from raymill.engine import hardware, memory, self_check
from raymill.engine.distributed import World
from raymill.engine.execution import Execution
from raymill.engine.job import Job
from raymill.engine.planner import Planner
from raymill.engine.train_step import TrainStep
from raymill.errors import InputError

_KEYS = {"batch_size", "micro_batch_size", "gradient_checkpointing", "compile", "cuda_graphs", "precision", "optimizer"}


class ExecutionFile:
    """The choice that is kept with the run. All workers make this object together."""

    def __init__(self, job: Job, world: World) -> None:
        config, card = job.config, hardware.describe(world.device) if world.device.type == "cuda" else "cpu"
        self._location = storage.join(config.output, "execution.json")
        # All that the choice depends on, but for free memory: a resumed run must draw the same dropout masks.
        chosen = config.train.model_dump(include=_KEYS), config.scale.strategy, config.model.model_dump(mode="json")
        # Any worker may write it, and their cards may differ.
        machines = sorted(world.gather((card, str(torch.__version__))))
        self._setting = digest((machines, job.fingerprint, chosen))

    def write(self, execution: Execution) -> None:
        storage.write_json(self._location, {"setting": self._setting, **asdict(execution)})

    def read(self) -> Execution | None:
        with suppress(InputError, FileNotFoundError, KeyError, TypeError):  # a choice that is lost is made again
            fields = storage.read_json(self._location)
            return Execution(**fields) if fields.pop("setting") == self._setting else None
        return None


def planned(job: Job, workers: int, free_bytes: int) -> tuple[Execution | None, str | None]:
    """And a line that says so. A recipe that cannot be built without its weights gets no plan."""
    try:
        planner = Planner(job, workers)
    except Exception:  # its real faults show when it is built with them
        return None, None
    plan = planner.plan(free_bytes)
    return plan.execution, f"GPU memory: {plan}"


def new_trainer(job: Job, assets: Path, world: World, stored: ExecutionFile) -> TrainStep:
    """All workers call it together, and get the same `execution`."""
    found: Execution | InputError | None = stored.read() if world.is_main else None
    notice = None
    if world.device.type == "cuda":
        self_check.check_gpu(world)
        free_bytes = min(world.gather(hardware.free_gpu_bytes(world.device)))
        try:
            if world.is_main and not found:
                found, notice = planned(job, world.size, free_bytes)
        except InputError as error:
            found = error
    if isinstance(found := world.gather(found)[0], InputError):
        raise found
    trainer = TrainStep(job.recipe, assets, world, found)
    trainer.notices += filter(None, [notice])
    if not found:
        size = memory.micro_batch_size(trainer, job.corpus.train)
        trainer.execution = replace(trainer.execution, micro_batch_size=size)
    return trainer
