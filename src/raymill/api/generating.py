"""`raymill generate`: a model's answers to a few inputs, to a file of records, or over a Ray Dataset."""

import base64
import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import batched, islice
from typing import Any

import pyarrow as pa

from raymill import storage
from raymill.api.loading import open_model
from raymill.api.models import evaluator_of, keys_of, wanted_device
from raymill.console import Meter, time_left
from raymill.data.fingerprints import digest, fingerprint, model_fingerprint
from raymill.engine.eval_step import EvalStep
from raymill.errors import InputError, blame, notify
from raymill.formats import tables
from raymill.sources.prompt_files import Records
from raymill.storage import Location

OUTPUT = "output"
_WINDOW = 4096  # records that are sorted by length together
_SAVE_SECONDS = 5.0


def _moved(names: Sequence[str]) -> list[str]:
    """An `output` that a record has already, as Alpaca's do, is kept under another name."""
    free = OUTPUT
    while free in names:
        free = f"original_{free}"
    return [free if name == OUTPUT else name for name in names]


def _as_json(value: Any) -> str:
    """Of a table's values that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _line(record: dict[str, Any], answer: str) -> bytes:
    whole = dict(zip(_moved(list(record)), record.values(), strict=True)) | {OUTPUT: answer}
    return json.dumps(whole, ensure_ascii=False, default=_as_json).encode(errors="backslashreplace") + b"\n"


def _prompts(evaluator: EvalStep, records: Records) -> Iterator[Any]:
    return records.map(partial(evaluator.recipe.prompt, evaluator.model))


def _saved(parts: str, window: int) -> dict[int, str]:
    folder = storage.join(parts, str(window))
    files = (storage.join(folder, name) for name in storage.list_names(folder) if name.endswith(".json"))
    return {int(number): answer for file in files for number, answer in storage.read_json(file).items()}


def _answer_all(evaluator: EvalStep, asked: Iterable[Any], total: int, parts: str) -> None:
    done, fresh, began = 0, 0, time.monotonic()
    with closing(Meter("record")) as meter:
        for window, prompts in enumerate(batched(asked, _WINDOW, strict=False)):
            left, unsaved, saved_at = dict(enumerate(prompts)), {}, time.monotonic()
            for number in (saved := _saved(parts, window)):
                del left[number]
            done += len(saved)
            for count, (number, answer) in enumerate(evaluator.recipe.answer(evaluator.model, left), 1):
                unsaved[number], done, fresh = answer, done + 1, fresh + 1
                if count == len(left) or time.monotonic() > saved_at + _SAVE_SECONDS:
                    storage.write_json(storage.join(parts, str(window), f"{number}.json"), unsaved)
                    unsaved, saved_at = {}, time.monotonic()
                meter.show(done, total, time_left(total - done, fresh / (time.monotonic() - began)))


def _answer_file(run: str, data: str, output: str, overrides: Sequence[str]) -> None:
    """Answers are kept beside `output` as they come, so that the same call goes on after a kill."""
    if storage.exists(output):
        raise InputError(f"--output: {output} exists; delete it, or name another file")
    parts = f"{output}.parts"
    with open_model(run, overrides) as (recipe, _), tempfile.TemporaryDirectory(prefix="raymill-") as scratch:
        with blame("--data"):
            records = Records(data, scratch, recipe.prompt_columns, but=parts)
        if records.left_out:
            notify(f"--data: {len(records.left_out):,} files of other kinds are left out, as {records.left_out[0]} is")
        settings = recipe.config.model_dump(mode="json", include={"generate", "data"})
        task = digest((model_fingerprint(str(recipe.start)), fingerprint(records.sources), settings))
        if storage.exists(mark := storage.join(parts, "task.json")):
            if storage.read_json(mark) != task:
                raise InputError(f"--output: {parts} holds answers by another model, data or keys; delete it first")
            notify(f"going on from the answers in {parts}")
        elif storage.exists(parts) and storage.list_names(parts):
            raise InputError(f"--output: {parts} is in the way")
        evaluator = evaluator_of(recipe.without_loss(), overrides)
        with evaluator.evaluating():
            # All are read first, so that a bad record shows now and not after hours. Only a few are kept in memory.
            prompts = _prompts(evaluator, records)
            kept, more = list(islice(prompts, _WINDOW)), sum(1 for _ in prompts)
            storage.write_json(mark, task)
            _answer_all(evaluator, _prompts(evaluator, records) if more else kept, len(kept) + more, parts)
        with storage.open_output(output) as file:
            for window, members in enumerate(batched(records, _WINDOW, strict=False)):
                answers = _saved(parts, window)
                file.writelines(_line(record, answers[at]) for at, (_, record) in enumerate(members))
    storage.delete(parts)


def generate(
    run: Location,
    inputs: Sequence[str] = (),
    overrides: Sequence[str] = (),
    *,
    output: Location | None = None,
    data: Location | None = None,
) -> list[str]:
    """What a run's model makes of each input: a prompt or a file, as its recipe's page says.

    With `data`, its records are written to `output` with their answers, and that file's location is the result.
    """
    target = None if output is None else storage.resolve(output)
    if data is not None:
        if inputs or not (target and target.lower().endswith(".jsonl")):
            raise InputError("--data needs --output FILE.jsonl, and no other inputs")
        _answer_file(storage.resolve(run), storage.resolve(data), target, overrides)
        return [target]
    if bad := [text for text in inputs if text.encode(errors="replace").decode() != text]:
        raise InputError(f"{bad[0]!a:.80} is not UTF-8 text")
    with open_model(storage.resolve(run), overrides) as (recipe, _):
        evaluator = evaluator_of(recipe.without_loss(), overrides)
        with evaluator.evaluating():
            return list(recipe.generate(evaluator.model, inputs, target))


def answers_to(evaluator: EvalStep, records: Iterable[dict[str, Any]]) -> list[str]:
    recipe, model = evaluator.recipe, evaluator.model
    with evaluator.evaluating():
        found = dict(recipe.answer(model, {at: recipe.prompt(model, record) for at, record in enumerate(records)}))
    return [found[at] for at in range(len(found))]


class _Predictor:
    def __init__(self, run: str, overrides: Sequence[str]) -> None:
        self._stack = ExitStack()  # a checkpoint is opened in a folder that must outlast this call
        recipe, _ = self._stack.enter_context(open_model(run, overrides))
        self._evaluator = evaluator_of(recipe.without_loss(), overrides)

    def __call__(self, table: pa.Table) -> pa.Table:
        records = tables.table_records(table, self._evaluator.recipe.prompt_columns)
        column = pa.array(answers_to(self._evaluator, records), pa.string())
        return table.rename_columns(_moved(table.column_names)).append_column(OUTPUT, column)


def predict(run: Location, dataset: Any, overrides: Sequence[str] = ()) -> Any:
    """A Ray Dataset of the same rows, each with the model's answer as `output`."""
    from raymill.cluster.pool import map_batches_in_pool

    location = storage.resolve(run)
    with open_model(location, overrides) as (recipe, _):  # a wrong name or key fails here, and not in an actor
        count = recipe.config.scale.workers if "scale.workers" in keys_of(overrides) else 0
    return map_batches_in_pool(dataset, _Predictor, (location, overrides), wanted_device(recipe, overrides), count)
