"""Memory and waits from a million short examples to a hundred million. It needs 10 GB of disk, and prints a table.

python -m benchmarks.large_index [MILLIONS...]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raymill
from benchmarks.object_store import LLAMA

PER_FILE, STEPS = 500_000, 20


class Probe(raymill.Callback):
    """Notes the time of the first step. After some more it moves the run far ahead, saves, and ends it."""

    steps = 0

    def on_step(self, run: Any) -> None:
        self.steps += 1
        if self.steps == 1:
            self.first = time.time()
        if self.steps == STEPS:
            found = {"step 1": self.first, "worker": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
            Path(run.config.output + ".json").write_text(json.dumps(found))
            run.publish()
            run.progress.step = (run.step + run.steps) * 2 // 3 if run.step == STEPS else run.step
            raise run.leave(raymill.InputError("enough"))


def write(folder: Path, examples: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(examples // PER_FILE):
        random = np.random.default_rng(number)
        bounds = np.append(0, np.cumsum(random.integers(2, 15, PER_FILE))).astype(np.int32)
        ids = pa.ListArray.from_arrays(bounds, random.integers(256, size=bounds[-1], dtype=np.int32))
        pq.write_table(pa.table({"input_ids": ids}), folder / f"{number:04d}.parquet")


def train(config: str) -> None:
    with suppress(raymill.InputError):
        raymill.train(values := json.loads(config))
    file = Path(values["output"] + ".json")
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"driver": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})
    )


def run(scratch: Path, name: str, engine: str) -> dict[str, float]:
    config = {
        "recipe": "multipack",
        "output": str(scratch / name),
        "data": {"path": str(scratch / "data"), "cache": str(scratch / "cache"), "max_length": 256},
        "model": {"name": "arch:qwen3", "overrides": LLAMA},
        "train": {"epochs": 1, "callbacks": ["benchmarks.large_index:Probe"]},
        "scale": {"device": "cpu", "engine": engine},
    }
    began = time.time()
    subprocess.run(
        [sys.executable, "-c", f"import {__spec__.name} as m, sys; m.train(sys.argv[1])", json.dumps(config)],
        check=True,
    )
    found = json.loads((file := scratch / f"{name}.json").read_text())
    file.write_text(json.dumps(found := found | {"step 1": found["step 1"] - began}))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=int, default=[1, 100])
    parser.add_argument("--keep", type=Path, help="a folder for the data and the index, which a second call reuses")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {millions: Path(arguments.keep or scratch, str(millions)) for millions in arguments.millions}
        for millions, folder in folders.items():
            if not (folder / "first.json").exists():
                write(folder / "data", millions * 10**6)
                run(folder, "first", "ray")
        first = {millions: json.loads((folder / "first.json").read_text()) for millions, folder in folders.items()}
        waits: dict[int, list[list[float]]] = {millions: [] for millions in folders}
        for name in (f"run-{time.time_ns()}" for _ in range(3)):
            for millions, folder in folders.items():
                waits[millions].append([run(folder, name, "local")["step 1"] for _ in ("start", "resume")])
    print(
        "| Examples | Driver's peak | Worker's peak | Step 1, indexing on Ray | With the index | Resume |\n"
        + "|---" * 6
        + "|"
    )
    for millions, found in first.items():
        peaks = [f"{found[name] * 1024 / 1e6:,.0f} MB" for name in ("driver", "worker")]
        seconds = [f"{value:.1f} s" for value in (found["step 1"], *np.median(waits[millions], 0))]
        print(f"| {millions:,} million | {' | '.join([*peaks, *seconds])} |")


if __name__ == "__main__":
    main()
