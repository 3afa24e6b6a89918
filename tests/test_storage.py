from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from raymill import InputError, folders, storage, stores


def flaky_store(folder, failures):
    real = fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())
    outcomes = [OSError("connection reset")] * failures + [mock.DEFAULT]
    system = mock.Mock(open_input_file=mock.Mock(wraps=real.open_input_file, side_effect=outcomes))
    return mock.patch.multiple(stores, _remote_root=lambda _: (system, ""), _RETRY_WAITS=(0, 0, 0, 0))


def test_a_passing_read_error_is_retried_and_a_lasting_one_names_the_file(tmp_path):
    (tmp_path / "a").write_bytes(b"content")
    with flaky_store(tmp_path, 4):
        assert storage.read_bytes("s3://bucket/a") == b"content"
    with flaky_store(tmp_path, 5), pytest.raises(InputError, match="s3://bucket/a: cannot be read: connection reset"):
        storage.read_bytes("s3://bucket/a")


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_output(str(tmp_path / "a")) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_a_local_copy_follows_the_store_and_streams_read_it(tmp_path):
    with mock.patch.object(stores, "_remote_root", lambda _: (fs.LocalFileSystem(), str(tmp_path))):
        for content in (b"old", b"newer"):
            storage.write_bytes("s3://bucket/a", content)
            assert (storage.local_folder("s3://bucket") / "a").read_bytes() == content
        with storage.open_input("s3://bucket/a") as file:
            assert (file.size(), file.read(2), file.read(), file.read_at(9, 3)) == (5, b"ne", b"wer", b"er")


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 40)), max_size=8))
def test_remote_ranges_may_overlap_come_in_any_order_and_pass_the_end(tmp_path_factory, ranges):
    (folder := tmp_path_factory.getbasetemp()).joinpath("ranges").write_bytes(content := bytes(range(256)))
    small = {"_remote_root": lambda _: (fs.LocalFileSystem(), str(folder)), "REQUEST_BYTES": 16, "_EXTENT_BYTES": 64}
    with mock.patch.multiple(stores, **small):
        assert storage.read_ranges("s3://bucket/ranges", ranges) == [content[at : at + size] for at, size in ranges]


def test_a_manifest_cannot_make_a_copy_write_outside_its_target(tmp_path):
    source, outside = tmp_path / "runs/a/model", tmp_path / "outside"
    for name in ("weights", "../note", str(outside)):
        storage.write_bytes(f"{source}/{name}", b"x")
    storage.write_json(f"{source}/{folders.MANIFEST}", {"files": ["weights", "../note", str(outside)]})
    folders.copy(str(source), str(tmp_path / "copy"))
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "copy"}
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {"weights", folders.MANIFEST}
