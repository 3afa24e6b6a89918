"""The whole model: frames are scaled and projected, and a T5 turns them into tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raymill.config.seq2seq import Model
from raymill.engine.recipe import Batch, Sums
from raymill.errors import InputError
from raymill.models.t5 import layers as t5
from raymill.objectives.next_token import cross_entropy
from raymill.ops.cpu import Linear, dropout
from raymill.ops.segments import Bounds
from raymill.sources.frames.audio import Spectrogram
from raymill.sources.frames.layout import FrameLayout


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
        self.encoder = nn.ModuleList(t5.Layer(shape) for _ in range(shape.layers))
        self.decoder = nn.ModuleList(t5.DecoderLayer(shape) for _ in range(shape.layers))
        self.encoder_bias, self.decoder_bias = t5.RelativeBias(shape, False), t5.RelativeBias(shape, True)
        self.encoder_norm, self.decoder_norm = t5.norm(shape), t5.norm(shape)

    def _drop(self, values: Tensor) -> Tensor:
        return dropout(values, self.shape.dropout if self.training else 0.0)

    def encode(self, frames: Tensor) -> Tensor:
        hidden = self._drop(self.frontend(frames))
        bias = self.encoder_bias(hidden.shape[1])
        for layer in self.encoder:
            hidden = layer(hidden, bias)
        return self._drop(self.encoder_norm(hidden))

    def decode(self, tokens: Tensor, bias: Tensor, memory: Tensor, attending: t5.Attending) -> Tensor:
        """States whose products with the embedding are the next tokens' logits."""
        hidden = self._drop(nn.functional.embedding(tokens, self.embedding))
        for layer in self.decoder:
            hidden = layer(hidden, bias, memory, attending)
        return self._drop(self.decoder_norm(hidden)) * self.shape.hidden**-0.5

    def forward(self, batch: Batch) -> Sums:
        segments, labels = batch.layout("label_lengths"), batch["labels"]
        assert not isinstance(segments, Bounds)
        memory, bias = self.encode(batch["frames"]), self.decoder_bias(segments.longest)
        hidden = self.decode(batch["tokens"], bias, memory, t5.TeacherForcing(segments))
        smoothing = self.smoothing if self.training else 0.0
        real = batch["real"] if batch.static_shapes else None
        loss, right = cross_entropy(hidden, [self.embedding], labels, smoothing=smoothing, real=real)
        return {"loss": loss, "count": len(labels) if real is None else real.sum(), "right": right}
