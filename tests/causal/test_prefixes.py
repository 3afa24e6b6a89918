"""Tokens that examples share are computed once, and the loss and the gradients are those of each example alone."""

import copy

import cuda_on_cpu
import numpy as np
import peft
import pytest
import real_templates
import tiny
import torch
from architectures import FIELDS, VOCAB, assert_equals_each_alone, loss_alone, new_model
from chatting import assistant, config, indexed, user
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_curve, run_command, write_config

import raymill
from raymill.data import prefixes
from raymill.data.plan import Plan
from raymill.engine.recipe import Batch
from raymill.models.causal.model import CausalLM
from raymill.ops.segments import static_bounds
from raymill.recipes.causal import CausalRecipe
from raymill.sources import tokens


def tree(seed, count, longest=14):
    """Each example branches off an earlier one anywhere, or repeats it. Any token may be a label."""
    random, paths = np.random.default_rng(seed), [np.zeros(0, np.int64)]
    for _ in range(count):
        stem = paths[random.integers(len(paths))]
        stem = stem[: random.integers(len(stem) // 2, len(stem) + 1)]
        paths.append(np.append(stem, random.integers(VOCAB, size=random.integers(2 * (len(stem) < 2), longest))))
    labelled = [np.append(random.random(len(path) - 1) < 0.6, True) for path in paths[1:]]
    return [np.where(marks, path, ~path).astype(np.int32) for marks, path in zip(labelled, paths[1:], strict=True)]


@pytest.fixture(scope="module", params=["whole", "adapter"])
def lm(request):
    model = new_model("qwen3", tiny.QWEN)
    if request.param == "adapter":
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False), model)
    return model


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 12), passes=st.integers(1, 3))
def test_any_tree_of_prefixes_gives_each_examples_own_loss_and_gradients(lm, tmp_path_factory, seed, count, passes):
    examples, model = tree(seed, count), CausalLM(copy.deepcopy(lm), tmp_path_factory.getbasetemp())
    model.training = True
    plain = [tokens.collate(examples[at::passes]) for at in range(min(passes, count))]
    shared = prefixes.regrouped(plain) or [prefixes.merged(arrays) for arrays in plain]
    assert max(len(each["input_ids"]) for each in shared) <= max(len(each["input_ids"]) for each in plain)
    ours = sum(model(Batch(arrays, torch.device("cpu")))["loss"] for arrays in shared)
    wanted = sum(loss_alone(lm, example) for example in examples)
    assert ours.item() == pytest.approx(wanted.item(), rel=1e-5)
    found, right = (
        torch.cat(
            [grad.flatten() for grad in torch.autograd.grad(loss, [w for w in of.parameters() if w.requires_grad])]
        )
        for loss, of in ((ours, model), (wanted, lm))
    )
    assert (found - right).norm() < 1e-5 * right.norm()


@pytest.mark.parametrize("model_type", [name for name in FIELDS if "3_5" not in name])
def test_in_each_packed_architecture(model_type, tmp_path):
    lm = new_model(model_type, FIELDS[model_type])
    assert_equals_each_alone(lm, tree(1, 6), tmp_path, lay_out=lambda arrays: prefixes.regrouped([arrays])[0])


@pytest.mark.parametrize("layout", [None, "key_bounds"])
@pytest.mark.parametrize("model_type", ["qwen3", "mistral"])
def test_with_flash_attention(model_type, layout, tmp_path, monkeypatch):
    with cuda_on_cpu.flash_attention(monkeypatch):
        lm = new_model(model_type, FIELDS[model_type])
        assert_equals_each_alone(lm, sorted(tree(1, 9), key=bytes), tmp_path, layout=layout, lay_out=prefixes.merged)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("layout", [None, "key_bounds"])
@pytest.mark.parametrize("model_type", ["qwen3", "mistral"])
def test_on_cuda_with_shared_prefixes(model_type, layout, tmp_path):
    lm, examples = new_model(model_type, FIELDS[model_type]), sorted(tree(1, 9, 60), key=bytes)
    assert_equals_each_alone(lm, examples, tmp_path, "cuda", torch.bfloat16, 0.1, layout, prefixes.merged)


def test_the_fillers_of_a_large_batch_of_short_examples_are_within_the_longest():
    layout = static_bounds(np.full(1025, 32))[1]
    assert 128 < np.diff(layout["bounds"]).max() <= len(layout["longest"])


@pytest.mark.parametrize(
    "model_type, fields, in_training, in_evaluation",
    [
        ("qwen3", {}, True, True),
        ("qwen3", {"attention_dropout": 0.1}, False, True),
        ("gpt2", {}, False, True),
        ("qwen3_5_text", {}, False, False),
    ],
)
def test_where_it_would_not_be_exact_nothing_is_shared(model_type, fields, in_training, in_evaluation, tmp_path):
    model = CausalLM(new_model(model_type, FIELDS[model_type] | fields), tmp_path)
    assert (model.shares_prefixes(True), model.shares_prefixes(False)) == (in_training, in_evaluation)


def test_data_with_little_to_share_keeps_its_layout():
    random = np.random.default_rng(0)
    examples = [np.append([1] * 5, random.integers(2, 9999, size=80)).astype(np.int32) for _ in range(8)]
    assert prefixes.regrouped([tokens.collate(examples)]) is None


def test_a_run_shares_its_system_prompts_and_keeps_its_curve(tmp_path, capsys, monkeypatch):
    rules = [{"role": "system", "content": f"{name} says: " + "be brief and kind. " * 6} for name in ("Red", "Blue")]
    chats = [{"messages": [rules[n % 2], user(f"{n} and one?"), assistant(f"{n + 1}")]} for n in range(48)]
    keys = "train.epochs=1", "train.batch_size=12", "train.micro_batch_size=5", "data.val_fraction=0.2", "train.lr=1e-3"
    data, base = tiny.write_lines(tmp_path / "chats.jsonl", chats), tiny.pretrained(tmp_path / "base")
    file = write_config(tmp_path / "c.yaml", config(data, base, tmp_path / "run", *keys))
    assert "shared prefixes: 6" in run_command(capsys, "check", file)[1]
    assert 0.6 < raymill.train(file)["shared_tokens"] < 0.8
    monkeypatch.setattr(CausalRecipe, "share_prefixes", lambda *_: None)
    assert raymill.train(file, [f"output={tmp_path / 'plain'}"])["shared_tokens"] == 0
    assert_same_curve(tmp_path / "run", tmp_path / "plain")


def test_the_examples_of_one_chat_come_in_one_row(tmp_path):
    turns = [[user(f"chat {n}"), *[assistant("a", reasoning_content="hm"), user("b")] * 3][:-1] for n in range(200)]
    data = tiny.write_lines(tmp_path / "chats.jsonl", [{"messages": messages} for messages in turns])
    job, _ = indexed(data, real_templates.model(tmp_path / "base", "qwen3"), tmp_path, "train.batch_size=1")
    rows = [row for step in range(job.plan.steps_per_epoch) for row in job.plan.rows(step)]
    assert sorted(np.concatenate(rows)) == list(range(600))
    assert all(set(np.unique(row // 3, return_counts=True)[1]) == {3} for row in rows)


@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=200), st.integers(1, 60))
def test_a_plan_with_groups_has_each_example_once_in_packs_that_fit(examples, capacity):
    lengths, begins = map(np.array, zip(*examples, strict=True))
    plan = Plan(lengths, 3, 0, capacity, groups=np.cumsum(begins))
    rows = [row for step in range(plan.steps_per_epoch) for row in plan.rows(step)]
    assert sorted(np.concatenate(rows)) == list(range(len(lengths)))
    assert all(len(row) == 1 or lengths[row].sum() <= capacity for row in rows)
