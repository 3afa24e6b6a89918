"""From the command to step 1 on the embedded Ray, against a bare TorchTrainer. `benchmarks.waits` has all others."""

import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import raymill
from benchmarks.harness import RAYMILL, Comparison, Sample, Setting

UTTERANCES = 4_000


def compile_raymill() -> None:
    """As pip does when it installs. In a checkout, each process may else compile the source again."""
    compileall.compile_dir(raymill.__path__[0], quiet=2)


def seconds_until(text: str, folder: Path, *command: str | Path) -> float:
    """Runs the command to its end. Returns when it first printed the text, or 0 if it did not."""
    began, seen, lines = time.perf_counter(), 0.0, []
    with subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout:
            lines.append(line)
            seen = seen or (time.perf_counter() - began) * (text in line)
    if process.returncode:
        raise RuntimeError("".join(lines[-20:]))
    return seen


def prepare(setting: Setting) -> None:
    from raymill.config.loading import to_yaml
    from raymill.demos import multipack as demo

    compile_raymill()
    demo.write_split(setting.scratch / "data", "train", UTTERANCES, seed=1)
    demo.write_split(setting.scratch / "data", "dev", UTTERANCES // 20, seed=2)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = {"name": "arch:qwen3", "overrides": shape | {"num_key_value_heads": 4, "head_dim": 64}}
    values = {"recipe": "multipack", "data": {"path": "data"}, "model": model, "train": {"max_steps": 1}}
    (setting.scratch / "c.yaml").write_text(to_yaml(values | {"generate": {"max_examples": 16}}))


def first_step(setting: Setting, bare: bool) -> Iterator[Sample]:
    script = Path(__file__).parents[1] / "baselines/bare_trainer.py"
    while True:
        ours = RAYMILL, "train", "c.yaml", f"output=run-{time.monotonic_ns()}", "scale.engine=ray"
        yield Sample(seconds_until("step 1/1  loss", setting.scratch, *((sys.executable, script) if bare else ours)))


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        starts = {"raymill": partial(first_step, bare=False), "a bare TorchTrainer": partial(first_step, bare=True)}
        yield Comparison("waits-ray", "starts", starts, prepare)
