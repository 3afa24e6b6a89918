"""A run fits by itself: the plan for a card, what happens when a step runs out of memory, and FSDP's share."""

import gc
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

import five
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from regression import values
from support import assert_same_curve, rows
from user_callbacks import HeldBytes, SmallCard

import raymill
from raymill.api.checking import check
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.cli import main
from raymill.engine import memory
from raymill.engine.execution import Execution
from raymill.engine.planner import Planner
from raymill.models.causal.spec import ModelSpec

# 4.2 GB in bf16, in few layers so that it is traced quickly.
LARGE = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 2, "num_attention_heads": 64}
LORA = "model.lora.targets=all-linear"


def described(folder, fields):
    """A model's folder without weights."""
    source = ModelSpec.open("", "arch:llama", fields | {"num_key_value_heads": fields["num_attention_heads"]})
    source.tokenizer.save_pretrained(folder / "base")
    source.architecture.save_pretrained(folder / "base")
    tiny.write_lines(folder / "texts.jsonl", [{"text": f"{number} " + "abc " * 500} for number in range(40)])
    data = {"path": str(folder / "texts.jsonl"), "max_length": 2048}
    config = {
        "recipe": "multipack",
        "output": str(folder / "run"),
        "data": data,
        "model": {"name": str(folder / "base")},
    }
    (folder / "config.yaml").write_text(json.dumps(config | {"train": {"batch_size": 8}}))
    return str(folder / "config.yaml")


@pytest.mark.parametrize(
    "gigabytes, keys, said",
    [
        (80, [LORA], ": a micro-batch of 8; about"),
        (12, [LORA], ": a micro-batch of 3; about"),
        (4, [LORA, "model.quantize=nf4"], ": a micro-batch of 1"),
        (80, ["scale.workers=8"], "8 GPUs of 80 GB: a micro-batch of 1; about"),
        (30, ["scale.workers=8"], "FSDP; about"),
    ],
)
def test_check_plans_for_a_card_from_the_config_alone(gigabytes, keys, said, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", described(tmp_path, LARGE), "--gpu-memory", str(gigabytes), *keys])
    assert said in capsys.readouterr().out.splitlines()[-1]


def test_planning_a_chat_adapter_reads_no_weights(tmp_path):
    config = described(tmp_path, {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2})
    (tmp_path / "base/model.safetensors").write_text("not downloaded yet")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "base")
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good morning"}]
    tiny.write_lines(tmp_path / "texts.jsonl", [{"messages": turns}] * 40)
    assert "micro-batch of" in list(check(config, ["recipe=sft", LORA], 24))[-1]


@pytest.mark.parametrize(
    "gigabytes, keys, remedy", [(4, [LORA], "model.quantize=nf4"), (30, [], "train.optimizer=adamw8bit")]
)
def test_what_only_other_mathematics_would_fit_is_refused(gigabytes, keys, remedy, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", described(tmp_path, LARGE), "--gpu-memory", str(gigabytes), *keys])
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize(
    "key, more_gpus, fsdp",
    [("scale.strategy=auto", True, False), ("scale.strategy=ddp", False, True), ("train.optimizer=muon", False, False)],
)
def test_more_gpus_are_advised_only_where_they_would_share_the_model(key, more_gpus, fsdp, tmp_path):
    advice = memory.remedies(load_recipe(values(tmp_path, "run", key)).config)
    assert ("more GPUs" in advice, "strategy=fsdp" in advice) == (more_gpus, fsdp) and advice


def test_a_run_that_never_fitted_takes_the_advice_in_the_same_folder(tmp_path):
    with pytest.raises(raymill.RaymillError, match=r"out of memory: set train\.optimizer=adamw8bit"):
        raymill.train(values(tmp_path, "run", "model.fault=memory"))
    assert raymill.train(values(tmp_path, "run", "train.optimizer=adamw8bit"))["hardware"]["micro_batch_size"] == 8


def test_the_pass_shrinks_before_anything_is_recomputed_and_long_runs_compile(tmp_path):
    config = described(
        tmp_path, {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
    )

    def planner(*keys):
        return Planner(index(load_recipe(config, keys), str(tmp_path / "cache"))[0], 1)

    short = planner()
    one_row = short.trace(Execution(1)).peak
    plans = [short.plan(int(one_row * share)) for share in (20, 2, 1.1, 0.95)]
    chosen = [(plan.execution.micro_batch_size, plan.execution.gradient_checkpointing) for plan in plans]
    assert (
        chosen[0] == (8, False)
        and 1 < chosen[1][0] < 8
        and not chosen[1][1]
        and chosen[2] == (1, False)
        and chosen[3][1]
    )
    assert all(plan.peak <= one_row * share for plan, share in zip(plans, (20, 2, 1.1, 0.95), strict=True))
    assert not plans[0].execution.compile and planner("train.max_steps=100000").plan(1 << 36).execution.compile


@pytest.mark.parametrize("recipe", five.RECIPES)
def test_every_recipe_can_be_planned(recipe, tmp_path):
    plan = Planner(index(load_recipe(five.config(recipe, tmp_path)), str(tmp_path / "cache"))[0], 1).plan(1 << 34)
    assert plan.traced and plan.peak > 0


@pytest.mark.slow
def test_the_plan_is_within_a_tenth_of_a_step_on_fake_cuda_tensors():
    line = [sys.executable, "-m", "benchmarks.simulated", "Qwen3-8B LoRA, nf4"]
    printed = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    planned, traced = map(float, re.findall(r"([\d.]+) GiB", printed))
    assert planned == pytest.approx(traced, rel=0.1) and traced < 9.25


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_passes(where, tmp_path, capsys):
    raymill.train(values(tmp_path, "plain"))
    summary = raymill.train(values(tmp_path, "run"), callbacks=[SmallCard(where)])
    assert "step 7: out of memory; going on with a micro-batch of 4" in capsys.readouterr().err
    assert (summary["hardware"]["micro_batch_size"], summary["hardware"]["gradient_checkpointing"]) == (1, True)
    assert_same_curve(tmp_path / "run", tmp_path / "plain")


def test_a_failed_pass_is_freed_before_the_next_one(tmp_path):
    class Leak(raymill.Callback):
        failed = held = None

        def on_start(self, run):
            run.model.blocks[0].register_forward_hook(self.between)

        def between(self, block, inputs, output):
            if not self.failed:
                self.failed = weakref.ref(output)
                raise torch.OutOfMemoryError
            self.held = self.held or self.failed() is not None

    gc.disable()  # it would come by some time, but too late
    try:
        raymill.train(values(tmp_path, "run"), callbacks=[leak := Leak()])
    finally:
        gc.enable()
    assert leak.held is False


@pytest.mark.slow
@pytest.mark.parametrize("strategy, where", [("ddp", "backward"), ("fsdp", "forward")])
def test_one_worker_s_lack_of_memory_shrinks_the_pass_of_all(strategy, where, ray_session, tmp_path):
    raymill.train(values(tmp_path, "plain", "scale.engine=local"))
    keys = "scale.workers=2", f"scale.strategy={strategy}", "train.checkpoint_every=2", "scale.restarts=0"
    summary = raymill.train(values(tmp_path, "run", *keys), callbacks=[SmallCard(where, most_rows=2)])
    assert summary["hardware"]["micro_batch_size"] == 2
    assert_same_curve(tmp_path / "run", tmp_path / "plain")


@pytest.mark.slow
def test_under_fsdp_unequal_shares_of_a_model_that_is_not_packed_give_the_local_curve(ray_session, tmp_path):
    base, data = tiny.pretrained(tmp_path / "base", "phi", tiny.SHAPE), tiny.text_corpus(tmp_path / "pairs.jsonl")
    for name, layout in {"local": ["scale.engine=local"], "fsdp": ["scale.workers=2", "scale.strategy=fsdp"]}.items():
        config = tiny.config(data, tmp_path / name, *layout)
        raymill.train(config | {"model": {"name": str(base)}})
    assert_same_curve(tmp_path / "fsdp", tmp_path / "local")


@pytest.mark.slow
def test_in_bf16_a_rank_of_two_holds_little_more_than_half(ray_session, tmp_path):
    fields = tiny.QWEN | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
    base, data = tiny.pretrained(tmp_path / "base", fields=fields), tiny.text_corpus(tmp_path / "pairs.jsonl")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    for name, layout in {"local": ["scale.engine=local"], "fsdp": ["scale.workers=2", "scale.strategy=fsdp"]}.items():
        config = tiny.config(
            data, tmp_path / name, "train.precision=bf16", "train.max_steps=3", "train.lr=1e-5", *layout
        )
        raymill.train(config | {"model": {"name": str(base)}}, callbacks=[HeldBytes()])
    held = {name: rows(tmp_path / name)[-1]["held"] for name in ("local", "fsdp")}
    print(held)
    assert held["fsdp"] < 0.65 * held["local"]
    ours, theirs = (safetensors.torch.load_file(tmp_path / name / "model/model.safetensors") for name in held)
    assert ours.keys() == theirs.keys() and all(torch.allclose(ours[key], theirs[key], 1e-2, 1e-4) for key in ours)
    assert [row["train_loss"] for row in rows(tmp_path / "fsdp")] == pytest.approx(
        [row["train_loss"] for row in rows(tmp_path / "local")], rel=1e-2
    )
