"""One process at a time writes a run."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from raymill import storage
from raymill.data.files import RUN_MARK
from raymill.errors import InputError, RaymillError, blame

_LOCK = ".lock"
_BEAT_SECONDS = 3.0


def _read(folder: str) -> str:
    location = storage.join(folder, RUN_MARK)
    return storage.read_bytes(location).decode() if storage.exists(location) else ""


def _busy(folder: str) -> InputError:
    return InputError(f"output: another process is writing {folder}")


@contextmanager
def _locked(folder: str, token: str) -> Iterator[None]:
    with blame(f"output: cannot write {folder}", OSError):
        os.makedirs(folder, exist_ok=True)
        lock = FileLock(os.path.join(folder, _LOCK))
        with suppress(Timeout):
            lock.acquire(timeout=1)
    if not lock.is_locked:
        raise _busy(folder)
    try:
        storage.write_bytes(storage.join(folder, RUN_MARK), token.encode())
        yield
    finally:
        lock.release()


@contextmanager
def _leased(folder: str, token: str) -> Iterator[None]:
    """Object stores have no locks. The owner keeps rewriting its file, and a newcomer waits to see whether it does."""
    owner, done = storage.join(folder, RUN_MARK), threading.Event()
    with blame(f"output: cannot write {folder}", OSError):
        before = _read(folder)
        for _ in range(8 if before else 0):
            time.sleep(_BEAT_SECONDS / 2)
            if _read(folder) not in (before, ""):
                raise _busy(folder)
        storage.write_bytes(owner, token.encode())

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with suppress(OSError, InputError):
                if _read(folder).startswith(token):
                    storage.write_bytes(owner, f"{token} {time.time()}".encode())

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        if _read(folder).startswith(token):
            storage.write_bytes(owner, b"")


@contextmanager
def own(folder: str) -> Iterator[str]:
    """Holds the folder, and gives the token by which this process's workers know it."""
    token = uuid.uuid4().hex
    with (_leased if storage.is_remote(folder) else _locked)(folder, token):
        yield token


def check_visible(folder: str, token: str) -> None:
    if not _read(folder).startswith(token):
        raise InputError(f"output: a worker's node does not see {folder}; use storage that all nodes share, or a URI")


def check_still_owned(folder: str, token: str) -> None:
    """Workers may outlive a killed driver for a moment, and must not write into its successor's run."""
    if not _read(folder).startswith(token):
        raise RaymillError(f"{folder} was removed, or another process has taken it over")
