import codecs
import pickle
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.data.files import list_files
from raymill.data.plan import Plan
from raymill.models.causal.spec import END_OF_TEXT as END
from raymill.models.causal.spec import byte_level
from raymill.sources import text_files, words
from raymill.sources.windows import Stream, Windows

ENGLISH = topics["compound"][:6000]
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\nВ чащах юга жил бы цитрус? Да! " * 30
AWKWARD = st.lists(st.sampled_from([*"ab' \n\t\r<1\u00a0\u2003ёж語🙂", "  ", "\n\n", " the", "'s", END])).map("".join)


def indexed(path, *overrides):
    values = {"recipe": "gpt", "output": str(path.parent / "run"), "data": {"path": str(path), "max_length": 16}}
    job, indexer = index(load_recipe(values, overrides), str(path.parent / "cache"))
    return job, transformers.AutoTokenizer.from_pretrained(job.corpus.assets), indexer


def everything(windows):
    (ids,) = windows.stream.read(np.array([0]), np.array([len(windows.stream)]))
    return ids.tolist()


def decoded(path, *overrides):
    job, tokenizer, _ = indexed(path, *overrides)
    return [part and tokenizer.decode(everything(part)) for part in (job.corpus.train, job.corpus.val)]


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def trained(backend, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, special_tokens=[END], show_progress=False, **options)
    backend.train_from_iterator([ENGLISH, RUSSIAN, "a  b \n\n\n a\u00a0 \u00a0b   <" * 50], trainer)
    return backend


BYTES = trained(byte_level(tokenizers.models.BPE()), initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet())
BY_WORD = words.Words(BYTES.to_str())


@given(AWKWARD)
def test_word_by_word_equals_the_tokenizer_on_the_whole_text(text):
    assert BY_WORD.encode(text).tolist() == BYTES.encode(text).ids


def test_a_tokenizer_that_puts_a_space_first_does_so_once(monkeypatch):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.normalizer = tokenizers.normalizers.Prepend("▁")
    monkeypatch.setattr(words, "_PART_BYTES", 64)
    parts = words.Words(trained(backend).to_str())
    assert parts.encode(ENGLISH).tolist() == backend.encode(ENGLISH).ids
    assert [*parts.encode("The for"), *parts.encode(" statement", False)] == backend.encode("The for statement").ids


@given(AWKWARD, st.integers(1, 9), st.sampled_from([0, 0.1, 0.5]))
def test_the_pieces_of_a_file_make_up_its_text(tmp_path_factory, text, size, fraction):
    file = written(tmp_path_factory.getbasetemp() / "pieces.txt", text.replace("\r", "\r\n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "PIECE_BYTES", size)
        problems = []
        found = [
            part
            for piece in text_files.pieces(list_files(str(file)), "", fraction, 2)
            for part in piece.texts(problems)
        ]
    assert not problems
    assert "".join(part.content for part in found) == text.replace("\r", "\n")
    assert [part.held_out for part in found] == sorted(part.held_out for part in found)
    assert [part.closes for part in found] == [part is found[-1] for part in found]


@pytest.mark.parametrize("text", [ENGLISH, RUSSIAN, "語句無空格" * 20_000], ids=["english", "russian", "one word"])
def test_one_file_round_trips_and_its_tail_is_validation(text, tmp_path):
    train, val = decoded(written(tmp_path / "a.txt", text), "data.val_fraction=0.1")
    cut = int(0.9 * len(text))
    assert (train, val) == (text[:cut], text[cut:] + END)


def test_many_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", 700)
    text = " ".join((ENGLISH + RUSSIAN).split())
    job, tokenizer, _ = indexed(written(tmp_path / "a.txt", text), "data.val_fraction=0")
    assert len(job.corpus.train.stream.locations) > 10
    assert everything(job.corpus.train) == tokenizer(text + END).input_ids


def test_the_tokenizer_sees_no_validation_text_and_is_the_same_in_every_process(tmp_path):
    file = written(tmp_path / "a.txt", ENGLISH + "zq" * 300)
    _, tokenizer, _ = indexed(file, "data.val_fraction=0.1")
    assert len(tokenizer) == 257 + 200
    assert len(tokenizer("zqzq").input_ids) == 4
    code = "from raymill.models.causal.bpe import *; from raymill.data.files import *; import sys\n"
    code += "settings = BpeSettings('text', 0.1, 200, False, 2)\n"
    code += "print(train(Indexer(sys.argv[2]), list_files(sys.argv[1]), settings).backend_tokenizer.to_str())"
    other = subprocess.check_output([sys.executable, "-c", code, file, tmp_path / "other"])
    assert tokenizers.Tokenizer.from_buffer(other).get_vocab() == tokenizer.get_vocab()


def test_each_epoch_has_other_offsets_and_predicts_every_token(tmp_path):
    for name, part in (("a", range(50)), ("b", []), ("c", range(50, 53)), ("d", range(53, 203))):
        np.array(part, "<u2").tofile(tmp_path / name)
    stream = Stream([str(tmp_path / name) for name in "abcd"], np.array([50, 0, 3, 150]), "<u2")
    train, val, firsts = Windows(stream, 16, ring=True), Windows(stream, 16, ring=False), set()
    plan = Plan(train.lengths, 4, 0)
    for epoch in range(4):
        windows = np.array(train.read(np.arange(len(train)), plan.salt(epoch * plan.steps_per_epoch)))
        assert set(windows[:, 1:].ravel()) == set(range(203))
        assert (np.diff(windows) % 203 == 1).all()
        firsts.add(windows[0, 0])
    assert len(firsts) > 2
    assert val.collate(val.read(np.arange(len(val)), 0))["targets"].tolist() == list(range(1, 203))


def test_a_trillion_tokens_take_no_memory():
    windows = Windows(Stream(["unread"], np.array([10**12]), "<u2"), 1024, ring=True)
    assert windows.lengths.argmax() == 0
    assert len(pickled := pickle.dumps(windows)) < 1000
    assert len(pickle.loads(pickled)) == 10**12 // 1024


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "folder"])
def test_documents_end_with_eos_and_are_held_out_whole(kind, tmp_path):
    documents = [f"Document {number:03} says hello." for number in range(100)]
    path = tiny.write_lines(tmp_path / f"data.{kind}", [{"body": text} for text in documents])
    if kind == "parquet":
        pq.write_table(pa.table({"body": documents}), path)
    if kind == "folder":
        path = [written(tmp_path / "all" / f"{text[9:12]}.TXT", text) for text in documents][0].parent  # noqa: RUF015
    train, val = (text.split(END)[:-1] for text in decoded(path, "data.text_column=body"))
    assert sorted(train + val) == documents
    assert 4 <= len(val) <= 6


def test_a_data_sets_own_split_and_what_is_left_out(tmp_path):
    for name, text in {"train.txt": ENGLISH, "valid.txt": "held out", "test.txt": "unseen", "a.py": "pass"}.items():
        written(tmp_path / "data" / name, text)
    assert decoded(tmp_path / "data") == [ENGLISH + END, "held out" + END]
    notices = " ".join(indexed(tmp_path / "data")[2].notices)
    assert "test.txt" in notices
    assert "a.py" in notices
    assert decoded(tmp_path / "data", f"data.val_path={tmp_path}/data/*.py")[1] == "pass" + END


def test_an_existing_tokenizer(tmp_path):
    base = tiny.pretrained(tmp_path / "base")
    job, _, _ = indexed(written(tmp_path / "a.txt", RUSSIAN), f"data.tokenizer={base}", "data.val_fraction=0")
    assert everything(job.corpus.train) == transformers.AutoTokenizer.from_pretrained(base)(RUSSIAN + END).input_ids


def test_a_file_as_windows_saves_it(tmp_path):
    saved = written(tmp_path / "B.TXT", codecs.BOM_UTF8 + ENGLISH.replace("\n", "\r\n").encode())
    assert decoded(saved) == decoded(written(tmp_path / "a.txt", ENGLISH))


@pytest.mark.parametrize(
    ("name", "content", "override", "message"),
    [
        ("a.txt", "too short", "seed=0", "shorter than one window.*data.max_length is 16"),
        ("a.txt", "", "seed=0", "shorter than one window"),
        ("a.txt", b"caf\xe9 au lait", "seed=0", r"a.txt: not UTF-8 \(byte 0xe9 at offset 3, in a line of 12 bytes\)"),
        ("a.txt", ENGLISH.encode("utf-16"), "seed=0", "a.txt: not UTF-8"),
        ("a.txt", b"a\0b\0" * 99, "seed=0", "a.txt: not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "seed=0", "a.jsonl: line 2: has no `text`"),
        ("a.json", '[{"text": "a"}, 1]', "seed=0", "a.json: record 2: should be a JSON object"),
        ("a.txt", ENGLISH, "data.tokenizer=/nowhere", "data.tokenizer: cannot load /nowhere"),
        ("a.txt", ENGLISH, "model.heads=5", r"hidden \(48\) is no multiple of heads \(5\)"),
        ("a.txt", ENGLISH, "model={arch: gpt, experts: 4}", "experts need arch: llama"),
    ],
    ids=range(10),
)
def test_bad_input_is_named(name, content, override, message, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        indexed(written(tmp_path / name, content), override)
