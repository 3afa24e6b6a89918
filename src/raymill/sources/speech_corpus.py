"""Indexes a speech corpus: `{locale}-{split}.parquet` tables, and `{locale}-{split}*.zip` archives beside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Index, Indexer, Part
from raymill.data.index_windows import Indexed
from raymill.data.parts import Piece
from raymill.data.spans import Spans
from raymill.errors import InputError, blame
from raymill.formats import tables, zips
from raymill.sources.encoding import load_encoder, too_long
from raymill.sources.speech import PromptFormat, Utterances, read_codes
from raymill.sources.text import refuse_beyond

_SHARD = re.compile(r"(.+?)-(train|dev|validation|test)(?![a-z])")
_COLUMNS = ("archive", "offset", "span", "stored_size", "size", "crc", "start", "labels", "length")
_Found = tuple[int, zips.Entry]  # the number of an archive among its group's, and an entry in it


@dataclass(frozen=True)
class Group:
    """The files of one locale and split."""

    locale: str
    split: str
    tables: list[DataFile]
    archives: list[DataFile]


@dataclass(frozen=True)
class SpeechSettings:
    assets: str
    path_column: str
    transcript_column: str
    format: PromptFormat
    context: int | None


def shards(files: Sequence[DataFile]) -> list[DataFile]:
    return [file for file in files if _SHARD.match(storage.name(file.name).lower())]


def groups(files: Sequence[DataFile]) -> list[Group]:
    named = defaultdict(list)
    for file in files:
        if shard := _SHARD.match(storage.name(file.name).lower()):
            named[shard[1], shard[2].replace("validation", "dev")].append(file)
    return [
        Group(locale, split, with_suffix(members, tables.SUFFIXES), with_suffix(members, (".zip",)))
        for (locale, split), members in sorted(named.items())
    ]


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


class _Entries:
    """Finds the entry that a table's path means: by the whole path, or else by its stem."""

    def __init__(self, archives: Sequence[DataFile]) -> None:
        self._archives = archives
        self._by_stem: dict[str, list[_Found]] = defaultdict(list)
        self._by_name: dict[str, list[_Found]] = defaultdict(list)
        for number, archive in enumerate(archives):
            for entry in zips.list_entries(archive.location):
                self._by_name[entry.name.removeprefix("./")].append((number, entry))
                self._by_stem[_stem(entry.name)].append((number, entry))

    def where(self, found: _Found) -> str:
        return f"{self._archives[found[0]].location}: {found[1].name}"

    def find(self, path: str) -> _Found:
        parts = path.replace("\\", "/").split("/")
        # The table's path may have another prefix.
        endings = ("/".join(parts[at:]) for at in range(max(1, len(parts) - 1)))
        matches = next(filter(None, map(self._by_name.get, endings)), None) or self._by_stem.get(_stem(parts[-1]))
        if not matches:
            raise InputError(f"{path} is in none of {', '.join(archive.name for archive in self._archives[:4])}")
        if len(matches) > 1:
            raise InputError(f"{path} is ambiguous: it matches {self.where(matches[0])} and {self.where(matches[1])}")
        return matches[0]


@dataclass
class _Listed:
    """A record of a table, with the zip entry that it names."""

    piece: tables.Slice
    number: int
    found: _Found
    path: str
    transcript: str
    codes: int = 0


def _listed(group: Group, entries: _Entries, settings: SpeechSettings, problems: list[str]) -> Iterator[_Listed]:
    columns = settings.path_column, settings.transcript_column

    def parse(record: dict[str, Any]) -> tuple[_Found, str, str]:
        path, transcript = (tables.text_field(record, column) for column in columns)
        refuse_beyond(settings.context, transcript, settings.assets)
        return entries.find(path), path.replace("\\", "/"), transcript

    for piece in (piece for table in group.tables for piece in tables.slices(table.location, table.size)):
        for number, fields in piece.parsed(piece.records(columns), parse, problems):
            yield _Listed(piece, number, *fields)


def _without_rivals(items: list[_Listed], entries: _Entries, problems: list[str]) -> Iterator[_Listed]:
    """Each zip entry has one owner: a record whose own entry is missing, or a copy of a table, must not share it."""
    owners: dict[_Found, _Listed] = {}
    for item in sorted(items, key=lambda item: not f"/{item.path}".endswith(f"/{item.found[1].name}")):
        owners.setdefault(item.found, item)
    for item in items:
        owner = owners[item.found]
        if (owner.path, owner.piece.location) == (item.path, item.piece.location):
            yield item
        else:
            taken = f"{entries.where(item.found)}, which belongs to {owner.piece.where(owner.number)}"
            problems.append(f"{item.piece.where(item.number)}: {item.path} matches only {taken}")


def _codes(raw: bytes, entry: zips.Entry, vocab: int) -> int | InputError:
    try:
        return len(read_codes(zips.unpack_entry(raw, entry), vocab))
    except InputError as error:
        return error


def _count_codes(archive: str, vocab: int, _: str) -> Part:
    """Decodes each entry, in the order stored. A bad one has no codes, and is a problem only if a table names it."""
    entries = zips.list_entries(archive)
    read = (pair for run in zips.batches(entries) for pair in zip(zips.read_raw(archive, run), run, strict=True))
    found = [_codes(raw, entry, vocab) for raw, entry in read]
    codes = np.array([count if isinstance(count, int) else 0 for count in found], np.int32)
    return Part({"offset": np.array([entry.offset for entry in entries], np.int64), "codes": codes})


def _look_up_codes(
    group: Group, counted: Sequence[Index], items: list[_Listed], vocab: int, problems: list[str]
) -> None:
    codes = [dict(zip(index["offset"].tolist(), index["codes"].tolist(), strict=True)) for index in counted]
    for item in items:
        item.codes = codes[item.found[0]][item.found[1].offset]
    for number, entry in sorted({item.found for item in items if not item.codes}, key=lambda f: (f[0], f[1].offset)):
        archive = group.archives[number].location
        problems.append(f"{archive}: {entry.name}: {_codes(zips.read_raw(archive, [entry])[0], entry, vocab)}")


def _scan(group: Group, counted: Sequence[Index], settings: SpeechSettings, target: str) -> Part:
    problems: list[str] = []
    entries, encoder = _Entries(group.archives), load_encoder(settings.assets)
    items = list(_without_rivals(list(_listed(group, entries, settings, problems)), entries, problems))
    _look_up_codes(group, counted, items, settings.format.vocab, problems)
    items = [item for item in items if item.codes]
    records: list[tuple[int, ...]] = []
    labels: list[int] = []
    for item, ids in zip(items, encoder.literal_ids([item.transcript for item in items]), strict=True):
        length = settings.format.length(item.codes) + len(ids) + 1
        if settings.context and length > settings.context:
            problems.append(f"{item.piece.where(item.number)}: {too_long(length, settings.context)}")
            continue
        records.append((item.found[0], *item.found[1][1:], len(labels), len(ids) + 1, length))
        labels += [*ids, encoder.eos]
    storage.write_bytes(target, np.array(labels, np.int32).tobytes())
    columns = dict(zip(_COLUMNS, np.array(records, np.int64).reshape(-1, len(_COLUMNS)).T, strict=True))
    sizes = columns["labels"], columns["length"] - columns["labels"]
    return Part(columns, problems, [list(Counter(each.tolist()).items()) for each in sizes])


def _archive_numbers(archives: list[list[str]], index: Index) -> np.ndarray:
    """Each utterance's archive, numbered on through those of all parts."""
    return np.cumsum([0, *map(len, archives)])[index["part"]] + index["archive"]


def _utterances(archives: list[list[str]], prompt_format: PromptFormat, pack_length: int, index: Index) -> Utterances:
    """`archives` are those of each part."""
    archive = _archive_numbers(archives, index)
    return Utterances(
        Spans(list(chain.from_iterable(archives)), archive, index["offset"], index["span"], version=index.key),
        np.stack([index["stored_size"], index["size"], index["crc"]], 1),
        Spans(index.written, index["part"], index["start"] * 4, index["labels"] * 4, version=index.key),
        prompt_format,
        index["length"],
        pack_length,
    )


def sizes(index: Index) -> Iterator[Counter[int]]:
    """How many transcripts have each number of tokens, and then the same of the speech."""
    return (sum((Counter(dict(notes[side])) for notes in index.notes), Counter()) for side in (0, 1))


def _recordings(archives: list[list[str]], index: Index) -> np.ndarray:
    return _archive_numbers(archives, index) << 44 | index["offset"]


def index_speech(indexer: Indexer, chosen: Sequence[Group], settings: SpeechSettings, pack_length: int) -> Indexed:
    for group in chosen:
        with blame((group.tables or group.archives)[0].location):
            if not group.archives:
                raise InputError(f"its codes are missing: there is no {group.locale}-{group.split}*.zip")
            if not group.tables:
                raise InputError(f"its transcripts are missing: there is no {group.locale}-{group.split}.parquet")
    files = [file for group in chosen for file in (*group.tables, *group.archives)]
    archives, vocab = [[archive.location for archive in group.archives] for group in chosen], settings.format.vocab

    def tasks() -> Iterator[Piece]:
        counting = [Piece(partial(_count_codes, at, vocab), [at]) for at in chain.from_iterable(archives)]
        counted = indexer.look_at(files, ("codes", vocab), lambda: counting)
        parts = map(counted.part, range(len(counting)))
        for group in chosen:
            task = partial(_scan, group, [next(parts) for _ in group.archives], settings)
            yield Piece(task, [file.location for file in (*group.tables, *group.archives)])

    index = indexer.scan(files, settings, tasks)
    return Indexed(index, partial(_utterances, archives, settings.format, pack_length), partial(_recordings, archives))
