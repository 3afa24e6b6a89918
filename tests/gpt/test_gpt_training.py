import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from support import assert_same_curve, assert_survives_sigkill, rows
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.config.loading import read_values
from raymill.demos import gpt as demo
from raymill.engine.recipe import Batch
from raymill.objectives.load_balancing import switch_loss

TEXT = topics["compound"][:12_000] + "\nПривет, мир! " * 20 + topics["types"][:2000]
KINDS = {"llama": "model.arch=llama", "gpt": "model.arch=gpt", "experts": "model.experts=4"}


def config(folder, *overrides):
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    values = {
        "recipe": "gpt",
        "output": str(folder / "run"),
        "data": {"path": str(folder / "text.txt"), "max_length": 16, "merges": 50, "val_fraction": 0.1},
        "model": {"hidden": 32, "heads": 2, "layers": 2},
        "train": {"epochs": 2, "batch_size": 32},
        "generate": {"length": 4, "prompt": "The"},
        "scale": {"device": "cpu"},
    }
    return read_values(values, overrides)


def built(folder, *overrides):
    job, _ = index(recipe := load_recipe(config(folder, *overrides)), str(folder / "cache"))
    examples = job.corpus.train
    torch.manual_seed(0)
    batch = Batch(examples.collate(examples.read(np.arange(3), 1)), torch.device("cpu"))
    return recipe.build(Path(job.corpus.assets), torch.float32).train(), batch


@pytest.fixture(scope="module", params=KINDS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    raymill.train(config(folder, KINDS[request.param], "train.epochs=3"))
    return folder / "run"


def plain(run):
    model = run / "model"
    return transformers.AutoModelForCausalLM.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def test_it_learns_and_plain_transformers_gives_its_figures(run):
    (lm, tokenizer), summary = plain(run), json.loads((run / "summary.json").read_text())
    tail = TEXT[int(0.9 * len(TEXT)) :]
    ids = torch.tensor(tokenizer(tail + tokenizer.eos_token).input_ids)
    logits = torch.cat([lm(window[None]).logits[0] for window in ids[:-1].split(16)])
    nats = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
    size = len(tokenizer.decode(ids[1:-1]).encode())
    assert summary["val_loss"] == pytest.approx(nats / len(logits), rel=1e-5)  # with no balancing loss in it
    assert summary["val_bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert summary["val_accuracy"] == pytest.approx((logits.argmax(1) == ids[1:]).float().mean().item(), abs=2e-3)
    assert summary["val_loss"] < 0.7 * rows(run)[0]["train_loss"]
    assert [preview["text"][:3] for preview in summary["previews"]] == ["The"] * 3
    assert raymill.evaluate(run)["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-6)


@torch.no_grad()
@pytest.mark.parametrize("prompt", ["The for statement", TEXT[:200]], ids=["short", "past the context"])
def test_cached_generation_equals_uncached(run, prompt):
    lm, tokenizer = plain(run)
    ids = tokenizer(prompt).input_ids
    torch.manual_seed(3)
    for _ in range(30):
        odds = lm(torch.tensor([ids[-16:]]), use_cache=False).logits[:, -1].softmax(1)
        if (token := torch.multinomial(odds, 1).item()) == tokenizer.eos_token_id:
            break
        ids.append(token)
    keys = ["generate.length=30", "generate.top_p=1.0", "generate.top_k=0", "generate.seed=3"]
    assert raymill.generate(run, [prompt], keys) == [tokenizer.decode(ids)]


def test_unseen_characters_no_prompt_and_greedy_decoding(run):
    unseen, empty = raymill.generate(run, ["日本語 🙂 Ёж", ""], ["generate.length=8"])
    assert unseen.startswith("日本語 🙂 Ёж")
    assert len(unseen) > len("日本語 🙂 Ёж")
    assert empty
    greedy = [raymill.generate(run, ["The"], [key]) for key in ("generate.temperature=0", "generate.top_k=1")]
    assert greedy[0] == greedy[1] == raymill.generate(run, ["The"], ["generate.temperature=1e-45"])


def test_a_run_starts_from_anothers_weights_and_tokenizer(run, tmp_path):
    values = config(tmp_path, f"model.init_from={run}", "data.merges=9", "train.max_steps=1", "train.lr=1e-9")
    assert raymill.train(values)["val_loss"] == pytest.approx(rows(run)[-1]["val_loss"], rel=1e-4)
    exported = transformers.AutoTokenizer.from_pretrained(raymill.export(tmp_path / "run"))
    assert exported.get_vocab() == plain(run)[1].get_vocab()
    with pytest.raises(raymill.InputError, match=r"model\.layers: the model that the run starts from has 2"):
        raymill.train(values, ["model.layers=3", f"output={tmp_path / 'other'}"])


def test_positions_are_applied(tmp_path):
    model, batch = built(tmp_path, "model.arch=gpt")
    model(batch)["loss"].backward()
    assert model.lm.transformer.wpe.weight.grad.abs().sum(1).all()


@pytest.mark.parametrize("part", ["loss", "penalty"])
def test_the_router_gets_a_gradient(part, tmp_path):
    model, batch = built(tmp_path, "model.experts=4")
    model(batch)[part].backward()
    assert all(block.mlp.gate.weight.grad.norm() > 1e-4 for block in model.blocks)


def test_the_balancing_loss_is_transformers_on_each_row():
    logits, lengths = torch.randn(3, 12, 4, generator=torch.manual_seed(0)), torch.tensor([7, 5])
    wanted = sum(
        len(row) * load_balancing_loss_func((row,), 4, 1) for layer in logits for row in layer.split(lengths.tolist())
    )
    found = switch_loss(logits, torch.arange(2).repeat_interleave(lengths), lengths)
    assert found.item() == pytest.approx(wanted.item() / 3, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_in_training_only(kind, tmp_path):
    model, batch = built(tmp_path, KINDS[kind], "model.dropout=0.3")
    assert model(batch)["loss"] != model(batch)["loss"]
    assert model.eval()(batch)["loss"] == built(tmp_path, KINDS[kind])[0].eval()(batch)["loss"]


def test_sigkill(tmp_path):
    assert_survives_sigkill(config(tmp_path, "model.dropout=0.1", "model.experts=3", "train.batch_size=96"), tmp_path)


def test_the_scripts_schedule(tmp_path):
    keys = "{epochs: 5, batch_size: 512, optimizer: adamw, lr: 1e-3, schedule: cosine, min_lr: 1e-5, warmup: 0.2}"
    raymill.train(config(tmp_path, f"train={keys}", "train.warmup_from=0.01"))
    rates = [row["lr"] for row in rows(tmp_path / "run")]
    assert (rates[0], rates[len(rates) // 5]) == pytest.approx((1e-5, 1e-3))
    assert 1e-5 < rates[-1] < 2e-4


def test_the_demo_and_the_job_have_valid_configs(tmp_path):
    job, _ = index(load_recipe({"recipe": "gpt", "output": "run"} | demo.write(tmp_path)), str(tmp_path / "cache"))
    assert len(job.corpus.train) > 1000
    assert load_recipe(Path(__file__).parents[2] / "ray_jobs/gpt-shakespeare.yaml").config.data.val_fraction == 0.1


def test_the_curve_does_not_depend_on_how_a_step_is_split(tmp_path):
    raymill.train(values := config(tmp_path, "model.experts=4", "model.balance=0.1", "train.batch_size=96"))
    raymill.train(
        values, [f"output={tmp_path / 'micro'}", "train.micro_batch_size=20", "train.gradient_checkpointing=true"]
    )
    assert_same_curve(tmp_path / "micro", tmp_path / "run")
