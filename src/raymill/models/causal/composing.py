"""Continues a song."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PurePath

import torch
import transformers
from torch import Tensor

from raymill import storage
from raymill.config.causal import Generate
from raymill.errors import InputError
from raymill.models.causal import prompts, sampling
from raymill.models.causal.model import CausalLM
from raymill.sources.song_blocks import event_ids
from raymill.sources.songs import END, MEASURE, read_events
from raymill.sources.words import Words


def token_texts(words: Words) -> list[str]:
    # After another token, as some decoders drop the first one's space.
    (anchor,) = words.opening(["a"])
    pairs = [[*anchor, token] for token in range(words.backend.get_vocab_size())]
    return [text[1:].replace("\n", " ") for text in words.backend.decode_batch(pairs)]


class NewEvent(transformers.LogitsProcessor):
    """The first token begins an event or ends the song. Where each event has a token, so do all that follow."""

    def __init__(self, words: Words, texts: Sequence[str], eos: int) -> None:
        # Tokenizers such as Pythia's come with added tokens for runs of white space, which are no events.
        added = [
            token
            for token in words.backend.get_added_tokens_decoder()
            if texts[token][:1] == " " and texts[token].strip()
        ]
        self._allowed = [eos, *(added or (token for token, text in enumerate(texts) if text.startswith(" ")))]
        self._always, self._due = bool(added), True

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        due, self._due = self._due, self._always
        if not due:
            return scores
        allowed = torch.full_like(scores, -torch.inf)
        allowed[:, self._allowed] = scores[:, self._allowed]
        return allowed


class Ban(transformers.LogitsProcessor):
    """Keeps every event from beginning with one of the names, by whatever tokens the model would spell it."""

    def __init__(self, words: Words, texts: Sequence[str], names: Sequence[str]) -> None:
        self._decode, self._longest = words.backend.decode, max(map(len, names))
        begun = {f" {name}"[:size] for name in names for size in range(len(name) + 1)}
        self._banned = {
            start: [token for token, text in enumerate(texts) if any(f" {name}" in start + text for name in names)]
            for start in begun
        }

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        recent = input_ids[0, -self._longest - 2 :].tolist()
        event = " " + self._decode(recent).replace("\n", " ").rpartition(" ")[2]
        banned = torch.tensor(self._banned.get(event, self._banned[""]), dtype=torch.long, device=scores.device)
        return scores.index_fill(1, banned, -torch.inf)


def header(events: list[str]) -> list[str]:
    """What a song has before its first note."""
    return events[: events.index(MEASURE) + 1 if MEASURE in events else 1]


def compose(model: CausalLM, events: Sequence[str], settings: Generate) -> list[str]:
    """The events, without a final `end`, and the whole events that follow them."""
    encoder, events = model.encoder, events[:-1] if events and events[-1] == END else events
    # With an empty prompt, a pretrained model would write prose.
    events = events or model.notes.get("first_events", [])
    words = Words(encoder.backend.to_str())
    prompt = [*(encoder.opening or [encoder.eos]), *chain.from_iterable(event_ids(words, events))]
    texts = token_texts(words)
    rules: list[transformers.LogitsProcessor] = [NewEvent(words, texts, encoder.eos)] if events else []
    rules += [Ban(words, texts, settings.ban)] if settings.ban else []
    # Only the token after an event shows that it is whole.
    longer = settings.model_copy(update={"length": settings.length + 1})
    new = sampling.sample(model, prompt, longer, processors=transformers.LogitsProcessorList(rules))
    text = words.backend.decode(prompt + new)[len(words.backend.decode(prompt)) :]
    following = text.split()
    if len(new) > settings.length:
        following = following[:-1] if not text[-1:].isspace() else following
    return [*events, *following[: following.index(END) + 1 if END in following else None]]


def compose_songs(model: CausalLM, inputs: Sequence[str], output: str | None, settings: Generate) -> Iterator[str]:
    if output and len(inputs) > 1:
        raise InputError("--output: names the file of one song, and there are several inputs")
    if output and PurePath(output).suffix.lower() not in ("", ".txt"):
        raise InputError(f"--output: a song is written as text, one event a line; name a .txt file, not {output}")
    if output and storage.exists(output):
        raise InputError(f"--output: {output} exists")
    for prompt in inputs or [settings.prompt]:
        is_file = bool(inputs) and prompt.lower().endswith(".txt")
        if inputs and not is_file and prompts.file_named(prompt):
            raise InputError(f"{prompt}: a song is read from a .txt file with one event a line")
        events = read_events(storage.resolve(prompt)) if is_file else prompt.split()
        song = "\n".join(compose(model, events, settings))
        if output:
            storage.write_bytes(output, f"{song}\n".encode())
        yield output or song
