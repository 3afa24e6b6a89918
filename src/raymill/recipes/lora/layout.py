"""Which kind of data a location holds, and which of it is for validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Indexer
from raymill.data.splits import by_name
from raymill.errors import InputError
from raymill.formats import tables
from raymill.recipes.lora import pretokenized, songs

_SUFFIXES = (".txt", ".json", ".arrow", *tables.SUFFIXES)
# What Hugging Face's tools leave beside data.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", songs.EVENT_LIST)


@dataclass(frozen=True)
class Layout:
    kind: Literal["songs", "ids", "text"]
    train: list[DataFile]
    val: list[DataFile]
    event_lists: list[DataFile] = field(default_factory=list)


def _named(files: Sequence[DataFile], *names: str) -> list[DataFile]:
    return [file for file in files if storage.name(file.name).lower() in names]


def find(indexer: Indexer, key: str, location: str, genres: Sequence[str] | None) -> Layout:
    if storage.name(location).lower() == songs.METADATA:
        location = storage.parent(location)
    files = indexer.find(key, location, _SUFFIXES)
    event_lists = _named(files, songs.EVENT_LIST)
    if metadata := _named(files, songs.METADATA):
        if len(metadata) > 1:
            raise InputError(f"{key}: holds both {metadata[0].name} and {metadata[1].name}; name the folder of one")
        problems: list[str] = []
        train, val = songs.catalogue(metadata[0], with_suffix(files, (".txt",)), genres, problems)
        indexer.reject(problems)
        if not genres and (unlisted := set(with_suffix(files, (".tokens.txt",))) - {*train, *val}):
            first = min(file.name for file in unlisted)
            indexer.notices.append(f"{len(unlisted):,} songs are not in the metadata, and are left out, as {first} is")
        return Layout("songs", train, val, event_lists)
    if genres and key == "data.path":
        raise InputError(f"data.genres: {location} has no _DadaGP_all_metadata.json to look them up in")
    if with_suffix(files, (".arrow",)):
        return Layout("ids", *by_name(indexer, pretokenized.shards(files)))
    beside = set(_named(files, *_NOT_DATA))
    files = [file for file in files if file not in beside]
    text = with_suffix(files, tables.SUFFIXES)
    if text and (others := [file for file in files if file not in set(text)]):
        raise InputError(f"{key}: holds both {text[0].name} and {others[0].name}; name one kind, as in folder/*.jsonl")
    return Layout("text" if text else "songs", *by_name(indexer, files), event_lists)
