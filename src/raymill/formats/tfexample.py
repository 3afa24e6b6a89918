"""`tf.train.Example` and `SequenceExample`, by protobuf and without TensorFlow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from raymill.errors import InputError

# An Example is a SequenceExample without `feature_lists`, so one message reads both. A Feature leaves its
# numbers as bytes, so that those of many records are parsed straight into one list.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_BYTES oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_BYTES oneof_index: 0 }
}
message_type { name: "FeatureList" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type {
  name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type {
  name: "FeatureLists" field { name: "feature_list" number: 1 label: LABEL_REPEATED type_name: "FeatureListEntry" }
  nested_type {
    name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "FeatureList" }
  }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type_name: "FeatureLists" }
}
"""
# A pool of its own, so that TensorFlow's classes can be loaded beside these.
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example, _FloatList, _Int64List = (
    message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name)) for name in ("Example", "FloatList", "Int64List")
)
_NUMBERS = {"float_list": (_FloatList, np.float32), "int64_list": (_Int64List, np.int64)}
_NOT_AN_EXAMPLE = "is no tf.train.Example"
TABLE_BYTES, _TABLE_ROWS = 4 << 20, 2048

type Value = bytes | str | Sequence[bytes] | np.ndarray


def encode(features: Mapping[str, Value]) -> bytes:
    """An Example. Arrays become lists of floats or of integers, by their type."""
    example = _Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        if isinstance(value, np.ndarray):
            kind = "float_list" if value.dtype.kind == "f" else "int64_list"
            setattr(feature, kind, _NUMBERS[kind][0](value=value.ravel().tolist()).SerializeToString())
        else:
            value = value.encode() if isinstance(value, str) else value
            feature.bytes_list.value.extend([value] if isinstance(value, bytes) else value)
    return bytes(example.SerializeToString(deterministic=True))


def _parse(content: bytes | memoryview) -> tuple[Any, Any]:
    """The message, and its features by name."""
    example = _Example.FromString(content)
    features = example.features
    # Protobuf would take a message of another kind for an Example without features.
    if UnknownFieldSet(example) or UnknownFieldSet(features):
        raise DecodeError
    return example, features.feature


def _values(feature: Any) -> list[bytes] | np.ndarray:
    if (kind := feature.WhichOneof("kind")) not in _NUMBERS:
        return feature.bytes_list.value[:]
    message, dtype = _NUMBERS[kind]
    return np.array(message.FromString(getattr(feature, kind)).value, dtype)


def decode(content: bytes | memoryview) -> dict[str, list[bytes] | np.ndarray]:
    """An Example's features: a list of bytes, or an array of float32 or int64."""
    try:
        features = _parse(content)[1]
        return {name: _values(features[name]) for name in features}
    except DecodeError:
        raise InputError(_NOT_AN_EXAMPLE) from None


class _Lists:
    """The values of one feature in many records, joined."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kind: str | None = None
        self.ends, self.slots = [0], list[int]()
        # From Arrow's memory pool, which is reused. malloc would return so large a block to the kernel each time.
        self.strings, self.string_ends = memoryview(bytearray()), [0]

    def _begin(self, kind: str) -> None:
        if self.kind:
            raise InputError(f"feature {self.name!r} is a {kind}, and was a {self.kind} before")
        self.kind = kind
        if kind in _NUMBERS:
            self.numbers = _NUMBERS[kind][0]()
            self.values = self.numbers.value

    def _grow(self, used: int, needed: int) -> None:
        strings = memoryview(pa.allocate_buffer(needed + min(64 * needed, max(used, TABLE_BYTES)) + 1)).cast("B")
        strings[:used] = self.strings[:used]
        self.strings = strings

    def add(self, slot: int, feature: Any) -> None:
        kind = feature.WhichOneof("kind")
        if kind is None:
            return
        if kind != self.kind:
            self._begin(kind)
        if kind == "bytes_list":
            ends = self.string_ends
            for string in feature.bytes_list.value[:]:
                if (end := ends[-1] + len(string)) >= len(self.strings):
                    self._grow(ends[-1], end)
                self.strings[ends[-1] : end] = string
                ends.append(end)
            self.ends.append(len(ends) - 1)
        else:
            self.numbers.MergeFromString(getattr(feature, kind))
            self.ends.append(len(self.values))
        self.slots.append(slot)

    def array(self, count: int) -> pa.Array:
        if self.kind is None:
            return pa.nulls(count)
        if self.kind in _NUMBERS:
            values = pa.array(np.array(self.values, _NUMBERS[self.kind][1]))
        else:
            buffers = np.array(self.string_ends, np.int32), self.strings[: self.string_ends[-1]]
            values = pa.Array.from_buffers(pa.binary(), self.ends[-1], [None, *map(pa.py_buffer, buffers)])
        return _in_slots(values, self.ends, self.slots, count)


class _Sequences:
    """One feature list of many records."""

    def __init__(self, name: str) -> None:
        self.steps = _Lists(name)
        self.ends, self.slots = [0], list[int]()

    def add(self, slot: int, features: Any) -> None:
        for step, feature in enumerate(features.feature, self.ends[-1]):
            self.steps.add(step, feature)
        self.ends.append(self.ends[-1] + len(features.feature))
        self.slots.append(slot)

    def array(self, count: int) -> pa.Array:
        return _in_slots(self.steps.array(self.ends[-1]), self.ends, self.slots, count)


def _in_slots(values: pa.Array, ends: list[int], slots: list[int], count: int) -> pa.Array:
    """`count` lists: the runs of values in the given slots, and null in the others."""
    if len(slots) == count:
        return pa.ListArray.from_arrays(np.array(ends, np.int32), values)
    every = np.arange(count + 1)
    offsets = np.array(ends, np.int32)[np.searchsorted(slots, every)]
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(~np.isin(every[:-1], slots)))


def _table(lists: dict[str, _Lists], sequences: dict[str, _Sequences], count: int, location: str) -> pa.Table:
    columns: dict[str, _Lists | _Sequences] = {**lists, **sequences}
    if len(columns) < len(lists) + len(sequences):
        raise InputError(
            f"{location}: {min(lists.keys() & sequences.keys())!r} names both a feature and a feature list"
        )
    if not columns:  # a table without columns would have no rows either
        return pa.table({"": pa.nulls(count)}).select([])
    return pa.table({name: columns[name].array(count) for name in sorted(columns)})


def to_tables(contents: Iterable[bytes | memoryview], location: str, first: int = 1) -> Iterator[pa.Table]:
    """A row for each record, from record number `first`: a column of lists for each feature, null where it is missing.

    A SequenceExample's feature lists are columns of lists of lists.
    """
    lists: dict[str, _Lists] = {}
    sequences: dict[str, _Sequences] = {}
    slot = size = 0
    for content in contents:
        try:
            example, features = _parse(content)
            for name in features:
                (lists.get(name) or lists.setdefault(name, _Lists(name))).add(slot, features[name])
            if example.HasField("feature_lists"):
                for name, steps in example.feature_lists.feature_list.items():
                    (sequences.get(name) or sequences.setdefault(name, _Sequences(name))).add(slot, steps)
        except (DecodeError, InputError) as error:
            cause = error if isinstance(error, InputError) else _NOT_AN_EXAMPLE
            raise InputError(f"{location}: record {first + slot}: {cause}") from error
        slot, size = slot + 1, size + len(content)
        if size > TABLE_BYTES or slot == _TABLE_ROWS:
            yield _table(lists, sequences, slot, location)
            lists, sequences, first, slot, size = {}, {}, first + slot, 0, 0
    if slot:
        yield _table(lists, sequences, slot, location)
