"""The framing and the Example codec, against the `tfrecord` package and against damage."""

import gzip
import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tfrecord as reference
from hypothesis import given, settings
from hypothesis import strategies as st
from seq2seq.made import write
from tfrecord import example_pb2

from raymill import InputError
from raymill.formats import tfexample, tfrecord
from raymill.formats.tfrecord import locate_records


def read(path, *part):
    return [bytes(content) for content in tfrecord.read_records(str(path), *part)]


def table_of(contents, first=1):
    (table,) = tfexample.to_tables(contents, "a.tfrecord", first)
    return table


def framed(contents):
    file = io.BytesIO()
    tfrecord.write_records(file, contents)
    return file.getvalue()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "a.tfrecord"


contents = st.lists(st.binary(max_size=80), max_size=12)
integers = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5).map(lambda values: np.array(values, np.int64))
floats = st.lists(st.floats(width=32, allow_nan=False), max_size=5).map(lambda values: np.array(values, np.float32))
strings = st.lists(st.binary(max_size=9), max_size=3)
examples = st.fixed_dictionaries({}, optional={"whole": integers, "real": floats, "téxt": strings})


def test_each_package_reads_what_the_other_writes(tmp_path):
    values = {"bytes": b"\x00a\xff", "floats": np.float32([0.5, -3e30]), "ints": np.int64([-1, 0, 2**62])}
    (theirs,) = reference.tfrecord_loader(str(write(tmp_path / "ours", [tfexample.encode(values)])), None)
    np.testing.assert_equal(theirs, values)
    writer = reference.TFRecordWriter(str(tmp_path / "theirs"))
    writer.write({name: (value, name[:-1]) for name, value in values.items()})
    writer.close()
    (content,) = read(tmp_path / "theirs")
    np.testing.assert_equal(tfexample.decode(content), values | {"bytes": [values["bytes"]]})
    assert framed([content]) == (tmp_path / "theirs").read_bytes()


@given(contents, st.booleans(), st.integers(1, 200))
def test_records_come_back_whatever_the_chunks(file, records, packed, chunk):
    file.write_bytes(gzip.compress(framed(records)) if packed else framed(records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrecord, "_CHUNK", chunk)
        assert read(file) == records


@given(st.lists(st.one_of(st.binary(max_size=80), contents.map(framed)), max_size=12), st.integers(8, 300))
def test_the_index_is_right_when_content_looks_like_records(file, records, piece):
    write(file, records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrecord, "PIECE_BYTES", piece)
        bounds = locate_records(str(file))[0].tolist()
    assert bounds == np.cumsum([0] + [len(record) + 16 for record in records]).tolist()
    middle = len(records) // 2
    assert read(file, bounds[middle], bounds[-1]) == records[middle:]


def test_the_index_reads_headers_alone(tmp_path, monkeypatch):
    path, sizes = write(tmp_path / "a", [bytes(100_000)] * 20), []

    class Counting(io.FileIO):
        def size(self):
            return path.stat().st_size

        def read_at(self, size, offset):
            sizes.append(size)
            self.seek(offset)
            return self.read(size)

    monkeypatch.setattr(tfrecord.storage, "open_input", Counting)
    assert len(locate_records(str(path))[0]) == 21
    assert sizes == [12, *[4 + 12] * 19, 4]  # and the CRC before each


@settings(max_examples=300)
@given(contents.filter(bool), st.data())
def test_any_flipped_bit_or_cut_names_its_record(file, records, data):
    whole = bytearray(framed(records))
    at, ends = data.draw(st.integers(0, len(whole) - 1)), np.cumsum([len(record) + 16 for record in records])
    number = np.searchsorted(ends, at, "right") + 1
    whole[at] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(whole)
    with pytest.raises(InputError, match=f"a.tfrecord: record {number}: the CRC of its"):
        read(file)
    file.write_bytes(whole[:at])
    if at and at not in ends:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tfrecord, "PIECE_BYTES", 50)
            for reader in (read, locate_records):
                with pytest.raises(InputError, match=f"a.tfrecord: record {number}: truncated"):
                    reader(str(file))


@settings(max_examples=300)
@given(contents.filter(bool), st.data())
def test_a_damaged_gzip_stream_is_refused_or_unchanged(file, records, data):
    whole = bytearray(gzip.compress(framed(records), mtime=0))
    at = data.draw(st.integers(1, len(whole) - 1))
    whole[at:] = data.draw(st.sampled_from([b"", bytes([whole[at] ^ 0x10]) + whole[at + 1 :]]))
    file.write_bytes(whole)
    try:
        assert read(file) == records
    except InputError as error:
        assert "a.tfrecord: record" in str(error)


@pytest.mark.parametrize(("length", "cause"), [(5 << 40, "its length field says 5,497"), (200 << 20, "truncated")])
def test_a_huge_length_with_a_right_crc_allocates_nothing(file, length, cause):
    file.write_bytes(framed([b"good"]) + struct.pack("<QI", length, tfrecord.length_crc(length)) + b"short")
    tracemalloc.start()
    for reader in (read, locate_records):
        with pytest.raises(InputError, match=f"record 2: {cause}"):
            reader(str(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_compression_is_told_by_content(file):
    looks_gzipped = [bytes(0x8B1F)]
    assert read(write(file, looks_gzipped)) == looks_gzipped
    file.write_bytes(gzip.compress(framed([b"a"])) + gzip.compress(framed([b"b"])))
    assert read(file) == [b"a", b"b"]
    file.write_bytes(zlib.compress(framed([b"a"])))
    assert read(file) == [b"a"]


@given(st.lists(examples, min_size=1, max_size=6))
def test_a_table_has_each_feature_and_null_where_it_is_missing(rows):
    table = table_of([tfexample.encode(row) for row in rows])
    table.validate(full=True)
    assert table.num_rows == len(rows)
    assert table.column_names == sorted({name for row in rows for name in row})
    for name in table.column_names:
        assert table[name].to_pylist() == [list(row[name]) if name in row else None for row in rows]


def test_many_records_make_several_tables():
    rows = [{"id": [number], "text": [bytes([number % 251]) * (number % 7) ** 5]} for number in range(5000)]
    contents = [tfexample.encode(row | {"id": np.array(row["id"])}) for row in rows]
    tables = list(tfexample.to_tables(contents, "a.tfrecord"))
    assert len(tables) > 2
    assert [row for table in tables for row in table.to_pylist()] == rows
    with pytest.raises(InputError, match="record 5001"):
        list(tfexample.to_tables([*contents, b"junk"], "a.tfrecord"))


def test_feature_lists_are_lists_of_lists():
    example = example_pb2.SequenceExample()
    example.context.feature["id"].int64_list.value.append(7)
    example.context.feature["unset"].Clear()
    steps = example.feature_lists.feature_list["steps"].feature
    steps.add().float_list.value.extend([1, 2])
    steps.add()
    steps.add().float_list.value.append(3)
    assert table_of([tfexample.encode({"id": np.array([6])}), example.SerializeToString()]).to_pylist() == [
        {"id": [6], "steps": None, "unset": None},
        {"id": [7], "steps": [[1, 2], None, [3]], "unset": None},
    ]


def test_integers_that_are_not_packed_are_read():
    feature = b"\x1a\x04\x08\x05\x08\x06"
    content = b"\x0a\x0d\x0a\x0b\x0a\x01x\x12\x06" + feature
    assert tfexample.decode(content)["x"].tolist() == [5, 6]


def test_other_messages_and_changing_kinds_are_refused():
    number, text = tfexample.encode({"x": np.array([1])}), tfexample.encode({"x": "one"})
    with pytest.raises(InputError, match="record 11: feature 'x' is a bytes_list"):
        table_of([number, text], first=10)
    for content in (b"hello world", b"\x1a\x07GATTACA"):
        with pytest.raises(InputError, match=r"record 2: is no tf\.train\.Example"):
            table_of([number, content])


@settings(max_examples=500)
@given(examples.map(tfexample.encode), st.integers(0, 60), st.integers(0, 3), st.binary(max_size=4))
def test_a_mangled_example_is_refused_or_read_as_the_reference_reads_it(content, at, removed, added):
    content = content[:at] + added + content[at + removed :]
    try:
        ours = tfexample.decode(content)
        assert table_of([content]).num_rows == 1
    except InputError:
        return
    theirs = example_pb2.Example.FromString(content).features.feature
    assert ours.keys() == set(theirs)
    for name, feature in theirs.items():
        np.testing.assert_equal(
            list(ours[name]), list(getattr(feature, feature.WhichOneof("kind") or "float_list").value)
        )
