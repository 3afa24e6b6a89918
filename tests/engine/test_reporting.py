import json
import os
import re
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import by_source
import numpy as np
import pytest
import tiny
from regression import values
from support import command, rows

import raymill
from raymill.callbacks import trackers
from raymill.reporting.page import label
from raymill.run.metrics import COLUMNS

HOSTILE = "</script><img src=x onerror=alert(1)>&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.cells, self.scripts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.figures = json.JSONDecoder().raw_decode(self.scripts[-1].strip())[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.tags[-1][0] in ("td", "script"):
            (self.cells if self.tags[-1][0] == "td" else self.scripts).append(data)


def test_a_report_has_the_curves_and_shows_text_as_text(tmp_path):
    corpus, run = tiny.speech_corpus(tmp_path / "data"), tmp_path / "run"
    summary = raymill.train(tiny.config(corpus, run, f"generate.prompt={HOSTILE}"))
    assert summary["samples"][0]["reference"] in Page(run / "report.html").cells
    plot = {"x": HOSTILE, "y": "pitch", "series": {HOSTILE: [[1, 60]]}}
    (run / "summary.json").write_text(json.dumps(summary | {"samples": [{"reference": HOSTILE, "plot": plot}]}))
    assert command("report", run).stdout.strip() == str(run / "report.html")
    page = Page(run / "report.html")
    assert HOSTILE in page.cells and len(page.scripts) == 2 and "<" not in json.dumps(page.figures)
    assert not any(tag == "img" or {"src", "href"} & attributes.keys() for tag, attributes in page.tags)
    figures = {figure["layout"]["title"]["text"]: figure["data"] for figure in page.figures}
    assert {"Loss", "Learning rate", "Tokens a second", "Sample 1"} <= figures.keys()
    assert figures["Loss"][0]["y"] == pytest.approx([row["train_loss"] for row in rows(run)])


def charts(path):
    return {each["layout"]["title"]["text"]: {t["name"]: t for t in each["data"]} for each in Page(path).figures}


def test_each_sources_loss_reaches_the_log_the_display_and_the_pages(tmp_path, capsys):
    keys = "recipe=by_source:BySource", "train.patience=9", "train.best_metric=val_loss/examples"
    summary = raymill.train(values(tmp_path, "run", *keys))
    said, logged = capsys.readouterr().err, [row for row in rows(tmp_path / "run") if "val_loss" in row]
    raymill.train(values(tmp_path, "plain"))
    both = charts(Path(raymill.report([tmp_path / "run", tmp_path / "plain"])))
    for name, factor in by_source.FACTORS.items():
        wanted = pytest.approx([factor * row["val_loss"] for row in logged])
        assert [row[name] for row in logged] == wanted and name in said
        assert summary[name] == pytest.approx(factor * summary["val_loss"])
        assert charts(tmp_path / "run/report.html")["Loss"][label(name)]["y"] == wanted
        assert both[label(name)]["run"]["y"] == wanted
    assert len(logged) == 3 and summary["weights"] == "best"
    with pytest.raises(raymill.InputError, match="gives no val_loss/typo, only"):
        raymill.train(values(tmp_path, "other", keys[0], "train.best_metric=val_loss/typo"))


def test_a_long_runs_report_is_small_and_shows_its_spikes(tmp_path):
    raymill.train(values(tmp_path, "run"))
    short, steps = (tmp_path / "run/report.html").stat().st_size, np.arange(1, 60_001)
    table = np.tile(steps[:, None], len(COLUMNS)).astype(float)
    table[:, 1] = np.random.default_rng(0).normal(2, 0.1, len(steps))
    table[[12_344, 50_000], 1] = 3.5, 0.5
    np.savetxt(tmp_path / "run/metrics.csv", table, "%g", ",", header=",".join(COLUMNS), comments="")
    loss = charts(page := Path(raymill.report([tmp_path / "run"])))["Loss"]["train_loss"]
    assert {(x, y) for x, y in zip(loss["x"], loss["y"], strict=True) if abs(y - 2) > 0.5} == {
        (12_345, 3.5),
        (50_001, 0.5),
    }
    assert page.stat().st_size < short + 200_000


def test_profile_writes_a_trace(tmp_path):
    raymill.train(values(tmp_path, "run", "train.profile=true"))
    names = [event["name"] for event in json.loads((tmp_path / "run/profile.json").read_text())["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 3


def tensorboard_curves(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {name: [(event.step, event.value) for event in events.Scalars(name)] for name in events.Tags()["scalars"]}


def mlflow_curves(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("raymill").experiment_id])
    assert (found.info.status, found.data.params["train.batch_size"]) == ("FINISHED", "8")
    history = {name: client.get_metric_history(found.info.run_id, name) for name in found.data.metrics}
    return {name: [(point.step, point.value) for point in points] for name, points in history.items()}


def wandb_curves(run):
    from wandb.proto.wandb_internal_pb2 import Record

    curves, files = {}, sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    for file in files:
        content, at = file.read_bytes(), 7  # a LevelDB log, of less than one block
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : at + 7 + size]).history.item
            row, at = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}, at + 7 + size
            for name, value in row.items():
                curves.setdefault(name, []).append((row["step"], value))
    return curves


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_resumed_run_continues_its_curves(name, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    config = values(tmp_path, "run", f"log.trackers={name}", "train.schedule=constant", "recipe=by_source:BySource")
    with mock.patch.dict(os.environ, env | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}):
        for epochs in (1, 2):
            raymill.train(config, [f"train.epochs={epochs}"])
        curves = globals()[f"{name}_curves"](tmp_path / "run")
    assert sum(key.startswith("val_loss/") for key in curves) == len(by_source.NAMES)
    for key in ("train_loss", "val_loss/examples") if name == "mlflow" else ("train_loss", *by_source.FACTORS):
        logged = [(row["step"], pytest.approx(row[key])) for row in rows(tmp_path / "run") if key in row]
        assert sorted(curves[key]) == logged and logged[-1][0] == 10


def test_a_missing_extra_gives_the_command(tmp_path):
    message = re.escape("log.trackers: wandb is not installed; run: pip install 'raymill[wandb]'")
    with mock.patch.dict("sys.modules", wandb=None), pytest.raises(raymill.InputError, match=message):
        raymill.train(values(tmp_path, "run", "log.trackers=wandb"))


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, capsys):
    broken = mock.MagicMock(
        __enter__=lambda _: mock.Mock(side_effect=ConnectionError("down")), __exit__=mock.Mock(side_effect=OSError)
    )
    with mock.patch.dict(trackers._TRACKERS, tensorboard=lambda *_: broken):
        assert raymill.train(values(tmp_path, "run", "log.trackers=tensorboard"))["steps"] == 15
    assert capsys.readouterr().err.count("tensorboard has failed") == 2  # in the run, and as it closes
