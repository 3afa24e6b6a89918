"""Which source of tokens a location holds, and which of its files are for validation."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from raymill import storage
from raymill.config.causal import Data
from raymill.data import archives
from raymill.data.files import DataFile, downloaded, nothing_at, with_suffix
from raymill.data.index import Indexer
from raymill.data.splits import by_name
from raymill.errors import InputError
from raymill.formats import tables
from raymill.sources import pretokenized, songs, speech_corpus, text_files
from raymill.sources.shapes import Columns, first_record, sound_records

# `records` are examples in tables, `ids` are pretokenized, and `stream` is text that is cut into windows.
# `chats` is only a preference: for records, with their pairs put through the chat template.
type Kind = Literal["speech", "songs", "ids", "records", "chats", "stream"]

# What Hugging Face's tools leave beside data.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", songs.EVENT_LIST)
NOTES = ("readme.md", "readme.txt", "license.txt", *_NOT_DATA)
_ALWAYS_DATA = (*tables.LINES, ".parquet")  # and the only tables before version 3 of the index
_READ = (*tables.SUFFIXES, *text_files.SUFFIXES)
_EVENT = re.compile(r"(^| )(new_measure|(wait|tempo):\d+)( |$)")
_LOOKED_AT = 10  # records


@dataclass(frozen=True)
class Found:
    kind: Kind
    train: list[DataFile]
    val: list[DataFile]
    event_lists: list[DataFile] = field(default_factory=list)


def pooled(sources: Sequence[Found], *kinds: Kind) -> Found:
    """The files of those sources that are of these kinds, or the first source if none is."""
    chosen = [found for found in sources if found.kind in kinds] or sources[:1]
    files = ([file for found in chosen for file in getattr(found, name)] for name in ("train", "val", "event_lists"))
    return Found(chosen[0].kind, *(list(dict.fromkeys(each)) for each in files))


def _named(files: Sequence[DataFile], *names: str) -> list[DataFile]:
    return [file for file in files if storage.name(file.name).lower() in names]


def _speech(key: str, files: Sequence[DataFile], wanted: Sequence[str] | None) -> Found:
    groups = speech_corpus.groups(with_suffix(files, (*_ALWAYS_DATA, ".zip")))
    if not groups:
        raise InputError(f"{key}: a speech corpus has {{locale}}-train.parquet and {{locale}}-train*.zip files")
    locales = sorted({group.locale for group in groups})
    if missing := [locale for locale in wanted or () if locale.lower() not in locales and key == "data.path"]:
        raise InputError(f"data.locales: the corpus has no {missing[0]}; it has {', '.join(locales)}")
    if not (groups := [group for group in groups if not wanted or group.locale in map(str.lower, wanted)]):
        raise InputError(f"{key}: holds none of data.locales; it has {', '.join(locales)}")
    train, dev, test = (
        [file for group in groups if group.split == split for file in (*group.tables, *group.archives)]
        for split in ("train", "dev", "test")
    )
    if key == "data.path" and not train:
        raise InputError("data.path: holds no {locale}-train.parquet")
    return Found("speech", train, dev if key == "data.path" else dev or test)


def _dadagp(indexer: Indexer, key: str, files: Sequence[DataFile], genres: Sequence[str] | None) -> Found:
    metadata, *others = _named(files, songs.METADATA)
    if others:
        raise InputError(f"{key}: holds both {metadata.name} and {others[0].name}; name the folder of one")
    problems: list[str] = []
    train, val = songs.catalogue(metadata, with_suffix(files, (".txt",)), genres, problems)
    indexer.reject(problems)
    if not genres and (unlisted := set(with_suffix(files, (".tokens.txt",))) - {*train, *val}):
        first = min(file.name for file in unlisted)
        indexer.notices.append(f"{len(unlisted):,} songs are not in the metadata, and are left out, as {first} is")
    return Found("songs", train, val, _named(files, songs.EVENT_LIST))


def _stem(file: DataFile) -> str:
    return archives.inner_name(file.name).rpartition(".")[0]


def _unpacked(indexer: Indexer, files: list[DataFile]) -> list[DataFile]:
    """The files, with archives replaced by their content. One that was unpacked beside itself stays closed."""
    readable = [file for file in with_suffix(files, _READ) if not _named([file], *NOTES)]
    stems = set(map(_stem, readable))
    chosen = [
        file
        for file in with_suffix(files, archives.SUFFIXES)
        if len(files) == 1
        or (file.name.lower().endswith(".zip") and not readable)
        or (archives.inner_name(file.name).lower().endswith(_READ) and _stem(file) not in stems)
    ]
    return sorted({*files, *archives.unpacked(indexer, chosen, _READ)} - set(chosen), key=lambda file: file.name)


def _has_examples(file: DataFile, columns: Columns) -> bool | None:
    """Whether a file's first records look like examples. None if it has none that can be read."""
    with suppress(InputError):
        if first := list(islice(sound_records([file], columns.names), _LOOKED_AT)):
            return any(columns.shape(record) or "input_ids" in record for record in first)
    return None


def _tables(files: Sequence[DataFile], columns: Columns, preferred: Kind) -> list[DataFile]:
    """JSON and CSV files also hold settings and notes, so beside other data they count only if they hold examples."""
    chosen = {file: _stem(file) for file in with_suffix(files, _ALWAYS_DATA)}
    others = [file for file in with_suffix(files, (".json", ".csv", ".tsv")) if not _named([file], *_NOT_DATA)]
    verdicts = {file: _has_examples(file, columns) for file in [*others, *pretokenized.shards(files)]}
    endings, stems = {file.name[-4:] for file in verdicts if verdicts[file]}, set(chosen.values())
    for file, verdict in verdicts.items():
        if verdict is not False and file.name[-4:] in endings and _stem(file) not in stems:
            stems.add(chosen.setdefault(file, _stem(file)))
    texts = [file for file in with_suffix(files, text_files.SUFFIXES) if not _named([file], "readme.md")]
    alone = not chosen and (preferred == "chats" or not texts)
    return [file for file in files if file in (verdicts if alone else chosen)]


def _holds_events(file: DataFile, column: str) -> bool:
    return any(_EVENT.search(str(record.get(column))) for record in islice(sound_records([file], [column]), _LOOKED_AT))


def _ends_as_a_song(file: DataFile) -> bool:
    (tail,) = storage.read_ranges(file.location, [(max(0, file.size - 64), 64)])
    return [line.strip() for line in tail.strip().splitlines()[-1:]] == [songs.END.encode()]


def _stream_files(location: str, files: list[DataFile], records: list[DataFile], any_ending: bool) -> list[DataFile]:
    """With `any_ending`, a file that is named, or matched by its ending as in `src/**/*.py`, is text."""
    location = downloaded(location)
    by_ending = not storage.exists(location) and storage.name(location).rpartition("*")[2].startswith(".")
    named = by_ending or (len(files) == 1 and storage.is_file(location))
    chosen = {*records, *(files if any_ending and named else with_suffix(files, text_files.SUFFIXES))}
    chosen -= set(_named(files, "readme.md") if records else ())  # a data set from the hub has one
    return [file for file in files if file in chosen]


def find(indexer: Indexer, key: str, location: str, data: Data, preferred: Kind) -> Found:
    """Where files could be read in two ways, as `.txt` or plain records can, the recipe's preference decides."""
    if storage.name(location).lower() == songs.METADATA:
        location = storage.parent(location)
    files, columns, old = indexer.find(key, location, ("",)), Columns.of(data), indexer.version < 3
    records, names = with_suffix(files, _ALWAYS_DATA), [data.path_column, "input_ids", *columns.names]
    first = first_record(records, names)
    # Speech is known by the first record too, so that a speech corpus without its zips is not read as text.
    zips = with_suffix(speech_corpus.shards(files), (".zip",))
    described = records or old or _named(files, "prepare.json")  # an unfinished `prepare` has no tables yet
    by_names = preferred == "records" and ((zips and described) or data.path_column in first)
    if by_names or (indexer.version > 1 and data.path_column in first and data.text_column not in first):
        return _speech(key, files, data.locales)
    files = files if old else _unpacked(indexer, files)
    # The kinds are tried from the surest sign to the vaguest: DadaGP's metadata, Arrow files of ids, tables, text.
    may_be_songs = preferred == "songs" or (indexer.version > 1 and not records)
    if may_be_songs and _named(files, songs.METADATA):
        return _dadagp(indexer, key, files, data.genres)
    if data.genres and key == "data.path":
        raise InputError(f"data.genres: {location} has no _DadaGP_all_metadata.json to look them up in")
    plain = with_suffix(files, (".txt",))
    shards = pretokenized.shards(files) if preferred == "songs" or not (records or plain) else []
    if "input_ids" in first_record(shards, ["input_ids"]):
        return Found("ids", *by_name(indexer, shards))
    # JSON files of songs, which the tables must not take.
    lists = [file for file in with_suffix(files, (".json",)) if preferred == "songs" and not _named([file], *_NOT_DATA)]
    if not (old or data.extend_tokenizer or any(_holds_events(file, data.text_column) for file in lists)):
        lists = []
    if not old:
        records = _tables(sorted(set(files) - set(lists), key=lambda file: file.name), columns, preferred)
        first = first_record(records, names)
    if records and preferred == "songs" and (others := plain + lists):
        if with_suffix(records, _ALWAYS_DATA) or _has_examples(records[0], columns):
            raise InputError(
                f"{key}: holds both {records[0].name} and {others[0].name}; name one kind, as in folder/*.jsonl"
            )
        records = []
    if not (shape := columns.shape(first)) and "input_ids" in first and not old:
        return Found("ids", *by_name(indexer, records))
    is_text = not shape or (data.text_column in first and not columns.renamed)
    if records and (preferred != "stream" or not is_text):
        return Found("records", *by_name(indexer, records))
    by_content = preferred != "stream" and any(map(_ends_as_a_song, plain[:20]))
    if may_be_songs and (lists or by_content or with_suffix(plain, (".tokens.txt",))):
        chosen = sorted(plain + lists, key=lambda file: file.name)
        return Found("songs", *by_name(indexer, chosen), _named(files, songs.EVENT_LIST))
    if not (stream := _stream_files(location, files, records, preferred == "stream")):
        raise InputError(f"{key}: {nothing_at(location, (*_READ, '{locale}-train.zip'))}")
    return Found("stream", *by_name(indexer, stream))
