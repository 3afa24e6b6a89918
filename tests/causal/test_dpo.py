"""Preferences: their shapes, the loss against TRL's, and runs."""

import json
from pathlib import Path

import cuda_on_cpu
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers
from chatting import assistant, config, indexed, shown, user
from support import assert_same_curve, assert_same_weights, rows, run_command, write_config
from user_callbacks import Interrupt

import raymill
from raymill import InputError
from raymill.demos import sft as demo
from raymill.engine import reference
from raymill.engine.distributed import World
from raymill.engine.train_step import TrainStep
from raymill.run import snapshots
from raymill.run.folder import RunFolder

DPO = "recipe=dpo", "train.batch_size=6", "train.lr=2e-3"
PAIRS = [
    {"prompt": [user(f"Say {a} " + "now " * n)], "chosen": [assistant(f"{a}!".upper())], "rejected": [assistant(a * n)]}
    for a in demo.WORDS
    for n in (1, 2, 5)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.pretrained(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def values(base, tmp_path_factory):
    """Of a finished run, which starts from an adapter that sft has trained."""
    folder = tmp_path_factory.mktemp("dpo")
    data, keys = tiny.write_lines(folder / "pairs.jsonl", PAIRS), ["model.lora.r=4", "train.epochs=1"]
    raymill.train(config(data, base, folder / "sft", "data.completion_column=chosen", *keys))
    keys = *DPO, "train.epochs=2", "data.val_fraction=0.2", f"model.init_from={folder / 'sft'}"
    raymill.train(found := config(data, base, folder / "run", *keys))
    return found


SYSTEM, ASKED, GOOD, BAD = {"role": "system", "content": "S"}, user("Q\n\nI"), assistant("good"), assistant("bad")
HISTORY = [SYSTEM, user("H"), assistant("A"), ASKED]
SHAREGPT = [{"from": who, "value": text} for who, text in (("human", "H"), ("gpt", "A"), ("human", "Q\n\nI"))]
ANSWERS = {"chosen": "good", "rejected": "bad"}
WHOLE = {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
        WHOLE,
        WHOLE | {"prompt": "H", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        WHOLE | {"prompt": "Q\n\nI"},
        {name: json.dumps(messages) for name, messages in WHOLE.items()},
        {"system": "S"} | {k: json.dumps([*SHAREGPT, {"from": "gpt", "value": v}]) for k, v in ANSWERS.items()},
        ANSWERS | {"system": "S", "instruction": "Q", "input": "I", "history": [["H", "A"]]},
        {"system": "S", "conversations": SHAREGPT} | {k: {"from": "gpt", "value": v} for k, v in ANSWERS.items()},
        {"input": {"messages": HISTORY, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_each_shape_gives_the_same_pair(record, base, tmp_path):
    prompt = (
        "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in HISTORY) + "<|im_start|>assistant\n"
    )
    wanted = f"chosen: {prompt}⟦good<|im_end|>⟧\nrejected: {prompt}⟦bad<|im_end|>⟧"
    assert shown(tiny.write_lines(tmp_path / "a.jsonl", [record]), base, tmp_path, *DPO) == [wanted]


@pytest.mark.parametrize(
    "record, keys",
    [
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " black"}, ["data.chat=false"]),
        (
            {"question": "The sky is", "chosen": " blue", "rejected": " black"},
            ["data.chat=false", "data.prompt_column=question"],
        ),
        ({"chosen": "The sky is blue", "rejected": "The sky is black", "source": "sky-v2"}, []),
    ],
)
def test_plain_text(record, keys, base, tmp_path):
    wanted = "chosen: The sky is⟦ blue<|endoftext|>⟧\nrejected: The sky is⟦ black<|endoftext|>⟧"
    assert shown(tiny.write_lines(tmp_path / "a.jsonl", [record]), base, tmp_path, *DPO, *keys) == [wanted]


@pytest.mark.parametrize(
    "record, wanted",
    [
        ({"chosen": "问？\n是", "rejected": "问？\n否"}, "问？⟦\n是"),
        ({"messages": [ASKED], "chosen": '[{"a": 1}]', "rejected": "[]"}, '⟦[{"a": 1}]'),
        ({"messages": [user("first")], "chosen": [GOOD, ASKED, GOOD], "rejected": [GOOD, ASKED, BAD]}, "first"),
    ],
)
def test_an_answer_is_told_from_a_whole_chat_or_text(record, wanted, base, tmp_path):
    assert wanted in shown(tiny.write_lines(tmp_path / "a.jsonl", [record]), base, tmp_path, *DPO)[0]


def test_a_spreadsheet_is_read_beside_other_files_and_unread_keys_are_named(base, tmp_path):
    (data := tmp_path / "data").mkdir()
    tiny.write_lines(data / "a.jsonl", [{"system": "S", "prompt": "Q", "context": "C"} | ANSWERS])
    (data / "b.csv").write_text("System,Prompt,Chosen,Rejected\nS,Q,good,bad\n")
    first, second = shown(data, base, tmp_path, *DPO)
    assert first == second and any(
        n.endswith("not read: `context`") for n in indexed(data, base, tmp_path, *DPO)[1].notices
    )


def test_a_tables_question_is_not_lost_behind_answers_that_begin_alike(base, tmp_path):
    record = {"question": "Which city?", "chosen": "It is Hull", "rejected": "It is York"}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"data\.prompt_column"):
        indexed(tmp_path / "a.parquet", base, tmp_path, *DPO)


def test_an_empty_answer_is_one_and_equal_answers_are_counted(base, tmp_path):
    records = [{"prompt": "Q", "chosen": "a", "rejected": other} for other in ("", "a")]
    job, indexer = indexed(tiny.write_lines(tmp_path / "a.jsonl", records), base, tmp_path, *DPO)
    assert len(job.corpus.train) == 1 and any("the same answer twice" in notice for notice in indexer.notices)


@pytest.mark.parametrize(
    "record, message",
    [
        ({"prompt": "Q", "chosen": "a"}, "has no `chosen` with `rejected`"),
        ({"question": "Q"} | ANSWERS, "data.prompt_column"),
        ({"question": "Which city?", "chosen": "It is Hull", "rejected": "It is York"}, "data.prompt_column"),
        ({"prompt": "", "chosen": "It is Hull", "rejected": "It is York"}, "`prompt` is empty"),
        ({"prompt": "Q", "chosen": "a", "rejected": None}, "`rejected` is null"),
        ({"messages": [ASKED, GOOD]} | ANSWERS, "`messages` ends with an assistant's turn"),
        ({"chosen": [user("one"), GOOD], "rejected": [user("two"), BAD]}, "differ in message 1"),
        ({"prompt": "Q", "chosen": "a", "rejected": "b" * 600}, "`rejected`: has 6.. tokens"),
    ],
)
def test_a_bad_pair_is_named(record, message, base, tmp_path):
    with pytest.raises(InputError, match=f"a.jsonl: line 2: .*{message}"):
        indexed(tiny.write_lines(tmp_path / "a.jsonl", [PAIRS[0], record]), base, tmp_path, *DPO)


@pytest.mark.parametrize("model_type, fields", [("qwen3", tiny.QWEN), ("phi", tiny.SHAPE)])
def test_the_loss_and_the_gradients_are_trls(model_type, fields, tmp_path):
    import datasets
    import trl

    base = tiny.pretrained(tmp_path / "base", model_type, fields)
    pairs = [{"prompt": f"Say {a} twice:", "chosen": f" {a} {a}", "rejected": f" {a}?"} for a in demo.WORDS[:6]]
    job, _ = indexed(
        tiny.write_lines(tmp_path / "a.jsonl", pairs), base, tmp_path, *DPO, "data.chat=false", "train.beta=0.3"
    )
    ours = TrainStep(job.recipe, tmp_path / job.corpus.assets, World(torch.device("cpu")))
    examples = reference.with_reference(ours, job.corpus.train)
    load = transformers.AutoModelForCausalLM.from_pretrained
    options = trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    theirs = trl.DPOTrainer(
        load(base), load(base), options, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )
    with torch.no_grad():  # away from the reference, where all pairs would weigh alike
        for weight, other in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
            other.copy_(weight.add_(torch.randn_like(weight), alpha=0.05))
    wanted = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    wanted.backward()
    passes = [examples.collate(examples.read(np.arange(6), 0))]
    sums = ours.forward((job.recipe.share_prefixes(ours.model, passes, True) or passes)[0])
    (loss := sums["loss"] / sums["count"]).backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5) and abs(loss.item() - np.log(2)) > 0.01
    found, right = (torch.cat([w.grad.flatten() for w in model.parameters()]) for model in (ours.model, theirs.model))
    assert (found - right).norm() < 1e-4 * right.norm()


def test_a_run_starts_at_its_reference_and_learns_the_preference(values):
    run = values["output"]
    summary = json.loads(Path(run, "summary.json").read_text())
    assert rows(run)[0]["train_loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert summary["val_reward_accuracy"] == 1 and summary["val_reward_margin"] > 0.2 and summary["shared_tokens"] > 0.3
    assert raymill.evaluate(run) == pytest.approx({k: v for k, v in summary.items() if k.startswith("val_")}, rel=1e-4)


def test_the_last_checkpoint_for_ray_has_the_reference_and_exports_as_the_run_does(values, tmp_path):
    snapshots.write(RunFolder(run := str(values["output"])), copy := str(tmp_path / "copy"))
    assert raymill.evaluate(copy) == raymill.evaluate(run)
    ours, its = (Path(raymill.export(each, tmp_path / name)) for name, each in {"a": copy, "b": run}.items())
    assert {file.name for file in ours.iterdir()} == {file.name for file in its.iterdir()}


def test_small_updates_to_a_16_bit_base_reach_the_saved_model(tmp_path):
    base = tiny.pretrained(tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    data = tiny.write_lines(tmp_path / "pairs.jsonl", PAIRS)
    raymill.train(config(data, base, tmp_path / "run", "recipe=dpo"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = (load(folder).model.norm.weight for folder in (base, tmp_path / "run/model"))
    assert (before != after).all()


@pytest.mark.parametrize("cached", [True, False])
def test_a_resumed_run_has_the_first_models_reference(cached, values, tmp_path, monkeypatch):
    keys = [f"output={tmp_path}", "train.checkpoint_every=3"]
    with pytest.raises(KeyboardInterrupt):
        raymill.train(values, keys, callbacks=[Interrupt()])
    if cached:
        monkeypatch.delattr(reference, "_computed")
    for file in [] if cached else tmp_path.rglob("reference-*"):
        file.unlink()
    raymill.train(values, keys)
    assert_same_curve(tmp_path, values["output"], tolerance=0)
    assert_same_weights(tmp_path, values["output"])


@pytest.mark.slow
def test_a_short_run_and_compiled_blocks_give_the_same_steps(values, tmp_path, monkeypatch):
    monkeypatch.setattr("raymill.engine.compiling.BACKEND", "eager")
    keys = ["train.max_steps=3", "train.schedule=constant", "train.warmup=0"]
    raymill.train(values, [f"output={tmp_path / 'plain'}", *keys])
    with cuda_on_cpu.flash_attention(monkeypatch):
        assert raymill.train(values, [f"output={tmp_path / 'run'}", *keys, "train.compile=true"])["hardware"][
            "compiled"
        ]
    assert_same_curve(tmp_path / "run", tmp_path / "plain")


def test_the_comparison_with_sft_has_held_out_prompts_and_no_unused_model_name(values):
    page = Path(raymill.report([values["output"], values["model"]["init_from"]], ["generate.length=2"])).read_text()
    assert "losses may measure different things" in page and ">Say " in page and "run, before training" not in page
    assert '>model.name</td><td dir="auto"></td>' in page


def test_check_shows_a_pair(values, tmp_path, capsys):
    code, out, _ = run_command(capsys, "check", write_config(tmp_path / "c.yaml", values))
    assert (
        code == 0 and "preferences, as chats" in out and "\nrejected: <|im_start|>user" in out and "loss 0.6931" in out
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_workers_give_the_same_curve(strategy, values, ray_session, tmp_path):
    keys = "scale.workers=2", f"scale.strategy={strategy}", "train.micro_batch_size=2"
    raymill.train(values, [f"output={tmp_path}", *keys])
    assert_same_curve(tmp_path, values["output"], tolerance=1e-3)
