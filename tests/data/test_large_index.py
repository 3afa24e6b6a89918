"""An index that is too large to hold, here one of over 32 examples."""

import gzip
import json
import os
import pickle
import tempfile
import time
from functools import partial
from unittest import mock

import boto3
import five
import flaky_s3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from clusters import s3_environment
from distill.conftest import DataSets
from support import assert_same_curve

import raymill
from raymill import InputError, storage
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.data import cache as indexing
from raymill.data import parts, read_cache, spans
from raymill.data.examples import Joined
from raymill.data.loading import Loader, prefetch
from raymill.run.folder import asset_hashes


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(indexing, "HELD_EXAMPLES", 32)


def job_of(values, cache, *overrides):
    return index(load_recipe(values, overrides), str(cache))[0]


def contents(examples, ids=None):
    read = examples.read(np.arange(len(examples)) if ids is None else ids, 0) if examples else []
    return [
        repr([np.asarray(part).tobytes() for part in (one[:2] if isinstance(one, tuple | list) else [one])])
        for one in read
    ]


def preferences(folder):
    records = [{"prompt": f"q{at}", "chosen": "yes " * (at % 5 + 1), "rejected": f"no {at}"} for at in range(90)]
    data = tiny.write_lines(folder / "pairs.jsonl", records)
    model = {"name": str(tiny.pretrained(folder / "base"))}
    return {"recipe": "dpo", "output": str(folder / "run"), "data": {"path": str(data)}, "model": model}


@pytest.mark.parametrize("recipe", ["multipack", "distill", "lora", "seq2seq", "dpo"])
def test_windows_hold_every_example_once_and_train(recipe, tmp_path, monkeypatch):
    values = preferences(tmp_path) if recipe == "dpo" else five.config(recipe, tmp_path)
    keys = "data.val_fraction=0.2", "train.max_steps=4", *["data.max_length=16"] * (recipe == "lora")
    held = job_of(values, tmp_path / "held", *keys).corpus
    monkeypatch.setattr(indexing, "HELD_EXAMPLES", 32)
    job = pickle.loads(pickle.dumps(job_of(values, tmp_path / "cache", *keys)))
    train, val = job.corpus.train, job.corpus.val
    assert isinstance(train, Joined) and len(train.parts) > 2
    assert sorted(contents(train) + contents(val)) == sorted(contents(held.train) + contents(held.val))
    assert train.total_length() == train.lengths_of(np.arange(len(train))).sum()
    steps = job.plan.steps_per_epoch
    orders = [
        np.concatenate([row for step in range(at, at + steps) for row in job.plan.rows(step)]) for at in (0, steps)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(len(train))) and (orders[0] != orders[1]).any()
    summary = raymill.train(values, keys)
    assert summary["val_examples"] == len(val) and summary["skipped_steps"] == 0
    assert raymill.evaluate(values["output"])["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-4)


def numbered(folder, files=10, each=100):
    """Each record is two tokens that spell its number, and then a few more."""
    folder.mkdir(exist_ok=True)
    for file in range(files):
        ids = [[at // 200, at % 200, *[7] * (at % 9)] for at in range(file * each, (file + 1) * each)]
        pq.write_table(pa.table({"input_ids": ids}), folder / f"{file:02d}.parquet")
    return tiny.config(folder, folder.parent / "run", "data.max_length=32")


def test_each_window_spans_sorted_data_and_the_job_holds_none(windows, tmp_path):
    job = job_of(numbered(tmp_path / "data"), tmp_path / "cache", "data.val_fraction=0")
    for _, window in job.corpus.train.windows():
        numbers = [200 * tokens[0] + tokens[1] for tokens in window.read(np.arange(len(window)), 0)]
        assert set(np.array(numbers) // 100) == set(range(10))
    assert len(pickle.dumps(job)) < 20_000


def test_a_run_of_version_3_keeps_its_order_beyond_one_window(tmp_path, monkeypatch):
    recipe = load_recipe(numbered(tmp_path / "data"))
    before = index(recipe, str(tmp_path / "held"), version=3)[0]
    monkeypatch.setattr(indexing, "HELD_EXAMPLES", 32)
    after = index(recipe, str(tmp_path / "cache"), version=3)[0]
    for step in (0, 7, 100):
        first, second = (contents(job.corpus.train, np.concatenate(job.plan.rows(step))) for job in (before, after))
        assert first == second


def test_cached_windows_follow_a_new_max_length(windows, tmp_path):
    values = tiny.config(tiny.speech_corpus(tmp_path / "data", 80, 0), tmp_path / "run")
    job_of(values, tmp_path / "cache")
    cached, fresh = (job_of(values, tmp_path / name, "data.max_length=200") for name in ("cache", "fresh"))
    assert {window.pack_length for _, window in cached.corpus.train.windows()} == {200}
    assert cached.plan.rows_per_epoch == fresh.plan.rows_per_epoch


def test_one_large_document_is_never_all_held_out(windows, tmp_path):
    data = tiny.write_lines(tmp_path / "one.jsonl", [{"input_ids": [5] * 200}])
    values = tiny.config(data, tmp_path / "run", "data.max_length=5", "data.val_fraction=0.99")
    corpus = job_of(values, tmp_path / "cache").corpus
    assert len(corpus.train) == 50 and corpus.val is None


def test_whole_batches_of_ids_are_read_as_single_rows_are(tmp_path):
    values = numbered(tmp_path / "data", files=1)
    lines = tiny.write_lines(tmp_path / "ids.jsonl", pq.read_table(tmp_path / "data").to_pylist())
    batched, single = (job_of(values, tmp_path / "cache", *keys).corpus for keys in ((), [f"data.path={lines}"]))
    assert contents(batched.train) == contents(single.train) and contents(batched.val) == contents(single.val)


@pytest.fixture
def tasks(monkeypatch):
    """The files of each task that runs. It fails, as if killed, once `limit` have run."""

    class Done(list):
        limit = None

    done, run = Done(), parts.run

    def counted(task, folder, reads):
        if reads and len(done) == done.limit:
            raise KeyboardInterrupt
        done.extend(storage.name(file.location) for file in reads)
        return run(task, folder, reads)

    monkeypatch.setattr(parts, "run", counted)
    return done


def test_indexing_goes_on_after_a_kill_and_reads_only_new_or_damaged_shards(windows, tasks, tmp_path):
    indexed, tasks.limit = partial(job_of, numbered(tmp_path / "data"), tmp_path / "cache"), 5
    with pytest.raises(KeyboardInterrupt):
        indexed()
    tasks.limit = None
    whole = contents(indexed().corpus.train)
    assert tasks == [f"{file:02d}.parquet" for file in range(10)]
    for name in ("rows", "part-0", "part-0.0.npz"):
        file = max((tmp_path / "cache").glob(f"*/{name}"), key=lambda file: file.stat().st_size)
        file.write_bytes(bytes(file.stat().st_size))
        assert contents(indexed().corpus.train) == whole
    assert len(tasks) == 12
    pq.write_table(pa.table({"input_ids": [[9, 9, 9]]}), tmp_path / "data/03a.parquet")
    corpus = indexed().corpus
    assert tasks[12:] == ["03a.parquet"] and len(corpus.train) + len(corpus.val) == 1001


def test_a_new_compressed_shard_is_the_only_one_that_is_read(tasks, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "bca":
        tasks.clear()
        (data / f"{name}.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": f"about {name}"}).encode()))
        job_of(tiny.config(data, tmp_path / "run"), tmp_path / "cache")
        assert tasks == [f"{name}.jsonl.gz", f"{name}.jsonl"]


def test_cached_token_counts_are_of_the_texts_that_are_trained_on(tmp_path):
    sets = DataSets(tmp_path)
    rows = [row for row in sets.rows(300, longest=5) if len(row[0]) == 4]
    values = sets.config(sets.shards(rows), data={"max_train_examples": 4})
    first = job_of(values, tmp_path / "cache")
    cached, fresh = (job_of(values, tmp_path / name, "data.val_fraction=0.5") for name in ("cache", "fresh"))
    assert asset_hashes(first.corpus.assets) != asset_hashes(fresh.corpus.assets) == asset_hashes(cached.corpus.assets)


@pytest.fixture(scope="module")
def server():
    with flaky_s3.serve() as (store, port), mock.patch.dict(os.environ, env := s3_environment(port)):
        yield store, boto3.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"])


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    """Its URI, and the requests to it. The node's cache is empty."""
    (store, client), name = server, f"b{time.time_ns()}"
    client.create_bucket(Bucket=name)
    (tmp_path / "node").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "node"))
    monkeypatch.setattr(read_cache, "used", False)
    return f"s3://{name}", store.requests


def on_store(values, uri):
    source = values["data"]["path"]
    (storage.copy_folder if os.path.isdir(source) else storage.copy_file)(
        source, target := f"{uri}/{storage.name(source)}"
    )
    return values | {"data": values["data"] | {"path": target, "cache": f"{uri}/cache"}, "output": f"{uri}/run"}


@pytest.mark.parametrize("recipe", ["multipack", "distill", "seq2seq", "gpt"])
def test_a_run_on_a_store_starts_in_few_requests_and_has_the_local_curve(recipe, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("raymill.data.fingerprints._SETTLED_NS", 0)
    (uri, requests), values, counts = bucket, five.config(recipe, tmp_path, "train.max_steps=4"), []
    remote = on_store(values, uri)
    requests.clear()
    job_of(remote, remote["data"]["cache"])
    assert len(requests) < 200  # and not one for each example
    read_cache.trim(0)

    class Count(raymill.Callback):
        def on_step(self, run):
            counts.append(len(requests))

    requests.clear()
    raymill.train(remote, callbacks=[Count()])
    assert counts[0] < 60, "\n".join(map(str, requests[: counts[0]]))
    raymill.train(values)
    storage.copy_file(f"{uri}/run/metrics.csv", str(tmp_path / "copy/metrics.csv"))
    assert_same_curve(tmp_path / "copy", values["output"])


@pytest.mark.parametrize("gigabytes, nodes", [(1.2e-4, 1), (0, 1), (1, 10**6)], ids=["small", "none", "many nodes"])
def test_an_epoch_fetches_its_bytes_about_once_in_a_bounded_cache(gigabytes, nodes, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "HELD_EXAMPLES", 1024 if gigabytes and nodes == 1 else 64)
    monkeypatch.setattr("raymill.data.index_windows._FEWEST_BLOCKS", 4)
    monkeypatch.setattr("raymill.data.loading._EXAMPLES_AHEAD", 256)
    monkeypatch.setattr("raymill.data.loading._CHUNK_EXAMPLES", 128)
    monkeypatch.setenv(read_cache.VARIABLE, str(gigabytes))
    (uri, requests), values = (
        bucket,
        numbered(tmp_path / "data", 2, 4 * indexing.HELD_EXAMPLES // (1 if nodes == 1 and gigabytes else 4)),
    )
    job = job_of(values, f"{uri}/cache", "data.val_fraction=0")
    requests.clear()
    for step in prefetch(Loader(job.corpus.train, job.plan, 4, nodes=nodes), range(job.plan.steps_per_epoch)):
        assert not isinstance(step, InputError)
    fetched = sum(request.sent for request in requests if request.path.endswith("part-0"))
    assert 1 <= fetched / (4 * job.corpus.train.total_length()) < 1.2
    assert sum(file.stat().st_size for file in read_cache.folder().iterdir()) <= (nodes == 1) * read_cache.limit()


def test_the_node_s_cache_is_shared_and_never_serves_a_file_that_was_changed(bucket, tmp_path):
    (uri, requests), values = bucket, five.config("seq2seq", tmp_path)
    remote, original = on_store(values, uri), storage.read_bytes(values["data"]["path"])
    job = job_of(remote, tmp_path / "cache")

    def first_step():
        return Loader(pickle.loads(pickle.dumps(job.corpus.train)), job.plan, 8).load(range(1))[0]

    read_cache.trim(0)
    storage.write_bytes(remote["data"]["path"], bytes(len(original)))
    assert isinstance(first_step(), InputError)
    storage.write_bytes(remote["data"]["path"], original)
    assert not isinstance(first_step(), InputError)
    requests.clear()
    assert not isinstance(first_step(), InputError) and not requests and spans.nodes.get() == 1
