"""Reading `Example`s from a cached TFRecord file on one core. raymill checks both CRCs; the baseline checks none."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting

# A record's float32 values in one string, its further features of one value each, and the count of records.
SHAPES = {"large": (127 * 512, 0, 2000), "small": (16, 0, 50_000), "small-tabular": (4, 15, 10_000)}


def prepare(setting: Setting, values: int, scalars: int, count: int) -> None:
    from raymill.formats import tfexample, tfrecord

    random = np.random.default_rng(0)
    kinds = (np.array([1234]), np.array([0.5]), b"some text")
    shared = {f"column_{number}": kinds[number % 3] for number in range(scalars)}
    shared["inputs_embeds"] = random.random(values, np.float32).tobytes()
    labels = (random.integers(11_000, size=1 if scalars else random.integers(1, 60)) for _ in range(count))
    with open(setting.scratch / "a.tfrecord", "wb") as file:
        tfrecord.write_records(file, (tfexample.encode(shared | {"labels": row}) for row in labels))


def to_tables(path: str) -> int:
    """What a task of `raymill.read_tfrecords` does."""
    from raymill.formats import tfexample, tfrecord

    return sum(len(table["labels"].chunk(0).values) for table in tfexample.to_tables(tfrecord.read_records(path), path))


def one_by_one(path: str) -> int:
    """A dict for each record, as the baseline gives and training uses."""
    from raymill.formats import tfexample, tfrecord

    return sum(len(tfexample.decode(content)["labels"]) for content in tfrecord.read_records(path))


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
    readers = {"raymill, to Arrow": to_tables, "raymill, one by one": one_by_one, "the tfrecord package": theirs}
    for name, (values, scalars, count) in SHAPES.items() if device == "cpu" else ():
        sides = {label: partial(side, read, count) for label, read in readers.items()}
        write = partial(prepare, values=values, scalars=scalars, count=count)
        yield Comparison(f"tfrecords-{name}", "records", sides, write, tolerance=0)
