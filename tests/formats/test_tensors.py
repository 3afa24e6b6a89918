import contextlib
import io
import pickle
import tracemalloc
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raymill import InputError
from raymill.formats import tensors

DTYPES = [torch.int64, torch.int32, torch.int16, torch.uint8, torch.uint16, torch.bool, torch.float32, torch.float16]


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    tensor = torch.arange(int(np.prod(shape))).to(draw(st.sampled_from(DTYPES))).view(shape)
    tensor = tensor[tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3))) for _ in shape)]
    tensor = tensor.permute(draw(st.permutations(range(len(shape))))) if shape else tensor
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


plain = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(min_size=1)
)
values = st.recursive(
    views() | plain,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def saved(value, **options):
    content = io.BytesIO()
    torch.save(value, content, **options)
    return content.getvalue()


def comparable(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return type(value)(map(comparable, value)) if isinstance(value, list | tuple) else value


@given(values, st.sampled_from([2, 4]), st.sampled_from(["cpu", "cuda:0"]))
def test_it_reads_what_torch_reads(value, protocol, device):
    with mock.patch("torch.serialization.location_tag", return_value=device):
        content = saved(value, pickle_protocol=protocol)
    wanted = torch.load(io.BytesIO(content), "cpu", weights_only=True) if protocol == 2 else value
    assert comparable(tensors.load(content)) == comparable(wanted)


def test_files_with_one_pickle_keep_their_own_values():
    for first in (0, 5, 0):
        value = tensors.load(saved({"codes": torch.arange(first, first + 3), "tags": ["a"]}))
        assert comparable(value) == {"codes": ("int64", (3,), [first, first + 1, first + 2]), "tags": ["a"]}
        value["tags"].append(value.pop("codes"))


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("value", [1, torch.ones(1)], ids=["number", "tensor"])
def test_shared_values_stay_shared_and_deep_ones_are_refused(kind, value):
    for _ in range(60):
        value = kind([value, value])
    first, second = tensors.load(saved(value))
    assert first is second
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x04N" + b"\x85" * 5000 + b".")
    with pytest.raises(InputError, match="damaged"):
        tensors.load(content.getvalue())


SAMPLE = saved({"codes": torch.arange(9).view(1, 1, 9), "id": [1, "a"]})


@settings(max_examples=600)
@given(
    st.dictionaries(st.integers(0, 330) | st.integers(0, len(SAMPLE) - 1), st.integers(0, 255), min_size=1, max_size=4)
)
def test_damage_is_an_input_error_and_takes_no_memory(changes):
    content = bytearray(SAMPLE)
    for at, byte in changes.items():
        content[at] = byte
    tracemalloc.start()
    with contextlib.suppress(InputError):
        tensors.load(bytes(content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("value", [np.int64(3), len, {1, 2}, torch.nn.Linear(1, 1)], ids=type)
def test_other_objects_are_refused(value):
    with pytest.raises(InputError, match="plain values"):
        tensors.load(saved({"codes": value}))


def test_a_view_cannot_reach_outside_its_storage():
    source, target = zipfile.ZipFile(io.BytesIO(saved(torch.arange(77)))), io.BytesIO()
    with zipfile.ZipFile(target, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name)[: 8 if name.endswith("data/0") else None])
    with pytest.raises(InputError, match="damaged"):
        tensors.load(target.getvalue())


def test_a_bare_pickle_is_refused():
    with pytest.raises(InputError, match=r"torch\.save"):
        tensors.load(pickle.dumps([1]))


@pytest.mark.parametrize(
    "code",
    [
        b"Nr\xff\xff\xff\x7f0.",
        b"B\xff\xff\xff\x7f.",
        b"\x96" + (1 << 31).to_bytes(8, "little") + b".",
        b"\x95" + (1 << 40).to_bytes(8, "little"),
        b"})Ns.",
        b"}()Nu.",
        b"ccollections\nOrderedDict\n])N\x86a\x85R.",
        b"ccollections\nOrderedDict\n]R.",
    ],
    ids=["memo", "bytes", "bytearray", "frame", "tuple key", "tuple keys", "key by a call", "call with a list"],
)
def test_opcodes_that_could_take_much_memory_or_time_are_refused(code):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x04" + code)
    tracemalloc.start()
    with pytest.raises(InputError):
        tensors.load(content.getvalue())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
