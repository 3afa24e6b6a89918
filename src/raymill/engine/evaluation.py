"""Validation: sums over examples, so that neither workers nor batches change a figure."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from raymill.data.examples import Examples
from raymill.data.loading import Loader, prefetch
from raymill.data.mixture import Mixture, sources_of
from raymill.data.plan import Plan
from raymill.engine.eval_step import EvalStep
from raymill.engine.recipe import Scores, Scoring
from raymill.errors import InputError

KEPT_SAMPLES = 16


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # `val_loss`, `val_examples`, and the recipe's
    samples: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0


def together(evaluator: EvalStep, work: Callable[[], Any]) -> list[Any]:
    """Every worker's result. A bad record on one worker is raised on all."""
    try:
        with evaluator.evaluating():
            result = work()
    except InputError as error:
        result = error
    results = evaluator.world.gather(result)
    for result in results:
        if isinstance(result, InputError):
            raise result
    return results


def _loss_sums(evaluator: EvalStep, examples: Examples, micro_batch_size: int) -> dict[str, float]:
    world = evaluator.world
    plan = Plan(examples.lengths, micro_batch_size * world.size, 0, examples.pack_length)
    loader = Loader(examples, plan, micro_batch_size, world.rank, world.size, training=False)
    totals: dict[str, Any] = {}
    with closing(prefetch(loader, range(plan.steps_per_epoch))) as steps:
        for step in steps:
            # Under FSDP the others would wait for this worker's weights, so all stop together.
            bad = world.maximum(isinstance(step, InputError))[0] if evaluator.sharded else False
            if isinstance(step, InputError):
                raise step
            if bad:
                break
            step = evaluator.share_prefixes(step, training=False)
            for number, arrays in enumerate(step.micro_batches[: None if evaluator.sharded else step.real]):
                for name, value in evaluator.forward(arrays).items():
                    if number < step.real:
                        totals[name] = totals.get(name, 0) + (value.double() if hasattr(value, "double") else value)
    return {name: float(value) for name, value in totals.items()}


def _scores(evaluator: EvalStep, examples: Examples, group: int) -> dict[int, Scores]:
    # Examples of similar length finish together. Under FSDP all workers must make the same calls.
    order = np.argsort(-examples.lengths_of(np.arange(len(examples))).astype(np.int64), kind="stable")
    starts = range(0, len(order), group)
    mine = starts if evaluator.sharded else starts[evaluator.world.rank :: evaluator.world.size]
    return {at: evaluator.recipe.score(evaluator.model, examples.read(order[at : at + group], 0)) for at in mine}


def _all_scores(evaluator: EvalStep, examples: Callable[[], Examples], group: int) -> list[Scores]:
    parts = together(evaluator, lambda: _scores(evaluator, examples(), group))
    return [scores for _, scores in sorted({at: scores for part in parts for at, scores in part.items()}.items())]


def _loss(sums: Counter[str]) -> float:
    return sums["loss"] / sums["count"] if sums["count"] else float("nan")


def evaluate(evaluator: EvalStep, examples: Examples, micro_batch_size: int, scoring: Scoring | None) -> Evaluation:
    began = time.perf_counter()
    sums, losses = Counter[str](), {}
    for name, source in sources_of(examples).items():
        own: Counter[str] = Counter()
        for _, window in source.windows():
            for part in together(evaluator, partial(_loss_sums, evaluator, window, micro_batch_size)):
                own.update(part)
        losses[f"loss/{name}"] = _loss(own)
        # The sources of a mixture count alike, so that a figure compares across weights.
        sums.update({key: value / (own["count"] or 1) for key, value in own.items()} if name else own)
    metrics = {"loss": _loss(sums), **(losses if isinstance(examples, Mixture) else {}), "examples": len(examples)}
    samples: list[dict[str, Any]] = []
    if scoring and scoring.limit and (scored := examples.scorable() if isinstance(examples, Mixture) else examples):
        sample, wholes = scored.sample(scoring.limit), scoring.wholes
        found = _all_scores(evaluator, lambda: sample, scoring.group)
        found += _all_scores(evaluator, partial(wholes, scored), 1) if wholes else []
        for scores in found:
            sums.update(scores.sums)
            samples += scores.samples
        metrics["decoded_examples"] = len(sample)
    metrics |= evaluator.recipe.metrics(dict(sums))
    shown = samples[:: -(-len(samples) // KEPT_SAMPLES) or 1]
    return Evaluation({f"val_{name}": value for name, value in metrics.items()}, shown, time.perf_counter() - began)
