import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from support import OWN_MOUNTS, RAYMILL, command, needs_mounts, write_config

import raymill
from raymill import recipes
from raymill.api.checking import check
from raymill.api.loading import load_recipe
from raymill.api.sweep_requests import read_sweep
from raymill.config import reference
from raymill.config.loading import read_values
from raymill.config.sweep import WithSweep

ROOT = Path(__file__).parents[1]
SCHEMAS = {name: recipes.find(name).schema for name in recipes.BUILT_IN}


@pytest.mark.parametrize("recipe", SCHEMAS)
def test_a_starter_config_holds_the_defaults(recipe, tmp_path):
    (file := tmp_path / "c.yaml").write_text(text := reference.starter(recipe, SCHEMAS[recipe]))
    bare = {"recipe": recipe, "output": f"runs/{recipe}", "data": {"path": "data"}}
    bare |= {"model": {"teacher_layers": [0, -1]}} if recipe == "distill" else {}
    assert load_recipe(file).config == load_recipe(bare).config
    assert len(text.splitlines()) < 60


def test_the_starters_for_chats_show_no_key_of_speech():
    assert not [name for name in ("sft", "dpo") if "speech" in reference.starter(name, SCHEMAS[name])]


def test_the_config_reference_is_current_and_explains_every_key():
    tables = runpy.run_path(ROOT / "scripts/write_config_reference.py")["tables"]
    assert (ROOT / "docs/config.md").read_text().endswith(tables()), "run `make docs`"
    assert not [key for schema in (*SCHEMAS.values(), WithSweep) for key in reference.keys(schema) if not key.meaning]


@pytest.mark.parametrize(
    "file",
    sorted(set(ROOT.glob("ray_jobs/*.yaml")) - {ROOT / "ray_jobs/runtime_env.yaml", ROOT / "ray_jobs/rayjob.yaml"}),
    ids=lambda f: f.name,
)
def test_the_shipped_configs_are_valid(file):
    recipe = read_sweep(file, ())[0].recipe if "sweep" in read_values(file) else load_recipe(file)
    assert recipe.config.recipe in file.name


def test_check_describes_the_run_and_writes_nothing(tmp_path):
    config = tiny.config(tiny.speech_corpus(tmp_path / "data"), tmp_path / "run")
    text = "\n".join(check(config))
    assert not (tmp_path / "run").exists()
    summary = raymill.train(config)
    assert f"{summary['pack_fill']:.1%} full), 11 for validation; {summary['steps']} steps" in text
    assert f"parameters: {summary['parameters']:,}" in text
    assert re.search(r"\n<speech_start>(<speech_\d+>)+<speech_end>\n⟦[a-z ]+<\|endoftext\|>⟧\n", text)
    assert re.search(r"largest batch: a micro-batch of 4.*peak memory \d.*\n(shared prefixes: .*\n)?estimate: ", text)


def test_check_lists_every_bad_record_and_skip_bad_counts_them(tmp_path):
    file = tiny.write_lines(
        tmp_path / "data.jsonl", [{"text": None if n % 10 == 3 else f"line {n}"} for n in range(1, 31)]
    )
    config = write_config(tmp_path / "c.yaml", tiny.config(file, tmp_path / "run"))
    result = command("check", config)
    assert re.findall(r"bad: .*data.jsonl: line (\d+): `text` is null", result.stdout) == ["3", "13", "23"]
    assert (result.returncode, "3 bad records" in result.stderr) == (2, True)
    summary = raymill.train(config, ["data.skip_bad=true"])
    assert (summary["skipped_records"], summary["train_examples"] + summary["val_examples"]) == (3, 27)


def test_runs_inside_the_data_folder_are_not_data(tmp_path):
    tiny.text_corpus(tmp_path / "data.jsonl")
    first = raymill.train(tiny.config(tmp_path, tmp_path / "runs/a"))
    tiny.text_corpus(tmp_path / "runs/a/model/notes.jsonl")
    assert raymill.train(tiny.config(tmp_path, tmp_path / "runs/b"))["data_fingerprint"] == first["data_fingerprint"]


@needs_mounts
def test_the_data_folder_may_be_read_only(tmp_path):
    data = tiny.speech_corpus(tmp_path / "data")
    config = write_config(tmp_path / "c.yaml", tiny.config(data, tmp_path / "run", "train.max_steps=1"))
    script = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && ! touch "$0/file" && exec "$@"'
    result = subprocess.run([*OWN_MOUNTS, "sh", "-c", script, data, RAYMILL, "train", config], capture_output=True)
    assert result.stdout.startswith(b"finished after 1 steps"), result.stderr


def test_a_command_that_has_imported_torch_ends_with_its_own_last_line(tmp_path):
    result = command("train", write_config(tmp_path / "c.yaml", tiny.config(tmp_path / "nothing", tmp_path / "run")))
    assert result.returncode == 2 and re.fullmatch(r"raymill: data\.path: .*\n", result.stderr)


def test_the_processes_that_index_and_read_import_no_torch(tmp_path):
    script = """
import importlib, pkgutil, sys
import raymill.cluster.stream, raymill.cluster.mailbox, raymill.cluster.shards, raymill.prepare.seq2seq, raymill.sources
for module in pkgutil.walk_packages(raymill.sources.__path__, "raymill.sources."):
    importlib.import_module(module.name)
from raymill.sources.chats import load_labeller
assert "Hi" in load_labeller(sys.argv[1], None).template.render([{"role": "user", "content": "Hi"}], True)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tiny.pretrained(tmp_path)], check=True)
