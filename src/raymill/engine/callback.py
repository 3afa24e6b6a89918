"""The hooks of the training loop. It imports no torch, so that the actor that passes reports on starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# What a trial's scheduler says to a result. After `save` it is asked again. `prune` ends the run with a model.
type Order = Literal["go", "save", "leave", "prune"]


@dataclass(frozen=True)
class Report:
    """News from the main worker: rows that were added to metrics.csv or amended in it, and lines for the user."""

    steps: int = 0
    rows: list[dict[str, float]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    previews: list[str] = field(default_factory=list)

    def latest_row(self, earlier: dict[str, float]) -> dict[str, float]:
        """The last row of metrics.csv, which was `earlier` before this report."""
        row = self.rows[-1] if self.rows else earlier
        return earlier | row if row.get("step") == earlier.get("step") else row


class Callback:
    """Every worker has a copy, whose hooks get its `raymill.Run`. Only `on_report` runs where training was started."""

    def on_start(self, run: Any) -> None:
        """Before the first step, and again after each resume."""

    def on_step(self, run: Any) -> None:
        """After each update."""

    def on_evaluate(self, run: Any, metrics: dict[str, float]) -> None:
        """After each periodic evaluation."""

    def on_end(self, run: Any) -> None:
        """After the last step, before the final evaluation and `model/`."""

    def on_report(self, report: Report) -> None:
        """In the process that started the run, about twice a second. A tracker needs only this."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values, which the main worker saves with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In every worker, before `on_start` of a resumed run."""


def broadcast(callbacks: Sequence[Callback], report: Report) -> None:
    for callback in callbacks:
        callback.on_report(report)
