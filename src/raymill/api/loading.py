"""From what a user names to a recipe: a config, a run, a `model/` folder or a checkpoint."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymill import folders, recipes, storage
from raymill.config.loading import ConfigSource, read_values, validate
from raymill.data.fingerprints import model_fingerprint, pinned_model
from raymill.data.index import version_of
from raymill.engine.model_state import model_of
from raymill.engine.recipe import Recipe
from raymill.errors import InputError, blame, notify, refuse_newer
from raymill.run import folder as run_folder
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import RunFolder


def load_recipe(source: ConfigSource, overrides: Sequence[str] = ()) -> Recipe[Any, Any]:
    values = read_values(source, overrides)
    if "sweep" in values:
        raise InputError("sweep: this config describes a sweep; run it with `raymill sweep`")
    kind = recipes.find(values.get("recipe"))
    return kind(validate(kind.schema, values))


def _run_at(location: str) -> RunFolder | None:
    folder = RunFolder(location)
    if not (storage.is_folder(location) and storage.exists(folder.config) and storage.exists(folder.summary)):
        return None
    refuse_newer(location, folder.read_summary().get("format", 1), run_folder.FORMAT)
    return folder


def open_run(location: str) -> RunFolder:
    if not (run := _run_at(location)):
        raise InputError(f"{location} is no run folder: it lacks config.yaml or summary.json")
    return run


def final_checkpoint(run: RunFolder) -> Checkpoint:
    """The checkpoint from which a finished run's model was made."""
    checkpoint = Checkpoint.of(run.checkpoints, run.read_summary()["weights_step"])
    with blame(
        f"{run.model} lacks files that its {folders.MANIFEST} lists, or is missing, and cannot be written again"
    ):
        checkpoint.verify()
    return checkpoint


def locate(location: str) -> tuple[RunFolder | None, Checkpoint | str]:
    """The run to which a location belongs, and the weights that it means."""
    with blame("cannot read", PermissionError):
        exists = storage.exists(location)
    if not exists:
        raise InputError(f"{location} does not exist")
    if (run := _run_at(location)) and run.is_sweep:
        if not folders.is_whole(run.model):
            raise InputError(f"{location} has no best trial yet")
        return run, run.model
    if run and storage.exists(run / folders.MANIFEST):  # Ray's last checkpoint of a run is its model
        return run, location
    if run:
        if run.read_summary().get("status") in run_folder.FINISHED:
            return run, run.model if folders.is_whole(run.model) else final_checkpoint(run)
        if latest := run.latest_checkpoint(notify):
            notify(f"{location} has not finished; this is its checkpoint of step {latest.step}")
            return run, latest
        raise InputError(f"{location} has no model and no checkpoint yet")
    if checkpoint := Checkpoint.at(location):
        if run := _run_at(storage.parent(storage.parent(location))):
            return run, checkpoint
        raise InputError(f"{location}: a checkpoint can be opened only inside its run folder")
    if storage.is_folder(location) and folders.is_unfinished(location):
        raise InputError(f"{location} was not written to its end; repeat the command that wrote it")
    in_run = re.fullmatch(r"model(-\d+)?", storage.name(location))
    return _run_at(storage.parent(location)) if in_run else None, location


def save_checkpoint(run: RunFolder, checkpoint: Checkpoint, folder: Path, exactly: bool = True) -> None:
    """Writes a checkpoint as a model: with `exactly` in full precision, or else in the type of the run's `model/`."""
    recipe, state = with_start(load_recipe(run.config), run), checkpoint.state() or {}
    if damage := run.damaged_asset(state.get("assets", {}), run_folder.asset_hashes(run.assets)):
        raise InputError(damage)
    if state:
        run.check_same_origin(state["fingerprint"], recipe.origin(run.assets))
    recipe.keeps_precision = exactly
    recipe.save(model_of(recipe, storage.local_folder(run.assets), checkpoint).eval(), folder)


def with_start(recipe: Recipe[Any, Any], run: RunFolder, pin: bool = False) -> Recipe[Any, Any]:
    """Resolves `model.init_from`. With `pin`, the run records which weights those are, so that a resume gets them.

    A checkpoint becomes a model in this run's folder, since its own run may prune it.
    """
    if (location := recipe.config.model.init_from) is None:
        return recipe
    with blame("model.init_from"):
        if run.location in (location, storage.parent(location), storage.parent(storage.parent(location))):
            raise InputError("is this run's own output; choose another `output`")
        if folders.is_whole(run.start):
            return type(recipe)(recipe.config, run.start)
        if storage.exists(run.start_pin):
            return type(recipe)(recipe.config, pinned_model(*storage.read_json(run.start_pin)))
        earlier, weights = locate(location)
        if isinstance(weights, str):
            if pin:
                storage.write_json(run.start_pin, [weights, model_fingerprint(weights)])
            return type(recipe)(recipe.config, weights)
        assert earlier is not None
        with folders.writing(run.start) as folder:
            save_checkpoint(earlier, weights, folder)
        return type(recipe)(recipe.config, run.start)


def first_model(run: RunFolder, overrides: Sequence[str]) -> tuple[Recipe[Any, Any], Path]:
    """The recipe and the assets that build the model of a run, or of a sweep's best trial, before its first step."""
    if run.is_sweep:
        run = run.trial(int(run.read_summary()["best_trial"]))
    return with_start(load_recipe(run.config, overrides), run), storage.local_folder(run.assets)


def _check_base_of_version_1(run: RunFolder, config: ConfigSource, model: str) -> None:
    """An adapter of release 0.1.0 stores no fingerprint of its base model, but its run's fingerprint covers it."""
    trained = load_recipe(config)
    if getattr(trained.config.model, "lora", None) and version_of(fingerprint := run.data_fingerprint()) == 1:
        start = trained.config.model.init_from
        if storage.exists(run.start) or not start or storage.exists(start):
            trained = with_start(trained, run)
            # The fingerprint is of the model that the run began with. If that was an adapter, it is not the base.
            if not (trained.start and storage.exists(storage.join(trained.start, "adapter_config.json"))):
                run.check_same_origin(fingerprint, trained.origin(model))


@contextmanager
def open_model(location: str, overrides: Sequence[str]) -> Iterator[tuple[Recipe[Any, Any], RunFolder]]:
    """A recipe whose `start` is the trained model at a run, its `model/` or one of its checkpoints, and that run."""
    run, weights = locate(location)
    run = run or open_run(location)
    config = run / "best.yaml" if run.is_sweep else run.config
    recipe = load_recipe(config, [*overrides, f"output={run.location}"])
    if isinstance(weights, str):
        if not (run.is_sweep and recipe.config.model.init_from):  # only the trial's folder has its first model
            _check_base_of_version_1(run, config, weights)
        yield type(recipe)(recipe.config, weights), run
        return
    with tempfile.TemporaryDirectory(prefix="raymill-") as folder:
        with folders.full_disk_as_os_error(folder):
            save_checkpoint(run, weights, Path(folder))
        yield type(recipe)(recipe.config, folder), run
