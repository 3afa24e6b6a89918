import os
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest

from raymill import InputError, storage
from raymill.data import cache, files
from raymill.data.index import Indexer, Part


def size_of(location, target):
    return Part({"size": np.array([len(storage.read_bytes(location))])})


def scan(data, cache):
    indexer, built = Indexer(str(cache)), []
    found = indexer.find("data.path", str(data), (".txt",))
    result = indexer.scan(found, (), lambda: built.append(1) or [partial(size_of, file.location) for file in found])
    return result, indexer.fingerprint, bool(built)


@pytest.fixture
def data(tmp_path):
    for name in ("a.txt", "deep/B.TXT", "deep/c.bin", ".hidden.txt", "__MACOSX/a.txt"):
        (path := tmp_path / "data [1]" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(name)
    return tmp_path / "data [1]"


@pytest.mark.parametrize(
    "pattern, names",
    [("", ["a.txt", "deep/B.TXT"]), ("/*.txt", ["a.txt"]), ("/**/b.*", ["deep/B.TXT"]), ("/a.txt", ["a.txt"])],
)
def test_what_a_path_means(pattern, names, data):
    assert [file.name for file in files.find_files(f"{data}{pattern}", (".txt",))] == names


def test_nothing_found_names_the_key(data):
    with pytest.raises(InputError, match=r"data.path: .*gone does not exist"):
        scan(data / "gone", data.parent / "cache")


def test_the_cache_serves_until_a_file_is_edited(data, tmp_path):
    _, fingerprint, _ = scan(data, tmp_path / "cache")
    assert scan(data, tmp_path / "cache")[1:] == (fingerprint, False)
    before = (data / "a.txt").stat()
    (data / "a.txt").write_text("A.txt")
    os.utime(data / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    _, edited, built = scan(data, tmp_path / "cache")
    assert built and edited != fingerprint


def test_moved_data_keeps_its_fingerprint(data, tmp_path):
    assert scan(data, tmp_path / "cache")[1] == scan(shutil.copytree(data, tmp_path / "moved"), tmp_path / "cache")[1]


def test_a_damaged_cache_is_built_again(data, tmp_path):
    scan(data, tmp_path / "cache")
    stored = next((tmp_path / "cache").rglob("index.npz"))
    stored.write_bytes(stored.read_bytes()[:50])
    result, _, built = scan(data, tmp_path / "cache")
    assert built and result["size"].tolist() == [5, 10]


def test_large_data_is_scanned_by_other_processes_in_order(data, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PARALLEL_FROM_BYTES", 0)
    found = files.find_files(str(data), (".txt",))
    tasks = [lambda _, file=file: Part({"size": [file.size], "process": [os.getpid()]}) for file in found]
    result = Indexer(str(tmp_path / "cache")).scan(found, (), lambda: tasks)
    assert result["size"].tolist() == [5, 10]
    assert os.cpu_count() == 1 or os.getpid() not in result["process"]


def test_files_are_looked_at_once_however_many_tasks_there_are(data, tmp_path):
    found = files.find_files(str(data), (".txt",))
    with mock.patch.object(storage, "stat", wraps=storage.stat) as stat:
        Indexer(str(tmp_path / "cache")).scan(found, (), lambda: [partial(size_of, found[0].location)] * 9)
    assert stat.call_count == len(found)


def test_what_was_indexed_of_a_file_that_changed_is_not_used_once_it_is_put_back(data, tmp_path):
    def tasks():
        return [lambda _: (data / "a.txt").write_text("much longer") and Part({"size": [11]})] * 2

    indexer = Indexer(str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"a\.txt: changed while it was being indexed"):
        indexer.scan(indexer.find("data.path", str(data), (".txt",)), (), tasks)
    (data / "a.txt").write_text("a.txt")
    assert scan(data, tmp_path / "cache")[0]["size"].tolist() == [5, 10]
