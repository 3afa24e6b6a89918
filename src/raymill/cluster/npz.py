"""`raymill.read_npz`."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import ray
from ray.data.block import BlockAccessor

from raymill.cluster.datasets import Paths, from_calls, locations
from raymill.errors import InputError
from raymill.formats import npz


def _read(location: str, per_file: bool) -> Iterator[pa.Table]:
    arrays = {
        name: member.array[None] if per_file else member.array for name, member in npz.read_members(location).items()
    }
    rows = {array.shape[:1] for array in arrays.values()}
    if "path" in arrays:
        raise InputError(f"{location}: holds an array named `path`, which is the column of the file's location")
    if len(rows) != 1 or rows == {()}:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in arrays.items()) or "none"
        raise InputError(f"{location}: its arrays ({shapes}) share no first axis; per_file=True gives a row a file")
    if count := rows.pop()[0]:
        yield BlockAccessor.batch_to_block({"path": [location] * count, **arrays})


def read_npz(paths: Paths, *, per_file: bool = False) -> "ray.data.Dataset":
    """The npz files at a path, folder, glob or URI, with the column `path` and a column for each checked array.

    A row is one index along the arrays' first axis, or with `per_file` a whole file.
    """
    return from_calls([partial(_read, location, per_file) for location in locations(paths, (".npz",))])
