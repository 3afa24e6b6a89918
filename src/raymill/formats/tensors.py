"""Reads what `torch.save` wrote as numpy arrays and plain values, without torch and without running any code.

The unpickler is the one written in Python, whose opcodes can be restricted. An allow-list of classes does not stop
the faster `pickle.Unpickler` from allocating gigabytes for a five-byte opcode.
"""

import io
import math
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from typing import Any, ClassVar

import numpy as np

from raymill.errors import InputError

MAX_ELEMENTS = 64 << 20
MAX_PICKLE_BYTES = 1 << 20
_CACHED_PICKLES, _CACHED_PICKLE_BYTES = 4096, 512

_DIRECTORY_ENTRY = struct.Struct("<10xH8xI4xHHH8xI")
_END_OF_DIRECTORY = struct.Struct("<10xH4xI")
_NAME_AND_EXTRA = struct.Struct("<26xHH")
_BAD_PICKLE = (pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError, AttributeError, OverflowError)
# What pickle protocols 2 to 5 use for numbers, text, lists, tuples, empty dicts, references and storages.
_PLAIN_OPCODES = (
    (pickle.PROTO + pickle.FRAME + pickle.STOP + pickle.MARK + pickle.NONE + pickle.NEWTRUE + pickle.NEWFALSE)
    + (pickle.BININT + pickle.BININT1 + pickle.BININT2 + pickle.LONG1 + pickle.BINFLOAT)
    + (pickle.BINUNICODE + pickle.SHORT_BINUNICODE + pickle.BINBYTES + pickle.SHORT_BINBYTES)
    + (pickle.EMPTY_LIST + pickle.APPEND + pickle.APPENDS + pickle.EMPTY_DICT)
    + (pickle.EMPTY_TUPLE + pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3)
    + (pickle.BINPUT + pickle.LONG_BINPUT + pickle.MEMOIZE + pickle.BINGET + pickle.LONG_BINGET)
    + (pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.BINPERSID)
)

_STORAGES = {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGES |= {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "V2"}


@dataclass(frozen=True, eq=False)
class _Tensor:
    """What a pickle says of a tensor. Its values lie in another member of the file, the storage named `key`."""

    key: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes, as are the strides
    strides: list[int]

    def array(self, content: bytes) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if not content:
            raise ValueError("a tensor has no data")
        return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)


def _tensor(storage: tuple[np.dtype, str], offset: int, shape: tuple[int, ...], strides: Any, *rest: Any) -> _Tensor:
    dtype, key = storage
    if not isinstance(dtype, np.dtype) or type(key) is not str:
        raise ValueError("not a storage")
    if len(rest) > 2 and isinstance(rest[2], np.dtype):  # dtypes that are newer than the storage classes
        dtype, rest = rest[2], rest[1:]
    if len(rest) > 2 and rest[2]:
        raise InputError("holds a negated or conjugated view")
    if not len(shape) == len(strides) <= 32 or not all(type(size) is int for size in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is not a few numbers")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"holds a tensor of more than {MAX_ELEMENTS:,} elements")
    return _Tensor(key, dtype, tuple(shape), offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides])


_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    # Not `dict` itself, which would take keys that `_set_items` has not checked.
    "collections.OrderedDict": lambda: {},  # noqa: PIE807
    "torch.Size": lambda sizes: sizes,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
    "torch.storage.UntypedStorage": np.dtype("u1"),
    **{f"torch.{name}Storage": np.dtype(code) for name, code in _STORAGES.items()},
    **{f"torch.{name}": np.dtype(name) for name in ("uint16", "uint32", "uint64")},
}


def _refuse_opcode(opcode: int, _: object) -> None:
    raise InputError(f"the pickle holds more than tensors and plain values (opcode {opcode:#x})")


class _Unpickler(pickle._Unpickler):
    """Runs only the opcodes of plain values, and calls only what `_GLOBALS` holds."""

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def find_class(self, module: str, name: str) -> Any:
        if (found := _GLOBALS.get(f"{module}.{name}")) is None:
            raise InputError(f"the pickle holds {module:.60}.{name:.60}; only tensors and plain values are read")
        return found

    def persistent_load(self, reference: Any) -> tuple[np.dtype, str]:
        _, dtype, key, _device, _size = reference
        return dtype, key

    def _call(self) -> None:
        if type(arguments := self.stack.pop()) is not tuple:  # a huge tensor would be unpacked
            raise ValueError("a call without arguments")
        self.stack[-1] = self.stack[-1](*arguments)

    def _set_items(self, items: list[Any]) -> None:
        for key, value in batched(items, 2):
            # Hashing a nested tuple could take exponential time.
            if type(self.stack[-1]) is not dict or isinstance(key, tuple):
                raise InputError("the pickle holds a dict whose keys are not plain values")
            self.stack[-1][key] = value

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **{opcode: partial(_refuse_opcode, opcode) for opcode in range(256)},
        **{opcode: pickle._Unpickler.dispatch[opcode] for opcode in _PLAIN_OPCODES},
        pickle.REDUCE[0]: _call,
        pickle.SETITEM[0]: lambda self: self._set_items([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._set_items(self.pop_mark()),
    }


def _unpickle(code: bytes) -> Any:
    if len(code) > MAX_PICKLE_BYTES:
        raise InputError(f"holds more than {MAX_PICKLE_BYTES:,} bytes besides its tensors")
    return _Unpickler(io.BytesIO(code)).load()


# Unpickling is most of the time that a small file takes, and files whose tensors have one shape have one pickle.
_unpickle_cached = lru_cache(_CACHED_PICKLES)(_unpickle)


def _with_arrays(value: Any, read_storage: Callable[[str], bytes], copies: dict[int, Any]) -> Any:
    """A copy in which each tensor is an array. `copy.deepcopy` takes exponential time over tuples that share parts."""
    if not isinstance(value, _Tensor | dict | list | tuple):
        return value
    if id(value) not in copies:
        if isinstance(value, _Tensor):
            copies[id(value)] = value.array(read_storage(value.key))
        elif isinstance(value, dict):
            copies[id(value)] = {key: _with_arrays(item, read_storage, copies) for key, item in value.items()}
        else:
            copies[id(value)] = type(value)([_with_arrays(item, read_storage, copies) for item in value])
    return copies[id(value)]


def _members(content: bytes) -> dict[bytes, tuple[int, int, int]]:
    """Name without the top folder to (method, header offset, size). `zipfile` would take most of a file's time."""
    count, at = _END_OF_DIRECTORY.unpack_from(content, content.rindex(b"PK\x05\x06"))
    members = {}
    for _ in range(count):
        method, size, name_length, extra_length, comment_length, offset = _DIRECTORY_ENTRY.unpack_from(content, at)
        at += _DIRECTORY_ENTRY.size + name_length
        members[content[at - name_length : at].partition(b"/")[2]] = method, offset, size
        at += extra_length + comment_length
    return members


def load(content: bytes) -> Any:
    """The saved value, with read-only arrays for its tensors. bfloat16 comes back as two raw bytes an element."""
    if not content.startswith(b"PK\x03\x04"):
        raise InputError("not a file that torch.save writes by default (since torch 1.6)")
    storages: dict[str, bytes] = {}

    def member(name: bytes) -> bytes:
        method, offset, size = members[name]
        if method:
            raise InputError("was unpacked and zipped again; save it with torch.save")
        start = offset + _NAME_AND_EXTRA.size + sum(_NAME_AND_EXTRA.unpack_from(content, offset))
        return content[start : start + size]

    def read_storage(key: str) -> bytes:
        if key not in storages:
            storages[key] = member(b"data/" + key.encode())
            if sum(map(len, storages.values())) > len(content):
                raise ValueError("storages overlap")
        return storages[key]

    try:
        members = _members(content)
        if b"byteorder" in members and member(b"byteorder") != b"little":
            raise InputError("was saved on a big-endian machine")
        code = member(b"data.pkl")
        value = _unpickle_cached(code) if len(code) <= _CACHED_PICKLE_BYTES else _unpickle(code)
        return _with_arrays(value, read_storage, {})
    except (*_BAD_PICKLE, struct.error, RecursionError) as error:
        raise InputError(f"damaged torch file ({type(error).__name__}: {error})") from error
