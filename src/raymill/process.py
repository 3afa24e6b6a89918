"""Settings for a process that is raymill's own: the command, or one of Ray's workers."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_is_ours = _has_users_code = False


def claim() -> None:
    """Marks this process as raymill's own. A program that calls raymill keeps its settings."""
    global _is_ours
    _is_ours = True
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # batches of changing sizes would fragment a GPU's memory
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    gc.set_threshold(50_000)  # collecting garbage would take a third of the import of torch and transformers


def note_users_code() -> None:
    """It may count on Python's whole teardown, which for instance flushes the files that it has left open."""
    global _has_users_code
    _has_users_code = True


@contextmanager
def quick_exit() -> Iterator[None]:
    """After a `sys.exit` inside, the process skips freeing torch's and transformers' modules, which takes a second.

    Threads are still joined, and the exit handlers that libraries register meanwhile still run.
    """
    status = None

    def leave() -> None:
        if isinstance(status, int) and not _has_users_code:
            with suppress(OSError, ValueError, AttributeError):  # a broken or closed stream is left to Python
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    atexit.register(leave)  # the first to be registered runs last
    try:
        yield
    except SystemExit as ending:
        status = ending.code
        raise


def keep_freed_memory() -> None:
    """For training on CPU: glibc hands large blocks back to the kernel, and each step would fault them in again."""
    if _is_ours and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def allowed_threads(most: int) -> int:
    """At most this many, and no more than the user's OMP_NUM_THREADS."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(most, int(allowed)) if allowed.isdecimal() else most)
