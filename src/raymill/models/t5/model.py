"""Frames are scaled and projected, and a T5 with fused projections turns them into tokens.

The decoder works on a flat run of tokens, so it never sees padding.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from raymill.config.seq2seq import Model
from raymill.engine.recipe import Batch, Sums
from raymill.errors import InputError
from raymill.objectives.next_token import Logits, cross_entropy
from raymill.ops.attention import attend_padded
from raymill.ops.cpu import Linear, RMSNorm, dropout
from raymill.ops.segments import Bounds, Grid, Segments
from raymill.sources.frames.audio import Spectrogram
from raymill.sources.frames.layout import FrameLayout

EPSILON = 1e-6
MAX_DISTANCE = 128


def norm(shape: Model) -> RMSNorm:
    return RMSNorm(nn.Parameter(torch.ones(shape.hidden)), EPSILON)


def _linear(inputs: int, outputs: int, *variances: float) -> Linear:
    """A fused layer has `outputs` outputs for each of the variances with which T5 initialises its parts."""
    layer = Linear(inputs, outputs * len(variances), bias=False)
    for part, variance in zip(layer.weight.data.split(outputs), variances, strict=True):
        part.normal_(std=variance**0.5)
    return layer


class RelativeBias(nn.Module):
    """What attention adds for the distance between a query and a key. All layers of a stack share it."""

    def __init__(self, shape: Model, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape.relative_buckets, shape.heads) * shape.hidden**-0.5)
        self.causal = causal

    def at(self, behind: Tensor) -> Tensor:
        """`[heads, ...]` for keys that lie this far behind their query."""
        count = len(self.weight) if self.causal else len(self.weight) // 2
        exact, distance = count // 2, behind.clamp(min=0) if self.causal else behind.abs()
        spread = torch.log(distance.clamp(min=exact).float() / exact) / math.log(MAX_DISTANCE / exact) * (count - exact)
        bucket = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=count - 1))
        bucket = bucket if self.causal else bucket + count * (behind < 0)
        return nn.functional.embedding(bucket, self.weight).movedim(-1, 0).contiguous()

    def forward(self, length: int) -> Tensor:
        places = torch.arange(length, device=self.weight.device)
        behind = places[:, None] - places
        return (self.at(behind).masked_fill(behind < 0, -torch.inf) if self.causal else self.at(behind))[None]


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, dropout_p: float = 0.0) -> Tensor:
    """Attention over `[segments, places, heads, size]`. T5 does not scale its scores."""
    heads = (part.transpose(1, 2) for part in (query, key, value))
    return attend_padded(*heads, scale=1.0, mask=bias, dropout=dropout_p).transpose(1, 2)


class Layer(nn.Module):
    """An encoder layer."""

    def __init__(self, shape: Model) -> None:
        super().__init__()
        hidden, inner = shape.hidden, shape.heads * shape.head_size
        self.shape = shape
        self.own_norm = norm(shape)
        self.own_qkv = _linear(hidden, inner, 1 / (hidden * shape.head_size), 1 / hidden, 1 / hidden)
        self.own_out = _linear(inner, hidden, 1 / inner)
        self.wide_norm = norm(shape)
        self.wide_in = _linear(hidden, shape.feed_forward, 1 / hidden)
        self.wide_out = _linear(shape.feed_forward, hidden, 1 / shape.feed_forward)

    @property
    def dropout_p(self) -> float:
        return self.shape.dropout if self.training else 0.0

    def heads(self, projected: Tensor) -> Tensor:
        """`[..., parts, heads, size]` from the result of a fused layer."""
        return projected.unflatten(-1, (-1, self.shape.heads, self.shape.head_size))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        wide = dropout(self.wide_in(self.wide_norm(hidden)).relu(), self.dropout_p)
        return hidden + dropout(self.wide_out(wide), self.dropout_p)

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.heads(self.own_qkv(self.own_norm(hidden))).unbind(-3)
        seen = attend(query, key, value, bias, self.dropout_p)
        return self.feed_forward(hidden + dropout(self.own_out(seen.flatten(-2)), self.dropout_p))


class Attending(Protocol):
    """How the decoder's tokens see each other and the encoder's frames, which differs between training and search."""

    def to_tokens(self, layer: "DecoderLayer", qkv: Tensor, bias: Tensor) -> Tensor: ...

    def to_frames(self, layer: "DecoderLayer", query: Tensor, memory: Tensor) -> Tensor: ...


class DecoderLayer(Layer):
    def __init__(self, shape: Model) -> None:
        super().__init__(shape)
        hidden, inner = shape.hidden, shape.heads * shape.head_size
        self.cross_norm = norm(shape)
        self.cross_q = _linear(hidden, inner, 1 / (hidden * shape.head_size))
        self.cross_kv = _linear(hidden, inner, 1 / hidden, 1 / hidden)
        self.cross_out = _linear(inner, hidden, 1 / inner)

    def forward(self, hidden: Tensor, bias: Tensor, memory: Tensor, attending: Attending) -> Tensor:  # type: ignore[override]
        seen = attending.to_tokens(self, self.heads(self.own_qkv(self.own_norm(hidden))), bias)
        hidden = hidden + dropout(self.own_out(seen.flatten(-2)), self.dropout_p)
        seen = attending.to_frames(self, self.heads(self.cross_q(self.cross_norm(hidden))).squeeze(-3), memory)
        return self.feed_forward(hidden + dropout(self.cross_out(seen.flatten(-2)), self.dropout_p))


class TeacherForcing:
    """Attention for known labels: `[tokens, ...]` in, padded only among segments with a like number of them."""

    def __init__(self, segments: Segments | Grid) -> None:
        self.segments = segments

    def to_tokens(self, layer: DecoderLayer, qkv: Tensor, bias: Tensor) -> Tensor:
        seen = []
        for bucket in self.segments.pad(qkv):
            query, key, value = bucket.unbind(-3)
            width = bucket.shape[1]
            # Padding comes last, where the causal bias hides it.
            seen.append(attend(query, key, value, bias[..., :width, :width], layer.dropout_p))
        return self.segments.unpad(seen)

    def to_frames(self, layer: DecoderLayer, query: Tensor, memory: Tensor) -> Tensor:
        queries, frames = self.segments.pad(query), layer.heads(layer.cross_kv(memory))
        sizes = [bucket.shape[0] for bucket in queries]
        buckets = zip(queries, *(part.split(sizes) for part in frames.unbind(-3)), strict=True)
        return self.segments.unpad([attend(query, key, value, None, layer.dropout_p) for query, key, value in buckets])


def has_projection(shape: Model, layout: FrameLayout) -> bool:
    if shape.projection is False and layout.bins != shape.hidden:
        raise InputError(
            f"model.projection: is needed, as frames have {layout.bins} bins and model.hidden is {shape.hidden}"
        )
    return shape.projection or layout.bins != shape.hidden


class Frontend(nn.Module):
    """From `[segments, frames, bins]` to T5's `inputs_embeds`, which has one more frame to mark the end."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: Model, layout: FrameLayout, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))
        self.projection = Linear(layout.bins, shape.hidden) if has_projection(shape, layout) else None
        self.end_frame = nn.Parameter(torch.randn(shape.hidden))
        self.positions = nn.Parameter(torch.randn(layout.frames + 1, shape.hidden)) if shape.positions else None

    def forward(self, frames: Tensor) -> Tensor:
        frames = (frames - self.mean).div_(self.std)
        frames = frames if self.projection is None else self.projection(frames).float()
        frames = torch.cat([frames, self.end_frame.expand(len(frames), 1, -1)], 1)
        return frames if self.positions is None else frames + self.positions


class Transcriber(nn.Module):
    def __init__(self, shape: Model, layout: FrameLayout, frontend: Frontend, smoothing: float = 0.0) -> None:
        super().__init__()
        self.shape, self.layout, self.smoothing = shape, layout, smoothing
        self.frontend = frontend
        self.sound: Spectrogram | None = None  # how its frames were computed, if that is known
        self.embedding = nn.Parameter(torch.randn(layout.tokens, shape.hidden))
        self.encoder = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.decoder = nn.ModuleList(DecoderLayer(shape) for _ in range(shape.layers))
        self.encoder_bias, self.decoder_bias = RelativeBias(shape, False), RelativeBias(shape, True)
        self.encoder_norm, self.decoder_norm = norm(shape), norm(shape)

    def _drop(self, values: Tensor) -> Tensor:
        return dropout(values, self.shape.dropout if self.training else 0.0)

    def encode(self, frames: Tensor) -> Tensor:
        hidden = self._drop(self.frontend(frames))
        bias = self.encoder_bias(hidden.shape[1])
        for layer in self.encoder:
            hidden = layer(hidden, bias)
        return self._drop(self.encoder_norm(hidden))

    def decode(self, tokens: Tensor, bias: Tensor, memory: Tensor, attending: Attending) -> Tensor:
        """States whose products with the embedding are the next tokens' logits."""
        hidden = self._drop(nn.functional.embedding(tokens, self.embedding))
        for layer in self.decoder:
            hidden = layer(hidden, bias, memory, attending)
        return self._drop(self.decoder_norm(hidden)) * self.shape.hidden**-0.5

    def forward(self, batch: Batch) -> Sums:
        segments, labels = batch.layout("label_lengths"), batch["labels"]
        assert not isinstance(segments, Bounds)
        memory, bias = self.encode(batch["frames"]), self.decoder_bias(segments.longest)
        hidden = self.decode(batch["tokens"], bias, memory, TeacherForcing(segments))
        smoothing = self.smoothing if self.training else 0.0
        real = batch.real
        loss, _, right = cross_entropy(Logits(hidden, [self.embedding]), labels, real, smoothing)
        return {"loss": loss, "count": len(labels) if real is None else real.sum(), "right": right}
