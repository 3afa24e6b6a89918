"""What the untrained model makes of each example, computed once, so that training needs no second model."""

import io
from dataclasses import replace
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
    def __init__(self, whole: Examples, values: np.ndarray) -> None:
        self.whole, self.values, self.lengths, self.pack_length = whole, values, whole.lengths, whole.pack_length

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        return list(zip(self.whole.read(ids, salt), self.values[ids], strict=True))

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

    found = np.stack(together(evaluator, work), 1).reshape(passes.size, -1)
    values = np.full((len(examples), found.shape[1]), np.nan)
    values[ids] = found[: len(ids)]
    return values


def with_reference(evaluator: EvalStep, examples: Examples) -> Examples:
    return _Referenced(examples, _computed(evaluator, examples, np.arange(len(examples))))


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
    location = storage.join(config.data.cache or RunFolder(config.output).cache, f"reference-{name}-{key}.npy")
    stored = world.gather(storage.read_bytes(location) if world.is_main and storage.exists(location) else None)[0]
    if stored:
        return _Referenced(examples, np.load(io.BytesIO(stored)))
    values = _computed(evaluator, examples, ids)
    if world.is_main:
        with storage.open_output(location) as file:
            np.save(file, values)
    return _Referenced(examples, values)


def referenced(job: Job, evaluator: EvalStep) -> Job:
    """All workers call it together, before any weights are loaded from a checkpoint."""
    train, val, plan = job.corpus.train, job.corpus.val, job.plan
    ids = np.arange(len(train))
    if job.steps * plan.batch_size < plan.rows_per_epoch:  # a short run needs only its own
        ids = np.unique(np.concatenate([row for step in range(job.steps) for row in plan.rows(step)]))
    val = val and _cached(job, evaluator, val, np.arange(len(val)), "val")
    return replace(job, corpus=replace(job.corpus, train=_cached(job, evaluator, train, ids, "train"), val=val))
