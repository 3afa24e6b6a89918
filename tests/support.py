"""What many tests do: run the command, and compare runs."""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from raymill.cli import main
from raymill.config.loading import to_yaml

RAYMILL = str(Path(sys.executable).with_name("raymill"))
OWN_MOUNTS = ("unshare", "--mount", "--map-root-user")
needs_mounts = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode,
    reason="needs a mount namespace",
)


def write_config(path, values):
    path.write_text(to_yaml(values), encoding="utf-8")
    return path


def command(*arguments, env=None, **options):
    """The installed command, in a process of its own."""
    line = [RAYMILL, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}), timeout=800, **options)


def rows(run):
    with open(Path(run) / "metrics.csv", newline="") as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def assert_same_curve(run, reference, tolerance=1e-4):
    ours, theirs = rows(run), rows(reference)
    assert [row["step"] for row in ours] == list(range(1, len(theirs) + 1))
    for row, wanted in zip(ours, theirs, strict=True):
        assert row | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, rel=tolerance, abs=tolerance / 100)


def assert_same_weights(run, reference):
    files = sorted(path.name for path in Path(reference, "model").glob("*.safetensors"))
    assert files
    for name in files:
        ours, theirs = (safetensors.torch.load_file(Path(folder, "model", name)) for folder in (run, reference))
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


def wait_for(condition, process=None, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.03)


def logged_steps(run):
    file = Path(run, "metrics.csv")
    return file.read_bytes().count(b"\n") - 1 if file.exists() else 0


def assert_survives_sigkill(values, folder):
    """Kills a run in the middle of an epoch, resumes it, and compares it with an unbroken one bit for bit.

    The config should have dropout, and two epochs or more of at least four steps each.
    """
    import raymill

    config = write_config(folder / "config.yaml", values | {"output": str(folder / "killed")})
    raymill.train(config, [f"output={folder / 'unbroken'}"])
    first_epoch = sum(row["epoch"] == 1 for row in rows(folder / "unbroken"))
    killer = Path(__file__).with_name("killed_run.py")
    line = [sys.executable, killer, f"step:{first_epoch + 3}", config, f"train.checkpoint_every={first_epoch + 2}"]
    assert subprocess.run(line, capture_output=True, timeout=800).returncode == -9
    assert (folder / "killed/checkpoints" / f"step-{first_epoch + 2:08d}/manifest-0.json").exists()
    raymill.train(config)
    assert_same_curve(folder / "killed", folder / "unbroken", tolerance=0)
    assert_same_weights(folder / "killed", folder / "unbroken")


def run_command(capsys, *arguments):
    """The command in this process: its exit code, and what it printed to stdout and to stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code or 0, *capsys.readouterr()
