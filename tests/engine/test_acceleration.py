"""Compiled blocks and CUDA graphs give the plain curve, and a step never waits for the device."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import cuda_on_cpu
import five
import pytest
import tiny
import torch
from functorch.compile import make_boxed_func
from support import assert_same_curve, rows
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.compilers import nop
from torch.nn.attention import SDPBackend, sdpa_kernel

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.data.loading import Loader, ahead
from raymill.engine import compiling, cuda_graphs, self_check
from raymill.engine.distributed import World
from raymill.engine.train_step import TrainStep
from raymill.objectives.next_token import Logits, cross_entropy
from raymill.ops import attention

CASES = [*five.RECIPES, "multipack with flash", "lora with flash"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives a recipe's config, whose `output` holds the run in fp32 on CPU with nothing switched on."""
    made = {}

    def run(recipe):
        if recipe not in made:
            made[recipe] = five.config(recipe, tmp_path_factory.mktemp(recipe))
            raymill.train(made[recipe], ["train.cuda_graphs=false", "train.compile=false"])
        return made[recipe]

    return run


@pytest.fixture
def config(request, plain, monkeypatch):
    recipe, _, flash = request.param.partition(" with ")
    values = plain(recipe)
    with cuda_on_cpu.flash_attention(monkeypatch) if flash else nullcontext():
        yield values


@pytest.fixture
def recordings(monkeypatch):
    made, start = [], TrainStep.__init__

    def remember(trainer, *arguments):
        start(trainer, *arguments)
        monkeypatch.setattr(cuda_on_cpu.Recorder, "state", trainer.state)

    class Counting(cuda_on_cpu.Recorder):
        def record(self, call):
            made.append(call)
            return super().record(call)

    monkeypatch.setattr(TrainStep, "__init__", remember)
    monkeypatch.setattr(cuda_graphs, "Recorder", Counting)
    return made


@pytest.fixture
def traced(monkeypatch):
    """The graphs are made and differentiated as for CUDA, and no kernel is built."""
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    counters.clear()


@pytest.mark.parametrize("config", CASES, indirect=True)
def test_replayed_steps_give_the_plain_curve(config, recordings, tmp_path):
    assert raymill.train(config, [f"output={tmp_path}"])["hardware"]["cuda_graphs"]
    assert 1 <= len(recordings) <= 4
    assert_same_curve(tmp_path, config["output"])


@pytest.mark.parametrize(
    "config, kinds_of_block",
    # A causal model's last block can keep to the labelled rows, seq2seq has two stacks, and cross-entropy is one more.
    [("multipack with flash", 3), ("distill", 1), ("lora", 3), ("seq2seq", 3), ("gpt", 3)],
    indirect=["config"],
)
def test_blocks_compile_whole_and_once(config, kinds_of_block, traced, tmp_path):
    assert raymill.train(config, [f"output={tmp_path}", "train.compile=true"])["hardware"]["compiled"]
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == kinds_of_block
    assert_same_curve(tmp_path, config["output"])


def test_compiled_blocks_are_recomputed_and_take_micro_batches(plain, traced, tmp_path):
    overrides = "train.compile=true", "train.gradient_checkpointing=true", "train.micro_batch_size=7"
    config = plain("gpt")
    raymill.train(config, [f"output={tmp_path}", *overrides])
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (3, {})
    assert_same_curve(tmp_path, config["output"])


@pytest.mark.slow
def test_the_real_compiler_makes_one_graph_a_kind_of_block_for_50_skewed_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    data = tiny.text_corpus(tmp_path / "pairs.jsonl", 600)
    keys = "data.max_length=160", "train.max_steps=50", "train.batch_size=3", "train.eval_every=100", "train.lr=3e-4"
    raymill.train(tiny.config(data, tmp_path / "plain", *keys))
    counters.clear()
    assert raymill.train(tiny.config(data, tmp_path / "run", *keys, "train.compile=true"))["hardware"]["compiled"]
    assert counters["inductor"] and (counters["stats"]["unique_graphs"], counters["graph_break"]) == (3, {})
    assert len({row["tokens"] - before["tokens"] for before, row in pairwise(rows(tmp_path / "run"))}) > 5
    assert_same_curve(tmp_path / "run", tmp_path / "plain")


def assert_falls_back(config, run, capsys, path, message, *keys):
    summary = raymill.train(config, [f"output={run}", *keys])
    assert re.search(message, capsys.readouterr().err)
    assert not (json.loads((run / "execution.json").read_text())[path] or summary["hardware"].get(path))
    assert_same_curve(run, config["output"])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_capture_that_fails_loses_no_step(error, plain, recordings, monkeypatch, tmp_path, capsys):
    def fail_in_the_update(recorder, call):
        with monkeypatch.context() as patch:
            patch.setattr("raymill.engine.optimizer.Optimizer.step", Mock(side_effect=error("spoilt")))
            call()

    config = plain("gpt")
    monkeypatch.setattr(cuda_graphs.Recorder, "record", fail_in_the_update)
    assert_falls_back(config, tmp_path, capsys, "cuda_graphs", r"train\.cuda_graphs is turned off: .*spoilt")


def test_a_graph_that_keeps_its_first_batch_is_not_used(plain, recordings, monkeypatch, tmp_path, capsys):
    config, record = plain("gpt"), cuda_graphs.Recorder.record

    def deaf_to_the_batch(recorder, call):
        return (lambda: None), record(recorder, call)[1]

    monkeypatch.setattr(cuda_graphs.Recorder, "record", deaf_to_the_batch)
    assert_falls_back(config, tmp_path, capsys, "cuda_graphs", r"train\.cuda_graphs is turned off: a step's loss")


def _missing(*_):
    raise RuntimeError("no C compiler")


def _failing_kernel(graph, inputs):
    return make_boxed_func(_missing)


def _wrong_kernel(graph, inputs):
    return make_boxed_func(lambda *inputs: [grad if grad is None else 3 * grad for grad in graph(*inputs)])


@pytest.mark.parametrize(
    "backward, message",
    [(_missing, "no C compiler"), (_failing_kernel, "no C compiler"), (_wrong_kernel, "gradient norm")],
)
def test_a_compiler_that_fails_or_errs_is_turned_off(backward, message, plain, monkeypatch, tmp_path, capsys):
    config = plain("distill")
    monkeypatch.setattr(compiling, "BACKEND", aot_autograd(fw_compiler=nop, bw_compiler=backward))
    assert_falls_back(config, tmp_path, capsys, "compile", f"compile is turned off: .*{message}", "train.compile=true")


def test_flash_attention_that_errs_is_turned_off(plain, monkeypatch, tmp_path, capsys):
    config, flash = plain("multipack"), attention._flash
    sees_ahead = {"window_size": (-1, -1)}
    monkeypatch.setattr(attention, "_flash", lambda *inputs, **options: flash(*inputs, **options | sees_ahead))
    with cuda_on_cpu.flash_attention(monkeypatch), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert_falls_back(
            config, tmp_path, capsys, "flash_attention", "flash attention is turned off: its result is wrong"
        )


def test_a_card_without_kernels_is_told_which_torch_has_them(monkeypatch):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image is available")))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(raymill.RaymillError, match=r"no kernel image .* sm_70, .*cu126"):
        self_check.check_gpu(World(torch.device("cpu")))


def test_in_fp16_the_head_s_gradient_may_pass_the_largest_number():
    head, hidden = torch.zeros(2, 8, requires_grad=True), torch.full((4096, 8), 64.0)
    with torch.autocast("cpu", torch.float16):
        cross_entropy(Logits(hidden, [head]), torch.ones(4096, dtype=torch.int64))[0].backward()
    assert head.grad[:, 0].tolist() == [4096 * 32, -4096 * 32]


def test_a_mixture_of_experts_runs_as_it_is_and_says_so(plain, recordings, tmp_path, capsys):
    summary = raymill.train(plain("gpt"), [f"output={tmp_path}", "model.experts=2", "train.compile=true"])
    assert not (summary["hardware"]["compiled"] or recordings)
    assert "cannot be compiled" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", five.RECIPES)
def test_a_step_reads_nothing_back_from_the_device(recipe, plain, tmp_path):
    job, _ = index(load_recipe(plain(recipe)), str(tmp_path))
    trainer = TrainStep(job.recipe, Path(job.corpus.assets), World(torch.device("cpu")))
    with cuda_on_cpu.Listener() as heard:
        trainer.step(trainer.stage(Loader(job.corpus.train, job.plan, 2).load(range(1))[0]), 1.0)
    assert heard.count({"_fused_adamw_"}) and not heard.count(cuda_on_cpu.HOST_READS)


def test_staging_works_ahead_keeps_the_order_and_passes_on_a_failure():
    taken = []
    staged = ahead(taken.append(number) or 4 // number for number in (4, 2, 1, 0))
    assert [next(staged) for _ in range(3)] == [1, 2, 4]
    with pytest.raises(ZeroDivisionError):
        next(staged)
    staged = ahead(taken.append(number) or number for number in (1, 2, 3))
    next(staged)
    staged.close()
    assert taken[4:] == [1, 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision, tolerance", [("fp32", 2e-3), ("bf16", 5e-2), ("fp16", 2e-2)])
@pytest.mark.parametrize("replayed", [False, True], ids=["direct", "replayed"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("recipe", five.RECIPES)
def test_on_cuda(recipe, compiled, replayed, precision, tolerance, plain, tmp_path):
    keys = f"train.compile={compiled}", f"train.cuda_graphs={replayed}", f"train.precision={precision}"
    config = plain(recipe)
    used = raymill.train(config, [f"output={tmp_path}", "scale.device=cuda", *keys])["hardware"]
    assert (used["compiled"], used["cuda_graphs"]) == (compiled, replayed)
    for name in ("train_loss", "grad_norm"):
        ours, wanted = ([row[name] for row in rows(run)] for run in (tmp_path, config["output"]))
        assert ours == pytest.approx(wanted, rel=tolerance * (1 if name == "train_loss" else 4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_each_replay_draws_its_own_dropout(plain, tmp_path):
    # At this rate, on one batch, only dropout moves the loss.
    keys = "scale.device=cuda", "model.dropout=0.3", "train.lr=1e-12", "data.max_train_examples=8", "data.unk_rate=0"
    assert raymill.train(plain("distill"), [f"output={tmp_path}", *keys])["hardware"]["cuda_graphs"]
    assert len({round(row["train_loss"], 5) for row in rows(tmp_path)[2:]}) > 5


@pytest.mark.slow
def test_the_gpu_check_runs_from_the_source_tree_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    line = [sys.executable, Path(__file__).parents[2] / "scripts/gpu_check.py", "graphs"]
    result = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    outcome = "passed" if torch.cuda.is_available() else "skipped"
    assert re.search(rf"\| `graphs` \| \d+ \| 17 {outcome}", result.stdout) and result.returncode == (
        outcome != "passed"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_a_broken_capture_is_survived(plain, tmp_path, capsys):
    class Peek(raymill.Callback):
        def on_start(self, run):
            run.model.register_forward_hook(lambda model, inputs, sums: sums["loss"].item() and None)

    keys = f"output={tmp_path}", "scale.device=cuda", "model.dropout=0.1"
    summary = raymill.train(plain("distill"), keys, callbacks=[Peek()])
    assert summary["status"] == "finished" and "train.cuda_graphs is turned off" in capsys.readouterr().err
    torch.cuda.empty_cache()
