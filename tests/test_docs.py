"""The manual's commands and configs work as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import zipfile
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import manual_inputs
import numpy as np
import pytest
import tiny
import torch
import transformers
from clusters import private_home
from support import RAYMILL, assert_same_curve, rows

import raymill
from raymill import recipes
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.cli import main
from raymill.cluster.session import connect
from raymill.config.loading import known_keys, read_values

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(script, folder):
    env = os.environ | {"PATH": f"{Path(RAYMILL).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    result = subprocess.run(["bash", "-e", "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_validate_and_links_lead_somewhere(page, tmp_path):
    for block in blocks(page, "yaml"):
        (file := tmp_path / "c.yaml").write_text(block)
        if ":" not in (values := read_values(file)).get("recipe", ":"):
            values.pop("sweep", None)
            assert load_recipe(values, ["data.path=given"] * (page.stem == "ray")).config.output
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("raymill ")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.stem in ("sweeps", "resuming")))
        for page in PAGES
        if commands(page) and page.stem not in ("README", "own-recipe", "own-loss")
    ],
    ids=lambda p: p.stem,
)
def test_a_pages_commands_run(page, tmp_path, monkeypatch, capsys):
    """As they are written, on small stand-ins for the files and models that they name, and cut to a few steps."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "ray_jobs", "ray_jobs")
    more, results = getattr(manual_inputs, page.stem.replace("-", "_"))(tmp_path, blocks(page, "yaml"))
    with connect() if page.stem == "sweeps" else nullcontext():
        for words in commands(page):
            keys = (
                [*more, "scale.workers=1", "scale.engine=local"] if words[0] == "demo" or "best" in words[1] else more
            )
            manual_inputs.before_each_command(tmp_path)
            with pytest.raises(SystemExit) as ended:
                main([*words, *(keys if words[0] in ("train", "demo") else ())])
            assert not ended.value.code and "finished already" not in capsys.readouterr().err, words
    assert [name for name in results if not (tmp_path / name).exists()] == []


def test_the_table_for_other_trainers_names_real_keys():
    table = (ROOT / "docs/from-axolotl-or-trl.md").read_text().partition("|---|---|---|")[2]
    ours = {key for row in table.splitlines() for key in re.findall(r"`(\w+\.[\w.]+)", "".join(row.split("|")[3:]))}
    assert len(ours) > 25 and not ours - set(known_keys(recipes.find("dpo").schema))


def test_a_loss_of_one_s_own_trains_as_in_plain_torch(tmp_path, monkeypatch):
    page = ROOT / "docs/own-loss.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("focal.py").write_text(*blocks(page, "python"))
    manual_inputs.sft(tmp_path, blocks(ROOT / "docs/sft.md", "yaml"))
    ((_, config, *keys),) = commands(page)
    keys += ["train.max_steps=1", "train.batch_size=64"]
    summary, (job, _) = raymill.train(config, keys), index(load_recipe(config, keys), "cache")
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    losses = []
    for example in map(torch.tensor, job.corpus.train.read(np.concatenate(job.plan.rows(0)), 0)):
        logits = model(torch.maximum(example, ~example)[None, :-1]).logits[0]
        losses.append(
            torch.nn.functional.cross_entropy(
                logits[example[1:] >= 0], example[1:][example[1:] >= 0].long(), reduction="none"
            )
        )
    (loss := ((1 - (-torch.cat(losses)).exp()) ** 2 * torch.cat(losses)).mean()).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    (row,) = rows("runs/focal")
    assert (row["train_loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert summary["val_accuracy"] >= 0


@pytest.mark.slow
def test_the_readmes_walk_through(tmp_path):
    (script,) = [block for block in blocks(ROOT / "README.md", "sh") if "raymill init" in block]
    (tmp_path / "data").mkdir()
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    tiny.write_lines(tmp_path / "data/chats.jsonl", [{"messages": chat}] * 20)
    tiny.pretrained(tmp_path / "Qwen/Qwen3-0.6B")  # a folder of the hub's name takes its place
    assert "⟦Hi<|im_end|>⟧" in run(script, tmp_path)
    assert (tmp_path / "runs/sft/report.html").exists()


@pytest.mark.slow
def test_the_programs_of_the_ray_page(tmp_path):
    page = ROOT / "docs/ray.md"
    (tmp_path / "config.yaml").write_text(*blocks(page, "yaml"))
    with zipfile.ZipFile(tmp_path / "stories.zip", "w") as archive:
        for number, story in enumerate(topics["compound"].split("\n\n")[:40]):
            archive.writestr(f"{number}.txt", story)
    with private_home() as env, mock.patch.dict(os.environ, env):
        for program in blocks(page, "python"):
            (tmp_path / "program.py").write_text(program)
            run("python program.py", tmp_path)
    for result in ("stories/dataset_shards/train", "fit/model", "tuned/trials", "pbt/best/model"):
        assert (tmp_path / "runs" / result).exists()
    winner = json.loads((tmp_path / "runs/pbt/summary.json").read_text())["best_trial"]
    assert_same_curve(tmp_path / "runs/pbt/best", tmp_path / "runs/pbt/trials" / winner)


@pytest.mark.slow
def test_a_recipe_from_outside_runs_on_both_engines_and_in_a_sweep(tmp_path):
    page = ROOT / "docs/own-recipe.md"
    (source,), (config,), (script,) = (blocks(page, language) for language in ("python", "yaml", "sh"))
    assert len(source.splitlines()) < 60
    (tmp_path / "fit.py").write_text(source)
    (tmp_path / "fit.yaml").write_text(config)
    points = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    tiny.write_lines(tmp_path / "points.jsonl", [{"x": [a, b], "y": a * b} for a, b in points])
    assert '"val_examples": 200' in run(script, tmp_path)
    assert_same_curve(tmp_path / "runs/fit-on-two", tmp_path / "runs/fit", tolerance=1e-3)
    assert json.loads((tmp_path / "runs/fit-sweep/summary.json").read_text())["best"]["model.hidden"] in (2, 32)
    assert "val_loss by model.hidden" in (tmp_path / "runs/fit-sweep/report.html").read_text()
