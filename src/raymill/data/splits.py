"""Which files are for training and which for validation. Every recipe decides it here, and a run reports it."""

import os
import re
from collections.abc import Callable, Sequence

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
_NAMED = 3


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", _ENDING.sub("", name)) if word not in _FILLERS]


def _roles_by_name(names: Sequence[str]) -> dict[str, str]:
    """The roles of names that belong together. A split's word in a title, as in `the-acid-test`, is no role."""
    marked = {}
    for name in names:
        if found := [word for word in _words(name) if word in _ROLES]:
            marked[name] = _ROLES[found[0]], tuple("*" if word == found[0] else word for word in _words(name))
    trained = {shape for role, shape in marked.values() if role == "train"}
    is_main = any(shape[0] == "*" for shape in trained)
    roles = {
        name: role
        for name, (role, shape) in marked.items()
        if role != "train" and (shape in {*trained, ("*",)} or ("*",) in trained or (is_main and shape[0] == "*"))
    }
    return roles and roles | {name: role for name, (role, _) in marked.items() if role == "train"}


def _roles(files: Sequence[DataFile]) -> dict[DataFile, str]:
    """The outermost level of folders whose names differ in role decides for a file."""
    parts = {file: file.name.lower().split("/") for file in files}
    decided: dict[DataFile, str] = {}
    for depth in range(max(map(len, parts.values()), default=0)):
        names = {file: path[depth] for file, path in parts.items() if depth < len(path) and file not in decided}
        roles = _roles_by_name(list(set(names.values())))
        kinds = {roles.get(name) for name in names.values()}
        # Deep in a tree, as of source code, `test` means a split only beside `train`.
        if len(kinds) > 1 and ("train" in kinds or depth == 0):
            decided |= {file: roles[name] for file, name in names.items() if name in roles}
    return decided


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
    """Without the files that validation has too: by any path or link, or as copies."""
    sizes = {file.size for file in train} & {file.size for file in val} - {0}
    suspects = [file for file in (*train, *val) if file.size in sizes]
    content = dict(zip(suspects, indexer.content_hashes(suspects), strict=True))
    held_out = {content.get(file, file.location) for file in val}
    return [file for file in train if content.get(file, file.location) not in held_out]


def _overlap(data: Data) -> InputError:
    cause = f"data.val_path: {data.val_path} takes in" if data.val_path else "data.path: its validation files repeat"
    return InputError(f"{cause} the training files; name other files, or let data.val_fraction hold examples out")


def validation_files(indexer: Indexer, find: Finder, key: str, location: str) -> Files:
    """Of a location that was named for validation: its validation part, if it has a split."""
    others, val = find(key, location)
    indexer.split = [], val or others
    return val or others


def choose(indexer: Indexer, data: Data, find: Finder) -> tuple[Files, Files]:
    """The training and the validation files, which never overlap. Without the latter, `val_fraction` applies."""
    train, val = find("data.path", data.path)
    if data.val_path:
        val = validation_files(indexer, find, "data.val_path", data.val_path)
    if indexer.version == 1:
        held_out = {os.path.realpath(file.location) for file in val}
        train = [file for file in train if os.path.realpath(file.location) not in held_out] or train
    elif train and not (train := _apart(indexer, train, val)):
        raise _overlap(data)
    indexer.split = train, val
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
        "training": list(dict.fromkeys(file.location for file in train)),
        "validation": list(dict.fromkeys(file.location for file in val)),
        "left out": sorted(others - {file.location for file in read}),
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
