"""A Ray Dataset as shards in the run folder, so that it is indexed, planned and resumed as any files are.

The Dataset runs once. Its blocks depend on the cluster, so each is put aside, and tasks then cut them into shards
that depend on the rows alone. The driver sees only counts and hashes.
"""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor

from raymill import storage
from raymill.cluster import in_trial
from raymill.cluster.pool import map_in_tasks
from raymill.config import Config
from raymill.errors import InputError, blame, refuse_newer
from raymill.formats import tfrecord
from raymill.sources import rows

FORMAT = 1
SHARD_BYTES = 64 << 20


def _put_aside(encode: rows.RowEncoder, folder: str | None, block: pa.Table) -> pa.Table:
    """Hashes a block's rows, and writes them if there is a `folder`. Two sums tell other rows from another order."""
    facts: dict[str, Any] = {"location": folder and storage.join(folder, uuid.uuid4().hex), "sum": 0, "weighted": 0}
    contents, kinds, origins = list[bytes](), set(), set()
    try:
        for row in BlockAccessor.for_block(block).iter_rows(public_row_format=True):
            kind, content = encode(row)
            hashed = int.from_bytes(hashlib.sha256(content).digest()[:16])
            facts["sum"] += hashed
            facts["weighted"] += hashed * len(contents)
            contents.append(content)
            kinds.add(kind)
            origins.add(rows.origin(kind, row))
    except InputError as error:  # a value, as Ray would bury it in a traceback
        facts["problem"] = str(error)
    if folder:
        with storage.open_output(facts["location"]) as file:
            tfrecord.write_records(file, contents)
    facts |= {"rows": len(contents), "bytes": sum(map(len, contents)), "kinds": [*kinds], "origins": [*origins]}
    return pa.table({"facts": [json.dumps(facts)]})


def _run(dataset: Any, config: Config, folder: str | None) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """What each block held, in order, and what identifies the whole."""
    materialized = isinstance(dataset, ray.data.dataset.MaterializedDataset)
    if in_trial() and not materialized and ray.available_resources().get("CPU", 0) < 1:
        raise InputError("Tune's trials hold every CPU, so it could never run; `materialize()` it before the Tuner")
    cpus = {"num_cpus": 0} if materialized and in_trial() else {}
    put_aside = partial(_put_aside, rows.encoder(config), folder)
    found = dataset.map_batches(put_aside, batch_size=None, batch_format="pyarrow", **cpus)
    options, log = found.context.execution_options, logging.getLogger("ray.data")  # both are the user's
    before = options.preserve_order, log.level
    try:
        options.preserve_order = True
        log.setLevel(logging.ERROR)
        blocks = [json.loads(row["facts"]) for row in found.iter_rows()]
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, InputError) else error) from None
    finally:
        options.preserve_order = before[0]
        log.setLevel(before[1])
    count = total = weighted = 0
    for block in blocks:
        if "problem" in block:
            raise InputError(f"row {count + block['rows'] + 1:,}: {block['problem']}")
        weighted += block["weighted"] + count * block["sum"]
        count, total = count + block["rows"], total + block["sum"]
    if not count:
        raise InputError("has no rows")
    return blocks, {"rows": count, "content": f"{total:x}", "order": f"{weighted:x}"}


def _cut(kind: str, stem: str, parts: list[tuple[str, int, int]]) -> None:
    contents = [bytes(row) for place, start, stop in parts for row in islice(tfrecord.read_records(place), start, stop)]
    rows.write(kind, stem, contents)


def _cuts(kind: str, folder: str, blocks: list[dict[str, Any]]) -> Iterator[Callable[[], None]]:
    *starts, count = accumulate((block["rows"] for block in blocks), initial=0)
    size = max(1, SHARD_BYTES * count // max(1, sum(block["bytes"] for block in blocks)))
    parts: list[list[tuple[str, int, int]]] = [[] for _ in range(0, count, size)]
    for start, block in zip(starts, blocks, strict=True):
        for number in range(start // size, -(-(start + block["rows"]) // size)):
            parts[number].append((block["location"], max(0, number * size - start), (number + 1) * size - start))
    for number, part in enumerate(parts):
        yield partial(_cut, kind, storage.join(folder, f"rows-{number:05d}"), part)


def _files(folder: str) -> dict[str, int]:
    return {storage.name(file.location): file.size for file in storage.list_files(folder)}


def _write(blocks: list[dict[str, Any]], folder: str, named: str | None) -> None:
    kind, *others = sorted({kind for block in blocks for kind in block["kinds"]})
    if others:
        raise InputError(f"holds both {kind} and {others[0]}")
    storage.delete(folder)
    list(map_in_tasks(list(_cuts(kind, folder, blocks))))
    rows.finish(kind, folder, sorted({origin or named or "" for block in blocks for origin in block["origins"]}))


def store(dataset: Any, name: str, config: Config, named: str | None) -> str | None:
    """Writes the shards or, if something rests on them, checks that they are still this Dataset's. May give a notice.

    `named` is the `data.path` whose place the Dataset takes.
    """
    from raymill.run.folder import FINISHED, RunFolder  # it imports torch, which the tasks above do without

    run = RunFolder(config.output)
    folder, manifest, aside = (storage.join(run.shards, entry) for entry in (name, f"{name}.json", ".blocks"))
    in_use = run.newest_state() or run.read_summary().get("status") in FINISHED or storage.list_names(run / "trials")
    with blame(f"datasets[{name!r}]"), ExitStack() as stack:
        if not isinstance(dataset, ray.data.Dataset):
            raise InputError(f"should be a Ray Dataset, not {type(dataset).__name__}")
        stored = storage.read_json(manifest) if in_use and storage.exists(manifest) else {}
        refuse_newer(manifest, stored.get("format", FORMAT), FORMAT)
        lost = dict(stored.get("files", {}).items() - _files(folder).items())
        stack.callback(storage.delete, aside)
        blocks, now = _run(dataset, config, aside if lost or not stored else None)
        if stored:
            if (now["rows"], now["content"]) != (stored["rows"], stored["content"]):
                raise InputError(
                    f"has changed since {config.output} began on its {stored['rows']:,} rows. Choose another `output`, "
                    "or go on with the stored rows by giving that folder's config.yaml and no `datasets`"
                )
            moved = "has its rows in another order now" if now["order"] != stored["order"] else None
            if not lost:
                return moved and f"datasets[{name!r}] {moved}; the first is kept"
            if moved:
                raise InputError(f"{moved}, so it cannot replace {storage.join(folder, min(lost))}; restore that file")
        _write(blocks, folder, named)
        storage.write_json(manifest, {"format": FORMAT, **now, "files": _files(folder)})
    return None
