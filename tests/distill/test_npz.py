"""The npz reader against numpy."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from raymill.errors import InputError
from raymill.formats import npz

in_one_folder = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@in_one_folder
@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=4)),
    st.sampled_from("CF"),
    st.sampled_from([np.savez, np.savez_compressed]),
)
def test_it_reads_what_numpy_wrote(tmp_path, array, order, save):
    file, array = tmp_path / "a.npz", np.asarray(array, order=order)
    save(file, first=np.arange(3), values=array)
    found, offset = npz.read_members(str(file))["values"]
    assert found.shape == array.shape and found.dtype.isnative and found.flags.c_contiguous
    np.testing.assert_array_equal(found, np.load(file)["values"])
    assert (offset is not None) == (save is np.savez and array.flags.c_contiguous and array.dtype.isnative)
    assert offset is None or file.read_bytes()[offset : offset + found.nbytes] == found.tobytes()


@in_one_folder
@given(st.data(), st.sampled_from([np.savez, np.savez_compressed]))
def test_a_damaged_file_is_refused_or_gives_no_wrong_values(tmp_path, data, save):
    file, wanted = tmp_path / "a.npz", np.arange(24.0).reshape(2, 3, 4)
    save(file, values=wanted)
    content = bytearray(file.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    file.write_bytes(content)
    try:
        members = npz.read_members(str(file))
    except InputError as error:
        assert str(error).startswith(str(file))
    else:
        assert all(np.array_equal(member.array, wanted) for member in members.values())


def archive_with(file, header, content=b""):
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False} | header)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("values.npy", member.getvalue() + content)
    return str(file)


@pytest.mark.parametrize("shape", [(10**12, 10**12), (-1, -2), (1,), (3,)])
def test_a_header_that_does_not_match_its_bytes_is_refused(tmp_path, shape):
    with pytest.raises(InputError, match="`values`: damaged"):
        npz.read_members(archive_with(tmp_path / "a.npz", {"shape": shape}, bytes(8)))


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="may hold 1,000"):
        npz.read_members(archive_with(tmp_path / "a.npz", {"shape": (1000,)}, bytes(4000)))


def test_objects_inside_a_record_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", values=np.zeros(2, [("number", int), ("thing", object)]))
    with pytest.raises(InputError, match="object array"):
        npz.read_members(str(tmp_path / "a.npz"))
