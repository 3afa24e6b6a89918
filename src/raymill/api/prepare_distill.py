"""`raymill prepare distill`: the teacher runs in this process, or in a Ray Data actor pool."""

import datetime
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import joblib
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from raymill.cluster import on_cluster
from raymill.config import Scale
from raymill.config.loading import validate
from raymill.errors import InputError, Interrupted, blame
from raymill.recipes.distill.labelling import Labeller
from raymill.recipes.distill.prepare import Build, Location, Options, label_here

_LINE_SECONDS = 10


def _follow(counts: Iterable[int], done: int, total: int, console: Console) -> None:
    """A progress bar on a terminal, and plain lines in a log."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task, before = bar.add_task("texts", total=total, completed=done), done
        began = printed_at = time.monotonic()
        for count in counts:
            bar.advance(task, count)
            done, now = done + count, time.monotonic()
            if not console.is_terminal and (done == total or now > printed_at + _LINE_SECONDS):
                rate, printed_at = (done - before) / (now - began), now
                left = datetime.timedelta(seconds=round((total - done) / rate))
                console.print(f"texts {done}/{total}  {rate:,.0f} texts/s  {left} left")


def _label(build: Build, scale: Scale, console: Console) -> None:
    tables, total = build.pending(), len(build.lengths)
    if done := total - sum(map(len, tables)):
        console.print(f"{done:,} of {total:,} texts are done already")
    if not tables:
        return
    with ExitStack() as stack:
        if scale.engine == "ray" or (scale.engine == "auto" and (scale.workers > 1 or on_cluster())):
            from raymill.cluster import pool, resources, session
            from raymill.engine import hardware

            with blame("--workers, --device"):
                if not on_cluster():
                    hardware.check_room(scale.device, scale.workers)
                placement = resources.place(scale, stack.enter_context(session.connect(scale.workers)))
            make = partial(Labeller, build.work, "cuda" if placement.gpus else "cpu", placement.threads)
            counts = pool.map_in_actors(make, tables, scale.workers, placement)
        else:
            wanted = os.environ.get("OMP_NUM_THREADS", "")
            threads = (wanted.isdecimal() and int(wanted)) or joblib.cpu_count()
            counts = label_here(partial(Labeller, build.work, scale.device, threads), tables)
        _follow(stack.enter_context(closing(counts)), done, total, console)


def prepare_distill(
    teacher: Location,
    corpus: Location,
    output: Location,
    *,
    workers: int = 1,
    engine: str = "auto",
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Writes, or completes, the data set at `output`. Returns its dataset.json. The options are the command's."""
    scale = validate(Scale, {"workers": workers, "engine": engine, "device": device})
    if workers > 1 and engine == "local":
        raise InputError(f"--workers is {workers}, but --engine local is one process")
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    build = Build(teacher, corpus, output, Options(**options))
    console.print(f"{len(build.lengths):,} texts ({build.lengths.sum():,} tokens): {build.wordpiece.normalisation}")
    try:
        _label(build, scale, console)
    except KeyboardInterrupt:
        raise Interrupted("stopped; the same command goes on from there") from None
    return build.finish()
