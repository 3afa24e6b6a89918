"""The generations of PBT. Between two, the worse trials inherit the checkpoints of better ones."""

from typing import Any

from raymill import storage
from raymill.config.sweep import Sweep
from raymill.run import snapshots
from raymill.sweeps.folder import POINT, SweepFolder
from raymill.sweeps.space import within


class Generations:
    """A file records each before it is carried out, so a sweep that was killed meanwhile does that again."""

    def __init__(self, folder: SweepFolder, sweep: Sweep) -> None:
        self._ranges, self._shares = sweep.mutable, sorted(set(sweep.rungs))
        self._folder, self._location = folder, folder.root / "rungs/generations.json"
        stored = storage.read_json(self._location) if storage.exists(self._location) else {}
        self._ended: list[dict[str, Any]] = stored.get("generations", [])
        if stored.get("pending"):
            self._carry_out()

    @property
    def current(self) -> int:
        """From 1."""
        return len(self._ended) + 1

    @property
    def rung(self) -> float | None:
        """The share of the run at which this generation ends, unless it is the last."""
        return next(iter(self._shares[self.current - 1 :]), None)

    def end(self, values: dict[int, float | None], copies: dict[int, tuple[int, dict[str, Any]]]) -> None:
        """`copies` has the parent and the changed values of each trial that is replaced."""
        listed = []
        for number, (parent, changed) in sorted(copies.items()):
            new = {key: within(span, changed[key]) for key, span in self._ranges.items()}
            listed.append({"trial": number, "parent": parent, "point": self._folder.trials[parent - 1].point | new})
        self._ended.append({self._folder.metric: dict(sorted(values.items())), "copies": listed})
        storage.write_json(self._location, {"pending": True, "generations": self._ended})
        self._carry_out()

    def _carry_out(self) -> None:
        for copy in self._ended[-1]["copies"]:
            trial, parent = (self._folder.trials[copy[role] - 1] for role in ("trial", "parent"))
            snapshots.inherit(parent.folder, trial.folder)
            storage.write_json(trial.folder / POINT, copy["point"])
            trial.point = copy["point"]
        for trial in self._folder.trials:
            trial.summary = trial.folder.read_summary()
        storage.write_json(self._location, {"pending": False, "generations": self._ended})
