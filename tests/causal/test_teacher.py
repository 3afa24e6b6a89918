"""`model.teacher`: the loss is the KL divergence of whole logits."""

import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from chatting import config, indexed
from support import assert_same_curve, assert_same_weights, rows
from user_callbacks import Interrupt

import raymill
from raymill import InputError
from raymill.engine.distributed import World
from raymill.engine.train_step import TrainStep
from raymill.sources.tokens import token_ids

LARGER = tiny.QWEN | {"hidden_size": 48, "num_hidden_layers": 3, "initializer_range": 0.3}
CAPPED = LARGER | {"final_logit_softcapping": 2.0, "sliding_window": 5}


@pytest.mark.parametrize(
    "model_type, fields, spare_rows",
    [("qwen3", LARGER, 5), ("gemma2", CAPPED, 9), ("phi", tiny.SHAPE | {"resid_pdrop": 0.5}, 0)],
)
def test_the_loss_and_the_gradients_are_those_of_whole_logits(model_type, fields, spare_rows, tmp_path):
    base, teacher = (
        tiny.pretrained(tmp_path / "base"),
        tiny.pretrained(tmp_path / "big", model_type, fields, spare_rows),
    )
    job, _ = indexed(tiny.text_corpus(tmp_path / "a.jsonl", 6), base, tmp_path, f"model.teacher={teacher}")
    ours = TrainStep(job.recipe, tmp_path / job.corpus.assets, World(torch.device("cpu")))
    passes = [job.corpus.train.collate(examples := job.corpus.train.read(np.arange(6), 0))]
    loss = ours.forward((job.recipe.share_prefixes(ours.model, passes, True) or passes)[0])["loss"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    student, larger, wanted = load(base), load(teacher, attn_implementation="eager").requires_grad_(False), 0
    for example in examples:
        ids = torch.tensor(token_ids(example)[None, :-1]).long()
        own, taught = (model(ids).logits[0, example[1:] >= 0] for model in (student, larger))
        size = min(own.shape[1], taught.shape[1])
        own, taught = own.log_softmax(1)[:, :size], taught[:, :size].log_softmax(1)
        wanted += torch.nn.functional.kl_div(own, taught, reduction="sum", log_target=True)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    found, right = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(each, list(model.parameters()))])
        for each, model in ((loss, ours.model.lm), (wanted, student))
    )
    assert (found - right).norm() < 1e-5 * right.norm()


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    keys = f"model.teacher={tiny.pretrained(folder / 'big', fields=LARGER)}", "train.lr=3e-3", "data.val_fraction=0.2"
    data, base = tiny.text_corpus(folder / "a.jsonl"), tiny.pretrained(folder / "base")
    summary = raymill.train(found := config(data, base, folder / "run", *keys, "train.checkpoint_every=3"))
    assert summary["parameters"] == summary["trained_parameters"]
    assert raymill.evaluate(folder / "run")["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-5)
    assert summary["val_loss"] < rows(folder / "run")[0]["train_loss"]
    return found


def test_a_run_resumes_exactly_and_only_with_its_teacher(values, tmp_path):
    teacher = shutil.copytree(values["model"]["teacher"], tmp_path / "big")
    keys = [f"output={tmp_path / 'run'}", f"model.teacher={teacher}"]
    with pytest.raises(KeyboardInterrupt):
        raymill.train(values, keys, callbacks=[Interrupt()])
    tiny.pretrained(teacher, fields=LARGER | {"initializer_range": 0.2})
    with pytest.raises(InputError, match=r"model\.teacher: .* has changed"):
        raymill.train(values, keys)
    shutil.copytree(values["model"]["teacher"], teacher, dirs_exist_ok=True)
    raymill.train(values, keys)
    assert_same_curve(tmp_path / "run", values["output"], tolerance=0)
    assert_same_weights(tmp_path / "run", values["output"])
    shutil.rmtree(teacher)
    assert raymill.export(tmp_path / "run") and raymill.generate(tmp_path / "run", ["red"], ["generate.length=2"])


def test_another_tokenizer_is_refused(values, tmp_path):
    teacher = shutil.copytree(values["model"]["teacher"], tmp_path / "big")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(teacher)).add_tokens(["more"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(InputError, match=r"model\.teacher: .* another tokenizer .* 'more' is 259 to it"):
        raymill.train(values, [f"output={tmp_path / 'run'}", f"model.teacher={teacher}"])


def test_a_run_is_no_teacher_but_its_model_is_named(values, tmp_path):
    with pytest.raises(InputError, match="is a run; name its model/"):
        raymill.train(values, [f"output={tmp_path}", f"model.teacher={values['output']}"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_workers_give_the_same_curve(strategy, values, ray_session, tmp_path):
    raymill.train(values, [f"output={tmp_path}", "scale.workers=2", f"scale.strategy={strategy}"])
    assert_same_curve(tmp_path, values["output"])
