"""The student, over a flat run of tokens. Its weights are named as in torch's `TransformerEncoder`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymill.engine.recipe import Batch, Sums
from raymill.errors import InputError
from raymill.objectives.teacher_vectors import VectorLoss
from raymill.ops.attention import attend
from raymill.ops.cpu import Linear, dropout, linear
from raymill.ops.segments import AttentionLayout
from raymill.sources.teacher_vectors.token_map import UNK, TokenMap

TOKEN_TYPES = 2
# torch's own 1.0 is so large that a learning rate of 3e-4 hardly moves the embedding of a rare token.
_EMBEDDING_SCALE = 0.02


@dataclass(frozen=True)
class Shape:
    vocab: int
    positions: int
    hidden: int
    heads: int
    feed_forward: int
    layers: int
    width: int  # of the teacher's vectors
    longest: int | None = None  # the positions that have been trained, if that is known
    post_norm: bool = False  # BERT's layers on a teacher's frozen embeddings: the norm comes first, and no projection
    eps: float = 1e-5
    compact: bool = False  # the tokens that are read as [UNK] have no embedding
    token_types: bool = True  # the ONNX files need them

    @property
    def accepted(self) -> int:
        return self.longest or self.positions

    @property
    def parameters(self) -> int:
        """Without biases and norms."""
        layer = 4 * self.hidden + 2 * self.feed_forward
        return self.hidden * (self.vocab + self.positions + TOKEN_TYPES + self.layers * layer + self.width)


class _Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * shape.hidden, shape.hidden)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * shape.hidden))
        self.out_proj = Linear(shape.hidden, shape.hidden)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, states: Tensor, segments: AttentionLayout, rate: float) -> Tensor:
        projected = linear(states, self.in_proj_weight, self.in_proj_bias).unflatten(1, (3, self.heads, -1))
        query, key, value = projected.unbind(1)
        return self.out_proj(attend(query, key, value, segments, causal=False, dropout=rate).flatten(1))


class Layer(nn.Module):
    def __init__(self, shape: Shape, rate: float) -> None:
        super().__init__()
        self.rate, self.post_norm = rate, shape.post_norm
        self.self_attn = _Attention(shape)
        self.linear1, self.linear2 = Linear(shape.hidden, shape.feed_forward), Linear(shape.feed_forward, shape.hidden)
        self.norm1, self.norm2 = nn.LayerNorm(shape.hidden, shape.eps), nn.LayerNorm(shape.hidden, shape.eps)

    def forward(self, states: Tensor, segments: AttentionLayout) -> Tensor:
        rate = self.rate if self.training else 0.0

        def feed_forward(states: Tensor) -> Tensor:
            return self.linear2(dropout(nn.functional.gelu(self.linear1(states)), rate))

        for block, norm in (
            (partial(self.self_attn, segments=segments, rate=rate), self.norm1),
            (feed_forward, self.norm2),
        ):
            states = states + dropout(block(states if self.post_norm else norm(states)), rate)
            states = norm(states) if self.post_norm else states
        return states


class Student(nn.Module):
    read_as: Tensor  # for each token, the row of its embedding

    def __init__(
        self,
        shape: Shape,
        token_map: TokenMap,
        rate: float = 0.0,
        cosine_weight: float = 0.0,
        unseen: Sequence[int] = (),
    ) -> None:
        """The `unseen` tokens are read as [UNK]: training never shows them, so their embeddings would stay random."""
        super().__init__()
        self.shape, self.token_map, self.cosine_weight = shape, token_map, cosine_weight
        self.teacher: dict[str, Any] = {}  # where its data came from
        known = np.isin(np.arange(shape.vocab), unseen, invert=True)
        rows = np.cumsum(known) - 1 if shape.compact else np.arange(shape.vocab)
        self.token_embedding = nn.Embedding(int(rows[-1]) + 1, shape.hidden)
        self.position_embedding = nn.Embedding(shape.positions, shape.hidden)
        self.type_embedding = nn.Embedding(TOKEN_TYPES, shape.hidden)
        for table in (self.token_embedding, self.position_embedding, self.type_embedding):
            nn.init.normal_(table.weight, std=_EMBEDDING_SCALE)
            # Frozen, the words and positions that training does not show stay comparable to those that it does.
            table.requires_grad_(not shape.post_norm)
        self.layers = [Layer(shape, rate) for _ in range(shape.layers)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(self.layers)})
        self.norm = nn.LayerNorm(shape.hidden, shape.eps)
        self.projection = nn.Identity() if shape.post_norm else Linear(shape.hidden, shape.width)
        self.register_buffer("read_as", torch.tensor(np.where(known, rows, UNK)), persistent=False)

    def weights(self) -> dict[str, Tensor]:
        """On the CPU, with each token's embedding as the forward pass reads it."""
        state = self.state_dict() | {"token_embedding.weight": self.token_embedding.weight[self.read_as]}
        return {name: weight.detach().cpu().contiguous() for name, weight in state.items()}

    def vectors(self, batch: Batch) -> Tensor:
        segments = batch.layout()
        if not batch.static_shapes and segments.longest > self.shape.positions:
            raise InputError(f"a text has {segments.longest:,} tokens, and the student takes {self.shape.positions:,}")
        places = self.position_embedding(batch["positions"]) + self.type_embedding.weight[0]
        states = self.token_embedding(self.read_as[batch["ids"]]) + places
        states = self.norm(states) if self.shape.post_norm else states
        for layer in self.layers:
            states = layer(states, segments)
        return (states if self.shape.post_norm else self.projection(self.norm(states))).float()

    def forward(self, batch: Batch) -> Sums:
        vectors = self.vectors(batch)
        count = batch["real"].sum() if batch.static_shapes else len(vectors)
        # A padding token's vector and target are then both zero, which has a known loss and no gradient.
        vectors = vectors * batch["real"][:, None] if batch.static_shapes else vectors
        loss, error, cosine = VectorLoss.apply(vectors, batch["targets"].float(), self.cosine_weight)
        loss = loss - self.cosine_weight * (len(vectors) - count)
        return {"loss": loss, "count": count, "error": error.detach(), "cosine": cosine.detach()}
