"""Generation, by transformers, under settings that the model's own generation config cannot change."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import transformers

from raymill.config.causal import Generate
from raymill.errors import InputError, blame, notify
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import quietly
from raymill.sources.chats import Labeller
from raymill.sources.encoding import Encoder
from raymill.sources.messages import Chat
from raymill.sources.templates import Template

# Up to this context, the window slides a token at a time. A longer one drops an eighth, and keeps its cache meanwhile.
_SMALL_CONTEXT = 128
# Dividing by less could overflow, and would choose the likeliest token anyway.
_COLDEST = 1e-6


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
    if settings.temperature > _COLDEST:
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


def is_chat(model: CausalLM, settings: Generate) -> bool:
    return bool(model.notes.get("chat") if settings.chat is None else settings.chat)


@lru_cache(1)
def _labeller(encoder: Encoder) -> Labeller:
    return Labeller(Template(encoder))


def _answer(model: CausalLM, chat: Chat, settings: Generate) -> str:
    if settings.system and chat.messages[0]["role"] not in ("system", "developer"):
        chat = replace(chat, messages=[{"role": "system", "content": settings.system}, *chat.messages])
    with blame("the prompt"):
        labeller = _labeller(model.encoder)
        prompt = labeller.prompt(chat)
    decode = partial(model.encoder.backend.decode, skip_special_tokens=False)
    return labeller.template.answer(decode(sample(model, prompt, settings)))


def continue_text(model: CausalLM, prompt: str | Chat, settings: Generate, echo: bool = True) -> str:
    """A chat model's answer to a prompt, or else what follows the prompt, with `echo` after the prompt itself."""
    if isinstance(prompt, Chat):
        return _answer(model, prompt, settings)
    if is_chat(model, settings):
        return _answer(model, Chat([{"role": "user", "content": prompt}], []), settings)
    if settings.system:
        raise InputError("generate.system: only a chat has a system prompt; set generate.chat=true")
    (ids,), decode = model.encoder.prompts([prompt]), model.encoder.backend.decode
    # Decoded together, as a token's spacing can depend on the one before.
    return prompt * echo + str(decode(ids + sample(model, ids, settings))[len(decode(ids)) :])
