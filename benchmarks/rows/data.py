"""Reading zip entries, packing, and the plan."""

import io
import time
import zipfile
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting
from raymill.data.plan import Plan
from raymill.formats import zips
from raymill.sources.speech import read_codes

ENTRIES, PACK = 4000, 1536


def speech_lengths(count: int) -> np.ndarray:
    """Log-normal around 11 s of codes, and 30 tokens besides."""
    return np.random.default_rng(0).lognormal(np.log(550), 0.4, count).clip(100, 1500).astype(np.int32) + 30


def write_archive(setting: Setting) -> None:
    import torch

    with zipfile.ZipFile(setting.scratch / "codes.zip", "w") as archive:
        for number, length in enumerate(speech_lengths(ENTRIES)):
            torch.save({"codes": torch.randint(65536, (1, 1, length), dtype=torch.int32)}, content := io.BytesIO())
            archive.writestr(f"neucodec/en_us/train/{number}.pt", content.getvalue())


def our_entries(setting: Setting) -> Iterator[Sample]:
    location = str(setting.scratch / "codes.zip")
    while True:
        began = time.perf_counter()
        entries = zips.list_entries(location)
        pairs = zip(zips.read_raw(location, entries), entries, strict=True)
        codes = [read_codes(zips.unpack_entry(raw, entry), 65536) for raw, entry in pairs]
        yield Sample(time.perf_counter() - began, ENTRIES, float(np.concatenate(codes).sum()))


def torch_entries(setting: Setting) -> Iterator[Sample]:
    import torch

    while True:
        began = time.perf_counter()
        with zipfile.ZipFile(setting.scratch / "codes.zip") as archive:
            codes = [torch.load(io.BytesIO(archive.read(name)))["codes"] for name in archive.namelist()]
        yield Sample(time.perf_counter() - began, ENTRIES, float(torch.cat(codes, 2).sum()))


def plan(setting: Setting, count: int) -> Iterator[Sample]:
    lengths = speech_lengths(count)
    room, packs = 0, 0
    for length in lengths[:100_000].tolist():
        room, packs = (room - length, packs) if length <= room else (PACK - length, packs + 1)
    in_file_order = lengths[:100_000].sum() / (packs * PACK)
    while True:
        began = time.perf_counter()
        made = Plan(lengths, 64, 0, PACK)
        seconds, seeks = time.perf_counter() - began, []
        for step in (0, 1000 * made.steps_per_epoch - 1):
            began = time.perf_counter()
            made.rows(step)
            seeks.append(f"{time.perf_counter() - began:.2f} s")
        note = f"{seconds:.1f} s; {made.fill:.1%} full ({in_file_order:.1%} in file order); seek to epoch 1 and 1,000: "
        yield Sample(seconds, count, note=note + ", ".join(seeks))


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        yield Comparison(
            "data-zip", "entries", {"raymill": our_entries, "torch.load": torch_entries}, write_archive, tolerance=0
        )
        yield Comparison("data-plan", "examples", {f"{n:,} examples": partial(plan, count=n) for n in (10**7, 10**6)})
