"""Keys and values for generating many answers at once, which begin and end at different times.

Rows of like length form a group, with one padded cache. All groups go through the model as one flat run of tokens.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raymill.ops.attention import attend, attend_padded, causal_mask
from raymill.ops.segments import Branches

_GROWTH = 64  # places that a cache takes at a time


@dataclass
class Group:
    lengths: np.ndarray  # the tokens that each row has in the cache
    layers: dict[object, Tensor] = field(default_factory=dict)  # `[2, rows, heads, places, size]`: keys and values

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        last = len(self.lengths) - 1
        for layer, cache in self.layers.items():
            if row != last:
                cache[:, row] = cache[:, last]
            self.layers[layer] = cache[:, :last]
        self.lengths[row] = self.lengths[last]
        self.lengths = self.lengths[:last]


class KeyValueCache:
    """For one pass: each row of the groups gets one more token or, given the prompts' layout, its whole prompt."""

    def __init__(self, groups: list[Group], device: torch.device, prompts: Branches | None = None) -> None:
        self._groups, self._prompts = groups, prompts
        self._lengths = [torch.from_numpy(group.lengths).to(device) for group in groups]
        self._behind = [
            lengths[:, None, None, None] - torch.arange(int(group.lengths.max()) + 1, device=device)
            for group, lengths in zip(groups, self._lengths, strict=True)
        ]

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """As `attention.attend`."""
        new = torch.stack([key.to(value.dtype), value])
        if self._prompts:
            self._fill(layer, new.index_select(1, self._prompts.key_tokens))
            return attend(query, key, value, self._prompts, causal=True, **options)
        window, sizes, results = options.pop("window"), [len(group.lengths) for group in self._groups], []
        options["scale"] = options["scale"] or query.shape[-1] ** -0.5
        parts = zip(self._groups, self._lengths, self._behind, query.split(sizes), new.split(sizes, 1), strict=True)
        for group, lengths, behind, asked, added in parts:
            if (width := behind.shape[-1]) > (cache := group.layers[layer]).shape[3]:
                cache = group.layers[layer] = torch.nn.functional.pad(cache, (0, 0, 0, _GROWTH))
            cache.transpose(2, 3)[:, torch.arange(len(lengths), device=lengths.device), lengths] = added
            mask = causal_mask(behind, window)
            # Heads that share keys count as queries of one head, so that the cache is read once.
            heads = asked.to(value.dtype).unflatten(
                1, (key.shape[1] if options["sinks"] is None else query.shape[1], -1)
            )
            results.append(attend_padded(heads, *cache[:, :, :, :width], mask=mask, **options).flatten(1, 2))
        return torch.cat(results)

    def _fill(self, layer: object, new: Tensor) -> None:
        prompts = iter(new.split(np.concatenate([group.lengths for group in self._groups]).tolist(), 1))
        for group in self._groups:
            places = int(group.lengths.max()) + _GROWTH
            cache = group.layers[layer] = new.new_zeros(2, len(group.lengths), new.shape[2], places, new.shape[3])
            for row, length in enumerate(group.lengths.tolist()):
                cache[:, row, :, :length] = next(prompts).transpose(1, 2)
