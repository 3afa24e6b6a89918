"""What the loop tells its host. It imports no torch, so that the actor that passes it on starts quickly."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """News from the first worker: rows that were added to metrics.csv or amended in it, and lines for the user."""

    steps: int = 0
    rows: list[dict[str, float]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    previews: list[str] = field(default_factory=list)
