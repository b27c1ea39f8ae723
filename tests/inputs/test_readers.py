"""Reading .npy, .npz and the model zoo's test folders."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.model_zoo import find_test_sets, read_test_sets
from onnxcshap.inputs.formats.readers import read_data

ARRAY = np.arange(24.0).reshape(2, 3, 4)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def zip_of_text(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8", "<c8", ">c16", ">i2", "u1", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_byte_order_and_memory_order(tmp_path, dtype, order):
    expected = ARRAY.astype(dtype, order=order)
    np.save(tmp_path / "x.npy", expected)
    np.savez_compressed(tmp_path / "x.npz", **{"/a/b:0": expected})
    for array in (read_data(tmp_path / "x.npy"), read_data(tmp_path / "x.npz")["/a/b:0"]):
        np.testing.assert_array_equal(array, expected)
        assert array.dtype == expected.dtype.newbyteorder("=")
        assert array.flags.c_contiguous


BAD_FILES = {
    "it is empty": b"",
    "not a .npy or .npz": b"1,2,3\n",
    "holds 'notes.txt'": saved(zip_of_text),
    "pickled": pickle.dumps(ARRAY),
    "no arrays": saved(np.savez),
    "not of numbers": saved(np.save, np.array(["a"])),
    "truncated": saved(np.save, ARRAY)[:-8],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, message):
    (tmp_path / "x.npy").write_bytes(BAD_FILES[message])
    with pytest.raises(InputError, match=f"x.npy.*{message}"):
        read_data(tmp_path / "x.npy")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="absent.npy: No such file"):
        read_data(tmp_path / "absent.npy")
    with pytest.raises(InputError, match="directory holds no file"):
        read_data(tmp_path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_truncation_is_refused(tmp_path, save):
    whole = saved(save, ARRAY)
    for length in range(len(whole)):
        (tmp_path / "x").write_bytes(whole[:length])
        with pytest.raises(InputError):
            read_data(tmp_path / "x")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(tmp_path, save):
    class TouchesOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    (tmp_path / "x").write_bytes(saved(save, np.array([TouchesOnLoad()])))
    with pytest.raises(InputError, match="pickled"):
        read_data(tmp_path / "x")
    assert not (tmp_path / "touched").exists()


def write_test_set(folder, number, *named_arrays):
    folder = folder / f"test_data_set_{number}"
    folder.mkdir()
    for position, (name, array) in enumerate(named_arrays):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{position}.pb")
    return folder


def read_zoo(folder, *input_names):
    return read_test_sets(find_test_sets(folder / "model.onnx"), input_names)


def test_zoo_sets_are_samples_in_numerical_order(tmp_path):
    for number in (10, 2, 0):
        write_test_set(tmp_path, number, ("", np.full((1, 3), number)), ("", np.zeros((2, 1, 4))))
    inputs = read_zoo(tmp_path, "x", "state")
    assert inputs["x"][:, 0, 0].tolist() == [0, 2, 10]
    assert inputs["state"].shape == (3, 2, 1, 4)


def test_zoo_batches_are_joined(tmp_path):
    write_test_set(tmp_path, 0, ("x", ARRAY))
    write_test_set(tmp_path, 1, ("x", ARRAY[:1]))
    np.testing.assert_array_equal(read_zoo(tmp_path, "x")["x"], ARRAY[[0, 1, 0]])


def test_zoo_names_win_over_positions(tmp_path):
    write_test_set(tmp_path, 0, ("im", -ARRAY), ("re", ARRAY))
    np.testing.assert_array_equal(read_zoo(tmp_path, "re", "im")["re"], ARRAY)


def test_zoo_sets_must_fit_the_model_and_each_other(tmp_path):
    write_test_set(tmp_path, 0, ("x", np.zeros((1, 3))))
    write_test_set(tmp_path, 1, ("x", np.zeros((1, 4))))
    with pytest.raises(InputError, match="the model takes 2"):
        read_zoo(tmp_path, "re", "im")
    with pytest.raises(InputError, match="differ in shape"):
        read_zoo(tmp_path, "x")


@pytest.mark.parametrize("length", [0, 6, 40])
def test_a_truncated_zoo_tensor_is_refused(tmp_path, length):
    path = write_test_set(tmp_path, 0, ("x", ARRAY)) / "input_0.pb"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="input_0.pb"):
        read_zoo(tmp_path, "x")


def test_a_zoo_tensor_cannot_point_at_another_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(ARRAY, "x")
    onnx.external_data_helper.set_external_data(tensor, "other.bin")
    (write_test_set(tmp_path, 0) / "input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(InputError, match="another file"):
        read_zoo(tmp_path, "x")
