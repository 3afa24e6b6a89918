"""Which files are for training and which for validation. Every recipe decides it here, and a run reports it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raymill import storage
from raymill.config import Data
from raymill.data.files import DataFile
from raymill.data.fingerprints import digest
from raymill.data.index import Indexer
from raymill.errors import InputError

type Files = list[DataFile]
# Gives a location's training files, and those that it sets aside for validation. It takes a config key and a location.
type Finder = Callable[[str, str], tuple[Files, Files]]

_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of"}
_ENDING = re.compile(r"\.[a-z]\w*(-[\dof-]+)?(\.(gz|gzip|zst|zz|zlib))?$")
# Files that describe a data set, and hold no examples.
_DESCRIPTIONS = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset(_infos?|_dict)?|state|prepare|raymill-shards|_dadagp_all_\w+)\.json"
    r"|manifest\.jsonl|vocab\.txt|token_id_map\.npy"
)
_DATA = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|npz|te?xt|tfrec\w*|records?)\b|-of-\d")
_NAMED = 3


class _Mark(NamedTuple):
    """A split's word in one part of a path."""

    path: str  # up to and with that part
    role: str
    before: tuple[str, ...]  # the part's words before it
    bare: bool  # the part has no other word


def _marks(file: DataFile) -> Iterator[_Mark]:
    parts = _ENDING.sub("", file.name.lower()).split("/")
    for depth, part in enumerate(parts, 1):
        words = [word for word in re.findall(r"[^\W\d_]+", part) if word not in _FILLERS]
        for at in [at for at, word in enumerate(words) if word in _ROLES][:1]:
            yield _Mark("/".join(parts[:depth]), _ROLES[words[at]], tuple(words[:at]), len(words) == 1)


def _roles(files: Sequence[DataFile]) -> dict[DataFile, str]:
    """`val` or `test` for each file that is held out. Such a word in a title, as in `the-acid-test`, does not count."""
    marks = {file: list(_marks(file)) for file in files}
    trained = {mark for found in marks.values() for mark in found if mark.role == "train"}
    beginnings, plain = {mark.before for mark in trained}, any(mark.bare for mark in trained)
    # A folder that has training files below it is not held out, even if it is named `test` or `dev`.
    split_inside = {mark.path[: slash.start()] for mark in trained for slash in re.finditer("/", mark.path)}
    roles: dict[DataFile, str] = {}
    for file, found in marks.items():
        if not (trained or _DATA.search(file.name.lower())):  # source code has `test/` and `eval.py` too
            continue
        in_training_folder = False
        for mark in (mark for mark in found if mark.path not in split_inside):
            in_training_folder |= mark.role == "train"
            if mark.role != "train" and (
                mark.bare or (not in_training_folder and (plain or mark.before in beginnings))
            ):
                roles.setdefault(file, mark.role)
    return roles if len(roles) < len(files) or len(set(roles.values())) > 1 else {}


def _roles_of_version_1(files: Sequence[DataFile]) -> dict[DataFile, str]:
    roles: dict[DataFile, str] = {}
    for role, words in (("test", "test"), ("val", "val|valid|validation|dev|eval"), ("train", "train|training")):
        roles |= {file: role for file in files if re.search(rf"(^|[/_.-])({words})[/_.\d-]", file.name.lower())}
    return roles if "train" in roles.values() else {}


def by_name(indexer: Indexer, files: Sequence[DataFile]) -> tuple[Files, Files]:
    """A data set's own split. Test files are never trained on, and serve for validation if nothing else does."""
    roles = _roles(files) if indexer.version > 1 else _roles_of_version_1(files)
    train, val, test = ([f for f in files if roles.get(f, "train") == role] for role in ("train", "val", "test"))
    return train, val or test


def _apart(indexer: Indexer, train: Files, val: Files) -> Files:
    """The training files that are not also validation files: by any path or link, or as copies."""
    sizes = {file.size for file in train} & {file.size for file in val} - {0}
    suspects = [file for file in (*train, *val) if file.size in sizes]
    content = dict(zip(suspects, indexer.content_hashes(suspects), strict=True))
    held_out = {content.get(file, file.location) for file in val}
    return [file for file in train if content.get(file, file.location) not in held_out]


def _refuse_shared(indexer: Indexer, earlier: Files, own: Files) -> None:
    """Refuses a file that is in two sources of a mixture."""
    assert indexer.split
    train, val = indexer.split
    if shared := (set(own) - set(_apart(indexer, own, earlier))) | (set(train) - set(_apart(indexer, train, val))):
        first = min(file.location for file in shared)
        raise InputError(f"data.path: {indexer.original(first)}, or a copy of it, is in two sources; name it once")


def _overlap(data: Data) -> InputError:
    cause = f"data.val_path: {data.val_path} takes in" if data.val_path else "data.path: its validation files repeat"
    return InputError(f"{cause} the training files; name other files, or let data.val_fraction hold examples out")


def validation_files(indexer: Indexer, find: Finder, key: str, location: str) -> Files:
    """The files at a location that was named for validation. If it has a split, only its validation part."""
    others, val = find(key, location)
    indexer.split = [], val or others
    return val or others


def choose(indexer: Indexer, data: Data, find: Finder) -> tuple[Files, Files]:
    """The training and the validation files, which never overlap. Without the latter, `val_fraction` applies."""
    train, val = find("data.path", str(data.path))
    if data.val_path:
        others, val = find("data.val_path", data.val_path)
        val = val or others
    if indexer.version == 1:
        held_out = {os.path.realpath(file.location) for file in val}
        train = [file for file in train if os.path.realpath(file.location) not in held_out] or train
    elif train and not (train := _apart(indexer, train, val)):
        raise _overlap(data)
    if doubtful := [file.name for file in train if any(mark.role != "train" for mark in list(_marks(file))[-1:])]:
        indexer.notices.append(f"{doubtful[0]} is trained on; if it should be held out, name it in data.val_path")
    before = indexer.split or ([], [])  # a mixture's other sources
    indexer.split = [*before[0], *train], list(dict.fromkeys([*before[1], *val]))
    if before[0]:
        _refuse_shared(indexer, before[0], train)
    return train, val


def outcome(indexer: Indexer, data: Data) -> dict[str, list[str]]:
    """Which files went where. A recipe that chose for itself is held to the same rule against overlap."""
    train, val = indexer.split or (indexer.found.get("data.path", []), indexer.found.get("data.val_path", []))
    if not indexer.split and indexer.version > 1 and len(_apart(indexer, train, val)) < len(train):
        raise _overlap(data)
    read = [*train, *val, *(file for files in indexer.scanned for file in files)]
    read += [] if indexer.split else [file for files in indexer.found.values() for file in files]
    others = {file.location for file in indexer.listed if not _DESCRIPTIONS.fullmatch(storage.name(file.name).lower())}
    return {
        "training": list(dict.fromkeys(indexer.original(file.location) for file in train)),
        "validation": list(dict.fromkeys(indexer.original(file.location) for file in val)),
        "left out": sorted(map(indexer.original, others - {file.location for file in read})),
    }


def validation_fingerprint(indexer: Indexer) -> str:
    files = indexer.split[1] if indexer.split else indexer.found.get("data.val_path", [])
    return digest(sorted(set(indexer.content_hashes(files))))


def describe(places: dict[str, list[str]]) -> str:
    root = os.path.commonprefix([location for files in places.values() for location in files])  # noqa: RUF071
    start = root.rfind("/") + 1

    def some(files: list[str]) -> str:
        more = f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else ""
        return ", ".join(location[start:] for location in files[:_NAMED]) + more

    return "files for " + "; ".join(f"{place}: {some(files)}" for place, files in places.items() if files)
