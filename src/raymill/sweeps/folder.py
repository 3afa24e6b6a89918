"""A sweep's folder. Its trials are ordinary run folders, and their summaries are all the state there is."""

import csv
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from raymill import folders, storage
from raymill.config.loading import read_values, to_yaml
from raymill.errors import InputError
from raymill.run.folder import COMPLETE, FINISHED, RunFolder
from raymill.run.metrics import base_name

POINT = "point.json"


@dataclass
class Trial:
    number: int
    folder: RunFolder
    point: dict[str, Any]
    metric: str
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "waiting"))

    @property
    def complete(self) -> bool:
        return self.status in COMPLETE

    @property
    def ended(self) -> bool:
        return self.status in (*FINISHED, "diverged", "failed")

    @property
    def value(self) -> float | None:
        return self.summary.get(self.metric)


def shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str:
    # A spreadsheet would run text that begins like a formula.
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" * risky + shown(value)


class SweepFolder:
    def __init__(self, location: str, metric: str, mode: str) -> None:
        self.root, self.metric, self.mode = RunFolder(location), metric, mode
        self.trials: list[Trial] = []
        for number in sorted(map(int, filter(str.isdecimal, storage.list_names(self.root / "trials")))):
            if storage.exists((folder := self.root.trial(number)) / POINT):
                self.trials.append(
                    Trial(number, folder, storage.read_json(folder / POINT), metric, folder.read_summary())
                )

    def check_whole(self) -> None:
        """Refuses a sweep that has lost a trial: later points depend on it, and it may have been the best."""
        numbers = {trial.number for trial in self.trials}
        counted = max([sum(self.root.read_summary().get("trials", {}).values()), *numbers])
        if missing := set(range(1, counted + 1)) - numbers:
            raise InputError(f"{self.root.trial(min(missing)).location} was removed, so this sweep cannot go on")

    def add(self, point: dict[str, Any]) -> Trial:
        folder = self.root.trial(number := len(self.trials) + 1)
        storage.write_json(folder / POINT, point)
        self.trials.append(Trial(number, folder, point, self.metric))
        return self.trials[-1]

    @property
    def best(self) -> Trial | None:
        """Only trials that ran to their end compete."""
        sign = 1 if self.mode == "min" else -1
        ranked = [trial for trial in self.trials if trial.complete and trial.value is not None]
        return min(ranked, key=lambda trial: sign * trial.summary[self.metric], default=None)

    @property
    def metrics(self) -> list[str]:
        """The one that ranks the trials, and the same on each source."""
        given = (name for trial in self.trials for name in trial.summary if base_name(name) == base_name(self.metric))
        return list(dict.fromkeys([self.metric, *given]))

    def rung_results(self, share: float) -> dict[int, float]:
        """By trial. The value is in a file's name, so that one listing reads them all."""
        names = [name for name in storage.list_names(self.root / f"rungs/{share!r}") if "=" in name and name[0] != "."]
        return {int(number): float(value) for number, value in (name.split("=") for name in names)}

    def record_rung(self, share: float, number: int, value: float) -> None:
        if number not in self.rung_results(share):
            storage.write_bytes(self.root / f"rungs/{share!r}/{number:04d}={float(value)!r}", b"")

    def drop_checkpoints(self, trials: Iterable[Trial | None]) -> None:
        """Of those among these trials that have lost. They keep their models."""
        best = self.best
        for trial in trials:
            if trial and trial is not best and trial.status in (*FINISHED, "diverged"):
                storage.delete(trial.folder.checkpoints)

    def write_table(self) -> None:
        keys, text = list(self.trials[0].point) if self.trials else [], io.StringIO()
        results = [*self.metrics, "steps", "train_seconds", "error"]
        rows = [["trial", "status", *keys, *results]]
        for trial in self.trials:
            facts = [trial.summary.get(name) for name in results]
            swept = ["null" if trial.point[key] is None else trial.point[key] for key in keys]
            rows.append([_cell(value) for value in (trial.number, trial.status, *swept, *facts)])
        csv.writer(text).writerows(rows)
        storage.write_bytes(self.root / "trials.csv", text.getvalue().encode())

    def write_results(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Writes `best.yaml`, `model/` and the summary."""
        self.write_table()
        self.drop_checkpoints(self.trials)
        if best := self.best:
            number = storage.name(best.folder.location)
            if self.root.read_summary().get("best_trial") != number or not folders.is_whole(self.root.model):
                if not folders.is_whole(best.folder.model):
                    raise InputError(f"{best.folder.model} is the best trial's model, and was removed")
                self.root.keep_model()
                folders.copy(best.folder.model, self.root.model)
                config = read_values(best.folder.config) | {"output": self.root / "best"}
                storage.write_bytes(self.root / "best.yaml", to_yaml(config).encode())
            facts = facts | {
                "best_trial": number,
                "best": best.point,
                "data_fingerprint": best.folder.data_fingerprint(),
                "validation_fingerprint": best.folder.validation_fingerprint(),
            }
            facts |= {name: value for name, value in best.summary.items() if name.startswith("val_")}
        statuses = [trial.status for trial in self.trials]
        counts = {status: statuses.count(status) for status in sorted(set(statuses))}
        return self.root.write_summary(facts | {"trials": counts})
