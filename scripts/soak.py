"""Kills a run at random moments, resumes it each time, and compares its end with an unbroken run's bit for bit.

python scripts/soak.py CONFIG [key=value ...] [--kills 50]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def start(arguments: list[str], output: Path) -> psutil.Popen:
    line = [sys.executable, "-m", "raymill", "train", *arguments, f"output={output}"]
    return psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=open(f"{output}.log", "a"))


def result(output: Path) -> object:
    """The weights, and every figure but the time."""
    header, *rows = (line.split(",") for line in (output / "metrics.csv").read_text().splitlines())
    figures = [[cell for name, cell in zip(header, row, strict=True) if name != "seconds"] for row in rows]
    return figures, [path.read_bytes() for path in sorted(output.glob("model/*.safetensors"))]


def written(output: Path) -> int:
    with suppress(FileNotFoundError):
        return (output / "metrics.csv").stat().st_mtime_ns
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="+", metavar="CONFIG [key=value]")
    parser.add_argument("--kills", type=int, default=50)
    options, dice = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        began, unbroken = time.monotonic(), Path(scratch, "unbroken")
        if start(options.train, unbroken).wait():
            sys.exit(Path(f"{unbroken}.log").read_text())
        seconds, kills, runs = time.monotonic() - began, 0, 0
        while kills < options.kills:
            output, runs = Path(scratch, f"run-{runs}"), runs + 1
            while True:
                before, process = written(output), start(options.train, output)
                # Most kills come after the first step, or they would all hit the imports.
                while dice.random() < 0.9995 and written(output) == before and process.poll() is None:
                    time.sleep(0.01)
                with suppress(psutil.TimeoutExpired):
                    process.wait(dice.uniform(0, seconds / 10) if kills < options.kills else None)
                    break
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()
                kills += 1
            if process.returncode or result(output) != result(unbroken):
                sys.exit(f"run {runs} failed or differs after {kills} kills:\n{Path(f'{output}.log').read_text()}")
        print(f"{kills} kills in {runs} runs: each ended with the unbroken run's weights and metrics")


if __name__ == "__main__":
    main()
