"""Several sources as one, each with its share of the tokens.

Each source has its own plan, whose epochs follow one another without end. A clock runs from 0 to 1 in the mixture's
first epoch, and each source's tokens pass at the steady pace that its weight sets. The rows of all sources come in the
order of the time at which their middle passes. So the shares hold over any stretch, whatever the rows' lengths.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from raymill.config import Data
from raymill.data.examples import Examples, Joined
from raymill.data.plan import SourcePlan, Steps
from raymill.errors import InputError

_ROWS_AT_ONCE = 2048


@dataclass(eq=False)
class Mixture(Joined):
    names: Sequence[str]
    weights: Sequence[float] | None = None  # without them, each source's own share of the tokens
    scored: Sequence[str] | None = None  # the sources that `Recipe.score` can decode, if not all

    def sample(self, count: int | None) -> Examples:
        """Takes from each source by its weight, as far as it has examples, and at least one."""
        if count is None or count >= len(self):
            return self
        parts, weights = list(self.parts), dict(enumerate(self.weights or list(map(len, self.parts))))
        for at in sorted(weights, key=lambda at: -weights[at] / len(parts[at])):
            parts[at] = parts[at].sample(max(1, round(count * weights[at] / (sum(weights.values()) or 1))))
            count -= len(parts[at])
            del weights[at]
        return replace(self, parts=parts)

    def scorable(self) -> Examples | None:
        chosen = {name: part for name, part in sources_of(self).items() if self.scored is None or name in self.scored}
        return _alike(chosen)


def _alike(sources: dict[str, Examples]) -> Mixture | None:
    return Mixture(list(sources.values()), list(sources), [1.0] * len(sources)) if sources else None


def sources_of(examples: Examples) -> dict[str, Examples]:
    """Each source by its name. Data that is no mixture is one source with an empty name."""
    return dict(zip(examples.names, examples.parts, strict=True)) if isinstance(examples, Mixture) else {"": examples}


def trained_on(examples: Examples) -> Examples:
    """The examples without the sources of weight 0, which only validate."""
    if isinstance(examples, Mixture) and examples.weights:
        return Joined([part for part, weight in zip(examples.parts, examples.weights, strict=True) if weight])
    return examples


def each_source[D: Data](data: D) -> list[D]:
    """The `data` section as it would be for each source alone."""
    return [data.model_copy(update={"path": source.path}) for source in data.sources] or [data]


def mixed(data: Data, found: Sequence[tuple[Examples, Examples | None]]) -> tuple[Examples, Examples | None]:
    """Joins the training and validation examples of `each_source`."""
    if not data.sources:
        return found[0]
    for source, (train, _) in zip(data.sources, found, strict=True):
        if not len(train):
            raise InputError(f"data.path: {source.path} holds no examples to train on")
    names, weights = [source.name for source in data.sources], [source.weight for source in data.sources]
    train = Mixture([train for train, _ in found], names, None if None in weights else weights)  # type: ignore[arg-type]
    if data.val_path:
        return train, found[0][1]
    return train, _alike({name: val for name, (_, val) in zip(names, found, strict=True) if val})


@dataclass(frozen=True)
class _Source:
    plan: SourcePlan
    pace: float  # its epochs in each of the mixture's

    def _windows(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the tokens of that epoch that lie before each window, and then all."""
        numbers, firsts = self.plan.order(epoch)
        return np.append(firsts, self.plan.rows_per_epoch), np.append(0, np.cumsum(self.plan.window_tokens[numbers]))

    def about(self, time: float) -> float:
        """An estimate of `count` that takes the rows of a window to be alike, and so builds no window."""
        epoch, share = divmod(time * self.pace, 1)
        rows, tokens = self._windows(int(epoch))
        return float(epoch * self.plan.rows_per_epoch + np.interp(share * tokens[-1], tokens, rows))

    def times(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The clock's time at the middle of each of these rows. Rows are numbered on through the source's epochs."""
        while start < stop:
            epoch, row = divmod(start, self.plan.rows_per_epoch)
            rows, tokens = self._windows(epoch)
            place = int(np.searchsorted(rows, row, "right")) - 1
            sizes = self.plan.window(epoch, int(self.plan.order(epoch)[0][place])).tokens
            middles = (tokens[place] + np.cumsum(sizes) - sizes / 2)[row - rows[place] :][: stop - start]
            yield (epoch + middles / tokens[-1]) / self.pace
            start += len(middles)

    def count(self, time: float) -> int:
        """How many of its rows come before that time."""
        guess, reach = int(self.about(time)), 64
        while True:
            start = max(0, guess - reach)
            found = int(np.searchsorted(np.concatenate([*self.times(start, guess + reach)]), time))
            if (found or not start) and start + found < guess + reach:
                return start + found
            reach *= 4

    def rows(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these rows as its epoch and its example numbers."""
        size = self.plan.rows_per_epoch
        for epoch in range(start // size, -(-stop // size)):
            for row in self.plan.between(epoch, max(0, start - epoch * size), min(size, stop - epoch * size)):
                yield epoch, row


class MixturePlan(Steps):
    """An epoch ends when every source that has a weight has been seen once."""

    def __init__(
        self,
        examples: Mixture,
        plans: Sequence[SourcePlan],
        batch_size: int,
        seed: int,
        max_steps_per_epoch: int | None,
    ) -> None:
        tokens = np.array([plan.tokens_per_epoch for plan in plans], np.float64)
        weights = tokens if examples.weights is None else np.array(examples.weights, np.float64)
        self.shares, self.paces = weights / weights.sum(), weights / tokens
        self.paces /= self.paces[self.paces > 0].min()
        self._firsts, self._size, self._tokens = examples.firsts, len(examples), int(self.paces @ tokens)
        self._sources = {at: _Source(plans[at], pace) for at, pace in enumerate(self.paces.tolist()) if pace}
        if (self.paces * [plan.rows_per_epoch for plan in plans]).sum() > 2**48:
            raise InputError(
                "data.path: the weights are too far apart; give 0 to a source that is not to be trained on"
            )
        counts = {at: source.count(1.0) for at, source in self._sources.items()}
        super().__init__(sum(counts.values()), batch_size, seed, max_steps_per_epoch)
        packs = {at: plans[at].fill for at in counts if plans[at].fill and counts[at]}
        self.fill = (
            float(np.average(np.array([*packs.values()]), weights=[counts[at] for at in packs])) if packs else None
        )

    @property
    def tokens_per_epoch(self) -> int:
        return self._tokens

    def salt(self, step: int) -> int:
        """One salt serves the whole run, as `Joined.read` varies it by each source's own epoch."""
        return super().salt(0)

    def between(self, epoch: int, start: int, stop: int) -> list[np.ndarray]:
        first = epoch * self.rows_per_epoch
        return [self._stretch(row // _ROWS_AT_ONCE)[row % _ROWS_AT_ONCE] for row in range(first + start, first + stop)]

    @cached_property
    def _stretch(self) -> Callable[[int], list[np.ndarray]]:
        return lru_cache(4)(self._merged)

    def _time_of(self, row: int) -> float:
        """About the clock's time at which this row comes, by bisection."""
        early, late = 0.0, 2.0 + 2 * row / self.rows_per_epoch
        while (late - early) * self.rows_per_epoch > 1 and early < (time := (early + late) / 2) < late:
            before = sum(source.about(time) for source in self._sources.values()) <= row
            early, late = (time, late) if before else (early, time)
        return early

    def _counts(self, row: int, direction: int) -> dict[int, int]:
        """Each source's rows before some time: in all at most `row` for the direction -1, and at least for 1."""
        time, margin = self._time_of(row), 16 / self.rows_per_epoch
        while True:
            counts = {at: source.count(max(0.0, time + direction * margin)) for at, source in self._sources.items()}
            if (sum(counts.values()) - row) * direction >= 0:
                return counts
            margin *= 2

    def _merged(self, stretch: int) -> list[np.ndarray]:
        row = stretch * _ROWS_AT_ONCE
        starts, stops = self._counts(row, -1), self._counts(row + _ROWS_AT_ONCE, 1)
        times, rows = list[np.ndarray](), list[np.ndarray]()
        for at, source in self._sources.items():
            times += source.times(starts[at], stops[at])
            rows += [ids + (self._firsts[at] + epoch * self._size) for epoch, ids in source.rows(starts[at], stops[at])]
        order = np.argsort(np.concatenate(times), kind="stable")[row - sum(starts.values()) :]
        return [rows[at] for at in order[:_ROWS_AT_ONCE].tolist()]
