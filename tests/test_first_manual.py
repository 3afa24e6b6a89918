"""What the manual of release 0.1.0 offered still works: its keys, defaults, options and recipe."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import typer

import raymill
from raymill import recipes
from raymill.cli import app
from raymill.config.reference import keys
from raymill.config.sweep import WithSweep

MANUAL = Path(__file__).with_name("stored") / "manual-1"
DEFAULTS = json.loads((MANUAL / "defaults.json").read_text())
IN_THE_CHANGELOG = {"train.gradient_checkpointing": "null", "scale.strategy": "auto"}


@pytest.mark.parametrize("recipe", ["multipack", "distill", "lora", "seq2seq", "gpt"])
def test_every_key_is_there_with_its_default(recipe):
    today = {key.name: key.default for schema in (WithSweep, recipes.find(recipe).schema) for key in keys(schema)}
    wanted = DEFAULTS["All recipes"] | DEFAULTS["Sweeps"] | DEFAULTS[recipe] | IN_THE_CHANGELOG
    assert wanted.keys() <= today.keys()
    optional = {name: default for name, default in wanted.items() if default}
    assert {name: today[name] for name in optional} == optional


@pytest.mark.parametrize("command, options", json.loads((MANUAL / "options.json").read_text()).items())
def test_every_command_is_there_with_its_options(command, options):
    found = typer.main.get_command(app)
    for word in command.split():
        found = found.commands[word]
    assert set(options) <= {name for option in found.params for name in (*option.opts, *option.secondary_opts)}


def test_its_recipe_learns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(MANUAL)
    points = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    data = tiny.write_lines(tmp_path / "points.jsonl", [{"x": [a, b], "y": a - b} for a, b in points])
    config = {"recipe": "fit:Fit", "output": tmp_path / "run", "data": {"path": data}}
    raymill.train(config, ["train.epochs=5", "train.lr=1e-2"])
    metrics = raymill.evaluate(tmp_path / "run", data=data)
    assert metrics["val_examples"] == 200 and metrics["val_loss"] < 0.01
