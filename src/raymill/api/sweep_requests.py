"""A sweep's config, checked before anything starts."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from raymill import storage
from raymill.api.datasets import Datasets
from raymill.api.loading import load_recipe
from raymill.config.loading import ConfigSource, flatten, read_values, set_key, validate
from raymill.config.sweep import WithSweep
from raymill.engine.recipe import Recipe
from raymill.errors import InputError, blame
from raymill.run.folder import RunFolder, changes_nothing
from raymill.run.metrics import base_name
from raymill.sweeps.space import Point, Space, probes

# A value may be wrong only beside some others, so it is tried in this many points before it is refused.
_ATTEMPTS = 12
_MAY_CHANGE = {"trials", "time_budget", "gpus", "concurrency"}


class Template:
    """A config from which trials are made, in any process."""

    def __init__(self, values: dict[str, Any], datasets: Mapping[str, Any] | None) -> None:
        self.datasets = Datasets.into(values, datasets)
        self.recipe = load_recipe(values)
        # The keys as typed, so that defaults which depend on swept keys still follow them, but with paths resolved.
        self._values, resolved = values, flatten(self.recipe.config.model_dump(mode="json"))
        for key, typed in flatten(values).items():
            if (isinstance(typed, str | os.PathLike) or key == "data.path") and resolved.get(key, typed) != typed:
                set_key(values, key, resolved[key])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"datasets": None}  # trials read their shards

    def at(self, point: Point, output: str | None = None) -> Recipe[Any, Any]:
        values, config = copy.deepcopy(self._values), self.recipe.config
        shared = {"output": output or config.output, "data.cache": config.data.cache or RunFolder(config.output).cache}
        for key, value in (point | shared).items():
            set_key(values, key, copy.deepcopy(value))
        return load_recipe(values)


class Request(Template):
    def __init__(self, values: dict[str, Any], datasets: Mapping[str, Any] | None) -> None:
        section = {"sweep": values.pop("sweep")} if "sweep" in values else {}
        super().__init__(values, datasets)
        self.sweep = validate(WithSweep, section).sweep


def _read(source: ConfigSource, overrides: Sequence[str]) -> dict[str, Any]:
    spans = [override for override in overrides if override.startswith("sweep.space.")]
    values = read_values(source, [override for override in overrides if override not in spans])
    for override in spans:  # the rest of such a key is one name, dots and all
        name, _, text = override.removeprefix("sweep.space.").partition("=")
        set_key(values, "sweep.space.", None)  # makes the sections, or says what is in their way
        space = values["sweep"]["space"] | {name: read_values({}, [f"range={text}"])["range"]}
        values["sweep"]["space"] = {key: span for key, span in space.items() if span is not None}
    return values


def _mode(request: Request) -> str:
    """`min` or `max`. It first refuses a space whose trials could not be compared by the metric."""
    sweep, goals = request.sweep, request.recipe.goals
    swept = set(sweep.space) | {
        key for name, span in sweep.space.items() for value in span.choice or () for key in flatten({name: value})
    }
    for key in sorted(swept):
        if key in ("recipe", "data.cache") or (changes_nothing(key) and not key.startswith(("data.", "generate."))):
            raise InputError(f"sweep.space.{key}: cannot be swept, as it is no choice about how the model is trained")
        if inner := next((other for other in sweep.space if other.startswith(f"{key}.")), None):
            raise InputError(f"sweep.space: {key} holds {inner}; sweep one of them, with whole sections as choices")
        other_data = key.startswith("data.path") and not key.endswith(".weight")
        if key in request.recipe.validation_keys or (other_data and not request.recipe.config.data.val_path):
            raise InputError(f"sweep.space.{key}: the trials would be validated on different data")
    if not (goal := goals.get(base_name(sweep.metric))):
        if not sweep.mode or not sweep.metric.startswith("val_"):
            raise InputError(
                f"sweep.metric: choose from {', '.join(goals)}, or give sweep.mode for another val_ metric"
            )
        return sweep.mode
    if upsetting := swept & set(goal.upset_by):
        others = " or ".join(name for name, other in goals.items() if not swept & set(other.upset_by))
        remedy = f"use {others}" if others else "no metric of this recipe does"
        raise InputError(f"sweep.metric: {sweep.metric} does not compare across values of {min(upsetting)}; {remedy}")
    return sweep.mode or goal.mode


def first_that_works(attempts: Iterator[Callable[[], Any]]) -> Any:
    """The result of the first attempt that raises no `InputError`, or else the first error."""
    errors = []
    for attempt in itertools.islice(attempts, _ATTEMPTS):
        try:
            return attempt()
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _check_space(request: Request, space: Space) -> None:
    for key, span in space.ranges.items():
        for value in probes(span):
            with blame("sweep.space"):
                points = itertools.chain([{}], space.draws(0))
                first_that_works(partial(request.at, point | {key: value}) for point in points)


def check_same_sweep(request: Request, root: RunFolder) -> None:
    stored = read_values(root.config)
    before = validate(WithSweep, {"sweep": stored.pop("sweep")}).sweep
    root.check_same_config(stored, request.recipe.config, may_lengthen=False)
    now = flatten(request.recipe.config.model_dump(mode="json"))
    if any(now.get(key) != was for key, was in flatten(stored).items() if key.startswith("generate.")):
        raise InputError(f"{root.location} holds a sweep whose trials were scored under other `generate` keys")
    # Until a trial is judged at a rung, the metric has decided nothing.
    free = _MAY_CHANGE if storage.exists(root / "rungs") else {*_MAY_CHANGE, "metric", "mode"}
    free = free - {"trials"} if before.scheduler == "pbt" else free  # a population has its size
    for name, value in request.sweep:
        if name not in free and repr(value) != repr(getattr(before, name)):  # the order of the space counts
            raise InputError(f"{root.location} holds a sweep with another sweep.{name}; choose another `output`")


def read_sweep(
    source: ConfigSource, overrides: Sequence[str], datasets: Mapping[str, Any] | None = None
) -> tuple[Request, Space]:
    request = Request(_read(source, overrides), datasets)
    if request.sweep.scheduler == "pbt" and (
        request.recipe.config.train.changes or "train.changes" in request.sweep.space
    ):
        raise InputError("train.changes: sweep.scheduler: pbt makes its own; remove them")
    space = Space(request.sweep, request.recipe.config.seed, _mode(request))
    _check_space(request, space)
    if request.sweep.gpus < 1 < request.recipe.config.scale.workers:
        raise InputError("sweep.gpus: workers of one trial cannot share a GPU; set scale.workers to 1")
    return request, space
