"""The embeddings of added tokens, as separate weights: they have their own learning rate, and train under LoRA."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from raymill.errors import InputError

# Added rows lie closer to the mean than trained ones, so that together they do not outvote a tied head's tokens.
_SPREAD = 0.5


class _Extended(nn.Module):
    """`added` has a row that stands in for each of the `replaced` tokens', and then the rows that follow `base`'s."""

    def __init__(self, base: Any, added: nn.Parameter, replaced: Sequence[int]) -> None:
        super().__init__()
        self.base, self.added, self.replaced = base, added, list(replaced)

    def parts(self) -> list[Tensor]:
        """The whole matrix as runs of rows, none of them copied."""
        if not self.replaced:
            return [self.weight, self.added]
        starts, parts = [0, *(token + 1 for token in self.replaced)], []
        for row, token in enumerate(self.replaced):
            parts += [self.weight[starts[row] : token], self.added[row : row + 1]]
        return [part for part in (*parts, self.weight[starts[-1] :], self.added[len(self.replaced) :]) if len(part)]

    @property
    def weight(self) -> Tensor:
        """Some architectures ask for its type or device."""
        return self.base.weight


class ExtendedEmbedding(_Extended):
    def forward(self, ids: Tensor) -> Tensor:
        first = len(self.base.weight)
        known = self.base(ids.clamp(max=first - 1))
        rows = torch.where(ids < first, -1, ids - first + len(self.replaced))
        for row, token in enumerate(self.replaced):
            rows = torch.where(ids == token, row, rows)
        added = nn.functional.embedding(rows.clamp(min=0), self.added)
        scale = getattr(self.base, "embed_scale", None)
        return torch.where((rows < 0)[..., None], known, (added if scale is None else added * scale).to(known.dtype))


class ExtendedHead(_Extended):
    def forward(self, hidden: Tensor) -> Tensor:
        known = self.base(hidden)
        added = nn.functional.linear(hidden, self.added.to(hidden.dtype)).to(known.dtype)
        logits, bias = torch.cat([known, added[..., len(self.replaced) :]], -1), self.base.bias
        for row, token in enumerate(self.replaced):
            logits[..., token] = added[..., row] + (0 if bias is None else bias[token])
        return logits


def layers(lm: Any) -> tuple[Any, Any]:
    return lm.get_input_embeddings(), lm.get_output_embeddings()


def is_tied(lm: Any) -> bool:
    embedding, head = layers(lm)
    return head.weight is embedding.weight


def _set_rows(layer: Any, weight: nn.Parameter) -> None:
    layer.weight = weight
    if isinstance(layer, nn.Embedding):
        layer.num_embeddings = len(weight)
    else:
        layer.out_features = len(weight)


def _started(known: Tensor, count: int, pieces: list[list[int]] | None) -> Tensor:
    known = known.float()
    if pieces is not None and not known.is_meta:
        return torch.stack([known[ids].mean(0) for ids in pieces])
    spread, mean = torch.std_mean(known, 0)
    return torch.randn(count, known.shape[1]).mul_(spread * _SPREAD).add_(mean)


@torch.no_grad()
def resize(lm: Any, size: int, new_rows: dict[str, Any] | None) -> None:
    """Grows the vocabulary to `size`, and starts the rows of new tokens, each distinct."""
    embedding, head = layers(lm)
    if size == len(embedding.weight) and not new_rows:
        return
    if getattr(head, "bias", None) is not None or not (
        type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")
    ):
        raise InputError(f"model.name: tokens cannot be added to a {lm.config.model_type} model")
    grown: dict[Tensor, nn.Parameter] = {}
    for layer in (embedding, head):
        if layer.weight not in grown:
            rows = torch.cat([layer.weight, layer.weight.new_zeros(size - len(layer.weight), layer.weight.shape[1])])
            if new_rows:
                first, count = new_rows["first"], new_rows["count"]
                rows[first : first + count] = _started(rows[: min(first, len(layer.weight))], count, new_rows["pieces"])
            grown[layer.weight] = nn.Parameter(rows)
        _set_rows(layer, grown[layer.weight])
    lm.config.get_text_config().vocab_size = size
    if hasattr(lm, "vocab_size"):
        lm.vocab_size = size


def split(lm: Any, first: int | None, replaced: Sequence[int] = ()) -> None:
    """Makes the rows of the `replaced` tokens, and those from `first` on, a trained weight of their own."""
    embedding, head = layers(lm)
    parts: dict[Tensor, tuple[nn.Parameter, nn.Parameter]] = {}
    for layer in (embedding, head):
        if (whole := layer.weight) not in parts:
            known = whole if first is None else nn.Parameter(whole.data[:first].clone(), whole.requires_grad)
            parts[whole] = known, nn.Parameter(whole.data[[*replaced, *range(len(known), len(whole))]].float())
    pairs = [parts[layer.weight] for layer in (embedding, head)]
    _set_rows(embedding, pairs[0][0])
    _set_rows(head, pairs[1][0])
    lm.set_input_embeddings(ExtendedEmbedding(embedding, pairs[0][1], replaced))
    lm.set_output_embeddings(ExtendedHead(head, pairs[1][1], replaced))


@contextmanager
def joined(lm: Any) -> Iterator[None]:
    """The model as plain transformers has it."""
    embedding, head = layers(lm)
    if not isinstance(embedding, ExtendedEmbedding):
        yield
        return
    known = [layer.base.weight for layer in (embedding, head)]
    wholes = {layer.added: layer for layer in (embedding, head)}
    rows = {
        added: nn.Parameter(torch.cat([part.data.float() for part in layer.parts()])) for added, layer in wholes.items()
    }
    for layer in (embedding, head):
        _set_rows(layer.base, rows[layer.added])
    lm.set_input_embeddings(embedding.base)
    lm.set_output_embeddings(head.base)
    try:
        yield
    finally:
        for layer, weight in zip((embedding, head), known, strict=True):
            _set_rows(layer.base, weight)
        lm.set_input_embeddings(embedding)
        lm.set_output_embeddings(head)
