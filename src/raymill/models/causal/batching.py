"""Continuous batching: many prompts share each forward pass, and a finished row makes room for the next prompt."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from raymill.config.causal import Generate
from raymill.data import prefixes
from raymill.engine import hardware
from raymill.engine.recipe import Batch
from raymill.models.causal.model import CausalLM
from raymill.ops.cpu import matmul_dtype
from raymill.ops.kv_cache import Group, KeyValueCache
from raymill.sources import tokens

# Dividing by less could overflow, and would choose the likeliest token anyway.
COLDEST = 1e-6
_MOST_ROWS, _PROMPT_TOKENS = 256, 4096  # in a pass
_CPU_CACHE_BYTES, _GPU_SHARE = 4 << 30, 0.5

type Tokens = Sequence[int] | np.ndarray


class Constraint(NamedTuple):
    allowed: Callable[[Sequence[int]], Tokens]  # the tokens that may follow an answer, each time that it grows
    seed: int


@dataclass
class _Row:
    number: int
    prompt: Sequence[int]
    constraint: Constraint | None
    answer: list[int] = field(default_factory=list)
    random: np.random.Generator | None = None

    def draw(self, seed: int) -> float:
        """By the seed and the prompt alone, so that no answer depends on the others."""
        seed = self.constraint.seed if self.constraint else seed
        self.random = self.random or np.random.default_rng([seed, zlib.crc32(np.array(self.prompt, "<i4").tobytes())])
        return self.random.random()


def only(logits: Tensor, allowed: Tokens) -> Tensor:
    """With no chance for the other tokens."""
    ids = torch.from_numpy(np.asarray(allowed)).to(logits.device)
    return torch.full_like(logits, -torch.inf).index_copy_(-1, ids, logits[..., ids])


def suits(model: CausalLM, prompt: Sequence[int], settings: Generate) -> bool:
    fits = not model.context or len(prompt) + settings.length <= model.context + 1
    return model.packed and fits and not (model.recurrent or hasattr(model, "unshard"))


def _choose(model: CausalLM, hidden: Tensor, rows: Sequence[_Row], settings: Generate) -> None:
    # A model may have more rows than its tokenizer has tokens.
    logits = model.logits(hidden).rows(slice(None), matmul_dtype(hidden))[:, : model.encoder.backend.get_vocab_size()]
    for at, row in enumerate(rows):
        if row.constraint:
            logits[at] = only(logits[at], row.constraint.allowed(row.answer))
    if settings.temperature <= COLDEST:
        chosen = logits.argmax(1)
    else:
        best, ids = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
        best = transformers.TopPLogitsWarper(settings.top_p)(ids, best / settings.temperature)
        totals = best.double().softmax(1).cumsum(1)
        draws = totals.new_tensor([[row.draw(settings.seed)] for row in rows]) * totals[:, -1:]
        chosen = ids.gather(1, torch.searchsorted(totals, draws))[:, 0]
    for row, token in zip(rows, chosen.tolist(), strict=True):
        row.answer.append(token)


def _start(model: CausalLM, rows: list[_Row], settings: Generate) -> list[tuple[Group, list[_Row]]]:
    """Runs the prompts, which come longest first, and gives each its first token."""
    members: list[list[_Row]] = []
    for row in rows:
        if not members or len(row.prompt) < 0.6 * len(members[-1][0].prompt) - 32:
            members.append([])
        members[-1].append(row)
    groups = [Group(np.array([len(row.prompt) for row in each])) for each in members]
    # As examples whose one label follows the prompt.
    arrays = prefixes.merged(tokens.collate([np.append(~np.array(row.prompt), 0) for row in rows]))
    batch = Batch(arrays, model.lm.device)
    cache = KeyValueCache(groups, batch.device, batch.branches())
    hidden = model.decode(batch["input_ids"], batch["positions"], cache, batch["rows"]).last_hidden_state[0]
    _choose(model, hidden[batch["rows"]], rows, settings)
    return list(zip(groups, members, strict=True))


def _advance(model: CausalLM, running: list[tuple[Group, list[_Row]]], settings: Generate) -> None:
    groups, rows, device = (
        [group for group, _ in running],
        [row for _, each in running for row in each],
        model.lm.device,
    )
    ids = torch.tensor([row.answer[-1] for row in rows], device=device)
    positions = torch.from_numpy(np.concatenate([group.lengths for group in groups])).to(device)
    _choose(model, model.decode(ids, positions, KeyValueCache(groups, device)).last_hidden_state[0], rows, settings)
    for group in groups:
        group.lengths += 1


def _cache_places(model: CausalLM) -> int:
    config, device = model.config, model.lm.device
    sharing: list[Any] = [
        layer.num_key_value_groups for layer in model.modules() if hasattr(layer, "num_key_value_groups")
    ]
    heads, size = config.num_attention_heads // min(sharing, default=1), max(model.head_sizes)
    room = hardware.free_gpu_bytes(device) * _GPU_SHARE if device.type == "cuda" else _CPU_CACHE_BYTES
    return int(room / (2 * config.num_hidden_layers * heads * size * (2 if device.type == "cuda" else 4)))


def complete(
    model: CausalLM,
    prompts: Mapping[int, Sequence[int]],
    settings: Generate,
    constraints: Sequence[Constraint] = (),
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and the tokens that follow it, without the end token, as they are finished."""
    given = (_Row(at, prompt, constraints[at] if constraints else None) for at, prompt in prompts.items())
    waiting = deque(sorted(given, key=lambda row: -len(row.prompt)))
    running, ends, places = list[tuple[Group, list[_Row]]](), set(model.end_tokens), _cache_places(model)
    while waiting or running:
        active = [row for _, rows in running for row in rows]
        room = places - sum(len(row.prompt) + settings.length for row in active)
        # Prompts join many at a time, as each group costs a call of the attention kernel in every layer.
        joins, new, size = len(active) <= 0.75 * _MOST_ROWS and room >= places / 4, list[_Row](), 0
        while waiting and joins and len(active) + len(new) < _MOST_ROWS and size < _PROMPT_TOKENS:
            if (room := room - len(waiting[0].prompt) - settings.length) < 0 and (active or new):
                break
            new.append(waiting.popleft())
            size += len(new[-1].prompt)
        if new:
            running += _start(model, new, settings)
        else:
            _advance(model, running, settings)
        for group, rows in running:
            for at, row in reversed(list(enumerate(rows))):
                if (ended := row.answer[-1] in ends) or len(row.answer) == settings.length:
                    group.drop(at)
                    rows[at] = rows[-1]
                    rows.pop()
                    yield row.number, row.answer[:-1] if ended else row.answer
        running = [each for each in running if each[1]]
