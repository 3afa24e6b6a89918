"""A live table of the trials on a terminal, and a line for each result in a log."""

import math

from rich.live import Live
from rich.table import Table
from rich.text import Text

from raymill.console import plain_console
from raymill.engine.callback import Report
from raymill.sweeps.folder import SweepFolder, Trial, shown

_SHOWN_TRIALS = 20


def _figure(trial: Trial) -> str:
    return "" if trial.value is None else f"{trial.value:.5g}"


class Board:
    def __init__(self, folder: SweepFolder, trials: int) -> None:
        self._folder, self._trials, self._console = folder, trials, plain_console()
        self._running: dict[int, str] = {}
        self._live = Live(
            console=self._console, get_renderable=self._table, refresh_per_second=2, redirect_stdout=False
        )
        if self._console.is_terminal:
            self._live.start()

    def say(self, text: str) -> None:
        self._console.print(text)

    def progress(self, number: int, report: Report) -> None:
        for notice in report.notices:
            self.say(f"trial {number}: {notice}")
        for row in report.rows[-1:]:
            if "train_loss" in row:
                self._running[number] = f"{row['step']}/{report.steps}, loss {row['train_loss']:.4f}"

    def ended(self, trial: Trial) -> None:
        point = " ".join(f"{key}={shown(value) or 'null'}" for key, value in trial.point.items())
        result = trial.summary.get("error") or f"{trial.metric} {_figure(trial)} at step {trial.summary.get('steps')}"
        if not self._console.is_terminal or trial.status == "failed":
            self.say(f"trial {trial.number}/{self._trials}  {trial.status.replace('_', ' ')}  {point}  {result}")

    def evolved(self, generation: int, values: dict[int, float | None], parents: dict[int, int]) -> None:
        known = [value for value in values.values() if value is not None]
        best = (min if self._folder.mode == "min" else max)(known, default=math.nan)
        copies = ", ".join(f"{number} copies {parent}" for number, parent in sorted(parents.items()))
        self.say(f"generation {generation}  best {self._folder.metric} {best:.5g}  {copies}")

    def _table(self) -> Table:
        trials, best = list(self._folder.trials), self._folder.best
        keys = list(trials[0].point) if trials else []
        table = Table("trial", "status", *keys, "step", self._folder.metric, box=None)
        table.caption = f"{sum(trial.ended for trial in trials)} of {self._trials} trials have ended"
        latest = sorted(trials, key=lambda trial: (trial is best or not trial.ended, trial.number))[-_SHOWN_TRIALS:]
        for trial in sorted(latest, key=lambda trial: trial.number):
            going = None if trial.ended else self._running.get(trial.number)
            cells = [trial.number, "running" if going else trial.status, *(trial.point[key] for key in keys)]
            cells += [going or trial.summary.get("steps"), _figure(trial)]
            table.add_row(*(Text(shown(cell)) for cell in cells), style="bold" if trial is best else None)
        return table

    def close(self) -> None:
        self._live.stop()
