"""Continues a song."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PurePath
from typing import Any

import torch
import transformers
from torch import Tensor

from raymill import storage
from raymill.config.causal import Generate
from raymill.errors import InputError, blame
from raymill.models.causal import prompts, sampling
from raymill.models.causal.batching import Constraint, only
from raymill.models.causal.model import CausalLM
from raymill.models.causal.song_constraint import SongWriter, event_trie
from raymill.sources import tablature, tablature_midi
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
        return only(scores, self._allowed) if due else scores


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


def notes_on(events: list[str]) -> dict[str, Any]:
    """From the beginning of the first training song: what it has before its first note, and whether it is tablature."""
    events = tablature.with_whole_artist(events)
    header = events[: events.index(MEASURE) + 1 if MEASURE in events else 1]
    return {"first_events": header, "tablature": tablature.is_tablature(events)}


def _writes_tablature(model: CausalLM) -> bool:
    # An older model noted only its header, and `new_measure` alone may begin events of any kind.
    header = model.notes.get("first_events", [])
    has_tuning = any(event.startswith("downtune:") for event in header)
    return bool(model.notes.get("tablature", has_tuning and tablature.is_tablature(header)))


def _tokens(model: CausalLM, words: Words, events: Sequence[str]) -> list[int]:
    return [*(model.encoder.opening or [model.encoder.eos]), *chain.from_iterable(event_ids(words, events))]


def _beginning(model: CausalLM, events: list[str]) -> list[str]:
    """Without a final `end`. With an empty prompt, a pretrained model would write prose."""
    first = model.notes.get("first_events", [])
    events = (events[:-1] if events[-1:] == [END] else events) or first
    return tablature.beginning(tablature.with_whole_artist(events), first) if _writes_tablature(model) else events


def _continue_events(model: CausalLM, words: Words, events: list[str], settings: Generate) -> list[str]:
    """For events of any other kind than tablature's, which are only kept whole."""
    prompt, texts = _tokens(model, words, events), token_texts(words)
    rules: list[transformers.LogitsProcessor] = [NewEvent(words, texts, model.encoder.eos)] if events else []
    rules += [Ban(words, texts, settings.ban)] if settings.ban else []
    # Only the token after an event shows that it is whole.
    longer = settings.model_copy(update={"length": settings.length + 1})
    new = sampling.sample(model, prompt, longer, processors=transformers.LogitsProcessorList(rules))
    text = words.backend.decode(prompt + new)[len(words.backend.decode(prompt)) :]
    following = text.split()
    if len(new) > settings.length:
        following = following[:-1] if not text[-1:].isspace() else following
    return [*events, *following[: following.index(END) + 1 if END in following else None]]


def _compose(model: CausalLM, beginnings: Sequence[list[str]], settings: Generate) -> list[list[str]]:
    """Each take of each song."""
    words = Words(model.encoder.backend.to_str())
    takes = [(events, settings.seed + take) for events in beginnings for take in range(settings.takes)]
    if not _writes_tablature(model):
        return [_continue_events(model, words, events, settings.model_copy(update={"seed": s})) for events, s in takes]
    trie = event_trie(model.encoder, tuple(settings.ban))
    writers = [SongWriter(trie, events, settings.length) for events, _ in takes]
    constraints = [Constraint(writer.allowed, seed) for writer, (_, seed) in zip(writers, takes, strict=True)]
    to_the_end = settings.model_copy(update={"length": settings.length + trie.closing_tokens})
    sampling.constrained(model, [_tokens(model, words, events) for events, _ in takes], constraints, to_the_end)
    return [writer.events for writer in writers]


def preview(model: CausalLM, settings: Generate) -> str:
    try:
        beginning = _beginning(model, settings.prompt.split())
    except InputError as error:  # no reason to end the training
        return f"generate.prompt: {error}"
    return " ".join(_compose(model, [beginning], settings.model_copy(update={"takes": 1}))[0])


def _read(model: CausalLM, prompt: str, may_be_file: bool) -> list[str]:
    is_file = may_be_file and prompt.lower().endswith(".txt")
    if may_be_file and not is_file and prompts.file_named(prompt):
        raise InputError(f"{prompt}: a song is read from a .txt file with one event a line")
    events = read_events(storage.resolve(prompt)) if is_file else prompt.split()
    if _writes_tablature(model):  # a line may have many events, as a preview does
        events = " ".join(events).split()
    with blame(prompt if is_file else "the prompt"):
        return _beginning(model, events)


def compose_songs(model: CausalLM, inputs: Sequence[str], output: str | None, settings: Generate) -> Iterator[str]:
    ending = PurePath(output or "").suffix.lower()
    as_midi = ending in (".mid", ".midi") and _writes_tablature(model)
    if ending not in ("", ".txt") and not as_midi:
        raise InputError(f"--output: name a .txt file or, for a model of DadaGP's tablature, a .mid file, not {output}")
    beginnings = [_read(model, prompt, bool(inputs)) for prompt in inputs or [settings.prompt]]
    files = prompts.output_files(output, len(beginnings) * settings.takes) if output else []
    for at, song in enumerate(_compose(model, beginnings, settings)):
        text = "\n".join(song)
        if files:
            storage.write_bytes(files[at], tablature_midi.to_midi(song) if as_midi else f"{text}\n".encode())
        yield files[at] if files else text
