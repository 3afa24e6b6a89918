"""Teachers of any family, students of their layers, and the export, against transformers and sentence-transformers."""

import json
import shutil

import encoders
import numpy as np
import onnxruntime
import pytest
import torch
from distill.test_prepare import manifest, stored
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import assert_same_curve

import raymill
from raymill.data.files import list_files
from raymill.demos import distill as demo
from raymill.errors import InputError
from raymill.models.student import export
from raymill.prepare.distill.command import prepare_distill

UNSEEN = "Every stoat - hunted, beside fields. " * 12  # longer than any training text, and with other tokens


def config(folder, layers, name="run", **train):
    model = {"teacher_layers": layers} if layers else {"hidden": 8, "heads": 2, "feed_forward": 8, "layers": 2}
    values = {"data": {"path": str(folder / "data")}, "model": model, "train": {"max_steps": 2} | train}
    return {"recipe": "distill", "output": str(folder / name), "scale": {"engine": "local"}, **values}


def in_onnx(folder, given, name=export.FP32):
    return onnxruntime.InferenceSession(folder / name).run(None, {key: np.array([ids]) for key, ids in given.items()})[
        0
    ]


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "gpt2", "t5"])
def test_any_fast_tokenizer_gives_its_own_ids_and_loses_nothing(corpus, tmp_path, kind):
    model, tokenizer = encoders.write(tmp_path / "teacher", kind)
    texts = [*demo.sentences(5, seed=0), " ".join(demo.sentences(40, seed=1))]
    corpus.write_text("\n".join(texts))
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", max_tokens=128, teacher_dtype="float32")
    rows, pieces = stored(tmp_path / "data"), [entry["text"] for entry in manifest(tmp_path / "data")][5:]
    for text, (ids, vectors) in zip(texts[:5], rows, strict=False):
        assert ids == tokenizer(text)["input_ids"]
        np.testing.assert_allclose(vectors, model(torch.tensor([ids]))[0][0].detach(), atol=1e-4)
    assert len(pieces) > 2 and " ".join(pieces) == texts[5] and all(piece.endswith(".") for piece in pieces)
    assert len(set(np.load(tmp_path / "data/token_id_map.npy"))) == len(tokenizer)
    assert raymill.train(config(tmp_path, None))["status"] == "finished"


def test_another_kind_of_tokenizer_is_normalised_as_asked(corpus, tmp_path):
    _, tokenizer = encoders.write(tmp_path / "teacher", "roberta")
    corpus.write_text("Réd+ <s>")
    options = {"lowercase": True, "strip_accents": True, "replace": ["+="]}
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", **options)
    assert stored(tmp_path / "data")[0][0] == tokenizer("red <s>", split_special_tokens=True)["input_ids"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_a_student_starts_as_its_teachers_layers_and_knows_every_word(corpus, tmp_path, kind):
    model, tokenizer = encoders.write(tmp_path / "teacher", kind)
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data")
    raymill.train(config(tmp_path, [0, -1], lr=1e-12))
    stack = model.transformer if kind == "distilbert" else model.encoder
    del stack.layer[1]
    ids = tokenizer(UNSEEN)["input_ids"]
    given = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
    wanted = model(torch.tensor([ids]))[0][0].detach()
    np.testing.assert_allclose(in_onnx(tmp_path / "run/model", given), wanted, atol=1e-4)
    if kind in ("roberta", "distilbert", "mpnet"):  # their consumers send no token types
        del given["token_type_ids"]
    assert (
        torch.cosine_similarity(torch.tensor(in_onnx(tmp_path / "run/model", given, export.INT8)), wanted).mean() > 0.99
    )


def test_such_a_student_learns_and_needs_no_teacher_afterwards(corpus, tmp_path):
    encoders.write(tmp_path / "teacher", "bert")
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data")
    keys = {"schedule": "constant", "warmup": 0, "lr": 1e-2, "patience": None, "eval_every": 10}
    first = raymill.train(config(tmp_path, [0], max_steps=10, **keys))
    longer = raymill.train(config(tmp_path, [0], max_steps=30, **keys))
    raymill.train(config(tmp_path, [0], "unbroken", max_steps=30, **keys))
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken")
    assert longer["val_cosine"] > first["val_cosine"]
    shutil.rmtree(tmp_path / "teacher")
    assert raymill.evaluate(tmp_path / "run/checkpoints/step-00000030", data=tmp_path / "data")["val_cosine"] > 0.9
    later = raymill.train(config(tmp_path, [0], "later", lr=1e-12), [f"model.init_from={tmp_path / 'run'}"])
    assert later["val_cosine"] == pytest.approx(longer["val_cosine"])
    with pytest.raises(InputError, match=r"is made of 1 of its teacher's layers; set model\.teacher_layers"):
        raymill.train(config(tmp_path, None, "other"), [f"model.init_from={tmp_path / 'run'}"])


@pytest.mark.parametrize(
    ("kind", "layers", "most"), [("bert", [0, 2], 20), ("roberta", [1], None), ("bert", None, None)]
)
def test_sentence_transformers_gives_the_students_vectors_with_the_teachers_pooling(
    corpus, tmp_path, kind, layers, most
):
    _, tokenizer = encoders.write(tmp_path / "teacher", kind)
    after = [modules.Pooling(encoders.WIDTH, "mean")]
    if kind == "bert":
        after = [modules.Pooling(encoders.WIDTH, ("cls", "max")), modules.Dense(32, 5), modules.Normalize()]
        SentenceTransformer(modules=[modules.Transformer(str(tmp_path / "teacher")), *after]).save(
            str(tmp_path / "teacher"), create_model_card=False
        )
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", max_vocab=most)
    raymill.train(config(tmp_path, layers))
    texts, student = (
        [*demo.sentences(3, seed=5), "An owl - a fox"],
        SentenceTransformer(raymill.export(tmp_path / "run")),
    )
    for text, found in zip(texts, student.encode(texts), strict=True):
        vectors = torch.tensor(in_onnx(tmp_path / "run/model", tokenizer(text)))[None]
        features = {"token_embeddings": vectors, "attention_mask": torch.ones(vectors.shape[:2])}
        np.testing.assert_allclose(
            found, torch.nn.Sequential(*after)(features)["sentence_embedding"][0].detach(), atol=1e-5
        )


def test_an_export_inside_a_data_folder_is_not_data(corpus, tmp_path):
    encoders.write(tmp_path / "teacher", "bert")
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data")
    raymill.train(config(tmp_path, None))
    raymill.export(tmp_path / "run"), raymill.export(tmp_path / "run")
    (mine := tmp_path / "run/export/2024_texts/train.json").parent.mkdir()
    mine.write_text("[]")
    assert (tmp_path / "run/export/2_Pooling/config.json").exists()
    assert [file.location for file in list_files(str(tmp_path / "run"))] == [str(mine)]


def test_the_small_student_trains_no_embeddings_of_unseen_tokens(corpus, tmp_path):
    encoders.write(tmp_path / "teacher", "roberta")
    summaries = []
    for most in (0, -1):
        prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", max_vocab=most)
        summaries.append(raymill.train(config(tmp_path, None, f"run{most}")))
    seen, whole = summaries
    assert whole["vocab_size"] > 2 * seen["vocab_size"] and whole["parameters"] <= seen["parameters"]


def test_a_data_set_of_an_earlier_release_keeps_its_token_map(teacher, corpus, tmp_path):
    made = prepare_distill(teacher, corpus, tmp_path / "data", max_vocab=0)
    del made["max_vocab"]
    (tmp_path / "data/dataset.json").write_text(json.dumps(made))
    assert prepare_distill(teacher, corpus, tmp_path / "data")["vocab_size"] == made["vocab_size"] < len(demo.TOKENS)


def test_an_onnx_teachers_layers_come_from_the_model_that_is_named(teacher, corpus, tmp_path):
    prepare_distill(teacher, corpus, tmp_path / "data")
    encoders.write(tmp_path / "narrow", "bert"), encoders.write(tmp_path / "foreign", "roberta")
    for name, message in (("null", "is an ONNX model"), ("narrow", "a width of 16"), ("foreign", "maps .* ids")):
        with pytest.raises(InputError, match=rf"model\.teacher_layers: .*{message}.*model\.teacher names"):
            raymill.train(config(tmp_path, [0]), [f"model.teacher={name if name == 'null' else tmp_path / name}"])


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("bert", "model.teacher_layers=0,2", "from 2 layers, numbered from 0; there is no layer 2"),
        ("bert", "model.hidden=64", "hidden is for the small student"),
        ("gpt2", "seed=0", "the teacher is a gpt2"),
    ],
)
def test_layers_that_cannot_be_taken_are_named(corpus, tmp_path, kind, key, message):
    encoders.write(tmp_path / "teacher", kind)
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", layer=2)
    with pytest.raises(InputError, match=message):
        raymill.train(config(tmp_path, [0]), [key])


def test_without_a_teacher_the_export_says_what_it_lacks(sets, capsys):
    raymill.train(sets.config(sets.shards(), train={"max_steps": 1}))
    raymill.export(sets.folder / "run")
    assert "for sentence-transformers, set model.teacher" in capsys.readouterr().err
    assert (sets.folder / "run/export" / export.INT8).exists()


def test_a_source_that_only_validates_teaches_the_small_student_no_token_or_position(sets):
    few = [(np.where(ids > 30, 20, ids), vectors) for ids, vectors in sets.rows(longest=10)]
    paths = sets.shards(few, "few"), sets.shards(sets.rows(seed=1, longest=30), "all")
    sources = [{"path": str(path), "weight": weight} for path, weight in zip(paths, (1, 0), strict=True)]
    summary = raymill.train(sets.config("", data={"path": sources}, train={"max_steps": 2}))
    vectors = [
        in_onnx(sets.folder / "run/model", {"input_ids": [token], "attention_mask": [1], "token_type_ids": [0]})
        for token in (40, 59, 20)
    ]
    assert summary["onnx_max_tokens"] == 10
    assert np.array_equal(vectors[0], vectors[1]) and not np.array_equal(vectors[0], vectors[2])


def test_a_run_says_if_words_become_unknown_or_teachers_are_mixed(corpus, tmp_path, capsys):
    encoders.write(tmp_path / "teacher", "bert")
    for name, layer in (("data", None), ("early", 1)):
        prepare_distill(tmp_path / "teacher", corpus, tmp_path / name, layer=layer, max_vocab=20)
    raymill.train(config(tmp_path, [0]), [f"data.path=[{tmp_path}/data, {tmp_path}/early]"])
    said = capsys.readouterr().err
    assert f"makes {len(demo.TOKENS) - 20} of the teacher's tokens [UNK]" in said
    assert f"different teachers: {tmp_path}/teacher, layer -1; {tmp_path}/teacher, layer 1" in said


def test_a_student_of_an_earlier_release_is_exported_with_its_datas_normalisation(corpus, tmp_path):
    encoders.write(tmp_path / "teacher", "bert")
    prepare_distill(tmp_path / "teacher", corpus, tmp_path / "data", replace=["owl=fox"])
    raymill.train(config(tmp_path, None))
    (tmp_path / "run/model/teacher.json").unlink()
    vectors = SentenceTransformer(raymill.export(tmp_path / "run")).encode(["an owl", "an fox"])
    np.testing.assert_allclose(*vectors, atol=1e-6)
