"""A run's progress, evaluations and notices, on stderr."""

from collections import deque
from collections.abc import Mapping

from raymill.console import Meter, time_left
from raymill.engine.callback import Callback, Report

_RECENT_STEPS = 50


def figures(values: Mapping[str, object]) -> str:
    """The validation figures among `values`."""
    shown = {name: value for name, value in values.items() if name.startswith("val_") and value is not None}
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in shown.items()
    )


class ProgressBar(Meter, Callback):
    def __init__(self) -> None:
        super().__init__("step")
        self._recent: deque[dict[str, float]] = deque(maxlen=_RECENT_STEPS)

    def on_report(self, report: Report) -> None:
        trained = [row for row in report.rows if "train_loss" in row]
        if trained:
            if self._recent and trained[0]["step"] <= self._recent[-1]["step"]:
                self._recent.clear()  # the run went back to a checkpoint
            self._recent.extend(trained)
            self._show_step(int(trained[-1]["step"]), report.steps)
        for row in report.rows:
            if "val_loss" in row:
                self.say(f"step {row['step']}/{report.steps}  {figures(row)}")
        for notice in (*report.notices, *report.previews):
            self.say(notice)

    def _show_step(self, step: int, steps: int) -> None:
        first, last = self._recent[0], self._recent[-1]
        text = f"loss {last['train_loss']:.4f}"
        if (seconds := last["seconds"] - first["seconds"]) > 0:
            left = time_left(steps - step, (last["step"] - first["step"]) / seconds)
            text += f"  {(last['tokens'] - first['tokens']) / seconds:,.0f} tokens/s  {left}"
        self.show(step, steps, text)
