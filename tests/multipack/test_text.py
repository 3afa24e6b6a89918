import codecs
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import transformers

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.sources.encoding import Encoder
from raymill.sources.tokens import token_ids

END = "<|endoftext|>"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "Ещё"},
    {"role": "assistant", "content": " да\n"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.pretrained(tmp_path_factory.mktemp("base"))


def read(file, base, *overrides):
    """Each example's text, and the text that it is trained to predict."""
    values = tiny.config(file, file.parent / "run", f"model.name={base}", "data.val_fraction=0", *overrides)
    job, _ = index(load_recipe(values), str(file.parent / "cache"))
    decode = transformers.AutoTokenizer.from_pretrained(base).decode
    examples = job.corpus.train.read(np.arange(len(job.corpus.train)), 0)
    return [(decode(token_ids(example)), decode(example[1:][example[1:] >= 0])) for example in examples]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_what_each_kind_of_record_labels(suffix, base, tmp_path):
    records = [{"text": "plain"}, {"prompt": "2+2=", "completion": "4"}, {"messages": CHAT}]
    file = tiny.write_lines(tmp_path / f"data.{suffix}", records)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), file)
    plain, pair, chat = read(file, base, "data.max_length=256")
    assert plain == (f"plain{END}", f"lain{END}")
    assert pair == (f"2+2=4{END}", f"4{END}")  # the end is labelled, though it is the padding token too
    assert chat[0] + "\n" == transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(CHAT, tokenize=False)
    assert chat[1] == "assistant<|im_end|> да\n<|im_end|>"


def test_long_text_is_split_and_each_token_is_predicted_once(base, tmp_path):
    text = "".join(map(str, range(700)))
    pieces = read(tiny.write_lines(tmp_path / "data.jsonl", [{"text": text}]), base)
    assert max(len(piece.replace(END, ".")) for piece, _ in pieces) == 96
    assert "".join(labels for _, labels in pieces) == text[1:] + END


def test_a_file_as_people_save_it(base, tmp_path):
    records = [{"text": "één\u2028"}, {"text": "two"}]
    lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
    (saved := tmp_path / "мои [данные] 1.JSONL").write_bytes(codecs.BOM_UTF8 + b"\r\n \r\n".join(lines))
    assert read(saved, base) == read(tiny.write_lines(tmp_path / "clean.jsonl", records), base)


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": null}', "`text` is null"),
        (b'{"txt": "a"}', "has no `text`"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a"', "not one JSON object"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b"[" * 100_000, "not readable JSON"),
        (b'{"prompt": "a", "completion": null}', "`completion` is null"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        (b'{"messages": [{"role": "cat", "content": "a"}]}', "the role 'cat'"),
        (b'{"prompt": "%s", "completion": "a"}' % (b"a" * 600), "context is 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(line, message, base, tmp_path):
    (file := tmp_path / "data.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(raymill.InputError, match=f"data.jsonl: line 3: .*{message}"):
        read(file, base)


def test_a_chat_model_learns_its_answer_and_stops(base, tmp_path):
    chat = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    file = tiny.write_lines(tmp_path / "data.jsonl", [{"messages": chat}] * 4)
    overrides = f"model.name={base}", "train.epochs=60", "train.lr=1e-2", "train.checkpoint_every=100"
    raymill.train(tiny.config(file, tmp_path / "run", *overrides))
    assert raymill.generate(tmp_path / "run", ["ping"], ["generate.temperature=0"]) == ["pong"]
    lm = transformers.pipeline("text-generation", str(tmp_path / "run/model"))
    assert lm(chat[:1], do_sample=False)[0]["generated_text"][-1] == chat[1]


@pytest.mark.parametrize(
    "override, message",
    [
        ("model.name=no/such-model", "model.name: cannot load"),
        ("model.name=arch:bert", "not a causal language model"),
        ("model.overrides.hiden_size=8", "did you mean hidden_size"),
    ],
)
def test_a_bad_model_is_named(override, message, tmp_path):
    values = tiny.config(tiny.text_corpus(tmp_path / "data.jsonl"), tmp_path / "run", "model.overrides={}", override)
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(values)


@pytest.mark.parametrize("val_path, held_out", [("null", 10), ("data/test.jsonl", 7), ("data", 10)])
def test_validation_and_test_files_are_not_trained_on(val_path, held_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, count in (("train.jsonl", 40), ("validation.jsonl", 10), ("test.jsonl", 7), ("more.xml", 1)):
        tiny.text_corpus(tmp_path / "data" / name, count)
    job, indexer = index(load_recipe(tiny.config("data", "run", f"data.val_path={val_path}")), str(tmp_path / "cache"))
    assert (len(job.corpus.train), len(job.corpus.val)) == (40, held_out)
    assert any("left out" in notice and "more.xml" in notice for notice in indexer.notices)


@pytest.mark.parametrize("split", [False, True])
def test_a_saved_tokenizer_reads_special_tokens_as_transformers_does(split, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.pretrained(tmp_path), split_special_tokens=split)
    tokenizer.save_pretrained(tmp_path)
    encoder = Encoder.saved(tmp_path)
    encoder.literal_ids(["a"])
    assert encoder.ids(["a<|im_end|>"]) == [tokenizer("a<|im_end|>").input_ids]
