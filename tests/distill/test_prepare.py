"""`prepare distill` against the teacher run on one sentence at a time."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import RAYMILL, command, wait_for
from tokenizers import BertWordPieceTokenizer

import raymill
from raymill.demos import distill as demo
from raymill.errors import InputError
from raymill.prepare.distill import corpus as corpus_module
from raymill.prepare.distill import labelling
from raymill.prepare.distill.command import prepare_distill
from raymill.prepare.distill.teacher import OnnxTeacher, TeacherFiles
from raymill.prepare.distill.wordpiece import WordPiece
from raymill.run import lock
from raymill.sources.teacher_vectors.token_map import read_vocab


def stored(folder):
    """Each row's ids and vectors, by plain numpy."""
    rows = []
    for shard in json.loads((folder / "dataset.json").read_text())["shards"]:
        ids, mask, vectors = (
            np.load(folder / shard["file"])[k] for k in ("original_input_ids", "attention_mask", "teacher")
        )
        assert (ids.dtype, mask.dtype, ids.shape) == (np.int64, np.int64, (shard["samples"], shard["max_tokens"]))
        assert not ids[mask == 0].any() and not vectors[mask == 0].any()
        rows += [
            (row[seen == 1].tolist(), values[seen == 1]) for row, seen, values in zip(ids, mask, vectors, strict=True)
        ]
    return rows


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_bytes().splitlines()]


def tokens_of(teacher, tmp_path, text, **options):
    (tmp_path / "text.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    prepare_distill(teacher, tmp_path / "text.txt", tmp_path / "out", **options)
    return [" ".join(demo.TOKENS[token] for token in ids[1:-1]) for ids, _ in stored(tmp_path / "out")]


@pytest.mark.parametrize("batched", [True, False], ids=["[B,S,W]", "[S,W]"])
def test_shards_hold_the_teachers_vectors_in_corpus_order(tmp_path, corpus, batched):
    demo.write_teacher(tmp_path / "teacher", width=24, batched=batched)
    file, out = tmp_path / "teacher/bert.fp32.onnx", tmp_path / "out"
    made = prepare_distill(file, corpus, out, shard_size=64, teacher_dtype="float32")
    texts, session = corpus.read_text().splitlines(), onnxruntime.InferenceSession(file)
    encodings = BertWordPieceTokenizer(str(tmp_path / "teacher/vocab.txt")).encode_batch(texts)
    for (ids, vectors), wanted in zip(stored(out), encodings, strict=True):
        given = {
            "input_ids": [wanted.ids],
            "attention_mask": [wanted.attention_mask],
            "token_type_ids": [wanted.type_ids],
        }
        assert ids == wanted.ids
        np.testing.assert_allclose(vectors, session.run(None, given)[0].reshape(-1, 24), atol=1e-5)
    assert manifest(out) == [{"sample": n, "text": texts[n], "tokens": len(encodings[n])} for n in range(150)]
    assert (made["samples"], [shard["samples"] for shard in made["shards"]]) == (150, [64, 64, 22])


def test_the_token_map_keeps_the_most_frequent_in_teacher_order(teacher, tmp_path):
    tokens_of(teacher, tmp_path, "owl owl owl fox red red the\nzebra", max_vocab=6)
    token_map, made = (
        np.load(tmp_path / "out/token_id_map.npy"),
        json.loads((tmp_path / "out/dataset.json").read_text()),
    )
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "red", "owl"]
    assert (tmp_path / "out/vocab.txt").read_text().split() == vocab
    assert token_map.dtype == np.int64
    assert token_map.tolist() == [vocab.index(token) if token in vocab else 1 for token in demo.TOKENS]
    counts = "vocab_size", "observed_original_tokens", "replaced_token_occurrences", "unknown_token_occurrences"
    assert [made[key] for key in counts] == [6, 7, 2, 1]
    assert stored(tmp_path / "out")[0][1].dtype == np.float16


def test_a_runs_token_map_is_reused_for_other_text(teacher, corpus, sets, tmp_path):
    prepare_distill(teacher, corpus, tmp_path / "data")
    raymill.train(sets.config(tmp_path / "data", train={"max_steps": 2}))
    tokens_of(teacher, tmp_path, "fox , owl", reuse_token_map=tmp_path / "run")
    assert raymill.evaluate(tmp_path / "run", data=tmp_path / "out")["val_examples"] == 1
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "vocab.txt").write_text((teacher / "vocab.txt").read_text().replace("fox\nowl", "owl\nfox"))
    with pytest.raises(InputError, match=r"--reuse-token-map: .*token_id_map\.npy was made for .*another vocabulary"):
        tokens_of(other, tmp_path, "fox", reuse_token_map=tmp_path / "data")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "fox - owl hare [UNK]"),
        ({"lowercase": False}, "[UNK] - owl hare [UNK]"),
        ({"strip_accents": True}, "fox - owl hare red"),
        ({"replace": [""]}, "fox [UNK] [UNK] [UNK] [UNK] [UNK] [UNK] [UNK] [UNK]"),
        ({"replace": ["—=,", "+=", "_=", "é=="]}, "fox , owl hare [UNK] [UNK] [UNK]"),
    ],
)
def test_normalisation_is_vosks_unless_set(teacher, tmp_path, options, wanted):
    assert tokens_of(teacher, tmp_path, "FOX—ow+l ha_re réd", **options) == [wanted]


def test_a_corpus_as_people_save_it(teacher, tmp_path):
    text = "\ufeffthe fox\r\n\r\n  a\u2028owl \t\rred\n\ufeff[SEP]\n+\n \nold"
    assert tokens_of(teacher, tmp_path, text) == ["the fox", "a owl", "red", "[UNK] [UNK] [UNK]", "old"]
    assert json.loads((tmp_path / "out/dataset.json").read_text())["empty_texts"] == 1


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n"])
@pytest.mark.parametrize("tail", [[], [""], ["", "  ", ""]])
def test_a_vocabulary_as_people_save_it_keeps_its_ids(tmp_path, end, tail):
    tokens = ["[PAD]", "", "\u2028", "fox", "\x85"]
    (tmp_path / "vocab.txt").write_bytes(end.join(tokens + tail).encode("utf-8-sig"))
    assert read_vocab(str(tmp_path / "vocab.txt")) == tokens


@pytest.mark.parametrize("steps", [[], ["Lowercase"], ["NFD", "StripAccents"], ["BertNormalizer"]], ids=str)
def test_a_tokenizer_json_gives_its_own_ids_for_added_words_and_other_normalisers(teacher, tmp_path, steps):
    vocab = {token: number for number, token in enumerate(demo.TOKENS)}
    own = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if steps:
        own.normalizer = tokenizers.normalizers.Sequence([getattr(tokenizers.normalizers, step)() for step in steps])
    own.add_tokens(["red-fox", "zebra"])
    own.save(str(shutil.copytree(teacher, tmp_path / "other") / "tokenizer.json"))
    found = WordPiece.read(TeacherFiles.of(tmp_path / "other", None))
    text = "Fox réd zebra, a red-fox"
    assert found.tokenizer().encode(text).ids == own.encode(text).ids
    assert len(found.tokens) == own.get_vocab_size()


def test_a_long_text_is_split_at_sentences_and_loses_nothing(teacher, tmp_path):
    text = " ".join(demo.sentences(60, seed=3))
    pieces = tokens_of(teacher, tmp_path, text)
    whole = BertWordPieceTokenizer(str(teacher / "vocab.txt")).encode(text, add_special_tokens=False).tokens
    assert " ".join(pieces).split() == whole and len(whole) > 512
    assert all(piece.endswith(".") and len(piece.split()) <= 254 for piece in pieces)
    assert " ".join(entry["text"] for entry in manifest(tmp_path / "out")) == text


@given(st.lists(st.sampled_from(["word", "##piece", "."]), min_size=1, max_size=60), st.integers(1, 12))
def test_cuts_fit_and_split_a_word_only_if_it_fills_a_piece(tokens, room):
    starts = corpus_module.cuts(tokens, room)
    assert starts[0] == 0 and all(0 < stop - start <= room for start, stop in pairwise([*starts, len(tokens)]))
    assert all(
        set(tokens[start + 1 : stop + 1]) == {"##piece"}
        for start, stop in pairwise(starts)
        if tokens[stop] == "##piece"
    )


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(1, 20), st.integers(0, 50))
def test_batches_take_each_row_once_with_bounded_padding(lengths, most, cost):
    batches = list(labelling.like_lengths(np.array(lengths), most, cost))
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    for sizes in ([lengths[row] for row in batch] for batch in batches):
        assert len(sizes) <= most and max(sizes) * len(sizes) - sum(sizes) <= cost


@pytest.mark.parametrize("layer", [None, 0, 1, -2])
def test_a_transformers_teacher_gives_the_layer_asked_for(teacher, corpus, tmp_path, layer):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(demo.TOKENS), **shape)).eval()
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(demo.TOKENS)}, do_lower_case=False)
    model.save_pretrained(tmp_path / "bert"), tokenizer.save_pretrained(tmp_path / "bert")
    prepare_distill(tmp_path / "bert", corpus, tmp_path / "out", layer=layer, teacher_dtype="float32")
    for text, (ids, vectors) in zip(corpus.read_text().splitlines()[:20], stored(tmp_path / "out"), strict=False):
        assert ids == tokenizer(text)["input_ids"]
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        np.testing.assert_allclose(vectors, states[-1 if layer is None else layer][0].detach(), atol=1e-5)
    with pytest.raises(InputError, match=r"--layer: .* to 3, not 4"):
        prepare_distill(tmp_path / "bert", corpus, tmp_path / "other", layer=4)


def test_a_killed_build_goes_on_and_ends_as_an_unbroken_one(teacher, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(demo.sentences(3000, seed=0)))
    out = tmp_path / "out"
    line = ["prepare", "distill", "--teacher", teacher, "--corpus", tmp_path / "corpus.txt", "--output", out]
    line += ["--shard-size", "32", "--batch-size", "2"]
    with subprocess.Popen([RAYMILL, *line], stderr=subprocess.DEVNULL) as process:
        wait_for((out / "shard-00006.npz").exists, process)
        process.kill()
    assert not (out / "dataset.json").exists()
    written = (out / "shard-00000.npz").stat().st_mtime_ns
    result = command(*line)
    assert (result.returncode, "done already" in result.stderr) == (0, True), result.stderr
    assert (out / "shard-00000.npz").stat().st_mtime_ns == written
    prepare_distill(teacher, tmp_path / "corpus.txt", tmp_path / "unbroken", shard_size=32, batch_size=2)
    assert {f.name: f.read_bytes() for f in out.iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "unbroken").iterdir()
    }


def test_a_second_prepare_is_refused_while_one_runs(teacher, corpus, tmp_path):
    out = tmp_path / "out"
    with lock.hold(str(out), "--output"), pytest.raises(InputError, match="--output: another process is writing"):
        prepare_distill(teacher, corpus, out)
    assert not list(out.glob("[!.]*"))


def test_an_onnx_teacher_needs_neither_torch_nor_ray(teacher, corpus, tmp_path):
    script = (
        "import sys; from raymill.prepare.distill.command import prepare_distill;"
        "prepare_distill(*sys.argv[1:]);"
        "assert not {'torch', 'ray', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, teacher, corpus, tmp_path / "out"]).returncode == 0


def test_a_folder_is_never_mixed_or_overwritten(teacher, corpus, tmp_path):
    prepare_distill(teacher, corpus, tmp_path / "out")
    for file, options, message in (
        (teacher, {"shard_size": 9}, "--shard-size"),
        (teacher, {"lowercase": False}, "corpus or tokenisation"),
        (teacher / "bert.fp32.onnx", {}, "--teacher"),
    ):
        with pytest.raises(InputError, match=f"holds a data set with another {message}"):
            prepare_distill(file, corpus, tmp_path / "out", **options)
    for taken in (tmp_path, corpus):
        with pytest.raises(InputError, match="not an empty folder"):
            prepare_distill(teacher, corpus, taken)
    assert not (tmp_path / ".lock").exists()


@pytest.mark.parametrize("kind", ["onnx", "transformers"])
def test_teachers_that_differ_only_in_their_tensor_files_are_not_mixed(teacher, corpus, tmp_path, kind):
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        shutil.copy(teacher / "vocab.txt", folder)
        if kind == "onnx":
            model = onnx.load(teacher / "bert.fp32.onnx")
            largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
            largest.raw_data = largest.raw_data if name == "first" else bytes(len(largest.raw_data))
            onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
        else:
            shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
            model = transformers.BertModel(transformers.BertConfig(vocab_size=len(demo.TOKENS), **shape))
            model.save_pretrained(folder, max_shard_size="20KB")
    prepare_distill(tmp_path / "first", corpus, tmp_path / "out")
    with pytest.raises(InputError, match="holds a data set with another --teacher"):
        prepare_distill(tmp_path / "second", corpus, tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b"\n \r\n+\n", "holds no text"),
        ("fox\nrenard é".encode("cp1252"), "line 2: not UTF-8"),
        ("fox".encode("utf-16-le"), "line 1: not UTF-8"),
        (b"fox\n" + b"a" * (corpus_module.MAX_LINE + 1), "line 2: a line may have"),
    ],
    ids=["empty", "blank", "cp1252", "UTF-16", "one huge line"],
)
def test_a_bad_corpus_is_named(teacher, tmp_path, content, message):
    with pytest.raises(InputError, match=rf"--corpus: .*text\.txt:? {message}"):
        tokens_of(teacher, tmp_path, content)


def test_a_teacher_with_other_inputs_exits_2_and_leaves_the_folder_usable(teacher, corpus, tmp_path):
    other, model = shutil.copytree(teacher, tmp_path / "other"), onnx.load(teacher / "bert.fp32.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("speaker", onnx.TensorProto.INT64, [1]))
    onnx.save(model, other / "bert.int8.onnx")
    result = command("prepare", "distill", "--teacher", other, "--corpus", corpus, "--output", tmp_path / "out")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "bert.int8.onnx takes" in result.stderr and "speaker" in result.stderr
    assert prepare_distill(teacher, corpus, tmp_path / "out")["samples"] == 150


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (
            lambda t: (t / "bert.int8.onnx").write_bytes(b"version https://git-lfs"),
            {},
            r"int8\.onnx is no readable ONNX",
        ),
        (lambda t: (t / "bert.int8.onnx").unlink(), {}, "found none of"),
        (lambda t: (t / "vocab.txt").unlink(), {}, r"has no vocab\.txt"),
        (lambda t: (t / "vocab.txt").write_text(""), {}, r"vocab\.txt is empty"),
        (lambda t: (t / "vocab.txt").write_text("[PAD]\nfox\n"), {}, r"has no \[UNK\]"),
        (lambda t: (t / "vocab.txt").write_text("x\n" * 99 + "\n".join(demo.TOKENS)), {}, "fails on a batch"),
        (lambda t: (t / "tokenizer.json").write_text('{"model": {"type": "BPE"}}'), {}, "--teacher: cannot load"),
        (lambda t: None, {"layer": 1}, "--layer: .* is an ONNX file"),
        (lambda t: None, {"max_vocab": 4}, "--max-vocab"),
        (lambda t: None, {"replace": ["+"]}, "--replace"),
    ],
)
def test_a_bad_teacher_or_option_is_named(teacher, corpus, tmp_path, damage, options, message):
    damage(shutil.copytree(teacher, tmp_path / "other"))
    with pytest.raises(InputError, match=message):
        prepare_distill(tmp_path / "other", corpus, tmp_path / "out", **options)


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "NaN"), (1e6, "values too large for float16")])
def test_vectors_that_cannot_be_stored_are_refused(teacher, corpus, tmp_path, monkeypatch, factor, message):
    monkeypatch.setattr(OnnxTeacher, "vectors", lambda *given, real=OnnxTeacher.vectors: real(*given) * factor)
    with pytest.raises(InputError, match=rf"for sample \d+, .*bert\.int8\.onnx returns {message}"):
        prepare_distill(teacher, corpus, tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.npz"))
