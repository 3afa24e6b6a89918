"""Reading `Example`s from a cached TFRecord file on one core. raymill checks both CRCs; the baseline checks none."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting

# The float32 values in a record, and the records.
SIZES = {"large": (127 * 512, 2000), "small": (16, 100_000)}


def prepare(setting: Setting, values: int, count: int) -> None:
    from raymill.formats import tfexample, tfrecord

    random = np.random.default_rng(0)
    frames = random.random(values, np.float32).tobytes()
    labels = (random.integers(11_000, size=random.integers(1, 60)) for _ in range(count))
    with open(setting.scratch / "a.tfrecord", "wb") as file:
        tfrecord.write_records(file, (tfexample.encode({"inputs_embeds": frames, "labels": row}) for row in labels))


def ours(path: str) -> int:
    """What a task of `raymill.read_tfrecords` does."""
    from raymill.formats import tfexample, tfrecord

    tables = (tfexample.to_table(run.contents, run.first) for run in tfrecord.read_records(path))
    return sum(len(table["labels"].chunk(0).values) for table in tables)


def theirs(path: str) -> int:
    import tfrecord

    return sum(len(example["labels"]) for example in tfrecord.tfrecord_loader(path, None))


def side(read: Callable[[str], int], count: int, setting: Setting) -> Iterator[Sample]:
    path = setting.scratch / "a.tfrecord"
    read(str(path))
    while True:
        began = time.perf_counter()
        labels = read(str(path))
        seconds = time.perf_counter() - began
        yield Sample(seconds, count, labels, f"{path.stat().st_size / seconds / 1e9:.2f} GB/s")


def comparisons(device: str) -> Iterator[Comparison]:
    for name, (values, count) in SIZES.items() if device == "cpu" else ():
        sides = {"raymill": partial(side, ours, count), "the tfrecord package": partial(side, theirs, count)}
        yield Comparison(
            f"tfrecords-{name}", "records", sides, partial(prepare, values=values, count=count), tolerance=0
        )
