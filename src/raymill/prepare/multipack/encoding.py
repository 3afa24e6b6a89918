"""Runs the codec over a shard's recordings, and writes its zip file."""

import io
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import torch

from raymill import process, storage
from raymill.engine import hardware
from raymill.errors import InputError
from raymill.formats import zips
from raymill.models.causal.codecs.codec import MAX_SECONDS, Codec
from raymill.prepare.framework import refuse_unless_shared
from raymill.sources.frames import audio
from raymill.sources.speech_codec import CodecRecord

DESCRIPTION = "prepare.json"
_READERS = 4


def stored(shard: str) -> Iterator[tuple[str, bytes]]:
    """The undamaged entries that a shard has."""
    with suppress(InputError):
        for run in zips.batches(zips.list_entries(shard)) if storage.exists(shard) else ():
            for entry, raw in zip(run, zips.read_raw(shard, run), strict=True):
                yield entry.name, zips.unpack_entry(raw, entry)


class ShardWriter:
    """Takes tables of `shard`, `entry` and `sound`, and returns each entry that it tried, with its problem if any."""

    def __init__(self, record: CodecRecord, output: str, device: str, threads: int = 0) -> None:
        refuse_unless_shared(output, DESCRIPTION)
        if threads:  # in an actor, whose process is ours
            process.claim()
        self._codec = Codec("--codec", record, hardware.local_device(device))
        process.keep_freed_memory()

    def _read(self, location: str) -> np.ndarray | InputError:
        try:
            samples = audio.read_sound(location, self._codec.rate)
        except InputError as error:
            return error
        if (seconds := len(samples) / self._codec.rate) > MAX_SECONDS:
            return InputError(f"{location}: has {seconds:,.0f} s, and an utterance may have {MAX_SECONDS}")
        return samples

    def _entry(self, codes: np.ndarray) -> bytes:
        content, tensor = io.BytesIO(), torch.tensor(codes[None], dtype=torch.int32).contiguous()
        torch.save({"codes": tensor, "codebook_size": self._codec.codebook_size}, content)
        return content.getvalue()

    def __call__(self, table: pa.Table) -> dict[str, str | None]:
        shard, names = table["shard"][0].as_py(), table["entry"].to_pylist()
        entries = dict(stored(shard))  # of a shard with bad files, only those are tried again
        wanted = {
            name: file for name, file in zip(names, table["sound"].to_pylist(), strict=True) if name not in entries
        }
        with ThreadPoolExecutor(_READERS) as pool:
            read = dict(zip(wanted, pool.map(self._read, wanted.values()), strict=True))
        sounds = {name: sound for name, sound in read.items() if isinstance(sound, np.ndarray)}
        entries |= zip(sounds, map(self._entry, self._codec.encode(list(sounds.values()))), strict=True)
        with storage.open_output(shard) as file, zipfile.ZipFile(file, "w") as archive:
            for name in filter(entries.__contains__, names):
                archive.writestr(zipfile.ZipInfo(name), entries[name], zipfile.ZIP_DEFLATED)
        return {name: None if name in sounds else str(read[name]) for name in wanted}
