"""Folders that raymill writes as a whole, such as `model/` and exports. Other people's files in them stay."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymill import storage
from raymill.errors import InputError

# Names the files that raymill wrote. It is written before them as unfinished, and after them as finished.
MANIFEST = ".raymill-files.json"


def _manifest(folder: str) -> dict[str, Any]:
    location = storage.join(folder, MANIFEST)
    return dict(storage.read_json(location)) if storage.exists(location) else {}


def _recorded(folder: str) -> set[str]:
    """The files that the manifest lists. A folder may come from anywhere, so no name may lead out of it."""
    return {name for name in _manifest(folder).get("files", ()) if not {"", ".."} & set(name.split("/"))}


def _names(folder: str) -> set[str]:
    return {file.location[len(folder) + 1 :] for file in storage.list_files(folder)} - {MANIFEST}


def is_unfinished(folder: str) -> bool:
    return _manifest(folder).get("finished") is False


def is_free(folder: str) -> bool:
    """Whether it holds nothing but what an unfinished write has left."""
    return is_unfinished(folder) or not set(storage.list_names(folder)) - {".partial"}


def is_whole(folder: str) -> bool:
    """A folder of an earlier release has no manifest, and counts if it holds anything."""
    names = _names(folder) if storage.is_folder(folder) else set()
    manifest = _manifest(folder) if names else {}
    return bool(names and manifest.get("finished", True) and names >= set(manifest.get("files", ())))


@contextmanager
def full_disk_as_os_error(location: str) -> Iterator[None]:
    """safetensors and tokenizers report a full disk in exceptions of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), location) from error


@contextmanager
def _staging(location: str) -> Iterator[Path]:
    """An empty folder on the target's disk, so that its files can be moved there and need no copying."""
    if storage.is_remote(location):
        staging = Path(tempfile.mkdtemp(prefix="raymill-"))
    else:
        staging = Path(storage.parent(location), f".{storage.name(location)}.partial")
        if os.path.isdir(location):  # it may be a link to another disk, or a mount point
            staging = Path(location, ".partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    try:
        with full_disk_as_os_error(location):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def writing(location: str, ours: bool = True) -> Iterator[Path]:
    """An empty local folder, whose files then replace those that raymill wrote at `location`.

    `ours` says that only raymill writes there. Otherwise a file in the way that the manifest lacks is refused.
    """
    with _staging(location) as staging:
        yield staging
        names, before = _names(str(staging)), _recorded(location)
        if not ours and (foreign := [name for name in names - before if storage.exists(storage.join(location, name))]):
            raise InputError(
                f"{storage.join(location, min(foreign))} is in the way, and raymill has no record of writing it; "
                "move it, or choose another --output"
            )
        manifest = storage.join(location, MANIFEST)
        storage.write_json(manifest, {"finished": False, "files": sorted(names | before)})
        (usual := staging / MANIFEST).unlink(missing_ok=True)
        usual.touch()  # only to learn the mode that a new file gets
        for name in sorted(names):
            shutil.copymode(usual, staging / name)  # safetensors' files are readable by their owner alone
            storage.move_file(staging / name, storage.join(location, name))
        for name in before - names:
            storage.delete(storage.join(location, name))
        storage.write_json(manifest, {"finished": True, "files": sorted(names)})


def copy(source: str, target: str, ours: bool = True) -> None:
    """Copies what raymill wrote at `source`. On one disk the files are linked, which takes no room."""
    with writing(target, ours) as staging:
        for name in _recorded(source) or _names(source):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(storage.join(source, name), staging / name)
            except OSError:
                storage.copy_file(storage.join(source, name), str(staging / name))
