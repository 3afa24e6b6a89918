"""Settings for a process that is raymill's own: the command, or one of Ray's workers."""

import atexit
import gc


def collect_less_often() -> None:
    """Walking the objects of torch and transformers over and over takes a third of their import, and again at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
