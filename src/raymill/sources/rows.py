"""Rows of a Ray Dataset, written as the files that their recipe reads."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from raymill import storage
from raymill.config import Config, causal, distill, seq2seq
from raymill.errors import InputError, blame
from raymill.formats import tables, tfexample, tfrecord
from raymill.sources.frames.layout import DESCRIPTION, SEGMENTS
from raymill.sources.teacher_vectors import dataset
from raymill.sources.teacher_vectors.shards import MASK, STUDENT_IDS, TARGETS, TEACHER_IDS
from raymill.sources.teacher_vectors.token_map import TokenMap

type Row = Mapping[str, Any]
type RowEncoder = Callable[[Row], tuple[str, bytes]]  # gives the kind of a row, and all of it that is stored
RECORDS, SPEECH, FRAMES, VECTORS = "records", "speech codes", "frames", "teacher vectors"
_UNDECODED = {"path", "name", "record", "bytes"}  # all that `read_zips` and `read_tfrecords(raw=True)` give


def _plain(value: Any) -> Any:
    """A value as JSON would hold it, whatever types Ray gave it. A TFRecord's string comes as a list of one."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):  # what is not UTF-8 is refused where it is read as text
        return value.decode("utf-8-sig", "surrogateescape")
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if not isinstance(value, list | tuple) or (value and type(value[0]) in (int, float)):
        return value
    return _plain(value[0]) if len(value) == 1 and isinstance(value[0], bytes) else list(map(_plain, value))


def _line(row: Row) -> bytes:
    # The keys of a chat's tools keep their order, which a template shows.
    return json.dumps(dict(sorted(_plain(row).items())), default=str).encode()


def _tokens(data: causal.Data, row: dict[str, Any]) -> tuple[str, bytes]:
    name = PurePosixPath(str(row.get("name", "")))
    is_text = data.text_column in row and data.text_column != data.transcript_column
    if "bytes" in row and data.transcript_column in row and not is_text:
        record = {data.transcript_column: row[data.transcript_column], data.path_column: name.suffix}
        return SPEECH, b"\n".join([_line(record), json.dumps(data.path_column).encode(), row["bytes"]])
    if "bytes" in row and row.keys() <= _UNDECODED:
        if name.suffix.lower() in tables.SUFFIXES:
            raise InputError(f"{name} is a file of records; make a row of each with `flat_map`")
        row[data.text_column] = row["bytes"].replace(b"\r\n", b"\n").replace(b"\r", b"\n")  # as files are read
    return RECORDS, _line({key: row[key] for key in row.keys() - ({"path", "bytes"} - {data.text_column})})


def _record(row: Row) -> tuple[str, bytes]:
    return RECORDS, _line(row)


def _example(row: Row) -> tuple[str, bytes]:
    row = tfexample.decode(row["bytes"]) if "bytes" in row and row.keys() <= _UNDECODED else row
    features: dict[str, tfexample.Value] = {}
    for name, value in row.items():
        first = value[0] if isinstance(value, list | np.ndarray) and len(value) else value
        if isinstance(first, bytes | str):
            strings = [value] if first is value else value
            features[name] = [each.encode() if isinstance(each, str) else bytes(each) for each in strings]
        elif not (name == SEGMENTS and DESCRIPTION in row):  # a recording that `filter` has thinned is not cut short
            features[name] = np.asarray(value)
    return FRAMES, tfexample.encode(features)


def _vectors(row: Row) -> tuple[str, bytes]:
    name = TEACHER_IDS if TEACHER_IDS in row else STUDENT_IDS
    if name not in row or TARGETS not in row:
        raise InputError(f"should have `{TEACHER_IDS}` and `{TARGETS}`; {tables.keys_of(dict(row))}")
    ids, targets = np.ravel(row[name]), np.asarray(row[TARGETS])
    real = np.ravel(row.get(MASK, np.ones_like(ids))) != 0
    if targets.ndim < 2 or targets.size != len(ids) * targets.shape[-1] or len(real) != len(ids):
        raise InputError(
            f"should be one text, with a vector and a `{MASK}` for each id; `{TARGETS}` is {targets.shape}"
        )
    if not real[: real.sum()].all():
        raise InputError(f"`{MASK}` should be ones and then zeros")
    content = io.BytesIO()
    for array in (np.array(name), ids[real].astype(np.int64), targets.reshape(len(ids), -1)[real]):
        np.save(content, array, allow_pickle=False)
    return VECTORS, content.getvalue()


def _encode(encode: Callable[[dict[str, Any]], tuple[str, bytes]], row: Row) -> tuple[str, bytes]:
    with blame("cannot be stored", TypeError, ValueError):
        return encode({name: value for name, value in row.items() if value is not None})


def encoder(config: Config) -> RowEncoder:
    """It holds no class of a recipe's, for which each task that unpickles it would import torch."""
    if isinstance(config, seq2seq.Config):
        return partial(_encode, _example)
    if isinstance(config, distill.Config):
        return partial(_encode, _vectors)
    if isinstance(config.data, causal.Data):
        columns = config.data.model_dump(include={"text_column", "transcript_column", "path_column"})
        return partial(_encode, partial(_tokens, causal.Data.model_construct(**columns)))
    return partial(_encode, _record)


def origin(kind: str, row: Row) -> str | None:
    """The folder whose token map a teacher's vectors go with."""
    return storage.parent(row["path"]) if kind == VECTORS and isinstance(row.get("path"), str) else None


def _write_speech(stem: str, contents: Sequence[bytes]) -> None:
    lines = []
    with storage.open_output(f"{stem}-train.zip") as file, zipfile.ZipFile(file, "w") as archive:
        for number, content in enumerate(contents):
            line, column, codes = content.split(b"\n", 2)
            record, key = json.loads(line), json.loads(column)
            record[key] = f"{number}{record[key]}"
            archive.writestr(zipfile.ZipInfo(record[key]), codes)  # without a date, so that it is the same each time
            lines.append(_line(record))
    write(RECORDS, f"{stem}-train", lines)


def _write_vectors(stem: str, contents: Sequence[bytes]) -> None:
    names, ids, targets = zip(*([np.load(file) for _ in range(3)] for file in map(io.BytesIO, contents)), strict=True)
    if len({(str(name), vectors.shape[1]) for name, vectors in zip(names, targets, strict=True)}) > 1:
        raise InputError(f"its rows differ in the name of their ids, or in the width of `{TARGETS}`")
    lengths = np.array(list(map(len, ids)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    arrays: dict[str, Any] = {MASK: mask}
    for name, values in ((str(names[0]), np.concatenate(ids)), (TARGETS, np.concatenate(targets))):
        arrays[name] = np.zeros(mask.shape + values.shape[1:], values.dtype)
        arrays[name][mask] = values
    with storage.open_output(f"{stem}.npz") as file:
        np.savez(file, **arrays)


def write(kind: str, stem: str, contents: Sequence[bytes]) -> None:
    """One shard of rows that `encode` gave. `stem` is its location without an ending."""
    if kind == SPEECH:
        _write_speech(stem, contents)
    elif kind == VECTORS:
        _write_vectors(stem, contents)
    elif kind == FRAMES:
        with storage.open_output(f"{stem}.tfrecord") as file:
            tfrecord.write_records(file, contents)
    else:
        storage.write_bytes(f"{stem}.jsonl", b"\n".join([*contents, b""]))


def finish(kind: str, folder: str, origins: Sequence[str]) -> None:
    """Writes what a data set has besides its shards."""
    if kind != VECTORS:
        return
    if "" in origins:
        raise InputError("needs a token map: keep the `path` of `read_npz`, or name the map's folder in data.path")
    first, *others = map(TokenMap.read, origins)
    for other in others:
        first.check_same(other)
    shards = [{"file": name} for name in storage.list_names(folder)]
    storage.write_json(storage.join(folder, dataset.DESCRIPTION), {"shards": shards})
    first.write(folder)
