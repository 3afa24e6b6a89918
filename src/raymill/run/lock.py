"""One process at a time writes a run, or a folder of prepared data."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from raymill import storage
from raymill.data.files import RUN_MARK
from raymill.errors import InputError, RaymillError, blame

_LOCK, _CLAIMS = ".lock", ".raymill-claims"
_BEAT_SECONDS, _WATCHED_BEATS = 3.0, 4


def _read(folder: str) -> str:
    location = storage.join(folder, RUN_MARK)
    return storage.read_bytes(location).decode() if storage.exists(location) else ""


def _busy(folder: str, key: str) -> InputError:
    return InputError(f"{key}: another process is writing {folder}")


@contextmanager
def _locked(folder: str, key: str) -> Iterator[None]:
    with blame(f"{key}: cannot write {folder}", OSError):
        os.makedirs(folder, exist_ok=True)
        lock = FileLock(os.path.join(folder, _LOCK))
        with suppress(Timeout):
            lock.acquire(timeout=1)
    if not lock.is_locked:
        raise _busy(folder, key)
    try:
        yield
    finally:
        lock.release()


def _rival_claims(folder: str, token: str) -> dict[str, int]:
    files = storage.list_files(storage.join(folder, _CLAIMS))
    return {name: file.size for file in files if (name := storage.name(file.location)) != token}


def _outlast_rivals(folder: str, token: str, key: str) -> None:
    """Waits until all other claims prove stale, or else raises. Of two that come together, the lower token wins."""
    first = now = _rival_claims(folder, token)
    alive: list[str] = []
    for _ in range(_WATCHED_BEATS * 2):
        if not now or min(alive, default=token) < token:
            break
        time.sleep(_BEAT_SECONDS / 2)
        now = _rival_claims(folder, token)
        alive = [name for name, size in now.items() if first.get(name) != size]
    if alive:
        raise _busy(folder, key)
    for name in now:  # of processes that were killed
        storage.delete(storage.join(folder, _CLAIMS, name))


@contextmanager
def _leased(folder: str, key: str) -> Iterator[None]:
    """Object stores have no locks. Each process writes a claim file and then lists them, so of two, one sees the other.

    A heartbeat changes the claim's size, which shows in a listing that its process is alive.
    """
    token = uuid.uuid4().hex
    claim, done = storage.join(folder, _CLAIMS, token), threading.Event()

    def beat() -> None:
        beats = 0
        while not done.wait(_BEAT_SECONDS):
            beats += 1
            with suppress(OSError):
                storage.write_bytes(claim, b"." * (beats % 100))

    with blame(f"{key}: cannot write {folder}", PermissionError):
        storage.write_bytes(claim, b"")
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        _outlast_rivals(folder, token, key)
        yield
    finally:
        done.set()
        heart.join()
        with suppress(OSError):  # a claim that stays only delays the next process
            storage.delete(claim)


def hold(folder: str, key: str) -> AbstractContextManager[None]:
    """Locks the folder that the config key or option `key` names."""
    return (_leased if storage.is_remote(folder) else _locked)(folder, key)


@contextmanager
def own(folder: str) -> Iterator[str]:
    """Locks a run folder, and marks it with the token by which this process's workers know it."""
    with hold(folder, "output"):
        yield take(folder)


def take(folder: str) -> str:
    """Without a lock, for a folder that Ray Tune gives to one process at a time. The one before may still be alive."""
    storage.write_bytes(storage.join(folder, RUN_MARK), (token := uuid.uuid4().hex).encode())
    return token


def check_visible(folder: str, token: str) -> None:
    for wait in (0, 0.5, 3):  # NFS may answer from its cache for a few seconds
        time.sleep(wait)
        if _read(folder).startswith(token):
            return
    raise InputError(f"output: a worker's node does not see {folder}; use storage that all nodes share, or a URI")


def check_still_owned(folder: str, token: str) -> None:
    """Workers may outlive a killed driver for a moment, and must not write into its successor's run."""
    if not _read(folder).startswith(token):
        raise RaymillError(f"{folder} was removed, or another process has taken it over")
