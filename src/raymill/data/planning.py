"""The plan that suits some examples."""

import numpy as np

from raymill.config import Train
from raymill.data.examples import Examples, Joined
from raymill.data.index import Indexer
from raymill.data.index_windows import over_windows
from raymill.data.mixture import Mixture, MixturePlan
from raymill.data.plan import SourcePlan, Steps, WindowPlan, measure, plan_of


def _of_source(indexer: Indexer, examples: Examples, train: Train, seed: int) -> SourcePlan:
    if not isinstance(examples, Joined):
        return plan_of(examples, train.batch_size, seed, train.max_steps_per_epoch)
    if examples.parts[0].pack_length:
        measures = over_windows(indexer, examples, "packs", measure)
    else:
        measures = np.array([(len(part), 0) for part in examples.parts])
    return WindowPlan(examples, measures, train.batch_size, seed, train.max_steps_per_epoch)


def plan_for(indexer: Indexer, examples: Examples, train: Train, seed: int) -> Steps:
    if not isinstance(examples, Mixture):
        return _of_source(indexer, examples, train, seed)
    seeds = np.random.default_rng(seed).integers(2**62, size=len(examples.parts)).tolist()
    plans = [_of_source(indexer, part, train, own) for part, own in zip(examples.parts, seeds, strict=True)]
    return MixturePlan(examples, plans, train.batch_size, seed, train.max_steps_per_epoch)
