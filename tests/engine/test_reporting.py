import json
import os
import re
from html.parser import HTMLParser
from unittest import mock

import pytest
import tiny
from regression import values
from support import command, rows

import raymill
from raymill.callbacks import trackers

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


def test_profile_writes_a_trace(tmp_path):
    raymill.train(values(tmp_path, "run", "train.profile=true"))
    names = [event["name"] for event in json.loads((tmp_path / "run/profile.json").read_text())["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 3


def tensorboard_curves(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        [
            (event.step, event.value)
            for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train_loss")
        ]
    ]


def mlflow_curves(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    found = client.search_runs([client.get_experiment_by_name("raymill").experiment_id])
    assert [(one.info.status, one.data.params["train.batch_size"]) for one in found] == [("FINISHED", "8")]
    return [[(point.step, point.value) for point in client.get_metric_history(found[0].info.run_id, "train_loss")]]


def wandb_curves(run):
    from wandb.proto.wandb_internal_pb2 import Record

    curves = {}
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        content, at = file.read_bytes(), 7  # a LevelDB log, of less than one block
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : at + 7 + size]).history.item
            row, at = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}, at + 7 + size
            if "train_loss" in row:
                curves.setdefault(file.name, []).append((row["step"], row["train_loss"]))
    return list(curves.values())


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_resumed_run_continues_its_curve(name, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    config = values(tmp_path, "run", f"log.trackers={name}", "train.schedule=constant")
    with mock.patch.dict(os.environ, env | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}):
        for epochs in (1, 2):
            raymill.train(config, [f"train.epochs={epochs}"])
        (curve,) = globals()[f"{name}_curves"](tmp_path / "run")
    assert [step for step, _ in sorted(curve)] == list(range(1, 11))
    assert [loss for _, loss in sorted(curve)] == pytest.approx([row["train_loss"] for row in rows(tmp_path / "run")])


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
