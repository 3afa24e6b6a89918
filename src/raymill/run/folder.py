"""The run folder: its names, and which run may go on in it."""

import json
import math
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from typing import Any

from raymill import folders, storage
from raymill.config import Config
from raymill.config.loading import flatten, to_yaml
from raymill.data.files import list_files
from raymill.data.fingerprints import content_hashes, digest
from raymill.errors import InputError, blame
from raymill.run.checkpoints import Checkpoint, Damaged

FORMAT = 1
COMPLETE = ("finished", "stopped_early")
FINISHED = (*COMPLETE, "pruned")  # these have a model
# Keys that may change at a resume: they decide how or where the work is done, and at most the dropout masks.
_FREE = (
    *("output", "scale.", "generate.", "export.", "log.", "data.cache"),
    *("train.micro_batch_size", "train.gradient_checkpointing", "train.compile", "train.cuda_graphs"),
    "train.deterministic",
    *("train.checkpoint_every", "train.keep_checkpoints", "train.eval_every", "train.profile", "train.callbacks"),
    # The fingerprint decides whether the data is the same.
    *("data.path", "data.val_path"),
)
_NAMES = {"config.yaml", "metrics.csv", "summary.json", "model", "checkpoints", "report.html"}
_NAMES_OF_RUN = _NAMES | {"profile.json", "trackers.json", "data_files.json", "execution.json"}
_NAMES_OF_SWEEP = _NAMES | {"trials", "trials.csv", "rungs", "best.yaml"}
_PACKAGES = ("raymill", "torch", "transformers", "peft", "ray")
_LENGTH = ("train.epochs", "train.max_steps")
_NEW_RUN = "Choose another `output`; `model.init_from={}` starts it from these weights"


def changes_nothing(key: str) -> bool:
    return key in _FREE or f"{key.partition('.')[0]}." in _FREE


def _weights(path: Any) -> list[float | None] | None:
    return [source["weight"] for source in path] if isinstance(path, list) else None


def asset_hashes(folder: str) -> dict[str, str]:
    files = list_files(folder)
    return dict(zip((file.name for file in files), content_hashes(files), strict=True))


@cache
def _versions() -> dict[str, str]:
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"raymill": "unknown", "python": platform.python_version()} | found


def _entry(name: str) -> cached_property[str]:
    return cached_property(lambda folder: storage.join(folder.location, name))


@dataclass(frozen=True)
class RunFolder:
    location: str

    config, metrics, summary = _entry("config.yaml"), _entry("metrics.csv"), _entry("summary.json")
    model, cache, data_files = _entry("model"), _entry("cache"), _entry("data_files.json")
    shards = _entry("dataset_shards")  # of Ray Datasets
    checkpoints, assets = _entry("checkpoints"), _entry("checkpoints/assets")
    start = _entry(".raymill-start")  # the model made from a checkpoint that `model.init_from` names
    start_pin = _entry(".raymill-start.json")  # or else where the weights that it names lay, and their fingerprint

    def __truediv__(self, name: str) -> str:
        return storage.join(self.location, name)

    def trial(self, number: int) -> "RunFolder":
        """Of the sweep in this folder."""
        return RunFolder(self / f"trials/{number:04d}")

    @property
    def is_sweep(self) -> bool:
        return bool(self.read_summary().get("sweep"))

    def read_summary(self) -> dict[str, Any]:
        summary = storage.read_json(self.summary) if storage.exists(self.summary) else {}
        if not isinstance(summary, dict):
            raise InputError(f"{self.summary}: not a run's summary")
        return summary

    def write_config(self, config: Config) -> None:
        storage.write_bytes(self.config, to_yaml(config.model_dump(mode="json")).encode())

    def check_free_or_run(self, sweep: bool = False) -> None:
        """A folder with other people's `model/` or `config.yaml` must not lose them."""
        if "/runtime_resources/working_dir_files/" in self.location:
            raise InputError(
                "output: a relative path lies in the job's copy of the working directory, which Ray deletes; "
                "give an absolute path that all nodes share, or a URI"
            )
        with blame("output", PermissionError):
            is_file = storage.is_file(self.location)
            names = set() if is_file else set(storage.list_names(self.location))
        if is_file:
            raise InputError(f"output: {self.location} is a file")
        taken = names & (_NAMES_OF_SWEEP if sweep else _NAMES_OF_RUN)
        if taken and not ("summary.json" in names and "raymill" in self.read_summary().get("versions", {})):
            raise InputError(f"output: {self.location} holds {min(taken)} but is no raymill run; choose another folder")
        if taken and self.is_sweep != sweep:
            raise InputError(f"output: {self.location} holds a {'run' if sweep else 'sweep'}; choose another folder")

    def latest_checkpoint(self, notify: Callable[[str], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        damage = None
        for checkpoint in reversed(Checkpoint.all(self.checkpoints)):
            try:
                if checkpoint.files() is not None:
                    checkpoint.verify()
                    return checkpoint
            except Damaged as error:
                damage = error
                notify(f"{error}; falling back to the checkpoint before it")
        if damage:
            raise InputError(f"{damage}, and no checkpoint is whole; remove {self.checkpoints} to start again")
        return None

    def drop_checkpoints_after(self, step: int) -> None:
        for checkpoint in Checkpoint.all(self.checkpoints):
            if checkpoint.step > step:
                checkpoint.delete()

    def newest_state(self) -> dict[str, Any] | None:
        """The state of the newest checkpoint that has a readable one."""
        return next(filter(None, map(Checkpoint.state, reversed(Checkpoint.all(self.checkpoints)))), None)

    def data_fingerprint(self) -> str:
        return str(self.read_summary().get("data_fingerprint") or (self.newest_state() or {}).get("fingerprint", ""))

    def validation_fingerprint(self) -> str | None:
        key = "validation_fingerprint"
        return self.read_summary().get(key) or (self.newest_state() or {}).get(key)

    def forget_start(self) -> None:
        for location in (self.start, self.start_pin):
            storage.delete(location)

    def keep_model(self) -> None:
        """Copies `model/` to `model-N/` (N is the last step or the best trial), since adapters may have it as base."""
        summary = self.read_summary()
        number = summary.get("best_trial") or (summary.get("status") in FINISHED and summary.get("steps"))
        if number and folders.is_whole(self.model) and not folders.is_whole(kept := f"{self.model}-{int(number)}"):
            folders.copy(self.model, kept, ours=False)

    def sound_asset(self, name: str) -> Any:
        """A JSON file among the assets, if it has the hash that the latest checkpoint recorded."""
        location, known = storage.join(self.assets, name), (self.newest_state() or {}).get("assets", {})
        return storage.read_json(location) if name in known and asset_hashes(location) == {name: known[name]} else None

    def damaged_asset(self, hashes: Mapping[str, str], now: Mapping[str, str]) -> str | None:
        """What is wrong with the first asset whose hash `now` is not the one in `hashes`."""
        name = next((name for name in hashes if now.get(name) != hashes[name]), None)
        return name and f"{storage.join(self.assets, name)} is {'damaged' if name in now else 'missing'}"

    def check_same_config(self, before: Mapping[str, Any], config: Config, may_lengthen: bool = True) -> None:
        train = config.train
        any_length = may_lengthen and train.schedule == "constant" and not 0 < train.warmup < 1
        # Evaluations decide where early stopping ends a run.
        fixed = ("train.eval_every",) if train.patience else ()
        old, new = flatten(before), flatten(config.model_dump(mode="json"))
        # For keys that the release that began the run did not have, but not for those of a section that was null.
        defaults = {key: value for key, value in flatten(config.defaults()).items() if key.rsplit(".", 1)[0] not in old}
        for values in (old, new):
            values["the mixture's weights"] = _weights(values.get("data.path"))
        changes = [
            f"{key} was {json.dumps(was)} and is now {json.dumps(new.get(key))}"
            for key in old | new
            if (was := old.get(key, defaults.get(key))) != new.get(key)
            and not ((changes_nothing(key) and key not in fixed) or (any_length and key in _LENGTH))
            and {} not in (was, new.get(key))
        ]
        if changes:
            raise InputError(
                f"{self.location} holds another run: {'; '.join(changes)}. {_NEW_RUN.format(self.location)}"
            )

    def check_same_origin(self, fingerprint: str, origin: object) -> None:
        if fingerprint.split("-")[1] != digest(origin):
            raise InputError(
                f"{self.location} was trained from another model: what model.name or model.init_from names has "
                "changed since. Put back the model that was there"
            )

    def check_same_data(self, before: str, fingerprint: str) -> None:
        causes = (
            "on other data: files under data.path or data.val_path were added, removed, renamed or edited",
            "from another model: what model.name or model.init_from names has changed since it began",
        )
        for cause, was, now in zip(causes, before.split("-"), fingerprint.split("-"), strict=False):
            if was != now:
                raise InputError(f"{self.location} holds a run {cause}. {_NEW_RUN.format(self.location)}")

    def write_summary(self, values: dict[str, Any]) -> dict[str, Any]:
        # JSON has no NaN.
        known = {
            key: None if isinstance(item, float) and not math.isfinite(item) else item for key, item in values.items()
        }
        storage.write_json(self.summary, summary := known | {"format": FORMAT, "versions": dict(_versions())})
        return summary
