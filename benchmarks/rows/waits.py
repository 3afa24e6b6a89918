"""What users wait for besides steps, through the command, on a speech corpus of two sizes."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import RAYMILL, Comparison, Sample, Setting

SIZES = (4_000, 40_000)


def prepare(setting: Setting) -> None:
    import zipfile

    from raymill.config.loading import to_yaml
    from raymill.demos import multipack as demo

    for size in SIZES:
        folder = setting.scratch / str(size)
        demo.write_split(folder / "data", "train", size, seed=1)
        demo.write_split(folder / "data", "dev", size // 20, seed=2)
        shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
        model = {"name": "arch:qwen3", "overrides": shape | {"num_key_value_heads": 4, "head_dim": 64}}
        values = {"recipe": "multipack", "data": {"path": "data"}, "model": model, "train": {"max_steps": 1}}
        (folder / "c.yaml").write_text(to_yaml(values | {"generate": {"max_examples": 16}}))
        with zipfile.ZipFile(folder / "data/neucodec/en_us-dev.zip") as archive:
            (folder / "codes.pt").write_bytes(archive.read(archive.namelist()[0]))


def seconds_until(line: str, folder: Path, *arguments: str, program: str = RAYMILL) -> tuple[float, float]:
    """Until a line that starts so, and until the command ends."""
    began, seen = time.perf_counter(), float("nan")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([program, *arguments], cwd=folder, text=True, **streams) as process:
        for text in process.stdout:
            seen = time.perf_counter() - began if line in text else seen
    if process.returncode:
        raise RuntimeError(text)
    return seen, time.perf_counter() - began


def commands(setting: Setting, size: int) -> Iterator[Sample]:
    folder = setting.scratch / str(size)
    while True:
        run, waits = f"run-{time.monotonic_ns()}", {}
        waits["--help"] = seconds_until("", folder, "--help")[1]
        for engine in ("ray", "local"):
            overrides = f"output={run}-{engine}", f"scale.engine={engine}"
            first, whole = seconds_until("step 1/1  loss", folder, "train", "c.yaml", *overrides)
            waits[f"first step ({engine})"] = first
        waits["then evaluation, checkpoint and model"] = whole - first
        for name, *rest in (["eval"], ["generate", "codes.pt"], ["export"]):
            waits[name] = seconds_until("", folder, name, f"{run}-local", *rest)[1]
        yield Sample(sum(waits.values()), size, note="; ".join(f"{name} {wait:.2g} s" for name, wait in waits.items()))


def first_step(setting: Setting, bare: bool) -> Iterator[Sample]:
    folder, script = setting.scratch / str(SIZES[0]), Path(__file__).parents[1] / "baselines/bare_trainer.py"
    while True:
        ours = "train", "c.yaml", f"output=run-{time.monotonic_ns()}", "scale.engine=ray"
        program, *arguments = (sys.executable, str(script)) if bare else (RAYMILL, *ours)
        yield Sample(seconds_until("step 1/1  loss", folder, *arguments, program=program)[0])


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        sides = {f"{size:,} utterances": partial(commands, size=size) for size in SIZES}
        yield Comparison("waits", "utterances", sides, prepare)
        starts = {"raymill": partial(first_step, bare=False), "a bare TorchTrainer": partial(first_step, bare=True)}
        yield Comparison("waits-ray", "starts", starts, prepare)
