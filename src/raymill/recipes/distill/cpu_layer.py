"""The encoder layer for fp32 on CPU, with its backward pass written out.

Texts are short and the layer is narrow, so autograd's copies and temporaries would take as long as the products.
"""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymill.ops.dropout import keep_mask
from raymill.ops.linear import HAS_ONEDNN, weight_gradients
from raymill.ops.segments import Segments

aten = torch.ops.aten
_ZERO = torch.zeros((), device="cpu")


def suits(states: Tensor) -> bool:
    return HAS_ONEDNN and states.is_cpu and not torch.is_autocast_enabled("cpu")


class Heads:
    """From `[tokens, parts * hidden]` to `[parts, slots, size]` and back. A bucket has `[texts, heads, width]`."""

    def __init__(self, segments: Segments, heads: int) -> None:
        self.heads, buckets = heads, segments.buckets
        lengths, head = segments.lengths, np.arange(heads)
        widths = np.concatenate([np.full(len(bucket), bucket[0]) for bucket in buckets])
        self.shapes = [(len(bucket) * heads, int(bucket[0])) for bucket in buckets]
        self.stops = list(accumulate(rows * width for rows, width in self.shapes))
        self.tokens = int(lengths.sum())
        # oneDNN compiles and keeps kernels for each number of rows. About 2% of zero rows make those numbers few.
        self.spare = -self.tokens % (1 << max(0, self.tokens.bit_length() - 5))
        # Each token's slot under the first head, and then under each.
        shifts = (np.cumsum(widths) - widths) * heads - (np.cumsum(lengths) - lengths)
        first = np.arange(self.tokens) + np.repeat(shifts, lengths)
        slots = first[:, None] + np.repeat(widths, lengths)[:, None] * head
        # A slot that pads repeats the first token. It is no key, and gets no gradient as a query.
        token, column = np.zeros((2, self.stops[-1]), np.int64)
        token[slots], column[slots] = np.arange(self.tokens)[:, None], head
        hidden_keys = np.full(self.stops[-1], -np.inf, np.float32)
        hidden_keys[slots] = 0
        self.padding = torch.from_numpy(np.flatnonzero(hidden_keys))
        self.key_bias = [bucket.mT for bucket in self.buckets(torch.from_numpy(hidden_keys)[:, None])]
        parts = {count: np.arange(count)[:, None] for count in (1, 3)}
        self._there = {n: torch.from_numpy((token * n + part) * heads + column).ravel() for n, part in parts.items()}
        self._back = {n: torch.from_numpy(slots[:, None] + part * len(token)).ravel() for n, part in parts.items()}

    def spread(self, tokens: Tensor, parts: int) -> Tensor:
        size = tokens.shape[1] // (parts * self.heads)
        return tokens.view(-1, size).index_select(0, self._there[parts]).view(parts, -1, size)

    def join(self, slots: Tensor) -> Tensor:
        parts, _, size = slots.shape
        tokens = slots.new_empty(self.tokens + self.spare, parts * self.heads * size)
        torch.index_select(slots.view(-1, size), 0, self._back[parts], out=tokens[: self.tokens].view(-1, size))
        tokens[self.tokens :] = 0
        return tokens

    def buckets(self, slots: Tensor) -> list[Tensor]:
        """Views `[..., slots, size]` as one `[..., texts * heads, width, size]` for each bucket."""
        pieces = slots.tensor_split(self.stops[:-1], -2)
        return [piece.unflatten(-2, shape) for piece, shape in zip(pieces, self.shapes, strict=True)]


class _Dropout:
    """Draws masks, which the backward pass applies again. Without dropout a mask is None."""

    def __init__(self, rate: float) -> None:
        self._rate, self._factor = rate, 1.0

    def mask(self, like: Tensor) -> Tensor | None:
        if not self._rate:
            return None
        kept, self._factor = keep_mask(like.shape, self._rate)
        return kept.float()

    def __call__(self, values: Tensor, mask: Tensor | None, plus: Tensor = _ZERO, out: Tensor | None = None) -> Tensor:
        if mask is None:
            return values if plus is _ZERO else torch.add(plus, values, out=out)
        return torch.addcmul(plus, values, mask, value=self._factor, out=out)


def _attend(inputs: Tensor, heads: Heads, drop: _Dropout) -> tuple[Tensor, list[Any]]:
    """Also returns each bucket's weights, mask and dropped weights, one after another."""
    mixed, kept = torch.empty_like(inputs[:1]), []
    buckets = zip(heads.buckets(inputs), heads.key_bias, heads.buckets(mixed[0]), strict=True)
    for (query, key, value), bias, out in buckets:
        weights = torch.baddbmm(bias, query, key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
        mask = drop.mask(weights)
        dropped = drop(weights, mask)
        torch.bmm(dropped, value, out=out)
        kept += [weights, mask, dropped]
    return heads.join(mixed), kept


def _attend_backward(grad: Tensor, inputs: Tensor, heads: Heads, drop: _Dropout, kept: list[Any]) -> Tensor:
    mixed, grads = heads.spread(grad, 1)[0].index_fill_(0, heads.padding, 0), torch.empty_like(inputs)
    buckets = zip(*map(heads.buckets, (inputs, mixed, grads)), kept[::3], kept[1::3], kept[2::3], strict=True)
    for (query, key, value), out, into, weights, mask, dropped in buckets:
        torch.bmm(dropped.mT, out, out=into[2])
        scores = torch.bmm(out, value.mT)
        scores = torch._softmax_backward_data(drop(scores, mask, out=scores), weights, -1, torch.float32)
        into[0].baddbmm_(scores, key, beta=0, alpha=query.shape[-1] ** -0.5)
        into[1].baddbmm_(scores.mT, query, beta=0, alpha=query.shape[-1] ** -0.5)
    return heads.join(grads)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """By oneDNN at any size: all layers and many steps share a shape, which repays its set-up."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _linear_backward(grad: Tensor, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _product(grad, weight.T), *weight_gradients(grad, rows, True)


class Layer(torch.autograd.Function):
    """The weights come in the order of use, each followed by its bias."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, heads: Heads, rate: float, eps: float, *weights: Tensor) -> Tensor:
        norm1, packed, out, norm2, up, down = zip(weights[::2], weights[1::2], strict=True)
        drop = _Dropout(rate)
        normed1, *moments1 = torch.native_layer_norm(states, states.shape[1:], *norm1, eps)
        inputs = heads.spread(_product(normed1, *packed), 3)
        mixed, kept = _attend(inputs, heads, drop)
        middle = _product(mixed, *out)
        drop(middle, mask1 := drop.mask(middle), states, middle)
        normed2, *moments2 = torch.native_layer_norm(middle, states.shape[1:], *norm2, eps)
        inner = _product(normed2, *up)
        active = nn.functional.gelu(inner)
        result = _product(drop(active, mask2 := drop.mask(active), out=active), *down)
        drop(result, mask3 := drop.mask(result), middle, result)
        masks = mask1, mask2, mask3
        ctx.save_for_backward(*weights, states, normed1, inputs, mixed, middle, normed2, inner, active, *masks, *kept)
        ctx.rest = len(weights), heads, drop, moments1, moments2
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (count, heads, drop, moments1, moments2), saved = ctx.rest, ctx.saved_tensors
        norm1, packed, out, norm2, up, down = zip(saved[:count:2], saved[1:count:2], strict=True)
        states, normed1, inputs, mixed, middle, normed2, inner, active, mask1, mask2, mask3, *kept = saved[count:]
        size, wanted, grad = states.shape[1:], [True] * 3, grad.contiguous()
        flow, *for_down = _linear_backward(drop(grad, mask3), active, down[0])
        aten.gelu_backward.grad_input(drop(flow, mask2, out=flow), inner, grad_input=flow)
        flow, *for_up = _linear_backward(flow, normed2, up[0])
        flow, *for_norm2 = aten.native_layer_norm_backward(flow, middle, size, *moments2, *norm2, wanted)
        grad = flow.add_(grad)
        flow, *for_out = _linear_backward(drop(grad, mask1), mixed, out[0])
        flow, *for_packed = _linear_backward(_attend_backward(flow, inputs, heads, drop, kept), normed1, packed[0])
        flow, *for_norm1 = aten.native_layer_norm_backward(flow, states, size, *moments1, *norm1, wanted)
        return flow.add_(grad), None, None, None, *for_norm1, *for_packed, *for_out, *for_norm2, *for_up, *for_down
