"""`raymill report`: one run's page, or several runs side by side with their answers to the same prompts."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from raymill import storage
from raymill.api.loading import first_model, open_model, open_run
from raymill.api.models import evaluator_of, own_validation
from raymill.engine.eval_step import EvalStep
from raymill.errors import InputError, blame, notify
from raymill.reporting import comparison
from raymill.reporting.page import write_report
from raymill.run.folder import RunFolder
from raymill.sources.prompt_files import Records
from raymill.storage import Location

_PROMPTS, _MOST_PROMPTS, _LOOKED_AT = 8, 200, 20_000

type Record = dict[str, Any]


def _held_out(evaluator: EvalStep, run: RunFolder, scratch: str) -> Iterator[Record]:
    """Records that the run was validated on, found by their prompts' tokens."""
    recipe, data = evaluator.recipe, evaluator.recipe.config.data
    if not (examples := own_validation(recipe, run, scratch)):
        return
    is_among = recipe.among(examples)
    for _, record in islice(Records(data.val_path or data.path, scratch, recipe.prompt_columns), _LOOKED_AT):
        with suppress(InputError):
            if is_among(recipe.prompt(evaluator.model, record)):
                yield record


def _answers(evaluator: EvalStep, records: Sequence[Record]) -> list[str]:
    recipe, model = evaluator.recipe, evaluator.model
    with evaluator.evaluating():
        found = dict(recipe.answer(model, {at: recipe.prompt(model, record) for at, record in enumerate(records)}))
    return [found[at] for at in range(len(records))]


def _chosen(evaluator: EvalStep, run: RunFolder, data: str | None) -> list[Record]:
    with tempfile.TemporaryDirectory(prefix="raymill-") as scratch:
        if not data:
            return list(islice(_held_out(evaluator, run, scratch), _PROMPTS))
        records = Records(data, scratch, evaluator.recipe.prompt_columns)
        checked = records.map(lambda record: evaluator.recipe.prompt(evaluator.model, record) and record)
        return list(islice(checked, _MOST_PROMPTS))


def _answer_table(runs: dict[str, RunFolder], data: str | None, overrides: Sequence[str]) -> list[dict[str, str]]:
    records, bases, trained, asked = list[Record](), dict[object, Any](), dict[str, list[str]](), list[str]()
    keys = ["generate.temperature=0", *overrides]
    for name, run in runs.items():
        try:
            with open_model(run.location, []) as (recipe, _):
                if not recipe.prompt_columns:
                    continue
            with open_model(run.location, keys) as (recipe, _):
                evaluator = evaluator_of(recipe.without_loss(), keys)
                if not records:
                    records = _chosen(evaluator, run, data)
                    asked = [str(recipe.prompt(evaluator.model, record)) for record in records]
                trained[name] = _answers(evaluator, records)
            first, assets = first_model(run, keys)
            if (base := first.first_weights) and base not in bases:
                bases[base] = (
                    f"{name}, before training",
                    _answers(evaluator_of(first.without_loss(), keys, assets), records),
                )
        except InputError as error:
            if data or overrides:
                raise
            notify(f"{name}: some answers are left out: {error}")
    known = {run.model for run in runs.values()}  # one run may be another's base
    columns = {"prompt": asked} | dict(found for base, found in bases.items() if base not in known) | trained
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def report(runs: Sequence[Location], overrides: Sequence[str] = (), *, data: Location | None = None) -> str:
    """Writes report.html for one run or, for several or with `data`, comparison.html in the first. Returns where."""
    folders = [open_run(location) for location in dict.fromkeys(map(storage.resolve, runs))]
    if not folders:
        raise InputError("name a run")
    if len(folders) == 1 and data is None:
        return write_report(folders[0])
    if sweep := next((folder for folder in folders if folder.is_sweep), None):
        raise InputError(f"{sweep.location} is a sweep; compare its trials' folders")
    named = dict(zip(comparison.names([folder.location for folder in folders]), folders, strict=True))
    with blame("report"):
        answers = _answer_table(named, None if data is None else storage.resolve(data), overrides)
    return comparison.write(named, answers)
