"""Beam search over the model. All beams of a segment share its frames' keys and values, and their common past."""

import numpy as np
import torch
from torch import Tensor

from raymill.config.seq2seq import Generate
from raymill.models.t5 import layers as t5
from raymill.models.t5.beam_search import Ancestry, beam_search
from raymill.models.t5.model import Transcriber
from raymill.ops.cpu import matmul
from raymill.sources.frames.notes import EOS

# Beams in one search: enough for fast matrix multiplications, and fixed so that the hardware changes no result.
_ROWS = 512
_MOST_SEGMENTS = 128


class _Searching:
    """The decoder's state between steps. Its tensors are `[segments, beams, ...]`."""

    def __init__(self, model: Transcriber, frames: Tensor) -> None:
        self.model, self.memory = model, model.encode(frames)
        self.ancestry = Ancestry(len(frames), frames.device)
        self.frames: dict[t5.DecoderLayer, Tensor] = {}  # [segments, 2, heads, frames, size]
        self.past: dict[t5.DecoderLayer, Tensor] = {}  # [segments, 2, heads, slots, size]

    def keep(self, searches: Tensor) -> None:
        self.ancestry.keep(searches)
        for cache in (self.frames, self.past):
            for layer, stored in cache.items():
                cache[layer] = stored.index_select(0, searches)

    def advance(self, tokens: Tensor, parents: Tensor) -> Tensor:
        self.ancestry.advance(parents)
        bias = self.model.decoder_bias.at(self.ancestry.ages).transpose(0, 1)[:, :, None]
        bias = torch.where(self.ancestry.seen[:, None], bias, -torch.inf)
        return matmul(self.model.decode(tokens, bias, self.memory, self), self.model.embedding)

    def to_tokens(self, layer: t5.DecoderLayer, qkv: Tensor, bias: Tensor) -> Tensor:
        self.past[layer] = self.ancestry.store(self.past.get(layer), qkv[:, :, 1:])
        key, value = self.past[layer].movedim(-2, 1)[:, : bias.shape[-1]].unbind(-3)
        return t5.attend(qkv[:, :, 0], key, value, bias)

    def to_frames(self, layer: t5.DecoderLayer, query: Tensor, memory: Tensor) -> Tensor:
        if layer not in self.frames:
            self.frames[layer] = layer.heads(layer.cross_kv(memory)).movedim(1, -2).contiguous()
        key, value = self.frames[layer].movedim(-2, 1).unbind(-3)
        return t5.attend(query, key, value)


def group_size(settings: Generate) -> int:
    return min(_MOST_SEGMENTS, max(1, _ROWS // settings.beams))


def transcribe(model: Transcriber, frames: np.ndarray, settings: Generate) -> list[list[int]]:
    """The tokens for each of `[segments, frames, bins]`, with the end token unless `max_tokens` came first."""
    layout, device, size = model.layout, model.embedding.device, group_size(settings)
    found = []
    for at in range(0, len(frames), size):
        group = torch.tensor(frames[at : at + size], device=device)
        start = torch.full((len(group),), layout.pad, device=device)
        limit = settings.max_tokens or 2 * layout.frames
        found += beam_search(_Searching(model, group), start, settings.beams, limit, EOS)
    return found
