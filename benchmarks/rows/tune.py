"""raymill as a Ray library: what its reports cost, and its sweep against a plain Tuner with transformers' Trainer."""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import raymill
from benchmarks.harness import Comparison, Sample, Setting

STEPS, BATCH, WINDOW, VAL_WINDOWS = 200, 24, 64, 512
RUNGS = [STEPS // 8, STEPS // 4, STEPS // 2, STEPS]
RATES = random.Random(0).sample([1e-4 * 1000 ** (number / 15) for number in range(16)], 16)


def write_split(setting: Setting) -> None:
    text, cut = (setting.data / "text/tinyshakespeare.txt").read_bytes(), VAL_WINDOWS * WINDOW
    (setting.scratch / "train.txt").write_bytes(text[:-cut])
    (setting.scratch / "val.txt").write_bytes(text[-cut:])


def config(setting: Setting, **train: Any) -> dict[str, Any]:
    """Two of gpt's default layers, on bytes."""
    data = {"path": setting.scratch / "train.txt", "val_path": setting.scratch / "val.txt", "merges": 0}
    output = setting.scratch / f"run-{time.monotonic_ns()}"
    return {
        "recipe": "gpt",
        "output": output,
        "data": data,
        "model": {"layers": 2},
        "train": train,
        "generate": {"length": 1},
    }


def our_sweep(setting: Setting, optimizer: str) -> Iterator[Sample]:
    while True:
        began, values = time.time(), config(setting, max_steps=STEPS, optimizer=optimizer)
        summary = raymill.sweep(values | {"sweep": {"space": {"train.lr": RATES}, "search": "grid"}})
        trials = [
            (file.stat().st_mtime, json.loads(file.read_text()))
            for file in values["output"].glob("trials/*/summary.json")
        ]
        ends = [(at - began, trial["steps"], trial["val_loss"]) for at, trial in trials]
        yield Sample(
            time.time() - began, len(RATES), summary["val_loss"] if optimizer == "adamw" else None, records(ends)
        )


def records(ends: list[tuple[float, int, float]]) -> str:
    """Each finished trial that was the best so far, from every trial's time, steps and loss at its end."""
    best, shown = float("inf"), []
    for seconds, steps, loss in sorted(ends):
        if steps == STEPS and loss < best:
            best, shown = loss, [*shown, f"{loss:.3f} at {seconds:.0f} s"]
    return f"{sum(steps for _, steps, _ in ends):,} steps; {', '.join(shown)}"


def trainer_trial(point: dict[str, float], folder: Path) -> None:
    """The same model, windows, optimizer, schedule and evaluations."""
    import torch
    import transformers
    from ray import tune

    def windows(name: str) -> list[dict[str, Any]]:
        tokens = torch.frombuffer(bytearray((folder / name).read_bytes()), dtype=torch.uint8).long()
        return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, WINDOW, WINDOW)]

    class ToTune(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_evaluate = state.global_step in RUNGS

        def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
            tune.report({"step": state.global_step, "val_loss": metrics["eval_loss"], "at": time.time()})

    torch.manual_seed(0)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 12, "vocab_size": 257}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": True, "use_cache": False}
    arguments = transformers.TrainingArguments(
        ".",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=point["lr"],
        weight_decay=0.1,
        adam_beta2=0.99,
        prediction_loss_only=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape, **heads))
    data = {"train_dataset": windows("train.txt"), "eval_dataset": windows("val.txt")}
    transformers.Trainer(model, arguments, callbacks=[ToTune()], **data).train()


def plain_tuner(setting: Setting) -> Iterator[Sample]:
    from ray import tune

    from raymill.cluster.session import connect

    while True:
        began = time.time()
        with connect() as session:
            asha = tune.schedulers.ASHAScheduler("step", max_t=STEPS, grace_period=RUNGS[0], reduction_factor=2)
            results = tune.Tuner(
                partial(trainer_trial, folder=setting.scratch),
                param_space={"lr": tune.grid_search(RATES)},
                tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=asha, reuse_actors=True),
                run_config=tune.RunConfig(storage_path=session.bookkeeping, verbose=0),
            ).fit()
        ends = [(last["at"] - began, last["step"], last["val_loss"]) for last in (result.metrics for result in results)]
        yield Sample(time.time() - began, len(RATES), results.get_best_result().metrics["val_loss"], records(ends))


class ReportClock(raymill.Callback):
    """The training thread's time in the callback that reports, and the CPU time of the threads that send and stage."""

    def __init__(self, file: str) -> None:
        self.file = file

    def on_start(self, run: Any) -> None:
        reports, spent, began = run.job.callbacks[-1], {"hooks": 0.0, "threads": 0.0}, time.perf_counter()

        def timed(owner: Any, name: str, clock: Any, account: str) -> None:
            inner = getattr(owner, name)

            def wrapper(*arguments: Any, **options: Any) -> Any:
                start, result = clock(), inner(*arguments, **options)
                spent[account] += clock() - start
                if name == "on_end":
                    Path(self.file).write_text(json.dumps(spent | {"run": time.perf_counter() - began}))
                return result

            setattr(owner, name, wrapper)

        import ray.train

        for name in ("on_step", "on_report", "on_end"):
            timed(reports, name, time.perf_counter, "hooks")
        timed(reports, "_stage", time.thread_time, "threads")
        timed(ray.train, "report", time.thread_time, "threads")


def reporting(setting: Setting, reports: bool) -> Iterator[Sample]:
    """Whole runs on the embedded Ray, where `raymill.train` reports nothing."""
    os.environ["OMP_NUM_THREADS"] = "1"
    while True:
        began, values = time.perf_counter(), config(setting, max_steps=1000, eval_every=100, checkpoint_every=250)
        if not reports:
            loss, note = raymill.train(values, ["scale.engine=ray"])["val_loss"], ""
        else:
            with tempfile.NamedTemporaryFile() as file:
                loss = raymill.torch_trainer(values, callbacks=[ReportClock(file.name)]).fit().metrics["val_loss"]
                spent = json.load(file)
            note = f"of {spent['run']:.0f} s, {spent['hooks']:.2f} s in hooks, {spent['threads']:.2f} s in threads"
        yield Sample(time.perf_counter() - began, 1000, loss, note)


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        sides = {"torch_trainer": partial(reporting, reports=True), "no reports": partial(reporting, reports=False)}
        yield Comparison("tune-reports", "steps", sides, write_split, needs_data=True)
        sides = {f"raymill, {name}": partial(our_sweep, optimizer=name) for name in ("adamw", "muon")}
        yield Comparison("tune-sweep", "trials", sides | {"Tuner and Trainer": plain_tuner}, write_split, True, 0.1)
