import json
import zipfile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymill import InputError
from raymill.formats import tables, zips


def contents(path):
    entries = zips.list_entries(str(path))
    raws = zips.read_raw(str(path), entries)
    return {e.name: zips.unpack_entry(raw, e) for e, raw in zip(entries, raws, strict=True)}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED, large=False):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            with archive.open(name, "w", force_zip64=large) as entry:
                entry.write(content)
    return path


@given(
    st.dictionaries(st.text("abя語 ", min_size=1), st.binary(), max_size=5),
    st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    st.booleans(),
)
def test_zip_entries_come_back(tmp_path_factory, files, method, large):
    assert contents(write_zip(tmp_path_factory.getbasetemp() / "a.zip", files, method, large)) == files


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_a_changed_byte_never_gives_other_content(tmp_path_factory, at, change):
    files = {"a": b"first" * 9, "b": b"second"}
    damaged = bytearray((path := write_zip(tmp_path_factory.getbasetemp() / "b.zip", files)).read_bytes())
    damaged[at % len(damaged)] ^= change
    path.write_bytes(damaged)
    try:
        assert contents(path) == files
    except InputError as error:
        assert str(error)


def test_a_zip_bomb_is_refused_by_its_size(tmp_path):
    with pytest.raises(InputError, match="an entry may have"):
        contents(write_zip(tmp_path / "a.zip", {"a": bytes(zips.MAX_ENTRY_BYTES + 1)}))


@given(
    st.lists(st.text(max_size=9) | st.none(), min_size=1, max_size=12),
    st.integers(1, 40),
    st.sampled_from(["\n", "\r\n"]),
)
def test_slices_of_any_size_give_each_line_once_with_its_number(tmp_path_factory, texts, size, newline):
    path = tmp_path_factory.getbasetemp() / "a.jsonl"
    lines = ["" if text is None else json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    path.write_bytes(newline.join(lines).encode())
    with mock.patch.object(tables, "SLICE_BYTES", size):
        pieces = list(tables.slices(str(path), path.stat().st_size))
        found = [(piece.where(number), record["text"]) for piece in pieces for number, record in piece.records([])]
        found = list(zip(tables.number_lines([where for where, _ in found]), (text for _, text in found), strict=True))
    assert found == [(f"{path}: line {number}", text) for number, text in enumerate(texts, 1) if text is not None]


def test_parquet_rows_are_numbered_across_slices(tmp_path):
    pq.write_table(pa.table({"n": range(1, 11)}), path := str(tmp_path / "a.parquet"), row_group_size=3)
    with mock.patch.object(tables, "SLICE_BYTES", 1):
        found = [
            (piece.where(at), record["n"]) for piece in tables.slices(path, 0) for at, record in piece.records(["n"])
        ]
    assert found == [(f"{path}: row {number}", number) for number in range(1, 11)]
