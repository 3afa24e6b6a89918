"""The student and its exports against torch's `TransformerEncoder` on padded rows."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import raymill
from raymill.engine.recipe import Batch
from raymill.errors import InputError, RaymillError
from raymill.models.student import export
from raymill.models.student.model import Shape, Student
from raymill.sources.teacher_vectors.examples import Text, collate
from raymill.sources.teacher_vectors.token_map import TokenMap

CPU = torch.device("cpu")


class Reference(nn.Module):
    def __init__(self, hidden=16, heads=2, feed_forward=24, vocab=40, width=12, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.token_embedding = nn.Embedding(vocab, hidden)
        self.position_embedding = nn.Embedding(256, hidden)
        self.type_embedding = nn.Embedding(2, hidden)
        layer = nn.TransformerEncoderLayer(hidden, heads, feed_forward, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.norm = nn.LayerNorm(hidden)
        self.projection = nn.Linear(hidden, width)
        for weight in self.parameters():  # so that no two layers, biases or norms are alike
            weight.data += 0.05 * torch.randn_like(weight)

    def forward(self, ids, mask, types=0):
        states = self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]]
        states = states + self.type_embedding(ids * 0 + types)
        return self.projection(self.norm(self.encoder(states, src_key_padding_mask=mask == 0)))

    def loss(self, texts):
        ids, targets = (
            nn.utils.rnn.pad_sequence([torch.tensor(text[part]) for text in texts], True) for part in (0, 1)
        )
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(text[0])] for text in texts])
        vectors, targets = self(ids, mask)[mask], targets[mask].float()
        return nn.functional.mse_loss(vectors, targets) + 0.1 * (1 - torch.cosine_similarity(vectors, targets).mean())


def student_like(reference, token_map, rate=0.0):
    attention = reference.encoder.layers[0].self_attn
    shape = Shape(
        40, 256, attention.embed_dim, attention.num_heads, reference.encoder.layers[0].linear1.out_features, 2, 12
    )
    student = Student(shape, TokenMap(token_map, None), rate, 0.1)
    student.load_state_dict(reference.state_dict())
    return student


def texts_of(lengths):
    random = np.random.default_rng(0)
    return [Text(random.integers(40, size=n), random.normal(size=(n, 12)).astype(np.float16)) for n in lengths]


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((16, 2, 24), [2]), ((16, 4, 24), [9, 9, 4, 1]), ((128, 8, 384), [256, 90, 88, 40, 33, 33, 31, 17, 5, 2])],
)
def test_loss_and_gradients_equal_a_padded_reference(sets, shape, lengths):
    reference, texts = Reference(*shape), texts_of(lengths)
    student = student_like(reference, sets.token_map)
    wanted, sums = reference.loss(texts), student(Batch(collate(texts), CPU))
    assert sums["count"] == sum(lengths)
    torch.testing.assert_close(sums["loss"] / sums["count"], wanted)
    wanted.backward()
    (sums["loss"] / sums["count"]).backward()
    ours = {name: weight.grad for name, weight in student.named_parameters()}
    torch.testing.assert_close(ours, {name: w.grad for name, w in reference.named_parameters()}, atol=1e-6, rtol=1e-3)


def run_onnx(file, ids, mask=None, types=0):
    given = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1 if mask is None else mask,
        "token_type_ids": ids * 0 + types,
    }
    return onnxruntime.InferenceSession(file).run(["logits"], given)[0]


@pytest.mark.parametrize("length", [2, 17, 256])
def test_onnx_takes_the_teachers_ids_and_matches_torch(sets, tmp_path, length):
    reference = Reference(64, 4, 96)
    export.write(student_like(reference, sets.token_map).eval(), tmp_path, batched=False)
    ids = np.random.default_rng(length).integers(60, size=(1, length))
    wanted = reference(torch.tensor(sets.token_map[ids]), torch.ones(1, length))[0].detach()
    exact, rounded = (torch.tensor(run_onnx(tmp_path / name, ids)) for name in (export.FP32, export.INT8))
    assert exact.shape == rounded.shape == (length, 12)
    torch.testing.assert_close(exact, wanted, atol=1e-5, rtol=1e-4)
    assert torch.cosine_similarity(rounded, wanted).min() > 0.99
    onnx.checker.check_model(tmp_path / export.FP32, full_check=True)
    assert [entry.version for entry in onnx.load(tmp_path / export.FP32).opset_import] == [18]
    assert sorted(os.listdir(tmp_path)) == [export.FP32, export.INT8]
    assert (tmp_path / export.INT8).stat().st_size < (tmp_path / export.FP32).stat().st_size / 2


def test_a_batched_export_honours_the_mask(sets, tmp_path):
    reference = Reference()
    export.write(student_like(reference, sets.token_map).eval(), tmp_path, batched=True)
    ids = np.random.default_rng(0).integers(60, size=(3, 9))
    mask, types = (np.arange(9) < [[9], [4], [2]]).astype(np.int64), ids * 0
    wanted = reference(torch.tensor(sets.token_map[ids]), torch.tensor(mask), torch.tensor(types)).detach().numpy()
    found = run_onnx(tmp_path / export.FP32, ids, mask, types)
    assert found.shape == (3, 9, 12)
    np.testing.assert_allclose(found[mask == 1], wanted[mask == 1], atol=1e-5)


def test_an_export_that_differs_from_torch_is_refused(sets, tmp_path, monkeypatch):
    other = export.build_graph(student_like(Reference(seed=1), sets.token_map), False)
    monkeypatch.setattr(export, "build_graph", lambda *_: other)
    with pytest.raises(RaymillError, match=r"fp32\.onnx differs from torch"):
        export.write(student_like(Reference(), sets.token_map).eval(), tmp_path, batched=False)


def from_pt(sets, content, data=None, **model):
    torch.save(content, sets.folder / "student.pt")
    model = {"init_from": str(sets.folder / "student.pt"), **model}
    return raymill.train(sets.config(data or sets.shards(), model=model, train={"max_steps": 1, "lr": 1e-12}))


@pytest.mark.parametrize("key", ["state_dict", "best_state", "model"])
def test_the_scripts_checkpoint_loads_and_gives_the_same_outputs(sets, key):
    reference, rows = Reference(), sets.rows()
    beside = {
        "loss": np.float64(0.5),
        "numpy": np.random.get_state(),
        "args": argparse.Namespace(data=Path("d"), heads=2),
    }
    from_pt(sets, {key: reference.state_dict(), **beside})
    wanted = reference.loss([(sets.token_map[ids], vectors) for ids, vectors in rows]).item()
    # Five rows a pass, of uneven lengths: a mean of their means would differ.
    found = raymill.evaluate(sets.folder / "run", ["train.batch_size=5"], data=sets.folder / "data")
    assert (found["val_loss"], found["val_examples"]) == (pytest.approx(wanted, rel=1e-5), len(rows))
    ids = rows[0][0][None]
    vectors = reference(torch.tensor(sets.token_map[ids]), torch.ones(ids.shape))[0].detach()
    np.testing.assert_allclose(run_onnx(sets.folder / "run/model" / export.FP32, ids), vectors, atol=1e-5)
    Reference(seed=1).load_state_dict(safetensors.torch.load_file(sets.folder / "run/model/model.safetensors"))


def test_a_checkpoint_runs_no_code(sets):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(sets.folder / "ran"),)

    with pytest.raises(InputError, match=r"model\.init_from: .*student\.pt: .*more than tensors"):
        from_pt(sets, {"state_dict": Reference().state_dict(), "extra": Payload()})
    assert not (sets.folder / "ran").exists()


@pytest.mark.parametrize("where", ["inside", "beside", "run"])
def test_another_token_map_of_equal_size_is_refused(sets, where):
    other = sets.token_map.copy()
    other[[20, 21]] = other[[21, 20]]
    if where == "beside":
        np.save(sets.folder / "token_id_map.npy", other)
    if where == "run":
        raymill.train(sets.config(sets.shards(name="other", token_map=other), "first", train={"max_steps": 1}))
    content = {"model": Reference().state_dict()} | ({"token_id_map": other} if where == "inside" else {})
    with pytest.raises(InputError, match=r"model\.init_from: .*another token map"):
        from_pt(sets, content, **({"init_from": str(sets.folder / "first")} if where == "run" else {}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"model": Reference(hidden=32).state_dict()}, "set model.hidden=32"),
        (lambda: {"model": Reference(heads=4).state_dict(), "config": {"heads": 4}}, "set model.heads=4"),
        (lambda: {"model": Reference(vocab=41).state_dict()}, "vocab of 41"),
        (lambda: {"model": Reference(width=768).state_dict()}, "width of 768"),
        (lambda: {"model": Reference().state_dict() | {"extra.weight": torch.ones(1)}}, "extra.weight"),
        (lambda: {"weights": {}}, "no token_embedding.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(sets, content, message):
    with pytest.raises(InputError, match=rf"student\.pt.*{message}"):
        from_pt(sets, content())


def test_positions_grow_to_cover_a_text_over_256_tokens(sets):
    reference = Reference()
    from_pt(sets, reference.state_dict(), sets.shards(sets.rows(longest=300)))
    model = sets.folder / "run/model"
    assert json.loads((model / "student.json").read_text())["shape"]["positions"] == 300
    table = safetensors.torch.load_file(model / "model.safetensors")["position_embedding.weight"]
    torch.testing.assert_close(table[:256], reference.position_embedding.weight)
    assert run_onnx(model / export.INT8, np.full((1, 300), 20)).shape == (300, 12)
    with pytest.raises(InputError, match=r"longer has a text of 301 tokens"):
        raymill.evaluate(model, data=sets.shards(sets.rows(longest=301), "longer"))
