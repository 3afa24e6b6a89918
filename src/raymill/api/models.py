"""What is done with a trained model: `eval`, `generate` and `export`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from raymill import storage
from raymill.api.loading import open_model
from raymill.data.index import Indexer
from raymill.engine import evaluation, hardware, memory
from raymill.engine.checkpoints import Checkpoint
from raymill.engine.display import plain_console
from raymill.engine.learner import Runner
from raymill.engine.recipe import Recipe
from raymill.engine.team import Team
from raymill.errors import InputError

type Location = str | os.PathLike[str]


def _saved(recipe: Recipe[Any, Any]) -> Path:
    assert recipe.start
    return storage.local_folder(recipe.start)


def _runner(recipe: Recipe[Any, Any], overrides: Sequence[str]) -> Runner:
    # The device of the training may not be this machine's.
    chosen = any(override.startswith("scale.device=") for override in overrides)
    device = hardware.local_device(recipe.config.scale.device if chosen else "auto")
    return Runner(recipe, _saved(recipe), Team(device))


def evaluate(run: Location, overrides: Sequence[str] = (), *, data: Location | None = None) -> dict[str, float]:
    """The validation metrics of a run or checkpoint, on its own validation data or on all of `data`."""
    with open_model(storage.resolve(run), overrides) as (recipe, folder), tempfile.TemporaryDirectory() as scratch:
        settings = recipe.config.data
        indexer = Indexer(
            settings.cache or scratch, skip_bad=settings.skip_bad, earlier=None if settings.cache else folder.cache
        )
        if data is not None:
            examples = recipe.validation(indexer, storage.resolve(data))
        else:
            examples = recipe.validation(indexer, settings.val_path) if settings.val_path else recipe.index(indexer).val
            trained_on = folder.data_fingerprint()
            if not settings.val_path and trained_on.partition("-")[0] != indexer.fingerprint:
                raise InputError(
                    f"data.path: {settings.path} has changed since the run, so its split would take in examples that "
                    "were trained on; name validation data with --data"
                )
            examples = examples and examples.sample(settings.max_val_examples)
        if not examples:
            raise InputError("there are no validation examples; name some with --data")
        for notice in indexer.all_notices():
            plain_console().print(notice)
        runner = _runner(recipe, overrides)
        scoring = recipe.scoring(_saved(recipe))
        return evaluation.evaluate(runner, examples, memory.micro_batch_size(runner, examples), scoring).metrics


def generate(
    run: Location, inputs: Sequence[str] = (), overrides: Sequence[str] = (), *, output: Location | None = None
) -> list[str]:
    """What a run's model makes of each input: a prompt or a file, as its recipe's page says."""
    with open_model(storage.resolve(run), overrides) as (recipe, _):
        runner = _runner(recipe, overrides)
        with runner.evaluating():
            return list(recipe.generate(runner.model, inputs, None if output is None else storage.resolve(output)))


def export(run: Location, output: Location | None = None, overrides: Sequence[str] = ()) -> str:
    """Writes a run's model in the form in which it is deployed, by default to `export/` in the run. Returns where."""
    source = storage.resolve(run)
    checkpoint, target = Checkpoint.at(source), None if output is None else storage.resolve(output)
    if target and storage.exists(target) and (not storage.is_folder(target) or storage.list_names(target)):
        raise InputError(f"--output: {target} exists and is not an empty folder")
    with open_model(source, overrides) as (recipe, folder):
        # Never inside a checkpoint, which would be pruned, nor inside `model/`.
        target = target or folder / f"export{f'-{checkpoint.step}' if checkpoint else ''}"
        with storage.open_folder(target) as staging:
            recipe.export(recipe.build(_saved(recipe), torch.float32).eval(), staging)
    return target
