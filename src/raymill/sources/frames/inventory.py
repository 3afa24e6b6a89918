"""Whether a folder of shards is whole, by the list that `prepare` writes or by TensorFlow's numbered names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from raymill import storage
from raymill.data.files import DataFile, list_files
from raymill.errors import InputError, refuse_newer

# In each folder of `prepare`'s output, for all the shards below it, so that a subfolder is a data set too.
LIST = "raymill-shards.json"
FORMAT = 1
_PACKED = re.compile(r"\.(gz|gzip|zz|zlib)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\D*)")


def _lists_at(location: str) -> set[str]:
    return {file.location for file in list_files(location) if storage.name(file.location) == LIST}


def write_lists(output: str, shards: Sequence[str], finished: bool) -> None:
    below: dict[str, list[str]] = defaultdict(list)
    for shard in shards:
        folder = shard
        while len(folder) > len(output):
            folder = storage.parent(folder)
            below[storage.join(folder, LIST)].append(shard.removeprefix(storage.join(folder, "")))
    for location, names in below.items():
        storage.write_json(location, {"format": FORMAT, "finished": finished, "shards": names})
    for stale in _lists_at(output) - below.keys():
        storage.delete(stale)


def _check_list(location: str) -> None:
    values, folder = storage.read_json(location), storage.parent(location)
    match values:
        case {"format": int(found)} if found > FORMAT:
            refuse_newer(location, found, FORMAT)
        case {"finished": False}:
            raise InputError(f"`raymill prepare seq2seq` has not finished {folder}; run it again")
        case {"finished": True, "shards": list(names)}:
            present = {_PACKED.sub("", file.name) for file in list_files(folder)}
            if missing := [name for name in map(str, names) if name not in present]:
                raise InputError(
                    f"{storage.join(folder, missing[0])} is missing ({len(missing):,} of {len(names):,} shards are); "
                    f"run `raymill prepare seq2seq` again, or delete {location} to do without them"
                )
        case _:
            raise InputError(f"{location} is damaged; run `raymill prepare seq2seq` again")


def _check_numbers(files: Sequence[DataFile]) -> None:
    series: dict[tuple[str, int], set[int]] = defaultdict(set)
    for file in files:
        if parts := _NUMBERED.fullmatch(file.location):
            series[parts[1], int(parts[3])].add(int(parts[2]))
    for (stem, total), numbers in series.items():
        if len(numbers) < total:
            raise InputError(
                f"{stem}-*: {len(numbers):,} of its {total:,} shards are there; to use just these, name them by a glob"
            )


def check(location: str, files: Sequence[DataFile]) -> None:
    """Refuses the record files at a folder or glob if one is lost, or is there twice."""
    if files[0].location == location:
        return
    seen: dict[str, str] = {}
    for file in files:
        if (twin := seen.setdefault(_PACKED.sub("", file.location), file.location)) != file.location:
            raise InputError(f"{twin} and {file.location} are the same shard; keep one")
    beside = {storage.join(storage.parent(file.location), LIST) for file in files}
    for found in sorted(_lists_at(location).union(filter(storage.exists, beside))):
        _check_list(found)
    if storage.is_folder(location):
        _check_numbers(files)
