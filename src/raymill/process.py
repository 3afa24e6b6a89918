"""Settings for a process that is raymill's own: the command, or one of Ray's workers."""

import gc
import os


def collect_less_often() -> None:
    """Walking the objects of torch and transformers over and over would take a third of their import."""
    gc.set_threshold(50_000)


def allowed_threads(most: int) -> int:
    """At most this many, and no more than the user's OMP_NUM_THREADS."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(most, int(allowed)) if allowed.isdecimal() else most)
