"""What must be the same on Ray."""

import encoders
import numpy as np
import pyarrow as pa
import pytest
import ray
from support import assert_same_curve

import raymill
from raymill.cluster import pool
from raymill.cluster.resources import Placement
from raymill.errors import InputError
from raymill.prepare.distill.command import prepare_distill

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


def test_two_workers_give_the_local_curve(sets):
    raymill.train(sets.config(sets.shards(), "local"))
    summary = raymill.train(sets.config(sets.folder / "data", scale={"engine": "ray", "workers": 2}))
    assert (summary["engine"], summary["hardware"]["workers"]) == ("ray", 2)
    assert_same_curve(sets.folder / "run", sets.folder / "local")


def test_a_student_of_teacher_layers_gives_the_local_curve_when_sharded(sets, corpus):
    encoders.write(sets.folder / "teacher", "roberta")
    prepare_distill(sets.folder / "teacher", corpus, sets.folder / "data", engine="local")
    for name, scale in (("local", {}), ("run", {"engine": "ray", "workers": 2, "strategy": "fsdp"})):
        raymill.train(sets.config(sets.folder / "data", name, scale=scale) | {"model": {"teacher_layers": [0, -1]}})
    assert_same_curve(sets.folder / "run", sets.folder / "local")


def test_an_actor_pool_writes_the_same_files(teacher, corpus, tmp_path):
    options = {"shard_size": 16, "batch_size": 2}
    prepare_distill(teacher, corpus, tmp_path / "local", engine="local", **options)
    prepare_distill(teacher, corpus, tmp_path / "pool", workers=2, **options)
    local, pool = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("local", "pool"))
    assert local == pool and len(local) == 16


def test_ray_data_accepts_a_pool_on_gpus(monkeypatch):
    # Without a GPU the plan can be made but not run.
    done = pa.table({"done": ["3"], "problem": [""]})
    monkeypatch.setattr(ray.data.Dataset, "iter_batches", lambda *_, **__: [done])
    assert list(pool.map_in_actors(lambda: len, [pa.table({"row": [1, 2, 3]})], 1, Placement(0, 1, 1))) == [3]


def test_an_actors_bad_input_is_one_plain_message(teacher, corpus, tmp_path):
    with pytest.raises(InputError, match=r"^--layer: .* is an ONNX file, whose output is fixed$"):
        prepare_distill(teacher, corpus, tmp_path / "out", engine="ray", layer=1)


def test_read_npz_gives_a_row_for_each_text_or_file(sets):
    rows = sets.rows()
    found = sorted(raymill.read_npz(sets.shards(rows)).take_all(), key=lambda row: row["path"])
    for (ids, vectors), row in zip(rows, found, strict=True):
        assert row["original_input_ids"][row["attention_mask"] == 1].tolist() == ids.tolist()
        np.testing.assert_array_equal(row["teacher"][: len(ids)], vectors, strict=True)
    files = raymill.read_npz(sets.samples() / "sample-00000[01].npz", per_file=True).take_all()
    assert sorted(row["teacher"].shape for row in files) == sorted(vectors.shape for _, vectors in rows[:2])
