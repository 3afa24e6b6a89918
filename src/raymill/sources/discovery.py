"""Which source of tokens a location holds, and which of its files are for validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from raymill import storage
from raymill.config.causal import Data
from raymill.data.files import DataFile, nothing_at, with_suffix
from raymill.data.index import Indexer
from raymill.data.splits import by_name
from raymill.errors import InputError
from raymill.formats import tables
from raymill.sources import pretokenized, songs, speech_corpus, text_files
from raymill.sources.shapes import first_record

# `records` are examples in JSONL or parquet, `ids` are pretokenized, and `stream` is text that is cut into windows.
type Kind = Literal["speech", "songs", "ids", "records", "chats", "stream"]

# What Hugging Face's tools leave beside data.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", songs.EVENT_LIST)


@dataclass(frozen=True)
class Found:
    kind: Kind
    train: list[DataFile]
    val: list[DataFile]
    event_lists: list[DataFile] = field(default_factory=list)


def _named(files: Sequence[DataFile], *names: str) -> list[DataFile]:
    return [file for file in files if storage.name(file.name).lower() in names]


def _speech(key: str, files: Sequence[DataFile], wanted: Sequence[str] | None) -> Found:
    groups = speech_corpus.groups(with_suffix(files, (*tables.SUFFIXES, ".zip")))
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


def _stream_files(key: str, location: str, files: list[DataFile]) -> list[DataFile]:
    """A file that is named, or matched by its ending as in `src/**/*.py`, is text whatever that ending is."""
    by_ending = not storage.exists(location) and storage.name(location).rpartition("*")[2].startswith(".")
    files = files if by_ending or files[0].location == location else with_suffix(files, text_files.SUFFIXES)
    if unread := with_suffix(files, (".json", ".csv", ".tsv")):
        raise InputError(f"{key}: {unread[0].location}: save records as .jsonl or .parquet, or name a text file .txt")
    described = bool(with_suffix(files, tables.SUFFIXES))  # a data set from the hub has a README
    return [file for file in files if not (described and storage.name(file.name).lower() == "readme.md")]


def _ends_as_a_song(file: DataFile) -> bool:
    (tail,) = storage.read_ranges(file.location, [(max(0, file.size - 64), 64)])
    return [line.strip() for line in tail.strip().splitlines()[-1:]] == [songs.END.encode()]


def find(indexer: Indexer, key: str, location: str, data: Data, preferred: Kind) -> Found:
    """Where files could be read in two ways, as `.txt` or plain records can, the recipe's preference decides."""
    if storage.name(location).lower() == songs.METADATA:
        location = storage.parent(location)
    files = indexer.find(key, location, ("",))
    records, plain = with_suffix(files, tables.SUFFIXES), with_suffix(files, (".txt",))
    first = first_record(records, [data.path_column, data.text_column, "messages", "completion"])
    # By the first record too, so that a speech corpus without its zips is not read as text.
    by_names = preferred in ("records", "chats") and (
        with_suffix(speech_corpus.shards(files), (".zip",)) or data.path_column in first
    )
    if by_names or (indexer.version > 1 and data.path_column in first and data.text_column not in first):
        return _speech(key, files, data.locales)
    may_be_songs = preferred == "songs" or (indexer.version > 1 and not records)
    if may_be_songs and _named(files, songs.METADATA):
        return _dadagp(indexer, key, files, data.genres)
    if data.genres and key == "data.path":
        raise InputError(f"data.genres: {location} has no _DadaGP_all_metadata.json to look them up in")
    if with_suffix(files, (".arrow",)) and (preferred == "songs" or not (records or plain)):
        return Found("ids", *by_name(indexer, pretokenized.shards(files)))
    lists = [file for file in with_suffix(files, (".json",)) if preferred == "songs" and not _named([file], *_NOT_DATA)]
    if records and preferred == "songs" and (others := plain + lists):
        raise InputError(
            f"{key}: holds both {records[0].name} and {others[0].name}; name one kind, as in folder/*.jsonl"
        )
    if records and (
        preferred != "stream" or (data.text_column not in first and first.keys() & {"messages", "completion"})
    ):
        return Found("records", *by_name(indexer, records))
    by_content = preferred != "stream" and any(map(_ends_as_a_song, plain[:20]))
    if may_be_songs and (lists or by_content or with_suffix(plain, (".tokens.txt",))):
        chosen = sorted(plain + lists, key=lambda file: file.name)
        return Found("songs", *by_name(indexer, chosen), _named(files, songs.EVENT_LIST))
    if not (
        stream := _stream_files(key, location, files)
        if preferred == "stream"
        else with_suffix(files, text_files.SUFFIXES)
    ):
        raise InputError(f"{key}: {nothing_at(location, (*text_files.SUFFIXES, '.arrow', '{locale}-train.zip'))}")
    return Found("stream", *by_name(indexer, stream))
