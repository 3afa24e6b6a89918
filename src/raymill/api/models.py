"""What is done with a trained model: `eval` and `export`."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from raymill import folders, storage
from raymill.api.indexing import corpus_of
from raymill.api.loading import first_model, open_model
from raymill.data import splits
from raymill.data.examples import Examples
from raymill.data.index import Indexer, version_of
from raymill.engine import evaluation, hardware, memory, reference
from raymill.engine.distributed import World
from raymill.engine.eval_step import EvalStep
from raymill.engine.recipe import Recipe
from raymill.errors import InputError, notify
from raymill.run.folder import RunFolder
from raymill.storage import Location


def _saved(recipe: Recipe[Any, Any]) -> Path:
    assert recipe.start
    return storage.local_folder(recipe.start)


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0] for override in overrides}


def wanted_device(recipe: Recipe[Any, Any], overrides: Sequence[str]) -> str:
    """Only an override chooses it, as this machine may lack the device that the run trained on."""
    return recipe.config.scale.device if "scale.device" in keys_of(overrides) else "auto"


def evaluator_of(recipe: Recipe[Any, Any], overrides: Sequence[str], assets: Path | None = None) -> EvalStep:
    return EvalStep(recipe, assets or _saved(recipe), World(hardware.local_device(wanted_device(recipe, overrides))))


def _own_validation(recipe: Recipe[Any, Any], run: RunFolder, indexer: Indexer, keys: set[str]) -> Examples | None:
    """What the run was validated on, unless `keys` has set another `data.val_path`."""
    settings = recipe.config.data
    if settings.val_path:
        examples, pin = recipe.validation(indexer, settings.val_path), run.validation_fingerprint()
        if pin and "data.val_path" not in keys and pin != splits.validation_fingerprint(indexer):
            raise InputError(f"data.val_path: {settings.val_path} has changed since the run; name it with --data")
        return examples
    examples = corpus_of(recipe, indexer).val
    if "data.val_fraction" in keys or run.data_fingerprint().partition("-")[0] != indexer.fingerprint:
        what = "data.val_fraction" if "data.val_fraction" in keys else f"data.path: {', '.join(settings.locations)}"
        raise InputError(
            f"{what} has changed since the run, so its split would take in examples that were trained on; "
            "name validation data with --data"
        )
    return examples


def _indexer(recipe: Recipe[Any, Any], run: RunFolder, scratch: str, version: int) -> Indexer:
    data = recipe.config.data
    earlier = None if data.cache else run.cache
    return Indexer(data.cache or scratch, skip_bad=data.skip_bad, earlier=earlier, version=version)


def own_validation(recipe: Recipe[Any, Any], run: RunFolder, scratch: str) -> Examples | None:
    examples = _own_validation(recipe, run, _indexer(recipe, run, scratch, version_of(run.data_fingerprint())), set())
    return examples and examples.sample(recipe.config.data.max_val_examples)


def evaluate(run: Location, overrides: Sequence[str] = (), *, data: Location | None = None) -> dict[str, float]:
    """The validation metrics of a run or checkpoint, on its own validation data or on all of `data`."""
    with open_model(storage.resolve(run), overrides) as (recipe, folder), tempfile.TemporaryDirectory() as scratch:
        settings = recipe.config.data
        indexer = _indexer(recipe, folder, scratch, version_of(folder.data_fingerprint() if data is None else None))
        if data is not None:
            examples = recipe.validation(indexer, storage.resolve(data))
            if indexer.split:
                indexer.notices.append(splits.describe(splits.outcome(indexer, settings)))
        else:
            examples = _own_validation(recipe, folder, indexer, keys_of(overrides))
            examples = examples and examples.sample(settings.max_val_examples)
        if not examples:
            raise InputError("there are no validation examples; name some with --data")
        for notice in indexer.all_notices():
            notify(notice)
        if recipe.needs_reference:
            first, assets = first_model(folder, overrides)
            examples = reference.with_reference(evaluator_of(first, overrides, assets), examples)
        evaluator = evaluator_of(recipe, overrides)
        scoring = recipe.scoring(_saved(recipe))
        return evaluation.evaluate(evaluator, examples, memory.micro_batch_size(evaluator, examples), scoring).metrics


def export(run: Location, output: Location | None = None, overrides: Sequence[str] = ()) -> str:
    """Writes a run's model in the form in which it is deployed, by default to `export/` in the run. Returns where."""
    source = storage.resolve(run)
    earlier = re.fullmatch(r"(?:step|model)-(\d+)", storage.name(source))
    target = None if output is None else storage.resolve(output)
    if target and (storage.is_file(target) or not folders.is_free(target)):
        raise InputError(f"--output: {target} exists and is not an empty folder")
    with open_model(source, overrides) as (recipe, folder):
        # Never inside a checkpoint, which would be pruned, nor inside `model/`.
        target = target or folder / f"export{f'-{int(earlier[1])}' if earlier and source != folder.location else ''}"
        with folders.writing(target, ours=False) as staging:
            recipe.export(recipe.without_loss().build(_saved(recipe), torch.float32).eval(), staging)
    return target
