"""The `sweep` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from raymill.config.schema import CHANGEABLE, Section

MAX_TRIALS = 10_000
Share = Annotated[float, Field(gt=0, lt=1)]


class Range(Section):
    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    """One of these values. A bare list means the same."""
    uniform: tuple[float, float] | None = None
    """A number between these two."""
    loguniform: tuple[PositiveFloat, PositiveFloat] | None = None
    """A number between these two, evenly on a log scale."""
    randint: tuple[int, int] | None = None
    """A whole number from the first, and below the second."""

    @model_validator(mode="before")
    @classmethod
    def _a_list_is_a_choice(cls, value: Any) -> Any:
        if isinstance(value, dict) and (unknown := value.keys() - cls.model_fields.keys()):
            raise ValueError(
                f"{min(unknown)} is none of choice, uniform, loguniform and randint; name a key whole, as in train.lr"
            )
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(given is not None for _, given in self) != 1:
            raise ValueError("should have one of choice, uniform, loguniform and randint")
        if (bounds := self.uniform or self.loguniform or self.randint) and not 0 < bounds[1] - bounds[0] < 2**62:
            raise ValueError("the second bound should be above the first, by less than 2**62")
        return self


class Sweep(Section):
    space: Annotated[dict[str, Range], Field(min_length=1)]
    """A range for each key to vary, such as `train.lr: {loguniform: [1e-5, 1e-2]}`."""
    search: Literal["random", "grid", "optuna"] = "random"
    """`grid` takes every combination in order; `optuna` learns from the trials so far."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """How many points to try; by default 16, or the whole grid."""
    metric: str = "val_loss"
    """The validation metric that ranks the trials."""
    mode: Literal["min", "max"] | None = None
    """Whether less or more is better; needed only for a metric that the recipe does not declare."""
    scheduler: Literal["asha", "pbt"] = "asha"
    """At each rung `asha` stops the worse trials, and `pbt` replaces them with changed copies of better ones."""
    rungs: list[Share] = Field(default=[0.125, 0.25, 0.5])
    """The shares of its run at which a trial is compared; `[]` lets all finish. For `pbt`, by default each eighth."""
    keep: Share = 0.5
    """The share of the trials that goes on at each rung; for `pbt` at least half."""
    time_budget: PositiveFloat | None = None
    """Seconds after which the running trials save and stop. The same command goes on, with as many again."""
    gpus: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The share of a GPU, and of its memory, that a one-worker trial takes."""
    concurrency: PositiveInt | None = None
    """The most trials at once; by default as many as the cluster has room for."""

    @model_validator(mode="before")
    @classmethod
    def _rungs_of_pbt(cls, values: Any) -> Any:
        is_pbt = isinstance(values, dict) and values.get("scheduler") == "pbt"
        return {"rungs": [eighth / 8 for eighth in range(1, 8)]} | values if is_pbt else values

    @property
    def mutable(self) -> dict[str, Range]:
        """The ranges whose values may change during a trial."""
        return {key: self.space[key] for name in CHANGEABLE if (key := f"train.{name}") in self.space}

    @model_validator(mode="after")
    def _check_pbt(self) -> Self:
        if self.scheduler == "pbt" and not self.mutable:
            raise ValueError(f"scheduler: pbt needs one of train.{', train.'.join(CHANGEABLE)} in the space")
        if self.scheduler == "pbt" and (self.search == "optuna" or not self.rungs or self.keep < 0.5):
            raise ValueError("scheduler: pbt needs a random or grid search, some rungs, and a `keep` of at least 0.5")
        return self


class WithSweep(Section):
    sweep: Sweep
