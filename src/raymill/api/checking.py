"""`raymill check`: all that a run would do up to its first steps, with nothing written to its folder."""

import datetime
import math
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raymill import storage
from raymill.api.indexing import describe, describe_sources, job_of, mapper_for
from raymill.api.loading import load_recipe, with_start
from raymill.api.sweep_requests import read_sweep
from raymill.callbacks import defaults, trackers
from raymill.config.loading import ConfigSource, read_values
from raymill.data.index import Indexer
from raymill.data.loading import Loader, Step
from raymill.data.mixture import sources_of
from raymill.engine import hardware, memory, self_check, startup
from raymill.engine.distributed import World
from raymill.engine.execution import Execution, Fallback
from raymill.engine.job import Job
from raymill.engine.planner import CONTEXT_BYTES, GIB, Planner
from raymill.engine.recipe import Recipe
from raymill.engine.train_step import TrainStep
from raymill.errors import Diverged, InputError, RaymillError, notify
from raymill.ops import simulation
from raymill.run.folder import RunFolder

_TIMED_SECONDS, _TIMED_STEPS = 2.0, 30
_SHOWN_CHARACTERS, _LISTED_ALIKE = 1200, 3
_MEASURED = 1 << 20  # examples, at most
_PERCENTILES = {"shortest": 0, "median": 50, "95% up to": 95}


def _timed(trainer: TrainStep, step: Step | InputError, shares: bool = True) -> tuple[float, float]:
    if isinstance(step, InputError):
        raise step
    began = time.perf_counter()
    try:
        loss = trainer.step(trainer.stage(step, shares), 0.0)[0].item()
    except Fallback as fallback:
        if fallback.execution.micro_batch_size != trainer.execution.micro_batch_size:
            raise RaymillError("this pass ran out of memory; a run would go on with a smaller one") from None
        notify(str(fallback))
        trainer.fall_back(fallback)
        return _timed(trainer, step, shares)
    if not math.isfinite(loss):
        raise Diverged("the loss is not finite before any training; check the data and train.precision")
    return time.perf_counter() - began, loss


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _planned(job: Job, gpu_memory: float) -> Iterator[str]:
    """For GPUs of this many GB, with none at hand and no weight read."""
    planner, workers = Planner(job, job.config.scale.workers), job.config.scale.workers
    yield _parameters(planner.trainer)
    plan = planner.plan(int(gpu_memory * GIB) - CONTEXT_BYTES)
    yield f"simulated on {workers} GPU{'s' * (workers > 1)} of {gpu_memory:g} GB: {plan}"


def _parameters(trainer: TrainStep) -> str:
    trained = sum(map(torch.numel, trainer.weights.values()))
    return f"parameters: {trainer.count_parameters():,}, of which {trained:,} are trained"


def _steps(job: Job) -> Iterator[str]:
    """Tries and times one worker's share of a few steps, in this process."""
    examples, scale = job.corpus.train, job.config.scale
    device = hardware.local_device(scale.device if torch.cuda.is_available() else "cpu")
    execution = Execution.asked(job.config, scale.workers)
    if on_gpu := device.type == "cuda":
        self_check.check_gpu(World(device))
        planned, notice = startup.planned(job, scale.workers, hardware.free_gpu_bytes(device))
        execution = planned or execution
        yield from filter(None, [notice])
    if execution.sharded:
        yield "no step is tried: under FSDP the model need not fit one device"
        return
    execution = replace(execution, compile=bool(job.config.train.compile))
    trainer = TrainStep(job.recipe, storage.local_folder(job.corpus.assets), World(device), execution)
    trainer.try_saving(storage.local_folder(job.corpus.assets))
    yield from (*trainer.notices, _parameters(trainer))
    size = (
        execution.micro_batch_size
        if on_gpu
        else min(execution.micro_batch_size, memory.micro_batch_size(trainer, examples))
    )
    ids = np.tile(memory.heaviest_row(examples), size)
    tokens = int(examples.lengths_of(ids).sum())
    loss = _timed(trainer, Step(0, [examples.collate(examples.read(ids, 1))], 1, len(ids), tokens), shares=False)[1]
    yield (
        f"largest batch: a micro-batch of {size}, {tokens:,} tokens, loss {loss:.4g}, "
        f"peak memory {_peak_bytes(device) / 2**30:.2f} GiB on {hardware.describe(device)}"
    )
    loader, seconds = Loader(examples, job.plan, size, 0, scale.workers), list[float]()
    while sum(seconds) < _TIMED_SECONDS and len(seconds) < min(_TIMED_STEPS, job.steps):
        seconds.append(_timed(trainer, loader.load(range(len(seconds), len(seconds) + 1))[0])[0])
    if trainer.shared_tokens:
        yield f"shared prefixes: {trainer.shared_tokens:.0%} of these steps' tokens need not be computed again"
    each = statistics.median(seconds)
    where = "" if scale.workers == 1 else f", if each of the {scale.workers} workers is as quick as this machine"
    yield f"estimate: {each:.3g} s a step, {datetime.timedelta(seconds=round(each * job.steps))} of training{where}"


def _data(job: Job) -> Iterator[str]:
    yield from (describe(job), *describe_sources(job))
    for side, examples in (("training", job.corpus.train), ("validation", job.corpus.val)):
        for name, source in sources_of(examples).items() if examples else ():
            some = next(source.windows())[1].lengths
            some = some[:: len(some) // _MEASURED + 1]
            lengths = {kind: np.percentile(some, share) for kind, share in _PERCENTILES.items()}
            lengths["longest"] = source.max_length()
            figures = ", ".join(f"{kind} {length:,.0f}" for kind, length in lengths.items())
            yield f"{side} lengths{f' in {name}' * bool(name)}: {figures}"
    first = job.plan.rows(0)[0][:1]
    text = job.recipe.show(storage.local_folder(job.corpus.assets), job.corpus.train.read(first, job.plan.salt(0))[0])
    half = _SHOWN_CHARACTERS // 2
    text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
    visible = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    yield f"an example, with what is learnt in ⟦ ⟧:\n{visible}\n"


def _bad_records(problems: Sequence[str]) -> Iterator[str]:
    """A line for each, or one for the many records of a file that have the same fault."""
    numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for problem in problems:
        if parts := re.fullmatch(r"(.*?: (?:line|row|record)) (\d+): (.*)", problem, re.DOTALL):
            numbers[parts[1], parts[3]].append(int(parts[2]))
        else:
            yield f"bad: {problem}"
    for (place, fault), found in numbers.items():
        if len(found) <= _LISTED_ALIKE:
            yield from (f"bad: {place} {number}: {fault}" for number in found)
            continue
        runs = np.split(found, np.flatnonzero(np.diff(found) != 1) + 1)
        yield f"bad: {place}s {', '.join(f'{run[0]}' + f'-{run[-1]}' * (len(run) > 1) for run in runs)}: {fault}"


def _lenient(recipe: Recipe[Any, Any], output: str) -> Recipe[Any, Any]:
    """With `data.skip_bad`, the index reads everything and goes on past a bad record."""
    data = recipe.config.data.model_copy(update={"skip_bad": True})
    return type(recipe)(recipe.config.model_copy(update={"data": data, "output": output}))


def check(config: ConfigSource, overrides: Sequence[str] = (), gpu_memory: float | None = None) -> Iterator[str]:
    """Lines for the user, as they become known. Bad records raise an `InputError` after all have been listed."""
    if gpu_memory is not None and not 1 <= gpu_memory <= 10_000:
        raise InputError(f"--gpu-memory should be one GPU's memory in GB, such as 24, not {gpu_memory:g}")
    is_sweep = "sweep" in read_values(config, overrides)
    recipe = read_sweep(config, overrides)[0].recipe if is_sweep else load_recipe(config, overrides)
    trackers.check_installed(recipe.config)
    defaults.of_user(recipe.config, ())
    RunFolder(recipe.config.output).check_free_or_run(is_sweep)
    with ExitStack() as stack:
        mapper = mapper_for(recipe.config, stack)
        scratch, cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="raymill-")), recipe.config.data.cache
        # Tasks on other nodes could not write to this machine's temporary folder.
        indexer = Indexer(cache, mapper, skip_bad=True) if cache else Indexer(scratch, skip_bad=True)
        try:
            with simulation.as_on_gpu() if gpu_memory else nullcontext():
                job = job_of(with_start(_lenient(recipe, scratch), RunFolder(scratch)), indexer)
        except InputError as error:
            yield from _bad_records(indexer.skipped)
            if indexer.skipped:
                raise InputError(str(error).replace(indexer.skipped[0], "see above")) from error
            raise
        yield from (*dict.fromkeys(indexer.notices), *_bad_records(indexer.skipped), *_data(job))
        if (bad := len(indexer.skipped)) and not recipe.config.data.skip_bad:
            raise InputError(f"{bad:,} bad record{'s' * (bad > 1)}, listed above; mend them, or set data.skip_bad=true")
        job = replace(job, recipe=type(recipe)(recipe.config, job.recipe.start))
        with memory.explained(job.config):
            yield from _steps(job) if gpu_memory is None else _planned(job, gpu_memory)
