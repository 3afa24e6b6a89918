"""Tune's schedulers for a sweep. Their state would be a pickle, so the sweep's folder records what a resume needs."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from raymill.config.sweep import Range, Sweep

# A copy's values are its parent's times one of these, or for a quarter of them, drawn afresh.
_FACTORS = (0.5, 2.0)


class Rungs(Protocol):
    def rung_results(self, share: float) -> dict[int, float]: ...

    def record_rung(self, share: float, number: int, value: float) -> None: ...


class Population(Protocol):
    @property
    def generation(self) -> int: ...

    def config_of(self, number: int) -> dict[str, Any]: ...

    def evolve(self, values: dict[int, float | None], copies: dict[int, tuple[int, dict[str, Any]]]) -> None:
        """Ends a generation. `copies` has the parent and the new values of each trial that is replaced."""


class Asha(ASHAScheduler):
    """Tune would end a trial's process within seconds. So `prune` tells the trial, which writes its model and ends."""

    def __init__(self, sweep: Sweep, mode: str, rungs: Rungs, prune: Callable[[int], None]) -> None:
        factor, shares = 1 / sweep.keep, sorted(set(sweep.rungs))
        super().__init__("milestone", sweep.metric, mode, factor ** (len(shares) - 0.5), 1, factor)
        # Its milestones are the powers of the factor, and each stands for one of the shares.
        self._milestones = {share: factor**number for number, share in enumerate(shares)}
        self._rungs, self._prune = rungs, prune
        for share in shares:
            for number, value in rungs.rung_results(share).items():
                self._passes(number, share, value)

    def _passes(self, number: int, share: float, value: float) -> bool:
        trial = SimpleNamespace(trial_id=number)  # Tune's own id changes at a resume
        self.on_trial_add(None, trial)
        result = {"milestone": self._milestones[share], self.metric: value}
        return bool(super().on_trial_result(None, trial, result) == self.CONTINUE)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        number, share, value = trial.config["number"], result["rung"], result[self.metric]
        if math.isfinite(value):
            self._rungs.record_rung(share, number, value)
        if not (math.isfinite(value) and self._passes(number, share, value)):
            self._prune(number)
        return str(self.CONTINUE)


@contextmanager
def _seeded(seed: str) -> Iterator[None]:
    """Tune draws from the global generators, which are the caller's."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _domain(span: Range) -> Any:
    if span.loguniform:
        return tune.loguniform(*span.loguniform)
    return span.choice or (tune.uniform(*span.uniform) if span.uniform else tune.randint(*span.randint or ()))


class Pbt(PopulationBasedTraining):
    """In generations, so that the outcome depends on the seed alone: not on the cluster, and not on resumes."""

    def __init__(self, sweep: Sweep, mode: str, seed: int, population: Population, room: Callable[[], int]) -> None:
        """`room` gives the most trials that may run now."""
        super().__init__(
            "generation",
            sweep.metric,
            mode,
            perturbation_interval=1,
            burn_in_period=population.generation,
            hyperparam_mutations={key: _domain(span) for key, span in sweep.mutable.items()},
            quantile_fraction=1 - sweep.keep,
            perturbation_factors=_FACTORS,
            log_config=False,
            synch=True,
        )
        self._population, self._seed, self._room = population, seed, room
        self._mutable, self._worst = list(sweep.mutable), math.inf if mode == "min" else -math.inf
        self._numbers: dict[Any, int] = {}
        self._values: dict[int, float | None] = {}  # of those that have reached the end of this generation

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        # It would refuse a searcher, but ours gives only the first points.
        super().on_trial_add(SimpleNamespace(search_alg=None), trial)
        if trial not in self._numbers:
            self._numbers[trial] = trial.config["number"]
            trial.set_status(trial.PAUSED)  # until `choose_trial_to_run` has room for it

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        if sum(trial.status in (trial.RUNNING, trial.PENDING) for trial in self._numbers) >= self._room():
            return None
        due = (trial for trial, number in self._numbers.items() if number not in self._values)
        return next((trial for trial in due if trial.status == trial.PAUSED), None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        value = result.get(self.metric)  # a trial that has failed has none, and is the first to be replaced
        self._values[self._numbers[trial]] = value = value if value is not None and math.isfinite(value) else None
        with _seeded(f"{self._seed} {self._population.generation}"):
            score = {self.metric: self._worst if value is None else value, "generation": self._population.generation}
            decision = super().on_trial_result(tune_controller, trial, result | score)
        if len(self._values) == len(self._numbers):
            # A copy has got its parent's config, number and all.
            copies = {
                number: (each.config["number"], {key: each.config[key] for key in self._mutable})
                for each, number in self._numbers.items()
                if each.config["number"] != number
            }
            self._population.evolve(self._values, copies)
            self._values = {}
            for each, number in self._numbers.items():
                each.set_config(self._population.config_of(number))
        return str(decision)
