"""Settings for a process that is raymill's own: the command, or one of Ray's workers."""

import gc


def collect_less_often() -> None:
    """Walking the objects of torch and transformers over and over would take a third of their import."""
    gc.set_threshold(50_000)
