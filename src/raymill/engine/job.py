"""What an engine hands to the loop, and what it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymill.config import Config
from raymill.data.examples import Corpus
from raymill.data.loading import Loader, Stream, prefetch
from raymill.data.plan import Steps
from raymill.engine.callback import Callback, Order, Report
from raymill.engine.distributed import World
from raymill.engine.recipe import Recipe


@dataclass(frozen=True)
class Job:
    """A run whose data is indexed. It is the same on every worker."""

    recipe: Recipe[Any, Any]
    corpus: Corpus
    plan: Steps
    fingerprint: str
    skipped_records: int = 0
    owner: str = ""  # the token of the process that holds the run folder
    callbacks: Sequence[Callback] = ()
    pins: dict[str, Any] = field(default_factory=dict)  # what each checkpoint notes besides the fingerprint

    @property
    def config(self) -> Config:
        return self.recipe.config

    @property
    def steps(self) -> int:
        return self.config.train.max_steps or self.config.train.epochs * self.plan.steps_per_epoch


@dataclass(frozen=True)
class Host:
    """What differs between the engines."""

    world: World
    report: Callable[[Report], None]
    stop_requested: Callable[[], bool] = lambda: False
    stream: Callable[[Loader, range], Stream] = prefetch
    engine: str = "local"
    ask: Callable[[dict[str, float]], Order] = lambda _: "go"  # a trial's scheduler, from the main worker
