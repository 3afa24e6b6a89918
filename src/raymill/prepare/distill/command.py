"""`raymill prepare distill`: the teacher runs in this process, or in a Ray Data actor pool."""

from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import joblib

from raymill.cluster import on_cluster
from raymill.config import Scale
from raymill.config.loading import validate
from raymill.errors import InputError, blame, notify
from raymill.prepare.distill.build import Build, Options, label_here
from raymill.prepare.distill.labelling import Labeller
from raymill.prepare.progress import follow
from raymill.process import allowed_threads
from raymill.storage import Location


def _label(build: Build, scale: Scale) -> None:
    tables, total = build.pending(), len(build.lengths)
    if done := total - sum(map(len, tables)):
        notify(f"{done:,} of {total:,} texts are done already")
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
            counts = label_here(
                partial(Labeller, build.work, scale.device, allowed_threads(joblib.cpu_count())), tables
            )
        list(follow(stack.enter_context(closing(counts)), int, done, total, "texts"))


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
    build = Build(teacher, corpus, output, Options(**options))
    notify(f"{len(build.lengths):,} texts ({build.lengths.sum():,} tokens): {build.wordpiece.normalisation}")
    _label(build, scale)
    return build.finish()
