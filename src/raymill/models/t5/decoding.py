"""Beam search over the model. All beams of a segment share its frames' keys and values, and their common past."""

import numpy as np
import torch
from torch import Tensor, nn

from raymill.config.seq2seq import Generate
from raymill.models.t5.model import DecoderLayer, Transcriber, attend
from raymill.ops.cpu import matmul
from raymill.sources.frames.notes import EOS

_SLOTS_AT_A_TIME = 64
# Over all segments: enough for fast matrix multiplications, and fixed so that the hardware changes no result.
_BEAMS_AT_ONCE = 512
_MOST_SEGMENTS = 128


class Ancestry:
    """A tree of each search's tokens, so that the keys and values of a token are stored once and never moved.

    Beams share most of their past. Each token has a slot, and a slot that no beam descends from is used again.
    """

    def __init__(self, searches: int, device: torch.device) -> None:
        self.seen = torch.zeros(searches, 1, 0, dtype=torch.bool, device=device)  # [searches, beams, slots]
        self.ages = torch.zeros(searches, 0, dtype=torch.long, device=device)  # steps since each slot was filled
        self._newest = self.ages

    def keep(self, searches: Tensor) -> None:
        self.seen, self.ages = self.seen[searches], self.ages[searches]

    def advance(self, parents: Tensor) -> None:
        """Gives each new beam its parent's past, and a slot for its own token."""
        seen, beams = self.seen.take_along_dim(parents[:, :, None], 1), parents.shape[1]
        used = seen.any(1)
        more = (0, max(0, int(used.sum(1).max()) + beams - used.shape[1]))
        self._newest = nn.functional.pad(used, more).byte().argsort(dim=1, stable=True)[:, :beams]
        self.seen = nn.functional.pad(seen, more).scatter_(2, self._newest[:, :, None], True)
        self.ages = nn.functional.pad(self.ages + 1, more).scatter_(1, self._newest, 0)

    def store(self, cache: Tensor | None, newest: Tensor) -> Tensor:
        """Puts `[searches, beams, ..., size]` into its slots of a cache `[searches, ..., slots, size]`, which grows."""
        cache = newest[:, :0].movedim(1, -2) if cache is None else cache
        if (missing := self.ages.shape[1] - cache.shape[-2]) > 0:
            cache = nn.functional.pad(cache, (0, 0, 0, missing + _SLOTS_AT_A_TIME))
        cache.movedim(-2, 1)[torch.arange(len(cache), device=cache.device)[:, None], self._newest] = newest
        return cache


class _Decoder:
    """The decoder's state between steps. Its tensors are `[segments, beams, ...]`."""

    def __init__(self, model: Transcriber, frames: Tensor) -> None:
        self.model, self.memory = model, model.encode(frames)
        self.ancestry = Ancestry(len(frames), frames.device)
        self.frames: dict[DecoderLayer, Tensor] = {}  # [segments, 2, heads, frames, size]
        self.past: dict[DecoderLayer, Tensor] = {}  # [segments, 2, heads, slots, size]

    def keep(self, searches: Tensor) -> None:
        """Drops all other searches."""
        self.ancestry.keep(searches)
        for cache in (self.frames, self.past):
            for layer, stored in cache.items():
                cache[layer] = stored.index_select(0, searches)

    def advance(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """The logits `[searches, beams, vocabulary]` after each beam `parents` is continued by `tokens`."""
        self.ancestry.advance(parents)
        bias = self.model.decoder_bias.at(self.ancestry.ages).transpose(0, 1)[:, :, None]
        bias = torch.where(self.ancestry.seen[:, None], bias, -torch.inf)
        return matmul(self.model.decode(tokens, bias, self.memory, self), self.model.embedding)

    def to_tokens(self, layer: DecoderLayer, qkv: Tensor, bias: Tensor) -> Tensor:
        self.past[layer] = self.ancestry.store(self.past.get(layer), qkv[:, :, 1:])
        key, value = self.past[layer].movedim(-2, 1)[:, : bias.shape[-1]].unbind(-3)
        return attend(qkv[:, :, 0], key, value, bias)

    def to_frames(self, layer: DecoderLayer, query: Tensor, memory: Tensor) -> Tensor:
        if layer not in self.frames:
            self.frames[layer] = layer.heads(layer.cross_kv(memory)).movedim(1, -2).contiguous()
        key, value = self.frames[layer].movedim(-2, 1).unbind(-3)
        return attend(query, key, value)


def _best_continuations(logits: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The highest summed log-probabilities over all beams and tokens, with their beams and their tokens."""
    totals = logits.float().log_softmax(2).add_(scores[:, :, None])
    # The best pairs have tokens that are among the best for some beam, and a maximum is far cheaper than `topk`.
    tokens = totals.amax(1).topk(min(count, totals.shape[2]), sorted=False).indices
    candidates = totals.take_along_dim(tokens[:, None], 2).flatten(1)
    best, places = candidates.topk(min(count, candidates.shape[1]))
    return best, places // tokens.shape[1], tokens.gather(1, places % tokens.shape[1])


def _beam_search(decoder: _Decoder, start: Tensor, beams: int, max_tokens: int) -> list[list[int]]:
    """For each start token, the sequence with the highest mean log-probability that the search finds.

    It equals that of transformers' `generate` at its defaults (`length_penalty=1`, `early_stopping=False`), but each
    search is dropped from the batch as soon as it is decided.
    """
    results: list[list[int]] = [[] for _ in start]
    open_searches = torch.arange(len(start), device=start.device)
    tokens, parents = start[:, None], torch.zeros_like(start)[:, None]
    sequences, scores = start.new_zeros(len(start), 1, 0), torch.zeros_like(tokens, dtype=torch.float32)
    finished = scores.new_full((len(start), beams), -torch.inf)  # the best scores of ended sequences, in order
    winners = start.new_full((len(start), max_tokens), -1)
    for length in range(1, max_tokens + 1):
        # Twice as many as there are beams, since each beam may end.
        scores, parents, tokens = _best_continuations(decoder.advance(tokens, parents), scores, 2 * beams)
        sequences = torch.cat([sequences.take_along_dim(parents[:, :, None], 1), tokens[:, :, None]], 2)
        ended = (tokens == EOS) | (length == max_tokens)
        means = (scores / length).masked_fill(~ended, -torch.inf)[:, :beams]
        best, place = means.max(1, keepdim=True)
        challengers = sequences.take_along_dim(place[:, :, None], 1)[:, 0]
        winners[:, :length] = torch.where(best > finished[:, :1], challengers, winners[:, :length])
        finished = torch.cat([finished, means], 1).topk(beams).values

        scores, going = scores.masked_fill(ended, -torch.inf).topk(min(beams, scores.shape[1]))
        tokens, parents = tokens.gather(1, going), parents.gather(1, going)
        sequences = sequences.take_along_dim(going[:, :, None], 1)
        # The first test is transformers'. The second is exact: a sum only falls, so no beam can still win.
        undecided = (scores[:, 0] / length > finished[:, -1]) & (scores[:, 0] / max_tokens >= finished[:, 0])
        if not undecided.all():
            for search, winner in zip(open_searches[~undecided].tolist(), winners[~undecided].tolist(), strict=True):
                results[search] = [token for token in winner if token >= 0]
            if not len(kept := undecided.nonzero()[:, 0]):
                break
            decoder.keep(kept)
            open_searches, tokens, parents, sequences, scores, finished, winners = (
                state[kept] for state in (open_searches, tokens, parents, sequences, scores, finished, winners)
            )
    return results


def group_size(settings: Generate) -> int:
    return min(_MOST_SEGMENTS, max(1, _BEAMS_AT_ONCE // settings.beams))


def transcribe(model: Transcriber, frames: np.ndarray, settings: Generate) -> list[list[int]]:
    """The tokens for each of `[segments, frames, bins]`, with the end token unless `max_tokens` came first."""
    layout, device, size = model.layout, model.embedding.device, group_size(settings)
    found = []
    for at in range(0, len(frames), size):
        group = torch.tensor(frames[at : at + size], device=device)
        start = torch.full((len(group),), layout.pad, device=device)
        limit = settings.max_tokens or layout.max_tokens
        found += _beam_search(_Decoder(model, group), start, settings.beams, limit)
    return found
