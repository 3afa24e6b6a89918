"""Reads what `torch.save` wrote as numpy arrays and plain values, without torch and without running any code.

The pickle is interpreted here and not by `pickle.Unpickler`, which an allow-list does not stop from allocating
gigabytes for a five-byte opcode. Its pure-Python twin could be made safe, but reads a code file 40% slower.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from raymill.errors import InputError

MAX_ELEMENTS = 64 << 20
MAX_PICKLE_BYTES = 1 << 20

_DIRECTORY_ENTRY = struct.Struct("<10xH8xI4xHHH8xI")
_END_OF_DIRECTORY = struct.Struct("<10xH4xI")
_NAME_AND_EXTRA = struct.Struct("<26xHH")
_U32 = struct.Struct("<I").unpack_from

_STORAGES = {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGES |= {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "V2"}


def _tensor(
    stored: tuple[np.dtype, bytes], offset: int, shape: tuple[int, ...], strides: Any, *rest: Any
) -> np.ndarray:
    dtype, content = stored
    if len(rest) > 2 and isinstance(rest[2], np.dtype):  # dtypes that are newer than the storage classes
        dtype, rest = rest[2], rest[1:]
    if len(rest) > 2 and rest[2]:
        raise InputError("holds a negated or conjugated view")
    if len(shape) > 32 or not all(type(size) is int for size in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is not a few numbers")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"holds a tensor of more than {MAX_ELEMENTS:,} elements")
    if 0 in shape:
        return np.empty(shape, dtype)
    if not content:
        raise ValueError("a tensor has no data")
    return np.ndarray(shape, dtype, content, offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides])


_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "collections.OrderedDict": dict,
    "torch.Size": lambda sizes: sizes,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
    "torch.storage.UntypedStorage": np.dtype("u1"),
    **{f"torch.{name}Storage": np.dtype(code) for name, code in _STORAGES.items()},
    **{f"torch.{name}": np.dtype(name) for name in ("uint16", "uint32", "uint64")},
}


def _global(module: str, name: str) -> Any:
    try:
        return _GLOBALS[f"{module}.{name}"]
    except KeyError:
        raise InputError(f"the pickle holds {module:.60}.{name:.60}; only tensors and plain values are read") from None


def _set_items(target: dict[Any, Any], items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a nested tuple could take exponential time.
        if type(target) is not dict or isinstance(key, tuple):
            raise InputError("the pickle holds a dict whose keys are not plain values")
        target[key] = value


def _interpret(code: bytes, load_storage: Callable[[Any], Any]) -> Any:
    """Runs the opcodes that pickle protocols 2 to 5 use for plain values, the most frequent first."""
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = 0
    while True:
        op = code[at]
        at += 1
        if op == 0x71:  # BINPUT
            memo[code[at]] = stack[-1]
            at += 1
        elif op == 0x4B:  # BININT1
            stack.append(code[at])
            at += 1
        elif op == 0x58:  # BINUNICODE
            start = at + 4
            at = start + _U32(code, at)[0]
            stack.append(code[start:at].decode("utf-8", "surrogatepass"))
        elif op == 0x28:  # MARK
            marks.append(stack)
            stack = []
        elif op == 0x63:  # GLOBAL
            start, at = at, code.index(b"\n", code.index(b"\n", at) + 1) + 1
            stack.append(_global(*code[start : at - 1].decode().split("\n")))
        elif op == 0x74:  # TUPLE
            items, stack = stack, marks.pop()
            stack.append(tuple(items))
        elif 0x85 <= op <= 0x87:  # TUPLE1 to TUPLE3
            stack[0x84 - op :] = [tuple(stack[0x84 - op :])]
        elif op == 0x52:  # REDUCE: the only callables are those of _GLOBALS
            arguments = stack.pop()
            if type(arguments) is not tuple:
                raise ValueError("a call without arguments")
            stack[-1] = stack[-1](*arguments)
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op]())
        elif op == 0x51:  # BINPERSID
            stack[-1] = load_storage(stack[-1])
        elif op == 0x2E:  # STOP
            return stack.pop()
        elif op == 0x80:  # PROTO
            at += 1
        elif op in (0x75, 0x65):  # SETITEMS, APPENDS
            items, stack = stack, marks.pop()
            (_set_items if op == 0x75 else list.extend)(stack[-1], items)
        elif op == 0x73:  # SETITEM
            _set_items(stack[-3], stack[-2:])
            del stack[-2:]
        elif op == 0x61:  # APPEND
            list.append(stack[-2], stack.pop())
        elif op in _NUMBERS:
            stack.append(_NUMBERS[op].unpack_from(code, at)[0])
            at += _NUMBERS[op].size
        elif op in _COUNTED:
            width, convert = _COUNTED[op]
            start = at + width
            at = start + int.from_bytes(code[at:start], "little")
            stack.append(convert(code[start:at]))
        elif op in (0x68, 0x6A):  # BINGET, LONG_BINGET
            stack.append(memo[code[at] if op == 0x68 else _U32(code, at)[0]])
            at += 1 if op == 0x68 else 4
        elif op in (0x72, 0x94):  # LONG_BINPUT, MEMOIZE
            memo[_U32(code, at)[0] if op == 0x72 else len(memo)] = stack[-1]
            at += 4 if op == 0x72 else 0
        elif op == 0x93 and type(stack[-1]) is type(stack[-2]) is str:  # STACK_GLOBAL
            stack[-2:] = [_global(*stack[-2:])]
        elif op == 0x95:  # FRAME
            at += 8
        else:
            raise InputError(f"the pickle holds more than tensors and plain values (opcode {op:#x})")


_CONSTANTS: dict[int, Callable[[], Any]] = {
    0x29: tuple,
    0x5D: list,
    0x7D: dict,
    0x4E: lambda: None,
    0x88: lambda: True,
    0x89: lambda: False,
}
_NUMBERS = {0x4D: struct.Struct("<H"), 0x4A: struct.Struct("<i"), 0x47: struct.Struct(">d")}
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, bytes.decode),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8A: (1, lambda digits: int.from_bytes(digits, "little", signed=True)),
}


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

    def load_storage(reference: Any) -> tuple[np.dtype, bytes]:
        _, dtype, key, _device, _size = reference
        if not isinstance(dtype, np.dtype) or type(key) is not str:
            raise ValueError("not a storage")
        if key not in storages:
            storages[key] = member(b"data/" + key.encode())
            if sum(map(len, storages.values())) > len(content):
                raise ValueError("storages overlap")
        return dtype, storages[key]

    try:
        members = _members(content)
        if b"byteorder" in members and member(b"byteorder") != b"little":
            raise InputError("was saved on a big-endian machine")
        code = member(b"data.pkl")
        if len(code) > MAX_PICKLE_BYTES:
            raise InputError(f"holds more than {MAX_PICKLE_BYTES:,} bytes besides its tensors")
        return _interpret(code, load_storage)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, struct.error) as error:
        raise InputError(f"damaged torch file ({type(error).__name__}: {error})") from error
