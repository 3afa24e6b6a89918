"""From WAV files to Mimi's codes, in CPU time and with loading the codec. It needs espeak-ng."""

import csv
import io
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import spoken_digits
from benchmarks.harness import Comparison, Sample, Setting

CODEC, FILES, CODEBOOKS = "kyutai/mimi", 300, 8


def write_recordings(setting: Setting) -> None:
    spoken_digits.write(setting.scratch / "digits", FILES)


def sample(began: float, folder: Path) -> Sample:
    """The sides must agree on every code."""
    import torch

    seconds, codes = time.process_time() - began, {}
    for file in folder.rglob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            codes |= {Path(name).name: torch.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
    shutil.rmtree(folder)
    listed = [codes[name]["codes"][:, :CODEBOOKS].tolist() for name in sorted(codes)]
    return Sample(seconds, FILES, zlib.crc32(str(listed).encode()))


def ours(setting: Setting) -> Iterator[Sample]:
    import raymill.process
    from raymill.prepare.multipack.command import prepare_multipack

    raymill.process.claim()
    digits, output = setting.scratch / "digits", setting.scratch / "ours"
    while True:
        began = time.process_time()
        prepare_multipack(digits, digits / "metadata.csv", output, CODEC, device="cpu")
        yield sample(began, output)


def plain(codebooks: int | None, setting: Setting) -> Iterator[Sample]:
    import soundfile
    import soxr
    import torch
    from transformers import AutoFeatureExtractor, AutoModel

    digits, output = setting.scratch / "digits", setting.scratch / f"plain-{codebooks}"
    while True:
        output.mkdir()
        began = time.process_time()
        model, extractor = AutoModel.from_pretrained(CODEC), AutoFeatureExtractor.from_pretrained(CODEC)
        with torch.inference_mode(), zipfile.ZipFile(output / "codes.zip", "w") as archive:
            for row in csv.DictReader((digits / "metadata.csv").read_text().splitlines()):
                sound = soxr.resample(*soundfile.read(digits / row["file_name"], dtype="float32"), 24000)
                inputs = extractor(sound, sampling_rate=24000, return_tensors="pt")
                with archive.open(f"{row['file_name']}.pt", "w") as entry:
                    torch.save({"codes": model.encode(**inputs, num_quantizers=codebooks).audio_codes}, entry)
        yield sample(began, output)


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu" and shutil.which("espeak-ng"):
        sides = {"raymill": ours, "plain": partial(plain, CODEBOOKS), "plain, all codebooks": partial(plain, None)}
        yield Comparison("speech-prepare", "files", sides, write_recordings, tolerance=0)
