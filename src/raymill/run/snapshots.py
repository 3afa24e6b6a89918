"""A run's checkpoint or model as a folder that stands alone: what Ray keeps as a `Checkpoint`, and trials inherit."""

import os

from raymill import storage
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import RunFolder
from raymill.run.metrics import PARTS, list_parts


def _copy(source: str, target: str) -> None:
    """A file or a folder, if there is one. Files are never changed in place, so on one disk links serve."""
    files = [file.location for file in storage.list_files(source)] if storage.is_folder(source) else [source]
    # Manifests go last, so that a checkpoint that is half copied counts as unfinished.
    for file in sorted(filter(storage.exists, files), key=lambda file: storage.name(file).startswith("manifest-")):
        copy = target + file[len(source) :]
        if not (storage.is_remote(file) or storage.is_remote(copy)):
            os.makedirs(storage.parent(copy), exist_ok=True)
            try:
                os.link(file, copy)
                continue
            except OSError:
                pass
        storage.copy_file(file, copy)


def _state_into(run: RunFolder, step: int | None, target: RunFolder) -> None:
    """What the run began with, which scoring against a reference needs too, and the checkpoint of `step`, if any."""
    state = Checkpoint.of(run.checkpoints, step).state() if step else None
    steps = sorted(n for n in {step, (state or {}).get("progress", {}).get("best_step")} if n)
    parts = [part for first, part in list_parts(run.location).items() if first <= (step or 0)]
    saved = [Checkpoint.of(run.checkpoints, n).location for n in steps]
    for entry in (run.start, run.start_pin, run.assets, *parts, *saved):
        _copy(entry, target.location + entry[len(run.location) :])


def write(run: RunFolder, target: str, step: int | None = None) -> None:
    """The checkpoint of `step`, or else the files of `model/`, beside the run's config and summary."""
    if step is None:
        _copy(run.model, target)
    _state_into(run, step, RunFolder(target))
    for file in (run.config, run.summary):
        _copy(file, storage.join(target, storage.name(file)))


def inherit(source: RunFolder, run: RunFolder) -> None:
    """Puts the latest checkpoint of a run or a snapshot in the place of all that `run` has learnt."""
    state = source.newest_state()
    run.write_summary({"status": "waiting"})
    run.drop_checkpoints_after(0)
    run.forget_start()
    for entry in (run.assets, run / PARTS):
        storage.delete(entry)
    if state:
        _state_into(source, state["progress"]["step"], run)
