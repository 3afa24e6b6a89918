"""Kills a run at random moments, resumes it each time, and compares its end with an unbroken run's bit for bit.

python scripts/soak.py CONFIG [key=value ...] [--kills 50] [--dataset JSONL]

With a mixture and shared prefixes, and then with the same chats as a Ray Dataset:

python scripts/soak_chats.py soak
python scripts/soak.py soak/config.yaml
python scripts/soak.py soak/config.yaml --dataset soak/sources
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import raymill
from raymill import cli
from raymill.cluster import session

# Restarts are forked from a process that has imported these, or imports would be most of the soak.
IMPORTED = ["raymill.api.training", "raymill.cluster.shards", "raymill.recipes.sft", "transformers.modeling_utils"]


def train(options: argparse.Namespace, output: Path) -> None:
    log = os.open(f"{output}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["RAY_TMPDIR"] = str(output.parent)  # nothing else is left to remove a killed Ray's files
    config, *overrides = *options.train, f"output={output}"
    if options.dataset:
        import ray.data

        with session.connect():
            raymill.train(config, overrides, datasets={"train": ray.data.read_json(options.dataset)})
    else:
        cli.main(["train", config, *overrides])


def start(options: argparse.Namespace, output: Path, method: str) -> Any:
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=train, args=(options, output))
    process.start()
    return process


def kill(pid: int) -> None:
    """With all its descendants. Each is stopped before its children are listed, so that none starts another."""
    with suppress(psutil.NoSuchProcess):
        (process := psutil.Process(pid)).suspend()
        for child in process.children():
            kill(child.pid)
        process.kill()


def result(output: Path) -> object:
    """The weights, and every figure but the time."""
    header, *rows = (line.split(",") for line in (output / "metrics.csv").read_text().splitlines())
    figures = [[cell for name, cell in zip(header, row, strict=True) if name != "seconds"] for row in rows]
    return figures, [path.read_bytes() for path in sorted(output.glob("model/*.safetensors"))]


def written(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0


def moment(output: Path) -> str:
    """Of a kill, by what it has left."""
    if (output / "dataset_shards/.blocks").exists():
        return "while the Dataset was written"
    if not (log := output / "metrics.csv").exists():
        return "before the first step"
    torn = any(not (step / "manifest-0.json").exists() for step in output.glob("checkpoints/step-*"))
    return f"after step {len(log.read_text().splitlines()) - 1}" + ", with a checkpoint half written" * torn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", nargs="+", metavar="CONFIG [key=value]")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--dataset", metavar="JSONL", help="a file or folder to give as a Ray Dataset, for data.path")
    options, dice = parser.parse_args(), random.Random(0)
    multiprocessing.set_forkserver_preload(IMPORTED)
    with tempfile.TemporaryDirectory() as scratch:
        process = start(options, unbroken := Path(scratch, "unbroken"), "spawn")  # so it has another hash seed
        process.join()
        if process.exitcode:
            sys.exit(Path(f"{unbroken}.log").read_text())
        summary, kills, runs = json.loads((unbroken / "summary.json").read_text()), 0, 0
        print(f"unbroken: {summary['steps']} steps, shared_tokens {summary.get('shared_tokens')}", flush=True)
        while kills < options.kills:
            output, runs = Path(scratch, f"run-{runs}"), runs + 1
            while True:
                # Most kills come after a first step, or after a Dataset's first block, and not while the run starts.
                watched = [output / "metrics.csv", output / "dataset_shards/.blocks"][: dice.choice([1, 2, 2])]
                before, process = list(map(written, watched)), start(options, output, "forkserver")
                latest = time.monotonic() + dice.expovariate(1 / 150)
                while time.monotonic() < latest and list(map(written, watched)) == before and process.is_alive():
                    time.sleep(0.01)
                longest = 0.1 if watched[-1].is_dir() else summary["train_seconds"] / 3
                process.join(dice.uniform(0, longest) if kills < options.kills else None)
                if not process.is_alive():
                    break
                kill(process.pid)
                process.join()
                kills += 1
                print(f"kill {kills}, in run {runs}: {moment(output)}", flush=True)
            if process.exitcode or result(output) != result(unbroken):
                sys.exit(f"run {runs} failed or differs after {kills} kills:\n{Path(f'{output}.log').read_text()}")
        print(f"{kills} kills in {runs} runs: each ended with the unbroken run's weights and metrics")


if __name__ == "__main__":
    main()
