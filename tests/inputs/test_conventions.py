"""What a file says about its numbers is followed, as the format's own library follows it."""

import json
import tarfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import sigmf

from onnxcshap import Explainer, Weights
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.readers import open_data, read_data
from onnxcshap.inputs.formats.stored import sample_names

PACKED = np.array([[3, 9], [-100, 50], [7, 120]])
COUNTS = np.random.default_rng(0).integers(-99, 99, (12, 2)).astype("<i2")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def netcdf(dtype, attributes, rows=3):
    """Writes the first rows of PACKED, and returns what netCDF4 makes of them."""
    with netCDF4.Dataset("t.nc", "w") as file:
        axes = [file.createDimension(name, size) for name, size in zip("ab", (3, 2), strict=True)]
        variable = file.createVariable("t", dtype, axes, fill_value=attributes.get("_FillValue"))
        variable[:rows] = PACKED[:rows].astype(dtype)
        variable.setncatts({k: v for k, v in attributes.items() if k != "_FillValue"})
    with netCDF4.Dataset("t.nc") as file:
        return file["t"][:]


@pytest.mark.filterwarnings("ignore:WARNING")
@pytest.mark.parametrize(
    ("dtype", "attributes", "rows"),
    [
        ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}, 3),
        ("i2", {"scale_factor": np.float32(0.1)}, 3),
        ("i4", {"add_offset": np.float32(0.1)}, 3),
        ("i1", {"_Unsigned": "true", "scale_factor": 0.5, "_FillValue": 120}, 3),
        ("i1", {"_Unsigned": "true", "valid_range": np.int8([4, -90])}, 3),
        ("i2", {"scale_factor": 0.5, "_FillValue": -100}, 3),
        ("f4", {"missing_value": np.float32([9, 7])}, 3),
        ("i2", {"valid_min": np.int16(0)}, 3),
        ("i2", {"valid_max": np.int16(50)}, 3),
        ("i2", {"scale_factor": 0.01, "valid_range": [-1.5, 1.5]}, 3),
        *((dtype, {}, 2) for dtype in ("i2", "u2", "i4", "i8", "f4", "f8")),
    ],
)
def test_netcdf_is_read_as_netcdf4_reads_it(dtype, attributes, rows):
    expected, found = netcdf(dtype, attributes, rows), open_data("t.nc:t")
    for number, row in enumerate(expected):
        if np.ma.is_masked(row):
            with pytest.raises(InputError, match="t.nc: it has masked values"):
                found[[number]]
        else:
            np.testing.assert_array_equal(found[[number]][0], row.data, strict=True)


def test_plain_hdf5_has_no_default_fill_value():
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.uint16([[0, 65535]])
    assert read_data("x.h5:x").tolist() == [[0, 65535]]


def test_masked_values_are_refused(linear_model):
    explainer, samples = Explainer(linear_model[0], device="cpu"), np.ma.ones((2, 5))
    np.testing.assert_array_equal(explainer(samples).values, explainer(samples.data).values)
    samples[1, 2] = np.ma.masked
    for given in (samples, list(samples)):
        with pytest.raises(InputError, match=r"the input is masked at index \(1, 2\)"):
            explainer(given)
    with pytest.raises(InputError, match="the background is masked"):
        Explainer(linear_model[0], samples, device="cpu")


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("header", "trailer", "data_file"),
    [(64, 0, "r.sigmf-data"), (8, 12, "r.sigmf-data"), (0, 4, "r.sigmf-data"), (44, 8, "r.dat")],
)
def test_a_sigmf_header_is_not_read_as_samples(header, trailer, data_file, archived):
    Path(data_file).write_bytes(b"A" * header + COUNTS.tobytes() + b"Z" * trailer)
    about = {"core:datatype": "ci16_le", "core:version": "1.2.0", "core:trailing_bytes": trailer}
    about |= {"core:dataset": data_file} if data_file == "r.dat" else {}
    captures = [{"core:sample_start": 0, "core:header_bytes": header}]
    described = {"global": about, "captures": captures, "annotations": []}
    Path("r.sigmf-meta").write_text(json.dumps(described))
    expected = (COUNTS[:, 0] + 1j * COUNTS[:, 1]) / 2**15
    if data_file == "r.sigmf-data":
        np.testing.assert_array_equal(sigmf.fromfile("r").read_samples_in_capture(0), expected)
    if archived:
        with tarfile.open("r.sigmf", "w") as archive:
            archive.add("r.sigmf-meta", "r/r.sigmf-meta")
            archive.add(data_file, "r/r.sigmf-data")
    np.testing.assert_array_equal(read_data("r.sigmf" if archived else "r.sigmf-meta"), [expected])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("text", ["I in µV,Q\r\n" + "0.25,-1e-3\r\n" * 5, "0.5+1j, -2.25, " * 8])
@pytest.mark.parametrize("name", ["x.csv:type=cf32_le", "x.dat:type=cu8,scale=unit", "x.cf32"])
def test_text_is_not_read_as_raw_samples(name, text, encoding):
    Path(name.partition(":")[0]).write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match="it is text"):
        read_data(name)


@pytest.mark.parametrize(("level", "spread"), [(127.5, 2), (127.5, 30), (80, 8), (0, 3), (10, 1)])
def test_quiet_bytes_are_not_taken_for_text(level, spread):
    np.random.default_rng(0).normal(level, spread, 512).astype(int).astype("u1").tofile("x.cu8")
    assert read_data("x.cu8:scale=unit").shape == (1, 256)


def test_a_subsample_is_named_by_the_files_own_rows():
    np.savez("x.npz", a=np.arange(300), b=[0])
    found = open_data("x.npz:only=100-299,take=20")
    assert sample_names(found, range(20)) == list(map(str, found["a"][:]))


@pytest.mark.parametrize("labels", [[1.0, 0, 3, 3], [[1.0], [0], [0], [0]]])
def test_float_labels_are_not_taken_as_weights(labels, linear_model, capsys):
    (model, weights), samples, labels = linear_model, np.ones((4, 5)), np.array(labels)
    explainer = Explainer(model, device="cpu")
    with pytest.raises(InputError, match="may be labels or weights"):
        explainer(samples, labels)
    np.save("x.npy", samples)
    np.save("y.npy", labels)
    assert main(["explain", str(model), "--input", "x.npy", "--target", "y.npy"]) == 2
    assert "may be labels or weights" in capsys.readouterr().err
    expected = weights @ labels.ravel()
    for count, targets in ((4, Weights(labels)), (4, labels.reshape(1, 4)), (3, labels)):
        found = explainer(samples[:count], targets).values[0, :, 0]
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    for others in (labels + 0.5, labels - 1, labels + 3):
        assert (explainer(samples, others).targets == -1).all()
