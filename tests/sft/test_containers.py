"""The same chats in every container and shape."""

import csv
import gzip
import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from chatting import assistant, config, indexed, shown, user
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_curve, command, write_config

import raymill
from raymill.formats import tables, walkers

PAIRS = [(f'Bake {n}; "crusty", é?' + " Please." * (n % 3), f"{n},5 kg\nby noon" + "!" * n) for n in range(20)]
SHAPES = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "pairs": lambda q, a: {"prompt": q, "completion": a},
    "columns": lambda q, a: {"Order": q, "id": 1, "Reply": a},
}
COLUMNS = "data.prompt_column=Order", "data.completion_column=Reply"
TRAINING = "train.epochs=1", "data.val_fraction=0.1"


def spreadsheet(records, delimiter, title=""):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    rows = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in record.values()] for record in records]
    writer.writerows([records[0], rows[0], [""] * len(records[0]), *rows[1:]])
    return (title + text.getvalue()).encode("utf-8-sig")


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records).encode()


def table(records, write):
    write(pa.Table.from_pylist(records), sink := io.BytesIO())
    return sink.getvalue()


def arrow_file(rows, sink):
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)


def zipped(files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


CONTAINERS = {
    "a.jsonl": lines,
    "lines.json": lines,
    "a.json": lambda records: json.dumps(records, indent=1, ensure_ascii=False).encode("utf-8-sig"),
    "list.jsonl": lambda records: json.dumps(records).encode(),
    "a.csv": lambda records: spreadsheet(records, ";"),
    "titled.CSV": lambda records: spreadsheet(records, ",", "Orders, March\r\n\r\n"),
    "a.tsv": lambda records: spreadsheet(records, "\t"),
    "a.parquet": lambda records: table(records, pq.write_table),
    "a.arrow": lambda records: table(records, arrow_file),
    "a.jsonl.gz": lambda records: gzip.compress(lines(records)),
    "a.csv.zst": lambda records: pa.compress(spreadsheet(records, ","), "zstd", asbytes=True),
    "a.zip": lambda records: zipped(
        {"x/1.jsonl": lines(records[:7]), "x/2.json": lines(records[7:]), "__MACOSX/._1.jsonl": "?"}
    ),
    "saved": None,
}


def write(folder, container, shape):
    records = [SHAPES[shape](*pair) for pair in PAIRS]
    if CONTAINERS[container]:
        (folder / container).write_bytes(CONTAINERS[container](records))
    else:
        datasets.DatasetDict(train=datasets.Dataset.from_list(records)).save_to_disk(folder / container)
    return folder / container


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    raymill.train(config(write(folder, "a.jsonl", "messages"), model("smollm2"), folder / "run", *TRAINING))
    return folder / "run"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("container", CONTAINERS)
def test_the_curve_is_the_same(container, shape, reference, model, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SLICE_BYTES", 700 if shape in ("messages", "columns") else tables.SLICE_BYTES)
    keys = (*TRAINING, *COLUMNS) if shape == "columns" else TRAINING
    raymill.train(config(write(tmp_path, container, shape), model("smollm2"), tmp_path / "run", *keys))
    assert_same_curve(tmp_path / "run", reference, tolerance=0)


@pytest.mark.parametrize("recipe", ["lora", "multipack", "gpt"])
def test_each_recipe_reads_text_in_a_json_list_with_its_line_breaks(recipe, model, tmp_path):
    texts = ["# Rye\nFlour,  salt.\n\nBake to the end", "# Bun\nMilk."]
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": text} for text in texts]).encode()))
    keys = ["model={}", "data.merges=0", "data.max_length=8"] if recipe == "gpt" else []
    examples = shown(tmp_path / "a.json.gz", model("smollm2"), tmp_path, f"recipe={recipe}", *keys)
    text = "".join(example[2 * (recipe == "gpt" and at > 0) :] for at, example in enumerate(examples))
    assert all(each in text.replace("⟦", "").replace("⟧", "") for each in texts)


@pytest.mark.parametrize("typed", [False, True])
def test_parquet_gives_back_what_was_written(typed, model, tmp_path):
    """A struct has the keys of all rows. `datasets` stores uneven values as JSON, in which a null stays."""
    arguments = [{"bread": "rye", "size": None} if typed else {"bread": "rye"}, {"count": 2}]
    calls = [[{"function": {"name": "stock", "arguments": each}}] for each in arguments]
    records = [{"messages": [user('"Rye"'), assistant("", tool_calls=each)]} for each in calls]
    message = {
        "role": datasets.Value("string"),
        "content": datasets.Json(),
        "tool_calls": datasets.List(datasets.Json()),
    }
    features = datasets.Features(messages=datasets.List(message)) if typed else None
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    records = list(datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=tmp_path)) if typed else records
    wanted = shown(tiny.write_lines(tmp_path / "a.jsonl", records), model("qwen2_5"), tmp_path)
    assert shown(tmp_path / "a.parquet", model("qwen2_5"), tmp_path) == wanted and json.dumps(arguments[0]) in wanted[0]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", b'[{"text": "a"}, {"text": "b"', "a.json: .*not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "a.json: .*not valid JSON"),
        ("a.json", b'[{"text": "a"}][{"text": "b"}]', "a.json: .*more follows"),
        ("a.json", b'[{"text": "a"}, {"text": "caf\xe9"}]', "a.json: record 2: not UTF-8"),
        ("a.json", b"[" * 100_000, "a.json: not a readable"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "a.csv: .*unclosed quote"),
        ("a.csv", b"prompt,completion\na,b\nc,d, e\n", "a.csv: row 3: has 3 cells"),
        ("a.csv", b"prompt,completion\na,caf\xe9\n", "a.csv: row 2: not UTF-8"),
        ("a.csv", b"prompt,completion,prompt\na,b,c\n", "two columns are named `prompt`"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": 1}'), "a.jsonl.gz: line 2: `text` should be"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "a.jsonl.gz: is damaged or cut short"),
        ("a.jsonl.zst", pa.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-3], "a.jsonl.zst: is damaged"),
        ("a.zip", zipped({"x/b.json": b'[{"text": "a"}, 1]'}), "a.zip/x/b.json: record 2"),
        ("a.zip", zipped({"b.json": b'[{"text": "a"}]'})[:-30], "a.zip: not a readable zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, message, model, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(raymill.InputError, match=message) as refusal:
        indexed(tmp_path / name, model("smollm2"), tmp_path)
    assert "/cache/" not in str(refusal.value)


@pytest.mark.parametrize("container", ["a.json", "lines.json", "a.csv", "titled.CSV", "a.arrow"])
@given(texts=st.lists(st.text('a é\n\r",;]}\\', max_size=9), min_size=1, max_size=9), size=st.integers(1, 99))
def test_slices_of_any_size_give_each_record_once(container, tmp_path_factory, texts, size):
    records, path = (
        [{"id": str(n), "text": text} for n, text in enumerate(texts)],
        tmp_path_factory.getbasetemp() / container,
    )
    path.write_bytes(CONTAINERS[container](records))

    def read():
        pieces = tables.slices(str(path), path.stat().st_size, ["id", "text"])
        return [(piece.where(number), record) for piece in pieces for number, record in piece.records(["id", "text"])]

    whole = read()
    with mock.patch.object(tables, "SLICE_BYTES", size), mock.patch.object(walkers, "_CHUNK_BYTES", 40 + size):
        assert read() == whole and [record for _, record in whole] == records


def test_spaces_after_commas_are_dropped_only_if_the_header_has_them(model, tmp_path):
    for header, answer in (("prompt, completion", "b"), ("prompt,completion", " b")):
        (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
        assert shown(tmp_path / "a.csv", model("smollm2"), tmp_path, "data.chat=false") == [f"a⟦{answer}</s>⟧"]


def test_a_folder_gives_each_example_once_and_names_the_rest(model, tmp_path):
    (data := tmp_path / "data").mkdir()
    for container in ("a.json", "a.csv", "a.jsonl.gz", "a.zip", "lines.json"):
        write(data, container, "alpaca")
    (data / "prices.csv").write_text("bread,price\nrye,3\n")
    job, indexer = indexed(data, model("smollm2"), tmp_path)
    assert len(job.corpus.train) == 2 * len(PAIRS)
    assert indexer.places["left out"] == [str(data / name) for name in ("a.json", "a.jsonl.gz", "a.zip", "prices.csv")]


@pytest.fixture
def hub():
    """The address of a stand-in for the hub, which has one data set."""
    commit, records = "c" * 40, [SHAPES["messages"](*pair) for pair in PAIRS]
    files = {"README.md": b"# Orders", "data/train-00000-of-00001.parquet": table(records, pq.write_table)}
    listing = [
        {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
        for name in files
    ]
    pages = {f"/datasets/bakery/orders/resolve/{commit}/{name}": files[name] for name in files}
    info = {"id": "bakery/orders", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    pages["/api/datasets/bakery/orders/revision/main"] = pages["/api/datasets/bakery/orders"] = json.dumps(
        info
    ).encode()
    pages[f"/api/datasets/bakery/orders/tree/{commit}"] = json.dumps(listing).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = pages.get(self.path.partition("?")[0].replace("%2F", "/"), b"")
            self.send_response(200 if content else 404)
            headers = {
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha1(content).hexdigest(),
                "Content-Length": len(content),
            }
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_prompts_that_cannot_be_downloaded_are_refused(reference, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(raymill.InputError, match="cannot download hf://datasets/bakery/none"):
        raymill.generate(reference, ["hf://datasets/bakery/none/a.jsonl"])


@pytest.mark.slow
def test_a_data_set_on_the_hub(hub, reference, model, tmp_path):
    file = write_config(
        tmp_path / "c.yaml", config("hf://datasets/bakery/orders", model("smollm2"), tmp_path / "run", *TRAINING)
    )
    env = {"HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    result = command("train", file, env=env)
    assert result.returncode == 0, result.stderr
    assert_same_curve(tmp_path / "run", reference, tolerance=0)
    result = command(
        "check",
        file,
        "data.path=hf://datasets/bakery/orders@main/data/*.parquet",
        "data.val_path=hf://datasets/bakery/none",
        env=env,
    )
    assert result.returncode == 2 and "data.val_path: cannot download hf://datasets/bakery/none" in result.stderr
