"""The generations of PBT. Between two, the worse trials inherit the checkpoints of better ones."""

from typing import Any

from raymill import storage
from raymill.run import snapshots
from raymill.sweeps.folder import POINT, SweepFolder


class Generations:
    """A file records each before it is carried out, so a sweep that was killed meanwhile does that again."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self._location = folder, folder.root / "rungs/generations.json"
        stored = storage.read_json(self._location) if storage.exists(self._location) else {}
        self._ended: list[dict[str, Any]] = stored.get("generations", [])
        if stored.get("pending"):
            self._carry_out()

    @property
    def current(self) -> int:
        """From 1."""
        return len(self._ended) + 1

    def end(self, values: dict[int, float | None], copies: dict[int, tuple[int, dict[str, Any]]]) -> None:
        """`copies` has the parent and the new point of each trial that is replaced."""
        listed = [{"trial": number, "parent": parent, "point": point} for number, (parent, point) in copies.items()]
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
