"""Beam search that gives the sequences of transformers' `generate`, and drops each search as soon as it is decided."""

from typing import Protocol

import torch
from torch import Tensor, nn

_SLOTS_AT_A_TIME = 64


class Decoder(Protocol):
    def advance(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """The logits `[searches, beams, vocabulary]` after each beam `parents` is continued by `tokens`."""

    def keep(self, searches: Tensor) -> None:
        """Drops all other searches."""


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


def _best_continuations(logits: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The highest summed log-probabilities over all beams and tokens, with their beams and their tokens."""
    totals = logits.float().log_softmax(2).add_(scores[:, :, None])
    # The best pairs have tokens that are among the best for some beam, and a maximum is far cheaper than `topk`.
    tokens = totals.amax(1).topk(min(count, totals.shape[2]), sorted=False).indices
    candidates = totals.take_along_dim(tokens[:, None], 2).flatten(1)
    best, places = candidates.topk(min(count, candidates.shape[1]))
    return best, places // tokens.shape[1], tokens.gather(1, places % tokens.shape[1])


def beam_search(decoder: Decoder, start: Tensor, beams: int, max_tokens: int, eos: int) -> list[list[int]]:
    """For each start token, the sequence with the highest mean log-probability that the search finds.

    These are transformers' defaults: `length_penalty=1`, `early_stopping=False`.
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
        ended = (tokens == eos) | (length == max_tokens)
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
