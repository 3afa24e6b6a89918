import io
import json
import shutil
import zipfile

import jiwer
import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from support import assert_survives_sigkill, rows

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.demos.multipack import VOCAB
from raymill.sources.tokens import token_ids


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.pretrained(tmp_path_factory.mktemp("base"))


def saved(value):
    content = io.BytesIO()
    torch.save(value, content)
    return content.getvalue()


def codes(*values):
    return saved({"codes": torch.tensor(values).view(1, 1, -1)})


def write(folder, table, *archives, name="en_us-train"):
    for part in ("data", "neucodec"):
        (folder / "corpus" / part).mkdir(parents=True, exist_ok=True)
    columns = {"neucodec_path": list(table), "sentence": pa.array(table.values(), pa.string())}
    pq.write_table(pa.table(columns), folder / f"corpus/data/{name}.parquet")
    for number, entries in enumerate(archives):
        with zipfile.ZipFile(folder / f"corpus/neucodec/{name}-{number}.zip", "w") as archive:
            for entry, content in entries.items():
                archive.writestr(entry, content)
    return folder / "corpus"


def indexed(corpus, base, *overrides):
    values = tiny.config(corpus, corpus.parent / "run", f"model.name={base}", "data.val_fraction=0", *overrides)
    job, _ = index(load_recipe(values), str(corpus.parent / "cache"))
    examples = job.corpus.train.read(np.arange(len(job.corpus.train)), 0)
    assert list(map(len, examples)) == job.corpus.train.lengths.tolist()
    return job, examples, transformers.AutoTokenizer.from_pretrained(job.corpus.assets)


@pytest.mark.parametrize("space", ["", " "])
def test_an_example_is_what_the_tokenizer_makes_of_its_text(space, base, tmp_path):
    corpus = write(tmp_path, {"a/1.pt": "héllo wörld"}, {"a/1.pt": codes(0, 63, 7)})
    _, (example,), tokenizer = indexed(corpus, base, f"data.spaced={bool(space)}")
    prompt = space.join(["<speech_start>", "<speech_0>", "<speech_63>", "<speech_7>", "<speech_end>"]) + "\n"
    assert token_ids(example).tolist() == tokenizer(f"{prompt}héllo wörld{tokenizer.eos_token}").input_ids
    assert tokenizer.decode(example[example >= 0]) == "héllo wörld" + tokenizer.eos_token
    first = len(transformers.AutoTokenizer.from_pretrained(base))
    assert tokenizer.convert_tokens_to_ids(["<speech_start>", "<speech_end>", "<speech_0>"]) == [
        first,
        first + 1,
        first + 2,
    ]


def test_paths_match_whole_and_then_by_stem(base, tmp_path):
    table = {"x/1.pt": "a", "y\\1.pt": "b", "C:\\old\\place\\2.wav": "c", "prefix/y/3.pt": "d"}
    first = {"x/1.pt": codes(1), "x/3.pt": codes(9), "__MACOSX/x/._2.pt": b"litter"}
    second = {"y\\1.pt": codes(2), "y/2.pt": saved(torch.tensor([3], dtype=torch.int32)), "y/3.pt": codes(4)}
    _, examples, tokenizer = indexed(write(tmp_path, table, first, second), base)
    assert [tokenizer.decode(~example[1]) for example in examples] == [f"<speech_{code}>" for code in (1, 2, 3, 4)]


def test_long_audio_is_not_cut_and_gets_a_pack_of_its_own(base, tmp_path):
    corpus = write(tmp_path, {"1.pt": "a", "2.pt": "b"}, {"1.pt": codes(*[5] * 300), "2.pt": codes(1)})
    job, examples, _ = indexed(corpus, base)
    assert len(examples[0]) == 300 + 5
    assert sorted(row.tolist() for row in job.plan.rows(0)) == [[0], [1]]


class Exploit:
    def __reduce__(self):
        return print, ("ran",)


GOOD = {"a/1.pt": codes(1, 2)}
BAD = {
    "missing": ({"a/2.pt": "x"}, [GOOD], r"parquet: row 1: a/2.pt is in none of"),
    "null": ({"a/1.pt": None}, [GOOD], r"parquet: row 1: `sentence` is null"),
    "ambiguous": ({"c/1.pt": "x"}, [GOOD, {"b/1.pt": codes(1)}], r"ambiguous.*a/1.pt.*b/1.pt"),
    "another's": ({"b/1.pt": "y", "a/1.pt": "x"}, [GOOD], r"row 1: b/1.pt matches only .*belongs to .*row 2"),
    "twice": ({"a/1.pt": "x"}, [GOOD, GOOD], r"ambiguous"),
    "too high": ({"1.pt": "x"}, [{"1.pt": codes(1, VOCAB)}], r"0.zip: 1.pt: the code 64 is outside 0 to 63"),
    "negative": ({"1.pt": "x"}, [{"1.pt": codes(-1)}], r"the code -1"),
    "floats": ({"1.pt": "x"}, [{"1.pt": codes(0.5)}], r"tensor of integers"),
    "two rows": ({"1.pt": "x"}, [{"1.pt": saved(torch.ones(2, 3).int())}], r"shape \[2, 3\]"),
    "code": ({"1.pt": "x"}, [{"1.pt": saved({"codes": Exploit()})}], r"1.pt: the pickle holds __builtin__.print"),
    "cut": ({"1.pt": "x"}, [{"1.pt": codes(1)[:200]}], r"1.pt: damaged"),
    "beyond the context": ({"1.pt": "x"}, [{"1.pt": codes(*[1] * 600)}], r"row 1: has 605 tokens.*context is 512"),
    "no rows": ({}, [GOOD], r"holds no examples"),
    "no zip": ({"1.pt": "x"}, [], r"its codes are missing"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named_before_the_first_step(case, tmp_path, capsys):
    table, archives, message = BAD[case]
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(tiny.config(write(tmp_path, table, *archives), tmp_path / "run"))
    assert not (tmp_path / "run/metrics.csv").exists()
    assert "ran" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage, message", [(lambda z: z[:-40], "not a readable zip"), (lambda z: z[:99] + b"?" + z[100:], "CRC")]
)
def test_a_damaged_zip(damage, message, tmp_path):
    corpus = write(tmp_path, {"a/1.pt": "x"}, GOOD)
    archive = next(corpus.rglob("*.zip"))
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(raymill.InputError, match=f"en_us-train-0.zip.*{message}"):
        raymill.train(tiny.config(corpus, tmp_path / "run"))


def test_a_copy_of_a_table_does_not_double_the_data(base, tmp_path):
    corpus = write(tmp_path, {"a/1.pt": "x"}, GOOD)
    shutil.copy(corpus / "data/en_us-train.parquet", corpus / "data/en_us-train (1).parquet")
    with pytest.raises(raymill.InputError, match=r"belongs to .*\(1\).parquet"):
        indexed(corpus, base)


def test_an_adapters_run_does_not_resume_on_other_weights_or_columns(tmp_path):
    base, corpus = tiny.pretrained(tmp_path / "base"), tiny.speech_corpus(tmp_path / "corpus")
    config = tiny.config(corpus, tmp_path / "run", f"model.name={base}", "model.lora={r: 2}")
    raymill.train(config, ["train.max_steps=1"])
    with pytest.raises(raymill.InputError, match=r"data\.path_column was"):
        raymill.train(config, ["data.path_column=other"])
    weights = safetensors.torch.load_file(base / "model.safetensors")
    safetensors.torch.save_file({name: weight + 1 for name, weight in weights.items()}, base / "model.safetensors")
    with pytest.raises(raymill.InputError, match="from another model"):
        raymill.train(config)


def test_locales_and_skipping_bad_records(base, tmp_path):
    write(tmp_path, {"a/1.pt": "x", "a/2.pt": "y"}, GOOD)
    corpus = write(tmp_path, {"a/1.pt": "z"}, {"a/1.pt": codes(3)}, name="cmn_hans_cn-train")
    job, examples, _ = indexed(corpus, base, "data.skip_bad=true")
    assert (len(examples), job.skipped_records) == (2, 1)
    assert len(indexed(corpus, base, "data.locales=cmn_hans_cn")[1]) == 1
    with pytest.raises(raymill.InputError, match=r"data.locales: the corpus has no de_de"):
        indexed(corpus, base, "data.locales=de_de")


@pytest.mark.parametrize("lora", ["null", "{r: 4}"])
@pytest.mark.parametrize("tied", [True, False])
def test_plain_libraries_load_the_model_and_give_its_validation_loss(tied, lora, tmp_path):
    base = tiny.pretrained(tmp_path / "base", fields=tiny.QWEN | {"tie_word_embeddings": tied})
    corpus, run = tiny.speech_corpus(tmp_path / "corpus"), tmp_path / "run"
    summary = raymill.train(tiny.config(corpus, run, f"model.name={base}", f"model.lora={lora}", "model.overrides={}"))
    loader = transformers.AutoModelForCausalLM if lora == "null" else peft.AutoPeftModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for lm in (
        loader.from_pretrained(run / "model"),
        transformers.AutoModelForCausalLM.from_pretrained(raymill.export(run)),
    ):
        total = count = 0
        with zipfile.ZipFile(corpus / "neucodec/en_us-dev.zip") as archive:
            for row in pq.read_table(corpus / "data/en_us-dev.parquet").to_pylist():
                values = torch.load(io.BytesIO(archive.read(row["neucodec_path"])))["codes"].flatten()
                prompt = "<speech_start>" + "".join(f"<speech_{code}>" for code in values) + "<speech_end>\n"
                asked, answer = tokenizer(prompt).input_ids, tokenizer(row["sentence"] + tokenizer.eos_token).input_ids
                labels = torch.tensor([[-100] * len(asked) + answer])
                total += lm(input_ids=torch.tensor([asked + answer]), labels=labels).loss.item() * len(answer)
                count += len(answer)
        assert summary["val_loss"] == pytest.approx(total / count, rel=1e-5)
    assert summary["val_examples"] == 11
    assert raymill.evaluate(run)["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-5)


def test_added_rows_start_distinct_and_have_their_own_rate(base, tmp_path):
    corpus, run = tiny.speech_corpus(tmp_path / "corpus"), tmp_path / "run"
    raymill.train(tiny.config(corpus, run, f"model.name={base}", "train.max_steps=1", "train.lr=1e-5"))
    before, after = (
        safetensors.torch.load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
        for folder in (base, run / "model")
    )
    first = json.loads((run / "model/raymill.json").read_text())["added_from"]
    assert len(after) == first + 2 + VOCAB
    assert 0 < (after[:first] - before[:first]).abs().max() < 2e-5  # fp32 weights register so small a step
    assert torch.pdist(after[first:]).min() > 0.2 * torch.pdist(before).mean()
    raymill.train(tiny.config(corpus, run, f"model.name={base}", "train.max_steps=2", "train.lr=1e-5"))
    later = safetensors.torch.load_file(run / "model/model.safetensors")["model.embed_tokens.weight"]
    assert (later[first:] - after[first:]).abs().max() > 5e-4


def test_an_overfitted_long_transcript_comes_back_whole_and_errors_count_as_in_jiwer(tmp_path):
    said = {"1.pt": "the quick brown fox jumps over a lazy dog again", "2.pt": "no"}
    entries = {"1.pt": codes(1, 2, 3), "2.pt": codes(9, 8)}
    corpus, run = write(tmp_path, said, entries), tmp_path / "run"
    overrides = "data.val_fraction=0", "train.epochs=120", "train.lr=1e-2", "train.checkpoint_every=1000"
    raymill.train(tiny.config(corpus, run, *overrides))
    for name, content in entries.items():
        (tmp_path / name).write_bytes(content)
        assert raymill.generate(run, [str(tmp_path / name)]) == [said[name]]
    references = {"1.pt": "the quick red fox over a lazy dog", "2.pt": "no way"}
    metrics = raymill.evaluate(run, data=write(tmp_path / "other", references, entries, name="en_us-dev"))
    assert metrics["val_wer"] == pytest.approx(jiwer.wer(list(references.values()), list(said.values())))
    assert metrics["val_cer"] == pytest.approx(jiwer.cer(list(references.values()), list(said.values())))


def test_a_model_that_was_moved_starts_another_run(tmp_path):
    corpus = tiny.speech_corpus(tmp_path / "corpus")
    first = raymill.train(tiny.config(corpus, tmp_path / "first"))
    shutil.move(tmp_path / "first/model", tmp_path / "moved")
    overrides = f"model.init_from={tmp_path / 'moved'}", "train.lr=1e-12", "train.added_lr=1e-12", "train.max_steps=1"
    second = raymill.train(tiny.config(corpus, tmp_path / "second", *overrides))
    assert second["val_loss"] == pytest.approx(first["val_loss"], rel=1e-6)
    assert rows(tmp_path / "second")[0]["train_loss"] < rows(tmp_path / "first")[0]["train_loss"]


def test_sigkill(tmp_path):
    values = tiny.config(tiny.speech_corpus(tmp_path / "corpus"), "", "model.overrides.attention_dropout=0.1")
    assert_survives_sigkill(values, tmp_path)


def test_eval_reads_the_runs_index_unless_that_is_damaged(tmp_path, monkeypatch):
    summary = raymill.train(tiny.config(tiny.speech_corpus(tmp_path / "data"), tmp_path / "run", "train.max_steps=1"))
    before = sorted((tmp_path / "run").rglob("*"))
    with monkeypatch.context() as patch:
        patch.delattr("raymill.data.cache.Cache._build")
        assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"])
    raymill.evaluate(tmp_path / "run", data=tiny.speech_corpus(tmp_path / "other"))
    assert sorted((tmp_path / "run").rglob("*")) == before
    for pattern in ("part-*", "index.npz", "tokenizer.json"):
        damaged = {path: bytes(path.stat().st_size) for path in (tmp_path / "run/cache").rglob(pattern)}
        assert sum(path.write_bytes(zeros) for path, zeros in damaged.items())
        assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"])
        assert all(path.read_bytes() == zeros for path, zeros in damaged.items())
