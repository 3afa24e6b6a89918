"""What Ray costs: a steady step against the local engine, and a sweep against a TorchTrainer for each trial."""

import csv
import json
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import joblib

from benchmarks.harness import Comparison, Sample, Setting

TRIALS, STEPS = 16, 60
RATES = [1e-3 * 1.25**number for number in range(TRIALS)]


def write_text(setting: Setting) -> None:
    import pydoc_data.topics

    (setting.scratch / "text.txt").write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")


def config(setting: Setting, **sections: Any) -> dict[str, Any]:
    output, data = str(setting.scratch / f"run-{time.monotonic_ns()}"), {"path": str(setting.scratch / "text.txt")}
    return {"recipe": "gpt", "output": output, "data": data, "generate": {"length": 8}, **sections}


def steady_steps(setting: Setting, engine: str, spare_cores: int) -> Iterator[Sample]:
    """The second half of a run, whose steps take a fraction of a second on CPU."""
    os.environ["OMP_NUM_THREADS"] = str(max(1, joblib.cpu_count() - spare_cores))
    import raymill

    while True:
        train = {"max_steps": STEPS, "eval_every": STEPS, "checkpoint_every": STEPS}
        values = config(setting, model={"hidden": 256, "layers": 3}, train=train)
        summary = raymill.train(values, [f"scale.engine={engine}", f"scale.device={setting.device}"])
        with open(f"{values['output']}/metrics.csv") as file:
            seconds = [float(row["seconds"]) for row in csv.DictReader(file)]
        note = f"waited for data {summary['data_wait_share']:.1%} of the whole run"
        yield Sample(seconds[-1] - seconds[STEPS // 2 - 1], STEPS // 2, summary["val_loss"], note)


def short_trial(setting: Setting) -> dict[str, Any]:
    return config(setting, model={"layers": 2}, train={"max_steps": 50}, scale={"device": setting.device})


def our_sweep(setting: Setting) -> Iterator[Sample]:
    """Without early stopping, so that both sides do the same work. Starting Ray is included."""
    import raymill

    while True:
        began = time.perf_counter()
        summary = raymill.sweep(short_trial(setting) | {"sweep": {"space": {"train.lr": RATES}, "rungs": []}})
        yield Sample(time.perf_counter() - began, TRIALS, summary["val_loss"])


def trainer_per_trial(setting: Setting) -> Iterator[Sample]:
    """As Ray's guide has it: Tune runs a function that fits a TorchTrainer, here around our loop and cache."""
    import ray.train.torch
    from ray import tune

    import raymill
    from raymill.cluster.resources import possible_nodes
    from raymill.cluster.session import connect

    def loop(values: dict[str, Any]) -> None:
        import torch

        torch.set_num_threads(1)
        raymill.train(values, ["scale.engine=local"])

    while True:
        began, base = time.perf_counter(), short_trial(setting)
        base["data"]["cache"] = f"{base['output']}/cache"
        with connect() as session:
            (node,), cuda = possible_nodes(session), setting.device == "cuda"

            def trial(
                point: dict[str, float],
                base: dict[str, Any] = base,
                folder: str = session.bookkeeping,
                cuda: bool = cuda,
            ) -> None:
                values = base | {"output": f"{base['output']}/{point['lr']}", "train": base["train"] | point}
                run = ray.train.RunConfig(name=str(point["lr"]), storage_path=folder)
                scaling = ray.train.ScalingConfig(num_workers=1, use_gpu=cuda)
                ray.train.torch.TorchTrainer(partial(loop, values), scaling_config=scaling, run_config=run).fit()

            tune.Tuner(
                tune.with_resources(trial, {"memory": 1 << 20}),
                param_space={"lr": tune.grid_search(RATES)},
                tune_config=tune.TuneConfig(
                    max_concurrent_trials=int(node.gpus if cuda else node.cpus), reuse_actors=True
                ),
                run_config=tune.RunConfig(storage_path=session.bookkeeping, verbose=0),
            ).fit()
        summaries = (setting.scratch / base["output"]).glob("*/summary.json")
        losses = [json.loads(path.read_text())["val_loss"] for path in summaries]
        yield Sample(time.perf_counter() - began, len(losses), min(losses))


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":  # the CUDA rows need no Ray
        for name, spare in (("all-cores", 0), ("one-spare", 1)):
            engines = {engine: partial(steady_steps, engine=engine, spare_cores=spare) for engine in ("ray", "local")}
            yield Comparison(f"engines-step-{name}", "steps", engines, write_text)
        yield Comparison(
            "engines-sweep", "trials", {"raymill": our_sweep, "a TorchTrainer each": trainer_per_trial}, write_text
        )
