"""Runs the sides of a comparison in turn, each in a process of its own, and reports their ratios."""

import csv
import gc
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RAYMILL = str(Path(sys.executable).with_name("raymill"))


@dataclass(frozen=True)
class Setting:
    device: str
    scratch: Path  # shared by the sides of one comparison
    data: Path | None  # the folder of real inputs, if one was given


@dataclass(frozen=True)
class Sample:
    seconds: float
    work: float = 1.0  # in the comparison's unit
    check: float | None = None  # a figure, such as the first loss, on which the sides that give one must agree
    note: str = ""


# A side sets itself up, warms up, and then yields a sample for each round. It must be picklable.
type Side = Callable[[Setting], Iterator[Sample]]


@dataclass(frozen=True)
class Comparison:
    name: str
    unit: str
    sides: Mapping[str, Side]  # raymill's comes first
    prepare: Callable[[Setting], None] | None = None  # writes the inputs to the scratch folder
    needs_data: bool = False
    tolerance: float = 1e-3


def timed(work: Callable[[], Any], device: str = "cpu") -> tuple[float, Any]:
    import torch

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - began, result


def train_rows(config: dict[str, Any], setting: Setting, by_command: bool = False) -> list[dict[str, float]]:
    """metrics.csv of a fresh run, through `raymill.train` or the command."""
    import raymill.process

    raymill.process.claim()  # the allocator's settings, as the command has them
    output = setting.scratch / f"run-{time.monotonic_ns()}"
    keys = [f"output={output}", f"scale.device={setting.device}"]
    if setting.device == "cuda" and config["train"].get("max_steps") != 1:
        keys.append("train.compile=true")  # as a run of real length would
    if by_command:
        (file := output.with_suffix(".json")).write_text(json.dumps(config))
        subprocess.run([RAYMILL, "train", file, *keys], check=True, stdout=subprocess.DEVNULL)
    else:
        raymill.train(config, keys)
    with open(output / "metrics.csv") as file:
        rows = [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]
    shutil.rmtree(output)
    return rows


def steady(config: dict[str, Any], steps: int, unit: str, setting: Setting, check: float | None = None) -> Sample:
    """Times that many steps after a warm-up, on data for one more. Without `check`, the first loss serves."""
    # On a GPU the warm-up compiles and records, and is a whole epoch: only at its end does the clock wait for the card.
    warm_up = steps if setting.device == "cuda" else 1
    epochs = {"max_steps_per_epoch": steps, "checkpoint_every": 10**6} if setting.device == "cuda" else {}
    rows = train_rows(config | {"train": config["train"] | epochs | {"max_steps": warm_up + steps}}, setting)
    first, last = rows[warm_up - 1], rows[-1]
    return Sample(last["seconds"] - first["seconds"], last[unit] - first[unit], check or rows[0]["train_loss"])


def matmul_limit(multiplications: float, work: float, setting: Setting, dtype: Any = None) -> Iterator[Sample]:
    """The time of that many multiply-adds at the best rate of one large matrix product on this machine."""
    import torch

    from raymill.ops.cpu import matmul

    size, dtype = (8192, torch.bfloat16) if setting.device == "cuda" else (2048, dtype or torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=setting.device)
    while True:
        seconds = min(timed(lambda: matmul(matrix, matrix), setting.device)[0] for _ in range(4))
        yield Sample(seconds * multiplications / size**3, work, note=f"{2 * size**3 / seconds / 1e9:,.0f} GFLOP/s")


def _serve(side: Side, setting: Setting, pipe: Any) -> None:
    os.dup2(2, 1)  # what the libraries print must stay out of the table
    try:
        samples = side(setting)
        while pipe.recv():
            sample = next(samples)
            if setting.device == "cuda":  # the sides share one card
                gc.collect()
                sys.modules["torch"].cuda.empty_cache()
            pipe.send(sample)
        if setting.device == "cuda":
            import torch

            pipe.send(torch.cuda.max_memory_allocated())
        else:
            processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN  # a side may run the command
            pipe.send(max(resource.getrusage(which).ru_maxrss for which in processes) * 1024)
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def _ask(pipe: Any, more: bool) -> Any:
    pipe.send(more)
    if isinstance(answer := pipe.recv(), Exception):
        raise answer
    return answer


def compare(comparison: Comparison, setting: Setting, rounds: int) -> Iterator[str]:
    """The rows of a Markdown table."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    if comparison.prepare:  # elsewhere, as a new process's peak memory starts from its parent's
        preparing = context.Process(target=comparison.prepare, args=(setting,))
        preparing.start()
        preparing.join()
    try:
        for name, side in comparison.sides.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(side, setting, theirs)))
            processes[-1].start()
            theirs.close()
        taken, peaks = [{} for _ in range(rounds)], {}
        for samples in taken:
            for (name, pipe), process in zip(pipes.items(), processes, strict=True):
                samples[name] = _ask(pipe, True)
                if samples is taken[-1]:  # its memory goes to the sides that follow
                    peaks[name] = _ask(pipe, False)
                    process.terminate()
    finally:
        for process in processes:
            process.terminate()
    checks = {name: sample.check for name, sample in taken[0].items() if sample.check is not None}
    if checks and max(checks.values()) - min(checks.values()) > comparison.tolerance * abs(max(checks.values())):
        raise RuntimeError(f"{comparison.name}: the sides do not compute the same thing: {checks}")
    rates = {name: [samples[name].work / samples[name].seconds for samples in taken] for name in pipes}
    ours = statistics.median(next(iter(rates.values())))
    for name, measured in rates.items():
        rate = statistics.median(measured)
        cells = [
            comparison.name,
            name,
            f"{rate:,{'.0f' if rate >= 1000 else '.4g'}} {comparison.unit}/s",
            f"{(max(measured) - min(measured)) / rate:.0%}",
        ]
        yield (
            "| "
            + " | ".join([*cells, f"{ours / rate:.2f}×", f"{peaks[name] / 2**30:.2f} GiB", taken[-1][name].note])
            + " |"
        )
