"""Songs to blocks of tokens. Each distinct event is tokenized once."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.index import Indexer, Part
from raymill.data.index_windows import Indexed
from raymill.data.parts import Piece
from raymill.errors import InputError
from raymill.sources.songs import END, MEASURE, Songs, in_groups
from raymill.sources.text import TokenWriter, written_tokens
from raymill.sources.words import Words, load_words

MAX_EVENTS = 1 << 18


@dataclass(frozen=True)
class BlockSettings:
    tokenizer: str
    column: str
    max_length: int
    opening: list[int]  # before a song's first event, so that it is predicted too
    eos: int


def cuts(event_starts: np.ndarray, measure_starts: np.ndarray, tokens: int, room: int) -> list[int]:
    """Where the blocks after the first begin. Each reads at most `room` tokens, and predicts the next one's first."""
    found, at = [], 0
    while tokens - 1 - at > room:
        for starts in (measure_starts, event_starts):
            last = np.searchsorted(starts, at + room, "right") - 1
            if last >= 0 and starts[last] > at:
                break
        else:
            raise InputError(f"has an event that does not fit in a block of data.max_length ({room + 1}) tokens")
        found.append(at := int(starts[last]))
    return found


def event_ids(words: Words, events: Sequence[str]) -> list[list[int]]:
    """The tokens of each event, as in the events joined by spaces."""
    distinct = list(set(events))
    known = dict(zip(distinct, words.following([f" {event}" for event in distinct]), strict=True))
    return [*words.opening(events[:1]), *map(known.__getitem__, events[1:])]


def _tokenize(settings: BlockSettings, group: Songs, target: str) -> Part:
    words = load_words(settings.tokenizer)
    with storage.open_output(target) as file:
        writer = TokenWriter(file)
        for number, (where, events) in enumerate(group.songs(writer.problems)):
            if not events:
                writer.empty += 1
                continue
            ids = event_ids(words, events)
            # A record that holds only some measures of a song must not teach the model to stop there.
            closing = [settings.eos] if events[-1] == END or MEASURE not in events else []
            tokens = np.fromiter(chain(settings.opening, chain.from_iterable(ids), closing), np.int32)
            starts = len(settings.opening) + np.cumsum(np.fromiter(map(len, ids), np.int64, len(ids)))[:-1]
            measures = starts[np.array(events[1:], object) == MEASURE]
            try:
                writer.add(tokens, number, cuts(starts, measures, len(tokens), settings.max_length - 1))
            except InputError as error:
                writer.problems.append(f"{where}: {error}")
    return writer.part()


def _pieces(files: Sequence[DataFile], column: str, task: Callable[[Songs, str], Part]) -> list[Piece]:
    return [Piece(partial(task, group), group.locations, group) for group in in_groups(files, column)]


def index_songs(indexer: Indexer, files: Sequence[DataFile], settings: BlockSettings) -> Indexed:
    """The blocks, in order, grouped by song."""
    return written_tokens(
        indexer, indexer.scan(files, settings, lambda: _pieces(files, settings.column, partial(_tokenize, settings)))
    )


def _limit_events(count: int, where: str) -> None:
    if count > MAX_EVENTS:
        raise InputError(f"data.extend_tokenizer: {where}, there are over {MAX_EVENTS:,} distinct events")


def _collect(group: Songs, target: str) -> Part:
    first, later = set[str](), set[str]()
    for where, events in group.songs([]):  # bad songs are reported when they are tokenized
        first.update(events[:1])
        later.update(events[1:])
        _limit_events(len(first) + len(later), f"up to {where}")
    storage.write_bytes(target, json.dumps(sorted([*first, *(f" {event}" for event in later)])).encode())
    return Part({})


def spellings(indexer: Indexer, files: Sequence[DataFile], column: str, listed: Iterable[str]) -> set[str]:
    """The distinct events as they stand in the text: after a space, or bare at a song's beginning."""
    found = {f" {event}" for event in listed}
    for location in indexer.scan(files, ("events", column), lambda: _pieces(files, column, _collect)).written:
        found.update(storage.read_json(location))
        _limit_events(len(found), "in the songs and their list of events together")
    return found
