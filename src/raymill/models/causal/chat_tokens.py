"""Fits a model to a chat template: the template itself, its control tokens, and their embeddings."""

import re
from collections.abc import Sequence
from contextlib import suppress

import torch
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from raymill import storage
from raymill.errors import InputError, blame
from raymill.models.causal.spec import ModelSpec, is_location, load_tokenizer, stored_weights
from raymill.ops import simulation

_KEY = "model.chat_template"
# How templates spell control tokens: <|im_end|>, <turn|>, <end_of_turn>, [/INST].
_CONTROL = re.compile(r"<[|｜][^\s<>'\"{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?(?:INST|[A-Z]+_[A-Z_]+)\]")
_HEADS = ("lm_head", "embed_out", "embed_tokens", "wte", "embeddings")  # the last three, where the head is tied
# A row is untrained if another lies nearer than this share of the usual distance from the mean.
_ALIKE = 0.1


def use_template(spec: ModelSpec, name: str) -> None:
    """From a Jinja file or another model. Control tokens that the tokenizer lacks are added."""
    if name.lower().endswith((".jinja", ".j2")) or (is_location(name) and not storage.is_folder(name)):
        with blame(_KEY), blame(name, UnicodeDecodeError, TemplateError):
            template = storage.read_bytes(storage.resolve(name)).decode("utf-8-sig").replace("\r\n", "\n")
            if "messages" not in template or name.lower().endswith(".json"):
                raise InputError("should be a Jinja template, in UTF-8, that renders `messages`")
            render_jinja_template([], chat_template=template)
        tokens = _CONTROL.findall(template)
    else:
        other = load_tokenizer(_KEY, name)
        if not (template := other.chat_template):
            raise InputError(f"{_KEY}: {name} has no chat template")
        tokens = [token for token in other.get_added_vocab() if token in str(template) and token.strip()]
    spec.tokenizer.chat_template, known = template, spec.tokenizer.get_vocab()
    spec.add_tokens([token for token in dict.fromkeys(tokens) if token not in known], special=True)


def _head(base: str, revision: str) -> torch.Tensor | None:
    """The output embeddings, without loading the model."""
    stored = stored_weights(base, revision)
    return next((stored[name]()[:] for head in _HEADS for name in stored if name.endswith(f"{head}.weight")), None)


def untrained(base: str, revision: str, tokens: Sequence[int]) -> list[int]:
    """Those of the tokens whose output embedding has a twin, so that no hidden state could single them out."""
    head = None
    with suppress(OSError):
        head = None if simulation.active else _head(base, revision)  # planning memory downloads no weights
    if head is None or head.ndim != 2:
        return list(tokens)
    tokens = [token for token in tokens if token < len(head)]
    sample = head[:: len(head) // 1024 + 1].float()
    usual = (sample - sample.mean(0)).norm(dim=1).median()
    distances = torch.cat([torch.cdist(head[tokens].float(), rows.float()) for rows in head.split(8192)], 1)
    return [token for token, near in zip(tokens, distances < _ALIKE * usual, strict=True) if near.sum() > 1]
