"""Examples that begin alike, laid out so that a pass computes the tokens that they share once.

Each example keeps only the tokens after those that it shares with the one before. These are its queries, and its
keys are all of its tokens, wherever they lie. So `lengths` counts an example's own tokens, `key_lengths` all of them,
and `keys` says where each of those is. `rows` may then repeat, and `owners` gives each label's example.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymill.data.examples import Arrays

_LEAST_SAVING = 0.1  # of a pass's tokens; under it, gathering the keys costs more than is saved
_SHORTEST = 4  # tokens; examples that differ within these are not compared further
_KEY_COST = 1 / 12  # the memory that a shared token takes in each further example, against a computed token's


@dataclass(frozen=True)
class _Example:
    ids: np.ndarray
    rows: np.ndarray
    targets: np.ndarray
    reference: np.ndarray  # one number or none


def _examples(arrays: Arrays) -> list[_Example]:
    ends, rows, reference = np.cumsum(arrays["lengths"]), arrays["rows"], arrays.get("reference", np.zeros(0))
    examples, start, first = list[_Example](), 0, 0
    for at, (end, last) in enumerate(zip(ends.tolist(), np.searchsorted(rows, ends).tolist(), strict=True)):
        labels = rows[first:last] - start, arrays["targets"][first:last]
        examples.append(_Example(arrays["input_ids"][start:end], *labels, reference[at : at + 1]))
        start, first = end, last
    return examples


def _shared(examples: Sequence[_Example], earlier: _Example | None = None) -> list[int]:
    """How many tokens each shares with the one before. It keeps its last, so that every example has a query."""
    counts, before = [], earlier.ids if earlier else np.zeros(0)
    for example in examples:
        most = min(len(before), len(example.ids) - 1)
        counts.append(int(np.append(before[:most] != example.ids[:most], True).argmax()))
        before = example.ids
    return counts


def _laid_out(examples: Sequence[_Example], shared: Sequence[int]) -> Arrays:
    paths, path, tokens = [], np.zeros(0, np.int64), 0
    for example, count in zip(examples, shared, strict=True):
        own = len(example.ids) - count
        path = np.concatenate([path[:count], np.arange(tokens, tokens + own)])
        paths.append(path)
        tokens += own
    lengths, labels = (np.array([len(getattr(each, name)) for each in examples]) for name in ("ids", "rows"))
    arrays = {
        "input_ids": np.concatenate([each.ids[count:] for each, count in zip(examples, shared, strict=True)]),
        "positions": np.concatenate([np.arange(count, length) for length, count in zip(lengths, shared, strict=True)]),
        "lengths": lengths - shared,
        "rows": np.concatenate([path[each.rows] for each, path in zip(examples, paths, strict=True)]),
        "targets": np.concatenate([each.targets for each in examples]),
        "label_counts": labels,
        "owners": np.repeat(np.arange(len(examples)), labels),
        "keys": np.concatenate(paths),
        "key_lengths": lengths,
    }
    reference = np.concatenate([each.reference for each in examples])
    return arrays | ({"reference": reference} if len(reference) else {})


def _begin_alike(passes: Sequence[Arrays]) -> bool:
    """A quick look, so that data with nothing to share costs nothing."""
    heads = set[bytes]()
    for arrays in passes:
        ends = np.cumsum(arrays["lengths"])[:, None]
        places = np.minimum(ends - arrays["lengths"][:, None] + np.arange(_SHORTEST), ends - 1)
        heads.update(map(bytes, arrays["input_ids"][places]))
    return len(heads) < sum(len(arrays["lengths"]) for arrays in passes)


def merged(arrays: Arrays) -> Arrays:
    """One pass with its shared prefixes merged. Its examples keep their order."""
    examples = _examples(arrays)
    return _laid_out(examples, _shared(examples))


def regrouped(passes: Sequence[Arrays], together: int = 1) -> list[Arrays] | None:
    """The same examples, those that begin alike side by side, in passes no larger than these. None if it saves little.

    Every `together` examples in a row stay so, as a preference's two answers must.
    """
    if not _begin_alike(passes):
        return None
    examples = [example for arrays in passes for example in _examples(arrays)]
    groups = [examples[at : at + together] for at in range(0, len(examples), together)]
    groups.sort(key=lambda group: group[0].ids.tobytes())
    sizes = [len(arrays["input_ids"]) for arrays in passes]
    parts, room = list[tuple[list[_Example], list[int]]](), -1.0
    for group in groups:
        shared = _shared(group, parts[-1][0][-1] if parts else None)
        cost = sum(len(each.ids) for each in group) - sum(shared) * (1 - _KEY_COST)
        if cost > room:
            parts.append(([], []))
            room, cost, shared[0] = max(sizes), cost + shared[0] * (1 - _KEY_COST), 0
        parts[-1][0].extend(group)
        parts[-1][1].extend(shared)
        room -= cost
    if sum(sum(shared) for _, shared in parts) < max(1, _LEAST_SAVING * sum(sizes)):
        return None
    return [_laid_out(*part) for part in parts]
