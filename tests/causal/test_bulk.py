"""Many answers at once, and runs side by side."""

import datetime
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from architectures import FIELDS, VOCAB, new_model
from chatting import config, user
from markdown_it import MarkdownIt
from support import run_command

import raymill
from raymill import InputError
from raymill.api import generating
from raymill.config.causal import Generate
from raymill.models.causal import batching, sampling
from raymill.models.causal.model import CausalLM

SHORT = ["generate.length=6"]
HOSTILE = "</td><script>alert(1)</script> ``` <img src=x onerror=alert(2)>"


class Encoder:
    eos, backend = 7, type("Backend", (), {"get_vocab_size": lambda self: VOCAB})()


def model_and_prompts(model_type, folder):
    model, random = CausalLM(new_model(model_type, FIELDS[model_type]), folder).eval(), np.random.default_rng(0)
    model.encoder = Encoder()
    lengths = (1, 2, 5, 9, 9, 30, 100, 130)
    return model, dict(
        enumerate([3, 4, 5, *random.integers(VOCAB, size=size).tolist()][-size - 3 * (size % 2) :] for size in lengths)
    )


@pytest.mark.parametrize("model_type", [name for name in FIELDS if "3_5" not in name])
@torch.no_grad()
def test_greedy_answers_are_those_of_transformers_one_by_one(model_type, tmp_path, monkeypatch):
    (model, prompts), length = model_and_prompts(model_type, tmp_path), 70 if model_type == "llama" else 8
    monkeypatch.setattr(batching, "_MOST_ROWS", 5)  # so that prompts join while others are being answered
    found = dict(batching.complete(model, prompts, Generate(length=length, temperature=0)))
    wanted = {at: sampling.complete(model, [prompt], length)[0] for at, prompt in prompts.items()}
    assert found == {at: [token for token in answer if token != Encoder.eos] for at, answer in wanted.items()}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_on_cuda_answers_are_the_cpus(tmp_path):
    (model, prompts), settings = model_and_prompts("qwen3", tmp_path), Generate(length=70)
    wanted = dict(batching.complete(model, prompts, settings))
    assert dict(batching.complete(model.cuda(), prompts, settings)) == wanted
    with torch.autocast("cuda", torch.bfloat16):
        assert sum(answer[:1] == wanted[at][:1] for at, answer in batching.complete(model, prompts, settings)) > 5


@torch.no_grad()
def test_draws_follow_the_probabilities_and_not_the_other_prompts(tmp_path):
    model, prompts = model_and_prompts("llama", tmp_path)
    settings = Generate(length=9, top_p=1, top_k=3, temperature=2)
    assert (
        dict(batching.complete(model, prompts, settings))[3]
        == next(batching.complete(model, {3: prompts[3]}, settings))[1]
    )
    hidden = torch.randn(1, 32).expand(4000, -1)
    batching._choose(model, hidden, rows := [batching._Row(at, [at], None) for at in range(4000)], settings)
    best, ids = model.lm.lm_head(hidden[0]).topk(3)
    shares = [np.mean([row.answer == [token] for row in rows]) for token in ids.tolist()]
    assert shares == pytest.approx((best / 2).softmax(0).tolist(), abs=0.03)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    records = [{"prompt": f"{n} {HOSTILE}", "completion": "yes"} for n in range(20)]
    data, base = tiny.write_lines(folder / "<b>.jsonl", records), tiny.pretrained(folder / "base")
    keys = "data.val_fraction=0.15", "train.epochs=6", f"generate.prompt={json.dumps(HOSTILE)}"
    raymill.train(config(data, base, folder / "a", *keys, "train.lr=1e-2"))
    raymill.train(config(data, base, folder / "b", *keys, "train.max_steps=2", "model.lora.r=2"))
    return folder


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_each_record_is_written_again_in_order_with_its_answer(runs, tmp_path, capsys):
    records = [
        {"id": 1, "messages": [user("a long question " * 5)]},
        {"instruction": "b", "output": "theirs", "tags": ["é", None]},
        {"prompt": "c", "chosen": "x", "rejected": "y"},
    ]
    data, out = tiny.write_lines(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
    assert run_command(capsys, "generate", runs / "b", "--data", data, "--output", out, *SHORT)[:2] == (0, f"{out}\n")
    wanted = [raymill.generate(runs / "b", [text], SHORT)[0] for text in ("a long question " * 5, "b", "c")]
    records[1]["original_output"] = "theirs"
    assert lines(out) == [record | {"output": answer} for record, answer in zip(records, wanted, strict=True)]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
    with pytest.raises(InputError, match="exists"):
        raymill.generate(runs / "b", data=data, output=out)


def test_a_tables_other_columns_are_kept(runs, tmp_path):
    pq.write_table(
        pa.table({"day": [datetime.date(2020, 1, 2)], "prompt": ["a"], "raw": [b"\xff"]}), tmp_path / "a.parquet"
    )
    raymill.generate(runs / "a", data=tmp_path / "a.parquet", output=tmp_path / "out.jsonl")
    assert lines(tmp_path / "out.jsonl")[0] | {"output": ""} == {
        "day": "2020-01-02",
        "prompt": "a",
        "raw": "/w==",
        "output": "",
    }


def test_a_bad_record_is_named_before_any_is_answered(runs, tmp_path):
    data = tiny.write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, {"frage": "b"}])
    with pytest.raises(InputError, match=r"in\.jsonl: line 2: .*'frage'"):
        raymill.generate(runs / "a", data=data, output=tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize(
    "text, message", [(None, "does not exist"), ("prompt,n,n\na,1,2\n", "two columns are named `n`")]
)
def test_a_file_that_cannot_be_written_again_is_refused(text, message, runs, tmp_path):
    if text:
        (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        raymill.generate(runs / "a", data=tmp_path / "a.csv", output=tmp_path / "out.jsonl")


def test_a_call_that_was_killed_goes_on(runs, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()  # the output is written into it
    tiny.write_lines(data / "in.jsonl", [{"prompt": "x" * (n % 7) + str(n)} for n in range(25)])
    (data / "dataset_info.json").write_text('{"description": "no prompt"}')
    keys, answered, decode = [*SHORT, "generate.temperature=1"], [], sampling._decode
    raymill.generate(runs / "b", [], keys, data=data, output=tmp_path / "whole.jsonl")

    def counted(*arguments):
        if len(answered) == 14 and not hasattr(counted, "killed"):
            counted.killed = True
            raise KeyboardInterrupt
        answered.append(arguments)
        return decode(*arguments)

    monkeypatch.setattr(sampling, "_decode", counted)
    monkeypatch.setattr(generating, "_WINDOW", 10)
    monkeypatch.setattr(generating, "_SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        raymill.generate(runs / "b", [], keys, data=data, output=(out := data / "out.jsonl"))
    with pytest.raises(InputError, match="another model, data or keys"):
        raymill.generate(runs / "b", [], SHORT, data=data, output=out)
    raymill.generate(runs / "b", [], keys, data=data, output=out)
    assert len(answered) == 25 and out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.slow
def test_predict_answers_a_ray_dataset(runs, ray_session):
    import ray

    records = [{"id": n, "messages": [user(f"{n} please")]} for n in range(30)]
    found = raymill.predict(runs / "b", ray.data.from_items(records, override_num_blocks=3), SHORT).take_all()
    wanted = raymill.generate(runs / "b", [f"{n} please" for n in range(30)], SHORT)
    assert sorted((row["id"], row["output"]) for row in found) == list(enumerate(wanted))


def tables(page):
    found = re.findall(r"<h2>([^<]*)</h2>\s*<table(.*?)</table>", page, re.DOTALL)
    cells = lambda row: [html.unescape(cell) for cell in re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row, re.DOTALL)]  # noqa: E731
    return {title: [cells(row) for row in body.split("<tr>")[1:]] for title, body in found}


def test_runs_stand_side_by_side_with_their_base(runs, capsys):
    code, out, _ = run_command(capsys, "report", runs / "a", runs / "b", *SHORT)
    assert (code, out) == (0, f"{runs / 'a/comparison.html'}\n")
    found = tables(page := (runs / "a/comparison.html").read_text())
    assert "<script>alert" not in page and "<img src=x" not in page
    assert ["train.lr", "0.01", "0.0005"] in found["Keys that differ"] and "seed" not in str(found["Keys that differ"])
    heading, *answers = found["Answers"]
    assert heading == ["prompt", "a, before training", "a", "b"] and len(answers) == 3
    for prompt, before, first, second in answers:
        assert prompt.endswith(HOSTILE) and before != first == "yes"
        assert [second] == raymill.generate(runs / "b", [prompt], SHORT)


def test_a_run_without_prompts_or_without_a_model_leaves_the_others_answers(runs, tmp_path):
    raymill.train(config(runs / "<b>.jsonl", runs / "base", tmp_path / "all", "train.max_steps=1"))
    (tmp_path / "begun").mkdir()
    shutil.copy(runs / "a/config.yaml", tmp_path / "begun")
    (tmp_path / "begun/summary.json").write_text('{"status": "failed"}')
    page = Path(raymill.report([tmp_path / "all", tmp_path / "begun", runs / "a"], SHORT)).read_text()
    heading, *answers = tables(page)["Answers"]
    assert [name.rpartition("/")[2] for name in heading] == ["prompt", "all, before training", "all", "a"]
    assert len(answers) == 3 and "begun has no model and no checkpoint yet" in page
    with pytest.raises(InputError, match="unknown key"):
        raymill.report([runs / "a", runs / "b"], ["generate.lenght=1"])


def test_the_model_card_has_the_facts_and_no_markup_of_users(runs):
    card = (runs / "b/model/README.md").read_text()
    assert all(
        fact in card
        for fact in (f"base: {runs / 'base'}", "train_examples: 17", "val_loss: ", "max_steps: 2", "<b>.jsonl")
    )
    assert not re.search(r"<(script|img|b)\b", MarkdownIt().render(card))
