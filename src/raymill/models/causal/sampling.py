"""Generation, under settings that the model's own generation config cannot change."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
import transformers

from raymill.config.causal import Generate
from raymill.errors import InputError, blame, notify
from raymill.models.causal import batching
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import quietly
from raymill.sources.chats import Labeller
from raymill.sources.encoding import Encoder
from raymill.sources.messages import Chat
from raymill.sources.templates import Template

# Up to this context, the window slides a token at a time. A longer one drops an eighth, and keeps its cache meanwhile.
_SMALL_CONTEXT = 128


def complete(
    model: CausalLM, prompts: Sequence[Sequence[int]], length: int, processors: Any = None, **options: Any
) -> list[list[int]]:
    """Up to `length` tokens after each prompt, ending with the end token if one came. Greedy unless told otherwise."""
    width, ends, device = max(map(len, prompts)), model.end_tokens, model.lm.device
    ids = torch.tensor([[ends[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    with model.unpacked() as lm, quietly():
        own = lm.generation_config
        settings = {"max_new_tokens": length, "eos_token_id": ends, "pad_token_id": ends[0], "use_cache": True}
        lm.generation_config = transformers.GenerationConfig(**settings | options)
        try:
            rows = lm.generate(input_ids=ids, attention_mask=mask, logits_processor=processors)[:, width:].tolist()
        finally:
            lm.generation_config = own
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]


def sample(model: CausalLM, prompt: Sequence[int], settings: Generate, **options: Any) -> list[int]:
    """The tokens that follow a prompt, without the end token. Past the context, the window slides."""
    if settings.temperature > batching.COLDEST:
        options |= {"do_sample": True, **settings.model_dump(include={"temperature", "top_p", "top_k"})}
    # A model may have more rows than its tokenizer has tokens.
    spare = range(model.encoder.backend.get_vocab_size(), model.config.vocab_size)
    options["suppress_tokens"] = [*options.get("suppress_tokens", ()), *spare] or None
    tokens, context = list(prompt), model.context or len(prompt) + settings.length
    if len(prompt) > context:
        notify(f"the prompt has {len(prompt):,} tokens, and the model sees only its last {context:,} at most")
    kept = context if context <= _SMALL_CONTEXT else context - context // 8
    device = model.lm.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        while (wanted := len(prompt) + settings.length - len(tokens)) > 0:
            window = tokens if len(tokens) <= context else tokens[-kept:]
            tokens += complete(model, [window], min(wanted, context - len(window) + 1), **options)[0]
            if tokens[-1] in model.end_tokens:
                return tokens[len(prompt) : -1]
    return tokens[len(prompt) :]


def _sample_alone(model: CausalLM, prompt: Sequence[int], rule: batching.Constraint, settings: Generate) -> list[int]:
    answer, begun = list[int](), False

    def mask(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        nonlocal begun
        answer.extend([int(ids[0, -1])] * begun)  # `ids` is only the window, which may have slid
        begun = True
        return batching.only(logits, rule.allowed(answer))

    seeded = settings.model_copy(update={"seed": rule.seed})
    return sample(model, prompt, seeded, processors=transformers.LogitsProcessorList([mask]))


def constrained(
    model: CausalLM, prompts: Sequence[Sequence[int]], constraints: Sequence[batching.Constraint], settings: Generate
) -> list[list[int]]:
    """The tokens that follow each prompt, all of them allowed by its constraint."""
    together = {at: prompt for at, prompt in enumerate(prompts) if batching.suits(model, prompt, settings)}
    found = dict(batching.complete(model, together, settings, constraints) if together else ())
    return [
        found[at] if at in found else _sample_alone(model, prompt, constraints[at], settings)
        for at, prompt in enumerate(prompts)
    ]


def is_chat(model: CausalLM, settings: Generate) -> bool:
    return bool(model.notes.get("chat") if settings.chat is None else settings.chat)


@lru_cache(1)
def _labeller(encoder: Encoder) -> Labeller:
    return Labeller(Template(encoder))


@dataclass(frozen=True)
class Prompt:
    given: str | Chat
    ids: list[int]

    def __str__(self) -> str:
        turns = self.given.messages if isinstance(self.given, Chat) else []
        if len(turns) > 1:
            # A long system prompt would bury each question.
            earlier = (f"{turn['content']:.160}{'…' * (len(turn['content']) > 160)}" for turn in turns[:-1])
            texts = [*earlier, turns[-1]["content"]]
            return "\n".join(f"{turn['role']}: {text}" for turn, text in zip(turns, texts, strict=True))
        return turns[0]["content"] if turns else str(self.given)


def encode(model: CausalLM, prompt: str | Chat, settings: Generate) -> Prompt:
    """For a chat model, a string is a user's message."""
    if isinstance(prompt, str) and not is_chat(model, settings):
        if settings.system:
            raise InputError("generate.system: only a chat has a system prompt; set generate.chat=true")
        return Prompt(prompt, model.encoder.prompts([prompt])[0])
    chat = Chat([{"role": "user", "content": prompt}], []) if isinstance(prompt, str) else prompt
    if settings.system and chat.messages[0]["role"] not in ("system", "developer"):
        chat = replace(chat, messages=[{"role": "system", "content": settings.system}, *chat.messages])
    with blame("the prompt"):
        return Prompt(chat, _labeller(model.encoder).prompt(chat))


def _decode(model: CausalLM, prompt: Prompt, tokens: list[int]) -> str:
    decode = model.encoder.backend.decode
    if isinstance(prompt.given, Chat):
        return _labeller(model.encoder).template.answer(decode(tokens, skip_special_tokens=False))
    # Decoded together, as a token's spacing can depend on the one before.
    return str(decode(prompt.ids + tokens)[len(decode(prompt.ids)) :])


def answers(model: CausalLM, prompts: Mapping[int, Prompt], settings: Generate) -> Iterator[tuple[int, str]]:
    """A chat model's answer to each prompt, or else the text that follows it, in the order in which they finish."""
    together = {at: prompt.ids for at, prompt in prompts.items() if batching.suits(model, prompt.ids, settings)}
    alone = ((at, sample(model, prompts[at].ids, settings)) for at in prompts if at not in together)
    for at, tokens in chain(batching.complete(model, together, settings) if together else (), alone):
        yield at, _decode(model, prompts[at], tokens)


def continue_texts(model: CausalLM, given: Sequence[str | Chat], settings: Generate, echo: bool = True) -> list[str]:
    """The `answers` in order. With `echo`, text that is no chat's comes after its prompt."""
    prompts = {at: encode(model, each, settings) for at, each in enumerate(given)}
    found = dict(answers(model, prompts, settings))
    return [(each.given if echo and isinstance(each.given, str) else "") + found[at] for at, each in prompts.items()]
