"""`raymill report`: one run's page, or several runs side by side with their answers to the same prompts."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, islice, zip_longest
from typing import Any

from raymill import storage
from raymill.api.generating import answers_to
from raymill.api.loading import first_model, load_recipe, locate, open_model, open_run
from raymill.api.models import evaluator_of, own_validation
from raymill.engine.eval_step import EvalStep
from raymill.errors import InputError, blame, notify
from raymill.reporting import comparison
from raymill.reporting.page import write_report
from raymill.run.folder import RunFolder
from raymill.sources.prompt_files import Records
from raymill.storage import Location

_PROMPTS, _MOST_PROMPTS, _LOOKED_AT, _KNOWN_ANSWERS = 8, 200, 20_000, 200_000

type Record = dict[str, Any]


def _held_out(evaluator: EvalStep, run: RunFolder, scratch: str) -> Iterator[Record]:
    """Records that the run was validated on, found by their prompts' tokens."""
    recipe, data = evaluator.recipe, evaluator.recipe.config.data
    if not (examples := own_validation(recipe, run, scratch)):
        return
    is_among = recipe.among(examples.sample(_KNOWN_ANSWERS))
    locations = [data.val_path] if data.val_path else data.locations

    def found_in(location: str) -> Iterator[Record]:
        with suppress(InputError) if len(locations) > 1 else nullcontext():  # a source need not hold prompts
            for _, record in islice(Records(location, scratch, recipe.prompt_columns), _LOOKED_AT):
                with suppress(InputError):
                    if is_among(recipe.prompt(evaluator.model, record)):
                        yield record

    yield from filter(None, chain.from_iterable(zip_longest(*map(found_in, locations))))


def _chosen(evaluator: EvalStep, run: RunFolder, data: str | None) -> list[tuple[str, Record]]:
    """Records to answer, each after its prompt as it is shown."""
    recipe = evaluator.recipe

    def shown(record: Record) -> tuple[str, Record]:
        return str(recipe.prompt(evaluator.model, record)), record

    with tempfile.TemporaryDirectory(prefix="raymill-") as scratch:
        if data:
            return list(islice(Records(data, scratch, recipe.prompt_columns).map(shown), _MOST_PROMPTS))
        return list(islice(map(shown, _held_out(evaluator, run, scratch)), _PROMPTS))


def _prompts_and_answers(
    run: RunFolder, data: str | None, keys: Sequence[str]
) -> tuple[list[tuple[str, Record]], list[str]]:
    """The run that chooses the prompts also answers them, while its model is loaded."""
    with open_model(run.location, keys) as (recipe, _):
        chosen, answers = _chosen(evaluator := evaluator_of(recipe.without_loss(), keys), run, data), list[str]()
        with suppress(InputError):  # it is asked again with the others, and a note then says why it fails
            answers = answers_to(evaluator, [record for _, record in chosen]) if chosen else []
        return chosen, answers


@contextmanager
def _noting(notes: list[str], what: str) -> Iterator[None]:
    """What one run lacks does not stop the comparison."""
    try:
        yield
    except InputError as error:
        notes.append(f"{what}: {error}")


def _answer_table(
    runs: dict[str, RunFolder], data: str | None, overrides: Sequence[str], notes: list[str]
) -> list[dict[str, str]]:
    keys, answering = ["generate.temperature=0", *overrides], dict[str, RunFolder]()
    for name, run in runs.items():
        with _noting(notes, f"{name} gives no answers"):
            if load_recipe(run.config).prompt_columns and locate(run.location):
                answering[name] = run
    chosen, answered = list[tuple[str, Record]](), dict[str, list[str]]()
    for name, run in answering.items():
        load_recipe(run.config, keys)  # a wrong key is an error, as wrong `data` is
        with nullcontext() if data else _noting(notes, f"{name} gives no prompts"):
            if not chosen:
                chosen, answered[name] = _prompts_and_answers(run, data, keys)
    if not chosen:
        if data:
            raise InputError("; ".join(["--data: none of these runs answers prompts", *notes]))
        notes += ["There are no held-out prompts to answer; name some with --data."] * bool(answering)
        return []
    records, bases, trained = [record for _, record in chosen], dict[str, Any](), dict[str, list[str]]()
    known = {run.model for run in runs.values()}  # one run may be another's base
    for name, run in answering.items():
        with _noting(notes, f"Some answers of {name} are left out"):
            if not answered.get(name):
                with open_model(run.location, keys) as (recipe, _):
                    answered[name] = answers_to(evaluator_of(recipe.without_loss(), keys), records)
            trained[name] = answered[name]
            first, assets = first_model(run, keys)
            if (base := first.first_weights) and base not in known:
                bases[f"{name}, before training"] = answers_to(
                    evaluator_of(first.without_loss(), keys, assets), records
                )
                known.add(base)
    columns = {"prompt": [asked for asked, _ in chosen]} | bases | trained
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
    notes = list[str]()
    with blame("report"):
        answers = _answer_table(named, None if data is None else storage.resolve(data), overrides, notes)
    for note in notes:
        notify(note)
    return comparison.write(named, answers, notes)
