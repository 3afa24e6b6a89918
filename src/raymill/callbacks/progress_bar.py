"""A progress bar on a terminal, and plain lines in a log."""

import datetime
import time
from collections import deque
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from raymill.engine.callback import Callback, Report

_LINE_SECONDS = 10
_RECENT_STEPS = 50


def figures(values: Mapping[str, object]) -> str:
    """The validation figures among `values`."""
    shown = {name: value for name, value in values.items() if name.startswith("val_") and value is not None}
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in shown.items()
    )


def plain_console() -> Console:
    """Users' text stays text."""
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ProgressBar(Callback):
    def __init__(self) -> None:
        self._console = plain_console()
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2, redirect_stdout=False)
        self._task: TaskID | None = None
        self._recent: deque[dict[str, float]] = deque(maxlen=_RECENT_STEPS)
        self._printed_at = -float("inf")

    def say(self, text: str) -> None:
        self._console.print(text)

    def on_report(self, report: Report) -> None:
        trained = [row for row in report.rows if "train_loss" in row]
        if trained:
            if self._recent and trained[0]["step"] <= self._recent[-1]["step"]:
                self._recent.clear()  # the run went back to a checkpoint
            self._recent.extend(trained)
            self._show(int(trained[-1]["step"]), report.steps)
        for row in report.rows:
            if "val_loss" in row:
                self.say(f"step {row['step']}/{report.steps}  {figures(row)}")
        for notice in (*report.notices, *report.previews):
            self.say(notice)

    def _show(self, step: int, steps: int) -> None:
        first, last = self._recent[0], self._recent[-1]
        text = f"loss {last['train_loss']:.4f}"
        if (seconds := last["seconds"] - first["seconds"]) > 0:
            left = datetime.timedelta(seconds=round((steps - step) * seconds / (last["step"] - first["step"])))
            text += f"  {(last['tokens'] - first['tokens']) / seconds:,.0f} tokens/s  {left} left"
        if self._console.is_terminal:
            if self._task is None:
                self._task = self._bar.add_task(text)
                self._bar.start()
            self._bar.update(self._task, completed=step, total=steps, description=text)
        elif step == steps or time.monotonic() > self._printed_at + _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"step {step}/{steps}  {text}")

    def close(self) -> None:
        if self._task is not None:
            self._bar.stop()
