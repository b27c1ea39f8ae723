"""BART, NIfTI and fastMRI files, laid out as their own tools write them."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
from onnx import helper
from test_formats import hdf5, magnitudes, model_of, read, real

from onnxcshap import Explainer
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.openers import files_read
from onnxcshap.inputs.formats.readers import read_data

# Slices, coils, rows and columns.
KSPACE = np.random.default_rng(0).standard_normal((3, 4, 8, 6, 2), "f4").view("c8")[..., 0]
MASK = np.array([1, 0, 1, 1, 0, 1], bool)
COILS_FIRST = magnitudes(4, "rows", "columns", 2, axis=-1)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bart(name, array, end="\n"):
    sizes = " ".join(map(str, (*array.shape, *[1] * 16)[:16]))
    lines = ["# Dimensions", sizes + " ", "# Command", "resize -c 1 6 p k ", ""]
    Path(f"{name}.hdr").write_bytes(end.join(lines).encode())
    Path(f"{name}.cfl").write_bytes(array.tobytes("F"))


@pytest.mark.parametrize("slice_axis, end", [(2, "\n"), (13, "\r\n")])
def test_bart(slice_axis, end):
    array = KSPACE.transpose(2, 3, 0, 1)
    if slice_axis == 13:
        array = array.reshape(*array.shape, *[1] * 10).swapaxes(2, 13)
    bart("k", array, end)
    for path in ("k.cfl", "k.hdr", "k.cfl:type=cf32_le"):
        np.testing.assert_array_equal(read_data(path), array)
        np.testing.assert_array_equal(read(path, COILS_FIRST), KSPACE)
    last = read("k.cfl:only=1", magnitudes(8, 6, 4, 2, axis=-1))
    np.testing.assert_array_equal(last, KSPACE[1:2].transpose(0, 2, 3, 1))


def test_bart_folders_and_faults():
    os.mkdir("set")
    for number, coils in enumerate(KSPACE):
        bart(f"set/k{number}", coils.transpose(1, 2, 0)[None])
    np.testing.assert_array_equal(read("set", COILS_FIRST), KSPACE)
    assert len(files_read("set")) == 6
    with pytest.raises(InputError, match=r"channels=keep .*coils last.* or channels=move"):
        read("set/k0.cfl", magnitudes("coils", "rows", "columns", 2, axis=-1))
    KSPACE.tofile("set/k0.cfl")
    with pytest.raises(InputError, match="has 4,608 bytes, and set/k0.hdr describes 1,536"):
        read_data("set/k0.cfl")
    os.remove("set/k1.hdr")
    with pytest.raises(InputError, match="k1.hdr, which is missing"):
        read_data("set/k1.cfl")


def test_bart_has_real_arrays_as_complex():
    os.mkdir("scan")
    bart("scan/x", KSPACE[0, 0].real.astype("c8"))
    bart("scan/mask", MASK[None].astype("c8"))
    model = model_of([helper.make_node("Mul", ["x", "mask"], ["y"])], x=("h", "w"), mask=(1, "w"))
    found = read("scan", model)
    assert found["mask"].dtype == found["x"].dtype == np.float32
    np.testing.assert_array_equal(found["mask"], [[MASK]])
    np.testing.assert_array_equal(found["x"], KSPACE[:1, 0].real)


@pytest.mark.parametrize("name", ["v.nii", "v.nii.gz", "v.img", "v.hdr"])
@pytest.mark.parametrize("order", "<>")
def test_nifti(name, order):
    volume = KSPACE[:, 0].transpose(1, 2, 0)
    header = nibabel.Nifti1Header(endianness=order)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4), header, dtype="c8"), name)
    np.testing.assert_array_equal(read_data(name), volume)
    np.testing.assert_array_equal(read(name, magnitudes(1, 8, 6, 2, axis=-1)), KSPACE[:, :1])
    nibabel.save(nibabel.Nifti1Image(volume.real + 9, np.eye(4), header, dtype="i2"), name)
    scaled = nibabel.load(name)
    assert scaled.dataobj.slope != 1 and scaled.dataobj.inter != 0
    np.testing.assert_array_equal(read(name, real(8, 6, 3))[0], scaled.get_fdata())
    np.testing.assert_array_equal(read(f"{name}:only=2", real(8, 6))[0], scaled.get_fdata()[..., 2])


@pytest.mark.parametrize("name", ["v.nii", "v.nii.gz"])
@pytest.mark.parametrize("kept", [100, -500])
def test_a_truncated_nifti(name, kept):
    nibabel.save(nibabel.Nifti2Image(KSPACE, np.eye(4)), name)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"cannot read {name}"):
        read_data(name)


def test_fastmri():
    images = abs(KSPACE[:, 0])
    hdf5("f.h5", kspace=KSPACE, ismrmrd_header=b"<xml/>", reconstruction_rss=images, mask=MASK)
    np.testing.assert_array_equal(read("f.h5", COILS_FIRST), KSPACE)
    np.testing.assert_array_equal(read("f.h5:reconstruction_rss", real(1, 8, 6))[:, 0], images)
    hdf5("one.h5", kspace=KSPACE[:, 0], ismrmrd_header="<xml/>")
    with pytest.raises(InputError, match="axis 0 counts slices"):  # and not coils
        read("one.h5", magnitudes(3, 8, 6, 2, axis=-1))
    hdf5("other.h5", kspace=KSPACE, maps=KSPACE)
    with pytest.raises(InputError, match="several arrays"):
        read("other.h5", COILS_FIRST)


@pytest.mark.parametrize("name", ["kspace", "masked_kspace"])
def test_fastmri_gives_each_slice_its_mask(name):
    nodes = [
        helper.make_node("Mul", [name, "mask"], ["kept"]),
        helper.make_node("ReduceL2", ["kept"], ["r"], axes=[-1], keepdims=0),
        helper.make_node("ReduceMean", ["r"], ["y"], axes=[1, 2, 3], keepdims=0),
    ]
    model = model_of(nodes, **{name: (4, 8, 6, 2), "mask": (1, 1, 6, 1)})
    os.mkdir("set")
    hdf5("set/a.h5", kspace=KSPACE[:2], ismrmrd_header="<xml/>", mask=MASK)
    hdf5("set/b.h5", kspace=KSPACE[2:], ismrmrd_header="<xml/>", mask=~MASK)
    expected = abs(KSPACE * np.array([MASK, MASK, ~MASK])[:, None, None]).mean((1, 2, 3))
    found = Explainer(model, fixed="mask")("set").outputs
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-5)


def test_the_coils_are_known_wherever_the_model_takes_them():
    kspace = np.random.default_rng(0).standard_normal((8, 6, 5, 2), "f4").view("c8")[..., 0]
    bart("k", kspace[:, :, None])
    model = magnitudes(8, 6, 5, 2, axis=-1)  # whose shape does not show them
    e = Explainer(model, domain="image:corner", groups="patch:4")("k.cfl")
    np.testing.assert_allclose(
        e.data[0], np.fft.ifft2(kspace, axes=(0, 1), norm="ortho"), atol=1e-6
    )
    assert e.legend.features[""][2].labels[4] == "coil 4" and e.group_values.shape[1] == 4
    with pytest.raises(InputError, match=r"readout \(8\), phase 1 \(6\), coil \(5\)"):
        read("k.cfl", real(3, 3))


def test_the_slices_of_several_contrasts():
    nibabel.save(nibabel.Nifti1Image(KSPACE.real.transpose(2, 3, 0, 1), np.eye(4)), "v.nii")
    np.testing.assert_array_equal(read("v.nii", real(4, 8, 6)), KSPACE.real)
    with pytest.raises(InputError, match="samples=last.* or samples=slices"):
        read("v.nii", real(8, 6, "channels"))
