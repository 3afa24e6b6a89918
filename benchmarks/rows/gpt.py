"""gpt: the time to a loss on tinyshakespeare, a step at the default shape, and memory against the corpus's size."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit, steady, train_rows

TARGET_BITS, TEXT = 2.71, "text/tinyshakespeare.txt"
# With a token for each byte, the context is 64 characters as the baseline's is.
BYTES = ("data.merges=0", "train.max_steps=240", "train.batch_size=24", "train.lr=1e-2")
STEPS, BATCH, CONTEXT, WIDTH, LAYERS, VOCABULARY = 20, 64, 64, 48, 6, 457
SCRIPT = {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 1e-3}


def to_target(overrides: Sequence[str], setting: Setting) -> Iterator[Sample]:
    from raymill.config.loading import read_values

    config = read_values(Path(__file__).parents[2] / "ray_jobs/gpt-shakespeare.yaml", overrides)
    config["data"]["path"] = str(setting.data / TEXT)
    for seed in itertools.count():
        last = train_rows(config | {"seed": seed}, setting, by_command=True)[-1]
        if (bits := last["val_bits_per_byte"]) > TARGET_BITS:
            raise RuntimeError(f"seed {seed} ends at {bits:.3f} bits a byte")
        yield Sample(last["seconds"], note=f"{bits:.3f} bits a byte in {last['seconds']:.1f} s")


def nanogpt(compiled: bool, setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines import gpt

    return gpt.nanogpt(setting.data / TEXT, compiled)


def write_text(path: Path, size: int) -> None:
    """Made-up words, as frequent as Zipf's law has them."""
    random = np.random.default_rng(0)
    letters = list("eeettaaooiinnsshrdlcumwfgypbvk")
    words = np.array(
        ["".join(random.choice(letters, 2 + int(np.log2(rank) / 2))) for rank in range(1, 100_000)], object
    )
    odds = 1 / np.arange(1, len(words) + 1)
    block = " ".join(random.choice(words, 2_000_000, p=odds / odds.sum())).encode()
    with open(path, "wb") as file:
        while (left := size - file.tell()) > 0:
            file.write(block[:left])


def _step_config(setting: Setting) -> dict[str, Any]:
    return {
        "recipe": "gpt",
        "data": {"path": str(setting.scratch / "text.txt"), "val_fraction": 0},
        "train": {"max_steps": STEPS + 1, "batch_size": BATCH} | SCRIPT,
        "generate": {"length": 1},
    }


def write_batches(config: dict[str, Any], setting: Setting) -> None:
    """The batches of a run, for a baseline to train on."""
    from raymill.api.indexing import index
    from raymill.api.loading import load_recipe

    job, _ = index(load_recipe(config | {"output": "unused"}), str(setting.scratch / "cache"))
    ids = [np.concatenate(job.plan.rows(step)) for step in range(job.steps)]
    np.save(setting.scratch / "batches.npy", [job.corpus.train.read(step, job.plan.salt(0)) for step in ids])


def prepare_step(setting: Setting) -> None:
    import raymill

    write_text(setting.scratch / "text.txt", 1 << 20)
    raymill.train(_step_config(setting) | {"output": str(setting.scratch / "start")}, ["train.max_steps=1"])
    write_batches(_step_config(setting), setting)


def step(setting: Setting) -> Iterator[Sample]:
    config = _step_config(setting) | {"model": {"init_from": str(setting.scratch / "start")}}
    while True:
        yield steady(config, STEPS, "step", setting)


def plain(compiled: bool, setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines import gpt

    return gpt.plain(setting, compiled)


def first_step(config: dict[str, Any], size: int, setting: Setting) -> Iterator[Sample]:
    """The command from a cold cache to the end of one step, and the peak memory of all its processes together."""
    folder = setting.scratch / f"first-step-{size}"
    while True:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"output": str(folder / "run")}))
        keys = ["train.max_steps=1", "data.max_val_examples=4", "generate.length=1", f"scale.device={setting.device}"]
        began, peak = time.perf_counter(), 0
        line = [sys.executable, "-m", "raymill", "train", folder / "config.json", *keys]
        command = psutil.Popen(line, stdout=subprocess.DEVNULL)
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for process in [command, *command.children(True)]))
            time.sleep(0.05)
        if command.returncode:
            raise RuntimeError(f"the command exited with {command.returncode}")
        seconds = time.perf_counter() - began
        shutil.rmtree(folder)
        yield Sample(seconds, size / 1e6, note=f"{seconds:.0f} s; the command's peak is {peak / 2**30:.2f} GiB")


def start_on_text(size: int, setting: Setting) -> Iterator[Sample]:
    write_text(path := setting.scratch / f"{size}.txt", size)
    return first_step({"recipe": "gpt", "data": {"path": str(path)}}, size, setting)


def comparisons(device: str) -> Iterator[Comparison]:
    token = LAYERS * (10 * WIDTH**2 + WIDTH * CONTEXT) + WIDTH * VOCABULARY
    sides = {"raymill": step, "plain": partial(plain, False), "compiled": partial(plain, True)}
    sides["limit"] = partial(matmul_limit, 3 * token * BATCH * CONTEXT, 1)
    yield Comparison("gpt-step", "steps", sides, prepare_step, tolerance=2e-2 if device == "cuda" else 1e-4)
    if device == "cpu":
        ours = {"raymill": partial(to_target, ()), "raymill, reading bytes": partial(to_target, BYTES)}
        theirs = {"nanoGPT's settings": partial(nanogpt, False), "the same, compiled": partial(nanogpt, True)}
        yield Comparison("gpt-shakespeare", "runs", ours | theirs, needs_data=True)
        sizes = {"1 GB on one line": partial(start_on_text, 10**9), "100 MB": partial(start_on_text, 10**8)}
        yield Comparison("gpt-memory", "MB", sizes)
