"""Settings for a process that is raymill's own: the command, or one of Ray's workers."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_is_ours = False


def claim() -> None:
    """Marks this process as raymill's own. A program that calls raymill keeps its settings."""
    global _is_ours
    _is_ours = True
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # batches of changing sizes would fragment a GPU's memory
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    gc.set_threshold(50_000)  # collecting garbage would take a third of the import of torch and transformers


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
