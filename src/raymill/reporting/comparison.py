"""comparison.html: runs side by side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from raymill.config.loading import flatten, read_values
from raymill.reporting.page import Figure, curve, figure, is_validation_curve, write_page
from raymill.run.folder import RunFolder
from raymill.run.metrics import read_columns

_FACTS = ("status", "steps", "tokens", "train_seconds", "trained_parameters")
_LABEL = ""  # the heading of a table's first column, which no run is named


def names(locations: Sequence[str]) -> list[str]:
    """As much of each as tells it from the others."""
    parts = [location.split("/") for location in locations]
    same = takewhile(lambda level: len(set(level)) == 1, zip(*(each[:-1] for each in parts), strict=False))
    start = len(list(same))
    return ["/".join(each[start:]) for each in parts]


def _side_by_side(values: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for each in values.values() for key in each)
    return [{_LABEL: key} | {name: each.get(key) for name, each in values.items()} for key in keys]


def _figures(runs: Mapping[str, RunFolder]) -> Iterator[Figure]:
    logs = {name: read_columns(run.metrics) for name, run in runs.items()}
    metrics = (key for log in logs.values() for key in log if is_validation_curve(key))
    for key in dict.fromkeys(["train_loss", *metrics, "lr"]):
        # Each run has a curve in each figure, if only an empty one, and so keeps its colour.
        traces = [curve(name, log["step"], log.get(key, log["step"] * np.nan)) for name, log in logs.items()]
        if any(trace["x"] for trace in traces):
            yield figure(key, traces)


def write(runs: Mapping[str, RunFolder], answers: Sequence[Mapping[str, str]], notes: Sequence[str]) -> str:
    results = {
        name: {key: value for key, value in run.read_summary().items() if key in _FACTS or key.startswith("val_")}
        for name, run in runs.items()
    }
    configs = {name: flatten(read_values(run.config)) for name, run in runs.items()}
    for each in configs.values():
        if each.get("model.init_from"):  # the name is only a default then, and no model of this run
            each.pop("model.name", None)
    if len({(each["recipe"], each.get("model.teacher"), each.get("train.beta")) for each in configs.values()}) > 1:
        notes = ["These runs differ in recipe, teacher or beta, so their losses may measure different things.", *notes]
    keys = _side_by_side(configs)
    differing = [row for row in keys if row[_LABEL] != "output" and len({repr(row[name]) for name in runs}) > 1]
    tables = {"Results": _side_by_side(results), "Keys that differ": differing, "Answers": answers}
    location = next(iter(runs.values())) / "comparison.html"
    return write_page(
        location, title=" · ".join(runs), figures=list(_figures(runs)), tables=tables, notes=notes, compares=True
    )
