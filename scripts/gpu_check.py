"""Runs the GPU tests and benchmarks from the source tree, without Ray or a download, and prints a Markdown table.

    python scripts/gpu_check.py [PART...]

Without names it runs every part, the most telling first. Each is stopped before it has taken ten minutes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
RECIPES = ("multipack", "lora", "gpt", "distill", "seq2seq")
CURVES = "tests/engine/test_acceleration.py"
BENCHMARKS = ("multipack-same-tokens", "lora-step", "gpt-step", "distill step", "seq2seq-step")


def tests(path: str, words: str) -> list[str]:
    return ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path, "-k", f"on_cuda and {words}"]


def benchmark(name: str, *options: str) -> list[str]:
    return ["benchmarks", name, "--device", "cuda", "--rounds", "2", *options]


PARTS = {
    "attention": tests("tests/causal", "test_on_cuda"),
    "eager": tests(CURVES, "eager and direct"),
    "graphs": tests(CURVES, "(eager and replayed or dropout or capture)"),
    "quantized": tests("tests/engine/test_quantized.py", "test_"),
    "speed-qwen3-0.6b": benchmark("qwen3-0.6b"),
    "speed-qwen3-8b": benchmark("qwen3-8b"),
    "speed-multipack": benchmark(BENCHMARKS[0], "--without", "compiled"),
    **{f"compile-{recipe}": tests(CURVES, f"compiled and {recipe}") for recipe in RECIPES},
    **{f"speed-{name.split()[0].split('-')[0]}": benchmark(name, "--without", "compiled") for name in BENCHMARKS[1:]},
    "speed-multipack-compiled-peer": benchmark(BENCHMARKS[0], "--without", "dense"),
}


def run(arguments: list[str]) -> tuple[bool, list[str]]:
    """Whether it passed, and its results. All that it prints also goes to stderr."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTEST_ADDOPTS": ""}
    line = [sys.executable, "-m", *arguments]
    with subprocess.Popen(line, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as part:
        try:
            printed, ending = part.communicate(timeout=SECONDS)[0], "failed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(part.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            printed, ending = part.communicate()[0], "stopped at its time limit"
    print(printed, file=sys.stderr)
    if arguments[0] == "pytest":
        results = [printed.strip().rpartition("\n")[2].rpartition(" in ")[0]]
        passed = not part.returncode and "passed" in results[0]  # all skipped is no pass
    else:
        rows = [row.strip("| ").split(" | ") for row in printed.splitlines()[2:]]
        results = [
            f"{work}, {side}: {rate}, {peak}; raymill leads by {lead}" for work, side, rate, _, lead, peak, *_ in rows
        ]
        passed = not part.returncode
    return passed, [*filter(None, results), *[ending] * bool(part.returncode)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    import torch
    import transformers

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Part | Seconds | Result |\n|---|---|---|", flush=True)
    failed = False
    for name in names:
        began = time.monotonic()
        passed, results = run(PARTS[name])
        failed |= not passed
        print(f"| `{name}` | {time.monotonic() - began:.0f} | {'<br>'.join(results)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
