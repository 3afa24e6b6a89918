"""Whatever request the store fails, a command ends whole or exits 1 with nothing lost."""

import json
import math
import os
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import boto3
import mido
import numpy as np
import pytest
import regression
import safetensors.torch
from clusters import s3_environment
from flaky_s3 import Fault, serve
from support import assert_same_curve, run_command, write_config

import raymill
from raymill.demos import distill as distill_demo
from raymill.demos import seq2seq as seq2seq_demo
from raymill.formats import tfrecord
from raymill.run import lock as ownership
from raymill.run import metrics

KINDS = ("put", "part", "completion", "list", "delete")
# Only a file of over 10 MiB is uploaded in parts.
WIDE = "model.width=1200", "train.schedule=constant", "train.checkpoint_every=1", "train.keep_checkpoints=1"
faults = pytest.mark.parametrize("kind, times", [(kind, times) for kind in KINDS for times in (1, math.inf)])


@pytest.fixture(scope="module")
def server():
    with (
        serve() as (store, port),
        mock.patch.dict(os.environ, env := s3_environment(port)),
        mock.patch("raymill.stores._RETRY_WAITS", (0, 0)),
        mock.patch.object(ownership, "_BEAT_SECONDS", 0.2),
    ):
        yield store, boto3.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"])


class Bucket:
    def __init__(self, store, client):
        self.store, self.client, self.name = store, client, uuid.uuid4().hex
        self.uri, store.fault = f"s3://{self.name}", Fault()
        client.create_bucket(Bucket=self.name)

    def files(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", ())
        keys = [item["Key"] for item in listed if not item["Key"].endswith("/")]
        return {
            key[len(prefix) + 1 :]: self.client.get_object(Bucket=self.name, Key=key)["Body"].read() for key in keys
        }

    def whole_checkpoints(self):
        """Their steps. One that has a manifest and lacks what that lists fails the test."""
        files, steps = self.files("run/checkpoints"), []
        for folder in (name.partition("/")[0] for name in files if name.endswith("manifest-0.json")):
            for name, noted in json.loads(files[f"{folder}/manifest-0.json"])["files"].items():
                assert zlib.crc32(files[f"{folder}/{name}"]) == noted["crc32"]
            steps.append(int(folder.removeprefix("step-")))
        return steps

    def run_failing(self, capsys, fault, *arguments):
        """Runs the command under the fault, and if it fails, again on a sound store."""
        self.store.fault = fault
        code, _, said = run_command(capsys, *arguments)
        self.store.fault = Fault()
        assert code == 0 or (code == 1 and fault.times > 1 and said.splitlines()[-1].startswith("raymill: ")), said
        if code:
            self.after_failure()
            assert run_command(capsys, *arguments)[0] == 0
        return fault.fired

    def after_failure(self):
        pass


@pytest.fixture
def bucket(server):
    made = Bucket(*server)
    yield made
    made.store.fault = Fault()
    for item in made.client.list_objects_v2(Bucket=made.name).get("Contents", ()):
        made.client.delete_object(Bucket=made.name, Key=item["Key"])


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    raymill.train(regression.values(folder, "run", *WIDE, "train.max_steps=3", "train.warmup=0"))
    return folder


def assert_is_the_model(content, reference):
    wanted = safetensors.torch.load_file(reference / "run/model/model.safetensors")
    assert (
        all(weight.equal(wanted.pop(name)) for name, weight in safetensors.torch.load(content).items()) and not wanted
    )


@pytest.mark.slow
@faults
@pytest.mark.parametrize("starts_at", ["/step-00000003/", "/model/.raymill"], ids=["checkpoint", "final model"])
def test_training(starts_at, kind, times, bucket, reference, capsys):
    line = "train", reference / "run/config.yaml", f"output={bucket.uri}/run"
    bucket.after_failure = lambda: max(bucket.whole_checkpoints()) >= 2 or pytest.fail("a checkpoint was lost")
    fired = bucket.run_failing(capsys, Fault(kind, starts_at, times), *line)
    assert fired and bucket.whole_checkpoints()[-1] == 3
    assert_is_the_model(bucket.files("run/model")["model.safetensors"], reference)
    assert json.loads(bucket.files("run")["summary.json"])["status"] == "finished"


def test_a_long_log_is_sent_in_parts_and_joined_once(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_PART_ROWS", 4)
    monkeypatch.setattr(metrics, "_UPLOAD_SECONDS", 0)
    seen = {}

    class Watch(raymill.Callback):
        def on_step(self, run):
            if run.step == 12 and not seen:
                seen.update(bucket.files("run"), steps=metrics.read_columns(run.folder.metrics)["step"].tolist())
                raise KeyboardInterrupt

    config = regression.values(tmp_path, "local")
    with pytest.raises(KeyboardInterrupt):
        raymill.train(config, [f"output={bucket.uri}/run"], callbacks=[Watch()])
    assert "metrics.csv" not in seen and seen["steps"][:10] == list(range(1, 11))
    raymill.train(config, [f"output={bucket.uri}/run"], from_checkpoint=5)
    (tmp_path / "metrics.csv").write_bytes(bucket.files("run")["metrics.csv"])
    raymill.train(config)
    assert_same_curve(tmp_path, tmp_path / "local", tolerance=0)


@faults
def test_an_export(kind, times, bucket, reference, capsys):
    unfinished = {"finished": False, "files": ["old.bin"]}  # so that there is something to delete
    bucket.client.put_object(Bucket=bucket.name, Key="out/.raymill-files.json", Body=json.dumps(unfinished))
    bucket.client.put_object(Bucket=bucket.name, Key="out/old.bin", Body=b"x")
    assert bucket.run_failing(
        capsys, Fault(kind, "", times), "export", reference / "run", "--output", f"{bucket.uri}/out"
    )
    files = bucket.files("out")
    assert files.keys() == {".raymill-files.json", "model.safetensors"}
    assert_is_the_model(files["model.safetensors"], reference)


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    folder = tmp_path_factory.mktemp("material")
    distill_demo.write_teacher(folder / "teacher", width=1024)
    (folder / "corpus.txt").write_text("\n".join(distill_demo.sentences(140, seed=0)))
    (folder / "takes").mkdir()
    seq2seq_demo.write_sound(folder / "takes/a.wav", seq2seq_demo.play(0, 55)[0])
    mido.MidiFile(tracks=[mido.MidiTrack([mido.Message("note_on", note=60, time=480)])]).save(folder / "takes/a.mid")
    return folder


@pytest.mark.slow
@faults
def test_prepare_distill(kind, times, bucket, material, capsys):
    line = "prepare", "distill", "--teacher", material / "teacher", "--corpus", material / "corpus.txt"
    line += "--teacher-dtype", "float32", "--output", f"{bucket.uri}/set"
    assert run_command(capsys, *line)[0] == 0
    wanted = bucket.files("set")
    bucket.client.delete_object(Bucket=bucket.name, Key="set/shard-00000.npz")
    after_the_lock = "shard-00000.npz" if kind == "put" else ""
    assert bucket.run_failing(capsys, Fault(kind, after_the_lock, times), *line)
    assert bucket.files("set") == wanted


@pytest.mark.slow
@faults
def test_prepare_seq2seq(kind, times, bucket, material, capsys):
    bucket.client.put_object(Bucket=bucket.name, Key="set/gone/raymill-shards.json", Body=b"{}")
    line = "prepare", "seq2seq", "--audio", material / "takes", "--output", f"{bucket.uri}/set"
    after_the_lock = "raymill-shards.json" if kind == "put" else ""
    assert bucket.run_failing(capsys, Fault(kind, after_the_lock, times), *line)
    assert json.loads(bucket.files("set")["raymill-shards.json"])["finished"]
    assert sum(1 for _ in tfrecord.read_records(f"{bucket.uri}/set/a.tfrecord")) == np.ceil(5501 / 127)


@pytest.mark.parametrize("kind", ["part", "completion"])
def test_a_store_that_asks_to_slow_down_is_asked_again(kind, bucket, reference, capsys):
    fault = Fault(kind, "", 4, "503 SlowDown")
    bucket.store.fault = fault
    assert run_command(capsys, "export", reference / "run", "--output", f"{bucket.uri}/out")[0] == 0
    assert fault.fired == 4
    assert_is_the_model(bucket.files("out")["model.safetensors"], reference)


@pytest.mark.parametrize("key", ["output", "data.path"])
@pytest.mark.parametrize("cause", ["403", "no bucket"])
def test_a_refusal_is_not_retried(cause, key, bucket, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raymill.stores._RETRY_WAITS", (600,))
    bucket.store.fault = Fault("any" if cause == "403" else None, "", math.inf, "403 AccessDenied")
    config = write_config(tmp_path / "c.yaml", regression.values(tmp_path, "run"))
    code, _, said = run_command(capsys, "train", config, f"{key}={bucket.uri}{'x' * (cause != '403')}/place")
    assert code == 2 and said.startswith(f"raymill: {key}") and said.count("\n") == 1


@pytest.mark.parametrize("killed_before", [False, True])
def test_of_processes_that_start_together_one_gets_the_run(killed_before, bucket):
    if killed_before:
        bucket.client.put_object(Bucket=bucket.name, Key="run/.raymill-claims/0", Body=b"..")
    start, refused = threading.Barrier(3), []

    def hold(_):
        start.wait()
        try:
            with ownership.own(f"{bucket.uri}/run"):
                deadline = time.monotonic() + 20
                while len(refused) < 2 and time.monotonic() < deadline:
                    time.sleep(0.05)
            return "held"
        except raymill.InputError as error:
            refused.append(error)
            return "another process is writing" in str(error) and "refused"

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(hold, range(3))) == ["held", "refused", "refused"]
