"""Checks npz shards, and notes where each text's tokens and vectors lie, so that training reads no padding."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from raymill import storage
from raymill.config.distill import MAX_POSITIONS
from raymill.data.index import Part
from raymill.errors import InputError, blame
from raymill.formats import npz
from raymill.sources.teacher_vectors.token_map import TokenMap

TEACHER_IDS, STUDENT_IDS, MASK, TARGETS = "original_input_ids", "input_ids", "attention_mask", "teacher"
# Of the index. A text's vectors lie at `offset`: if `in_place` in its task's file number `shard`, or else in the cache.
COLUMNS = ("length", "shard", "in_place", "offset", "width", "item_size", "crc", "ids_offset", "ids_crc")


@dataclass(frozen=True)
class Shard:
    number: int
    location: str
    texts: int | None  # as dataset.json lists them


def is_finite(values: np.ndarray) -> bool:
    if values.dtype != np.float16:
        return bool(np.isfinite(values).all())
    return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)  # numpy would convert each value


def _arrays(members: dict[str, npz.Member]) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """The name of the ids, and ids, mask and targets with an axis of texts, which a file of one text may lack."""
    name = TEACHER_IDS if TEACHER_IDS in members or STUDENT_IDS not in members else STUDENT_IDS
    for needed in (name, TARGETS):
        if needed not in members:
            raise InputError(f"has no `{needed}`; it holds {', '.join(members) or 'nothing'}")
    ids, targets = np.atleast_2d(members[name].array), members[TARGETS].array
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise InputError(f"`{name}` should be integers of shape [rows, tokens], not {ids.dtype} {ids.shape}")
    if MASK not in members and len(ids) != 1:
        raise InputError(f"has {len(ids):,} rows and no `{MASK}`")
    mask = np.atleast_2d(members[MASK].array) if MASK in members else np.ones_like(ids)
    if mask.shape != ids.shape or mask.dtype.kind not in "iubf":
        raise InputError(f"`{MASK}` is {mask.dtype} {mask.shape}, and `{name}` has shape {ids.shape}")
    targets = targets[None] if targets.ndim == 2 else targets
    if targets.shape[:-1] != ids.shape or targets.dtype.kind != "f" or not targets.shape[-1]:
        raise InputError(
            f"`{TARGETS}` should hold floats for each of {ids.shape} ids, not {targets.dtype} {targets.shape}"
        )
    return name, ids, mask, targets


def _student_ids(name: str, ids: np.ndarray, token_map: TokenMap) -> np.ndarray:
    size = len(token_map.ids) if name == TEACHER_IDS else token_map.size
    if len(ids) and not 0 <= ids.min() <= ids.max() < size:
        worst = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(f"`{name}` holds {worst}, but {token_map.location} has only the ids 0 to {size - 1}")
    return (token_map.ids[ids] if name == TEACHER_IDS else ids).astype(np.int32)


def _text_problem(length: int, padded_last: bool, targets: np.ndarray) -> str | None:
    if not padded_last:
        return f"`{MASK}` should be ones and then zeros"
    if not 0 < length <= MAX_POSITIONS:
        return f"has {length:,} tokens, and a text may have 1 to {MAX_POSITIONS:,}"
    return None if is_finite(targets) else f"`{TARGETS}` holds NaN or infinity"


def _records(
    shard: Shard, token_map: TokenMap, ids_file: IO[bytes], cache: IO[bytes], problems: list[str]
) -> Iterator[tuple[int, ...]]:
    members = npz.read_members(shard.location)
    with blame(shard.location):
        name, ids, mask, targets = _arrays(members)
        if shard.texts not in (None, len(ids)):
            raise InputError(f"has {len(ids):,} rows, but dataset.json lists {shard.texts}")
        real = mask != 0
        lengths = real.sum(1)
        texts = np.split(_student_ids(name, ids[real], token_map), np.cumsum(lengths)[:-1])
    padded_last = (mask == (np.arange(mask.shape[1]) < lengths[:, None])).all(1)
    start = members[TARGETS].offset
    if targets.itemsize > 4:
        with np.errstate(over="ignore"):
            targets, start = targets.astype(np.float32), None
    for row, length in enumerate(lengths.tolist()):
        values = targets[row, :length]
        if problem := _text_problem(length, padded_last[row], values):
            problems.append(f"{shard.location}: row {row + 1}: {problem}")
            continue
        ids_offset, offset = ids_file.tell(), cache.tell() if start is None else start + row * targets[row].nbytes
        ids_file.write(texts[row].data)
        if start is None:  # unpacked once, since a text of a compressed array cannot be read alone
            cache.write(values.data)
        place = shard.number, start is not None, offset, values.shape[1], values.itemsize
        yield length, *place, zlib.crc32(values.data), ids_offset, zlib.crc32(texts[row].data)


def scan(shards: Sequence[Shard], token_map: TokenMap, target: str) -> Part:
    """Reads whole files, as an array has one CRC and a flipped bit in it would otherwise be trained on.

    It notes each width of vector, with the first file that has it.
    """
    records: list[tuple[int, ...]] = []
    problems: list[str] = []
    with storage.open_output(f"{target}.ids") as ids_file, storage.open_output(target) as cache:
        for shard in shards:
            try:
                records += _records(shard, token_map, ids_file, cache, problems)
            except InputError as error:
                problems.append(str(error))
    columns = dict(zip(COLUMNS, np.array(records, np.int64).reshape(-1, len(COLUMNS)).T, strict=True))
    firsts = np.sort(np.unique(columns["width"], return_index=True)[1])
    return Part(
        columns, problems, [[int(columns["width"][at]), shards[columns["shard"][at]].location] for at in firsts]
    )
