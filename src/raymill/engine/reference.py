"""What the untrained model makes of each example, computed once, so that training needs no second model."""

import io
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raymill import storage
from raymill.data.examples import Arrays, Examples
from raymill.data.fingerprints import digest
from raymill.engine.eval_step import EvalStep
from raymill.engine.evaluation import together
from raymill.engine.job import Job
from raymill.run.folder import RunFolder, asset_hashes


class _Referenced(Examples):
    """A window that begins with example number `first`. `values` are those of the examples `known`."""

    def __init__(self, known: np.ndarray, values: np.ndarray, whole: Examples, first: int) -> None:
        self.known, self.values, self.whole, self.first = known, values, whole, first
        self.lengths, self.pack_length = whole.lengths, whole.pack_length

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        places = np.minimum(np.searchsorted(self.known, self.first + ids), len(self.known) - 1)
        values = np.where((self.known[places] == self.first + ids)[:, None], self.values[places], np.nan)
        return list(zip(self.whole.read(ids, salt), values, strict=True))

    def fetch(self, ids: np.ndarray) -> None:
        self.whole.fetch(ids)

    def collate(self, examples: list[Any]) -> Arrays:
        reference = np.concatenate([values for _, values in examples])
        return self.whole.collate([example for example, _ in examples]) | {"reference": reference}


def _computed(evaluator: EvalStep, examples: Examples, ids: np.ndarray) -> np.ndarray:
    world, size = evaluator.world, evaluator.execution.micro_batch_size
    # Under FSDP all workers must run equally many passes, so the last examples may come twice.
    passes = np.resize(ids, (-(-len(ids) // (size * world.size)), world.size, size))

    def work() -> list[np.ndarray]:
        batches = (examples.collate(examples.read(chosen, 0)) for chosen in passes[:, world.rank])
        return [evaluator.recipe.reference(evaluator.model, arrays, world.device).cpu().numpy() for arrays in batches]

    return np.stack(together(evaluator, work), 1).reshape(passes.size, -1)[: len(ids)].astype(np.float64)


def with_reference(evaluator: EvalStep, examples: Examples) -> Examples:
    ids = np.arange(len(examples))
    return examples.map_windows(partial(_Referenced, ids, _computed(evaluator, examples, ids)))


def _cached(job: Job, evaluator: EvalStep, examples: Examples, ids: np.ndarray, name: str) -> Examples:
    config, world = job.config, evaluator.world
    settings = config.model.model_dump(mode="json"), config.data.model_dump(mode="json"), config.seed, evaluator.dtype
    key = digest(
        (
            job.fingerprint,
            job.pins.get("validation_fingerprint"),
            settings,
            asset_hashes(job.corpus.assets),
            ids.tobytes(),
        )
    )
    location = storage.join(config.data.cache or RunFolder(config.output).cache, f"references-{name}-{key}.npy")
    stored = world.gather(storage.read_bytes(location) if world.is_main and storage.exists(location) else None)[0]
    values = np.load(io.BytesIO(stored)) if stored else _computed(evaluator, examples, ids)
    if world.is_main and not stored:
        with storage.open_output(location) as file:
            np.save(file, values)
    return examples.map_windows(partial(_Referenced, ids, values))


def referenced(job: Job, evaluator: EvalStep) -> Job:
    """All workers call it together, before any weights are loaded from a checkpoint."""
    train, val, plan = job.corpus.train, job.corpus.val, job.plan
    if job.steps * plan.batch_size < plan.rows_per_epoch:  # a short run needs only its own
        ids = np.unique(np.concatenate([row for step in range(job.steps) for row in plan.rows(step)]) % len(train))
    else:
        ids = np.arange(len(train))
    val = val and _cached(job, evaluator, val, np.arange(len(val)), "val")
    return replace(job, corpus=replace(job.corpus, train=_cached(job, evaluator, train, ids, "train"), val=val))
