"""What earlier releases stored. Nothing under tests/stored is ever made again: a new format adds a folder."""

import shutil
from pathlib import Path

import pytest
from support import assert_same_curve

import raymill

STORED = Path(__file__).parents[1] / "stored"


def test_a_run_of_format_1_resumes_to_the_curve_that_it_would_have_had(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "run-1", tmp_path / "copy"))
    assert raymill.evaluate("run")["val_loss"] == pytest.approx(5.46912, rel=1e-4)
    raymill.train("run/config.yaml", ["train.max_steps=8"])
    assert "resuming from step 3" in capsys.readouterr().err
    assert_same_curve("run", "unbroken")
