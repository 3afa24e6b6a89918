"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import datetime
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_LINE_SECONDS = 10


def plain_console() -> Console:
    """One that does not read markup in users' text."""
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def time_left(units: float, per_second: float) -> str:
    return f"{datetime.timedelta(seconds=round(units / per_second))} left"


class Meter:
    """Shows how many of some unit, such as steps, are done."""

    def __init__(self, unit: str) -> None:
        self._unit, self._console, self._printed_at = unit, plain_console(), -float("inf")
        columns = TextColumn(unit), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2, redirect_stdout=False)
        self._task = self._bar.add_task("")

    def say(self, text: str) -> None:
        self._console.print(text)

    def show(self, done: int, total: int, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=total, description=text)
            self._bar.start()
        elif done == total or time.monotonic() > self._printed_at + _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"{self._unit} {done}/{total}  {text}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
