"""The points of a sweep. Each is a function of the seed, its number and, for Optuna, the trials before it."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raymill.config.sweep import MAX_TRIALS, Range, Sweep
from raymill.errors import InputError, needs_extra

if TYPE_CHECKING:
    from raymill.sweeps.folder import Trial

type Point = dict[str, Any]
_DEFAULT_TRIALS = 16
_RANDOM_BEFORE_OPTUNA = 6


def _options(span: Range) -> Sequence[Any] | None:
    return range(*span.randint) if span.randint else span.choice


def _readable(value: float, low: float, high: float) -> float:
    digits = 4 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _between(span: Range, share: float) -> float:
    low, high = span.uniform or span.loguniform or (0, 1)
    return _readable(low * (high / low) ** share if span.loguniform else low + (high - low) * share, low, high)


def within(span: Range, value: Any) -> Any:
    """The nearest value of the range."""
    if span.randint:
        return min(max(value, span.randint[0]), span.randint[1] - 1)
    bounds = span.uniform or span.loguniform
    return _readable(value, *bounds) if bounds else value


def probes(span: Range) -> Sequence[Any]:
    """Values that the config must accept: every choice, or both ends and one that is no whole number."""
    if span.randint:
        return span.randint[0], span.randint[1] - 1
    return span.choice or [_between(span, share) for share in (0, 1, 1 / math.pi)]


class Space:
    def __init__(self, sweep: Sweep, seed: int, mode: str) -> None:
        self.ranges, self._search, self._seed, self.mode = sweep.space, sweep.search, seed, mode
        endless = [key for key, span in self.ranges.items() if _options(span) is None]
        self._size = math.inf if endless else math.prod(len(_options(span) or ()) for span in self.ranges.values())
        if sweep.search == "grid" and endless:
            raise InputError(f"sweep.space.{endless[0]}: a grid needs a choice or a randint")
        if sweep.search == "grid" and (sweep.trials or self._size) > MAX_TRIALS:
            raise InputError(f"sweep.space: the grid has {self._size:,} points, and a sweep may have {MAX_TRIALS:,}")
        self.trials = int(min(self._size, sweep.trials or (self._size if sweep.search == "grid" else _DEFAULT_TRIALS)))
        if sweep.search == "optuna":
            with needs_extra("optuna"):
                import optuna  # noqa: F401

    def draws(self, number: int) -> Iterator[Point]:
        """Random points without end."""
        dice = random.Random(f"{self._seed} {number}")
        while True:
            yield {
                key: dice.choice(options) if (options := _options(span)) else _between(span, dice.random())
                for key, span in self.ranges.items()
            }

    def point(self, earlier: Sequence["Trial"]) -> Point | None:
        """The point after these trials. None is tried twice."""
        if self._search == "grid":
            return self._on_grid(len(earlier))
        tried = {repr(trial.point) for trial in earlier}
        if self._search == "optuna" and repr(point := self._by_optuna(earlier)) not in tried:
            return point
        draws = zip(self.draws(len(earlier)), range(20 * MAX_TRIALS), strict=False)
        return next((point for point, _ in draws if repr(point) not in tried), None)

    def _on_grid(self, number: int) -> Point:
        point = dict.fromkeys(self.ranges)
        for key, span in reversed(self.ranges.items()):
            options = _options(span) or ()
            number, at = divmod(number, len(options))
            point[key] = options[at]
        return point

    def _by_optuna(self, earlier: Sequence["Trial"]) -> Point:
        """The study is built anew from the trials, so that there is no pickled state to resume from."""
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
        from optuna.trial import TrialState, create_trial

        def distribution(span: Range) -> optuna.distributions.BaseDistribution:
            if span.choice:  # by position, as a choice may be a list or a section
                return CategoricalDistribution(range(len(span.choice)))
            if span.randint:
                return IntDistribution(span.randint[0], span.randint[1] - 1)
            low, high = span.uniform or span.loguniform or (0, 1)
            return FloatDistribution(low, high, log=bool(span.loguniform))

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = random.Random(f"{self._seed} {len(earlier)}").getrandbits(32)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_BEFORE_OPTUNA)
        study = optuna.create_study(sampler=sampler, direction="minimize" if self.mode == "min" else "maximize")
        distributions = {key: distribution(span) for key, span in self.ranges.items()}
        for trial in earlier:
            known: dict[str, Any] = {"params": self._positions(trial.point), "distributions": distributions}
            if trial.complete and trial.value is not None:
                study.add_trial(create_trial(**known, value=trial.value))
            elif trial.ended:  # Optuna ranks these by how far they came, and then by their value
                reached = {} if trial.value is None else {round(trial.summary["rung"] * 10**6): trial.value}
                study.add_trial(create_trial(**known, state=TrialState.PRUNED, intermediate_values=reached))
        return {key: self._value(self.ranges[key], asked) for key, asked in study.ask(distributions).params.items()}

    def _positions(self, point: Mapping[str, Any]) -> dict[str, Any]:
        return {key: span.choice.index(point[key]) if span.choice else point[key] for key, span in self.ranges.items()}

    @staticmethod
    def _value(span: Range, asked: Any) -> Any:
        bounds = span.uniform or span.loguniform
        return _readable(asked, *bounds) if bounds else span.choice[asked] if span.choice else asked
