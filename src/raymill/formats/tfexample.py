"""`tf.train.Example` and `SequenceExample`, by protobuf and without TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from raymill.errors import InputError

# An Example is a SequenceExample without `feature_lists`, so one message reads both.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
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
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
_NUMBERS = {"float_list": np.float32, "int64_list": np.int64}
NOT_AN_EXAMPLE = "is no tf.train.Example"

Value = bytes | str | Sequence[bytes] | np.ndarray


def encode(features: Mapping[str, Value]) -> bytes:
    """An Example. Arrays become lists of floats or of integers, by their type."""
    example = _Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        if isinstance(value, np.ndarray):
            (feature.float_list if value.dtype.kind == "f" else feature.int64_list).value.extend(value.ravel().tolist())
        else:
            value = value.encode() if isinstance(value, str) else value
            feature.bytes_list.value.extend([value] if isinstance(value, bytes) else value)
    return bytes(example.SerializeToString(deterministic=True))


def _parse(content: bytes | memoryview) -> Any:
    try:
        example = _Example.FromString(content)
    except DecodeError:
        raise InputError(NOT_AN_EXAMPLE) from None
    # Protobuf would take a message of another kind for an Example without features.
    if len(UnknownFieldSet(example)) or len(UnknownFieldSet(example.features)):
        raise InputError(NOT_AN_EXAMPLE)
    return example


def decode(content: bytes | memoryview) -> dict[str, list[bytes] | np.ndarray]:
    """An Example's features: a list of bytes, or an array of float32 or int64."""
    features: dict[str, list[bytes] | np.ndarray] = {}
    for name, feature in _parse(content).features.feature.items():
        kind = feature.WhichOneof("kind") or "bytes_list"
        values = getattr(feature, kind).value
        features[name] = values[:] if kind == "bytes_list" else np.array(values, _NUMBERS[kind])
    return features


class _Lists:
    """The values of one feature in many records, joined."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kind: str | None = None
        self.values: Any = []  # numbers stay in a message, as protobuf joins them faster than Python would
        self.ends, self.slots = [0], list[int]()

    def add(self, slot: int, feature: Any) -> None:
        kind = feature.WhichOneof("kind")
        if kind is None:
            return
        if kind != self.kind:
            if self.kind:
                raise InputError(f"feature {self.name!r} is a {kind}, and was a {self.kind} before")
            self.kind, self.values = kind, type(getattr(feature, kind))() if kind in _NUMBERS else []
        if kind == "bytes_list":
            self.values += feature.bytes_list.value[:]
            self.ends.append(len(self.values))
        else:
            self.values.MergeFrom(getattr(feature, kind))
            self.ends.append(len(self.values.value))
        self.slots.append(slot)

    def array(self, count: int) -> pa.Array:
        if self.kind is None:
            return pa.nulls(count)
        if self.kind == "bytes_list":
            return _in_slots(pa.array(self.values, pa.binary()), self.ends, self.slots, count)
        return _in_slots(pa.array(np.array(self.values.value, _NUMBERS[self.kind])), self.ends, self.slots, count)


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


def to_table(contents: Sequence[bytes | memoryview], first: int = 1) -> pa.Table:
    """A row for each record, from record number `first`: a column of lists for each feature, null where it is missing.

    A SequenceExample's feature lists are columns of lists of lists.
    """
    lists: dict[str, _Lists] = {}
    sequences: dict[str, _Sequences] = {}
    for slot, content in enumerate(contents):
        try:
            example = _parse(content)
            features = example.features.feature
            for name in features:
                (lists.get(name) or lists.setdefault(name, _Lists(name))).add(slot, features[name])
            if example.HasField("feature_lists"):
                for name, steps in example.feature_lists.feature_list.items():
                    (sequences.get(name) or sequences.setdefault(name, _Sequences(name))).add(slot, steps)
        except InputError as error:
            raise InputError(f"record {first + slot}: {error}") from error
    if both := lists.keys() & sequences.keys():
        raise InputError(f"record {first} or later: {min(both)!r} names both a feature and a feature list")
    columns: dict[str, _Lists | _Sequences] = {**lists, **sequences}
    if not columns:  # a table without columns would have no rows either
        return pa.table({"": pa.nulls(len(contents))}).select([])
    return pa.table({name: columns[name].array(len(contents)) for name in sorted(columns)})
