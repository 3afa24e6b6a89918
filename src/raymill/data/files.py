"""Finding the files that a path means."""

import fnmatch
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import unquote

from raymill import storage
from raymill.errors import InputError
from raymill.formats.zips import is_litter

_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")
RUN_MARK = ".raymill-owner"  # in every run folder, which may lie inside the data folder
# What raymill writes in a run folder. Whatever else lies there is the user's, and may be data.
_CACHE_ENTRY = re.compile(r"(cache/[0-9a-f]{32}|dataset_shards)/.*")
_RUN_ENTRY = re.compile(
    r"(checkpoints|model(-\d+)?|rungs|ray_train|tensorboard|wandb|trials/\d{4,})/.*"
    r"|export(-\d+)?/[^/]*\.(json|txt|jinja|safetensors|onnx|npy)"
    r"|export(-\d+)?/(\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)|additional_chat_templates/[^/]*)"
    r"|(config|best)\.yaml|(metrics|trials)\.csv|(summary|profile|trackers|point|data_files|execution)\.json|report\.html"
)


@dataclass(frozen=True)
class DataFile(storage.FileInfo):
    name: str  # relative to what the user named, so that moved data is the same data

    @classmethod
    def of(cls, file: storage.FileInfo, name: str) -> "DataFile":
        return cls(file.location, file.size, file.modified_ns, name)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return True  # a folder that matches stands for the files in it
    if not parts:
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0].lower(), pattern[0].lower()) and _matches(parts[1:], pattern[1:])


def on_hub(location: str) -> bool:
    return location.startswith("hf://")


@cache
def downloaded(location: str) -> str:
    """For `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, its place in Hugging Face's cache. Any other as it is."""
    if not on_hub(location):
        return location
    import huggingface_hub

    if not (parts := _HUB.fullmatch(location)):
        raise InputError(f"{location} should be hf://datasets/OWNER/NAME, perhaps with @REVISION and a path")
    repository, revision, path = parts[1], parts[2] and unquote(parts[2]), parts[3] or ""
    # The hub's `*` matches slashes too, so these patterns take in all that ours does.
    patterns = [pattern := path.replace("**/", "*"), f"{pattern}/*"] if path else None
    try:
        folder = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except Exception as error:  # those of its HTTP client have no base in common with its own
        raise InputError(f"cannot download {location}: {' '.join(str(error).split())[:300]}") from error
    return storage.join(str(folder), path).rstrip("/")


def list_files(location: str, whole_runs_hidden: bool = False) -> list[DataFile]:
    """The file, those under the folder, or those that the glob matches, by name. None is hidden, or a run's."""
    location = downloaded(location)
    if storage.is_file(location):
        return [DataFile.of(storage.stat(location), storage.name(location))]
    # A path that exists is never a pattern, so brackets in folder names are safe.
    root, pattern = location, list[str]()
    while not storage.is_folder(root):
        if not re.search(r"[*?[]", root):
            return []
        pattern.insert(0, storage.name(root))
        root = storage.parent(root)
    start = len(root.rstrip("/")) + 1
    files = [DataFile.of(file, file.location[start:]) for file in storage.list_files(root)]
    runs = {file.name.removesuffix(RUN_MARK) for file in files if storage.name(file.name) == RUN_MARK}
    # A Tuner's folder, or a command's that failed before its run began, has no summary, but a cache and shards.
    begun = {file.name.removesuffix("summary.json") for file in files if storage.name(file.name) == "summary.json"}

    def of_a_run(name: str) -> bool:
        starts = [0, *(slash.end() for slash in re.finditer("/", name))]
        return any(
            at
            if whole_runs_hidden
            else _CACHE_ENTRY.fullmatch(name, at) or (name[:at] in begun and _RUN_ENTRY.fullmatch(name, at))
            for at in starts
            if name[:at] in runs
        )

    files = [file for file in files if not (runs and of_a_run(file.name))]
    return [file for file in files if not is_litter(file.name) and _matches(file.name.split("/"), pattern)]


def with_suffix(files: Sequence[DataFile], suffixes: tuple[str, ...]) -> list[DataFile]:
    return [file for file in files if file.name.lower().endswith(suffixes)]


def in_runs(files: Sequence[DataFile], size: int) -> Iterator[list[DataFile]]:
    """Neighbours, in runs of about `size` bytes. Names decide where one ends, so a new file changes only its own."""
    run: list[DataFile] = []
    for file in files:
        run.append(file)
        if int.from_bytes(hashlib.sha256(file.name.encode()).digest()[:7]) % size < max(file.size, size >> 10):
            yield run
            run = []
    yield from filter(None, [run])


def find_files(location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
    files = with_suffix(list_files(location), suffixes)
    if not files:
        raise nothing_at(location, suffixes)
    return files


def nothing_at(location: str, suffixes: tuple[str, ...]) -> InputError:
    kind = f"{' or '.join(suffixes)} file".lstrip()
    if not storage.exists(place := downloaded(location)):
        return InputError(f"{location} does not exist, and matches no {kind}")
    return InputError(f"{location} {'holds no' if storage.is_folder(place) else 'is no'} {kind}")
