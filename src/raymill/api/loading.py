"""From what a user names to a recipe: a config, a run, a `model/` folder or a checkpoint."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymill import recipes, storage
from raymill.config.loading import Source, read_values, validate
from raymill.engine import delivery, run_folder
from raymill.engine.checkpoints import Checkpoint
from raymill.engine.recipe import Recipe
from raymill.engine.run_folder import RunFolder
from raymill.errors import InputError, blame


def load_recipe(source: Source, overrides: Sequence[str] = ()) -> Recipe[Any, Any]:
    values = read_values(source, overrides)
    if "sweep" in values:
        raise InputError("sweep: this config describes a sweep; run it with `raymill sweep`")
    kind = recipes.find(values.get("recipe"))
    return kind(validate(kind.schema, values))


def _run_at(location: str) -> RunFolder | None:
    folder = RunFolder(location)
    if not (storage.is_folder(location) and storage.exists(folder.config) and storage.exists(folder.summary)):
        return None
    if (found := folder.read_summary().get("format", 1)) > run_folder.FORMAT:
        raise InputError(f"{location} has format {found}; it needs a newer raymill")
    return folder


def open_run(location: str) -> RunFolder:
    if not (run := _run_at(location)):
        raise InputError(f"{location} is no run folder: it lacks config.yaml or summary.json")
    return run


def locate(location: str) -> tuple[RunFolder | None, Checkpoint | str]:
    """The run to which a location belongs, and the weights that it means."""
    if not storage.exists(location):
        raise InputError(f"{location} does not exist")
    if (run := _run_at(location)) and run.is_sweep:
        if not storage.exists(run.model):
            raise InputError(f"{location} has no best trial yet")
        return run, run.model
    if run:
        if run.read_summary().get("status") in run_folder.FINISHED and storage.exists(run.model):
            return run, run.model
        if latest := run.latest_checkpoint(lambda _: None):
            return run, latest
        raise InputError(f"{location} has no model and no checkpoint yet")
    if checkpoint := Checkpoint.at(location):
        if run := _run_at(storage.parent(storage.parent(location))):
            return run, checkpoint
        raise InputError(f"{location}: a checkpoint can be opened only inside its run folder")
    return _run_at(storage.parent(location)) if storage.name(location) == "model" else None, location


def _save_checkpoint(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> None:
    recipe = with_start(load_recipe(run.config), run)
    recipe.save(delivery.model_of(recipe, storage.local_folder(run.assets), checkpoint).eval(), folder)


def with_start(recipe: Recipe[Any, Any], run: RunFolder) -> Recipe[Any, Any]:
    """Resolves `model.init_from`. A checkpoint becomes a model in this run's folder, since its own run may prune it."""
    if (location := recipe.config.model.init_from) is None:
        return recipe
    own_copy = run.start
    with blame("model.init_from"):
        if run.location in (location, storage.parent(location), storage.parent(storage.parent(location))):
            raise InputError("is this run's own output; choose another `output`")
        if storage.exists(own_copy):
            return type(recipe)(recipe.config, own_copy)
        earlier, weights = locate(location)
        if isinstance(weights, str):
            return type(recipe)(recipe.config, weights)
        assert earlier is not None
        with storage.open_folder(own_copy) as folder:
            _save_checkpoint(earlier, weights, folder)
        return type(recipe)(recipe.config, own_copy)


@contextmanager
def open_model(location: str, overrides: Sequence[str]) -> Iterator[tuple[Recipe[Any, Any], RunFolder]]:
    """A recipe whose `start` is the trained model at a run, its `model/` or one of its checkpoints, and that run."""
    run, weights = locate(location)
    run = run or open_run(location)
    recipe = load_recipe(run / "best.yaml" if run.is_sweep else run.config, overrides)
    if isinstance(weights, str):
        yield type(recipe)(recipe.config, weights), run
        return
    with tempfile.TemporaryDirectory(prefix="raymill-") as folder:
        _save_checkpoint(run, weights, Path(folder))
        yield type(recipe)(recipe.config, folder), run
