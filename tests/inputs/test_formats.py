"""The same samples in every format, and the places where a file could be misread."""

import json
import os
import sys
import tarfile
import tracemalloc

import h5py
import hdf5storage
import numpy as np
import onnx
import pytest
import scipy.io
import scipy.io.wavfile
import soundfile
from onnx import helper, numpy_helper
from PIL import Image

from onnxcshap import Explainer
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.readers import open_data, read_data
from onnxcshap.inputs.intake import Intake

RNG = np.random.default_rng(0)
COUNTS = RNG.integers(-128, 128, (3, 12, 2))  # exact in every sample type
PAIRS = (COUNTS / 128).astype(np.float32)
IQ = PAIRS.view(np.complex64)[..., 0]
PIXELS = RNG.integers(0, 256, (3, 5, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(nodes, constants=(), **shapes):
    inputs = [helper.make_tensor_value_info(n, 1, ["batch", *s]) for n, s in shapes.items()]
    output = helper.make_tensor_value_info("y", 1, None)
    graph = helper.make_graph(nodes, "g", inputs, [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def magnitudes(*shape, axis):
    """The sum of the magnitudes of a complex input whose parts lie along `axis`."""
    nodes = [
        helper.make_node("ReduceL2", ["x"], ["r"], axes=[axis], keepdims=0),
        helper.make_node("ReduceMean", ["r"], ["y"], axes=list(range(1, len(shape)))),
    ]
    return model_of(nodes, x=shape)


def real(*shape, **more):
    return model_of([helper.make_node("Relu", ["x"], ["y"])], x=shape, **more)


def read(path, model):
    return read_data(path, Intake(model).wanted())


def raw(name, array):
    array.tofile(name)


def wav(name, array):
    scipy.io.wavfile.write(name, 8000, array.reshape(-1, 2))


def hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        for key, array in arrays.items():
            file[key] = array


def compound(*fields):
    return PAIRS.view([(field, "f4") for field in fields])[..., 0]


def matlab(version, name, **arrays):
    if version == "7.3":
        hdf5storage.savemat(name, arrays, format="7.3", store_python_metadata=False)
    else:
        scipy.io.savemat(name, arrays, do_compression=True)


def sigmf(datatype, array, channels=1):
    array.tofile("r.sigmf-data")
    header = {"core:datatype": datatype, "core:version": "1.2.0", "core:num_channels": channels}
    with open("r.sigmf-meta", "w") as file:
        json.dump(
            {"global": header, "captures": [{"core:sample_start": 0}], "annotations": []}, file
        )


def sigmf_archive():
    sigmf("cf32_le", IQ)
    with tarfile.open("r.sigmf", "w") as archive:
        for name in ("r.sigmf-meta", "r.sigmf-data"):
            archive.add(name, f"r/{name}")


def folder(suffix, save):
    os.mkdir("set")
    for number, sample in zip((1, 2, 10), IQ, strict=True):
        save(f"set/s{number}{suffix}", sample)
    for stray in ("set/README.txt", f"set/._s1{suffix}"):
        raw(stray, np.zeros(1, "u1"))


WRITERS = {
    "x.npy": lambda: np.save("x.npy", np.asfortranarray(IQ.astype(">c16"))),
    "x.npz:iq": lambda: np.savez("x.npz", iq=IQ, labels=[1, 2, 3]),
    "last.npy:samples=last": lambda: np.save("last.npy", IQ.T),
    "first5.mat": lambda: matlab("5", "first5.mat", z=IQ),
    "last5.mat": lambda: matlab("5", "last5.mat", z=IQ.T, note="text"),
    "first73.mat": lambda: matlab("7.3", "first73.mat", z=IQ),
    "last73.mat": lambda: matlab("7.3", "last73.mat", z=IQ.T, note="text"),
    "parts73.mat": lambda: matlab("7.3", "parts73.mat", z=PAIRS.transpose(1, 2, 0)),
    "s5.mat:s/z": lambda: matlab("5", "s5.mat", s={"z": IQ.T, "fs": 8.0}),
    "s73.mat:s/z": lambda: matlab("7.3", "s73.mat", s={"z": IQ.T, "fs": 8.0}),
    "x.h5:/a/iq": lambda: hdf5("x.h5", **{"a/iq": IQ, "labels": [1, 2, 3]}),
    "named.h5": lambda: hdf5("named.h5", z=compound("Real", "Imag")),
    "odd.h5:fields=a+b": lambda: hdf5("odd.h5", z=compound("a", "b")),
    "x.pb": lambda: onnx.save_tensor(numpy_helper.from_array(IQ), "x.pb"),
    "x.cfile": lambda: raw("x.cfile", IQ),
    "x.iq:type=ci16_be,scale=unit": lambda: raw("x.iq", (COUNTS * 256).astype(">i2")),
    "x.cs16:scale=1/128": lambda: raw("x.cs16", COUNTS.astype("<i2")),
    "x.cu8:scale=unit": lambda: raw("x.cu8", (COUNTS + 128).astype("u1")),
    "r.sigmf-meta": lambda: sigmf("ci16_le", (COUNTS * 256).astype("<i2")),
    "r.sigmf-data": lambda: sigmf("cu8", (COUNTS + 128).astype("u1")),
    "r.sigmf": sigmf_archive,
    "16.wav": lambda: wav("16.wav", (COUNTS * 256).astype("i2")),
    "8.wav": lambda: wav("8.wav", (COUNTS + 128).astype("u1")),
    "24.wav": lambda: soundfile.write(
        "24.wav", (COUNTS << 24).astype("i4").reshape(-1, 2), 8, "PCM_24"
    ),
    "f.WAV:stereo=qi": lambda: wav("f.WAV", PAIRS[..., ::-1]),
    "set": lambda: folder(".npy", np.save),
    "set/": lambda: folder(".cf32", raw),
}


@pytest.fixture(scope="module")
def explainer():
    return Explainer(magnitudes(2, 12, axis=1), device="cpu")


@pytest.mark.parametrize("source", WRITERS)
def test_every_format_gives_the_same_values(explainer, source):
    WRITERS[source]()
    e = explainer(source)
    np.testing.assert_array_equal(e.data, IQ)
    np.testing.assert_array_equal(e.values, explainer(IQ).values)
    np.testing.assert_allclose(e.values[..., 0], abs(IQ) / 12, atol=1e-6)


@pytest.mark.parametrize("command", ["explain -o e.npz", "inspect", "validate", "export -o e.onnx"])
def test_every_command_reads_them(command, capsys):
    model = magnitudes(2, 12, axis=1)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch", 1]))
    onnx.save(model, "m.onnx")
    matlab("7.3", "x.mat", z=IQ.T, labels=np.ones(3))
    assert main([*command.split(), "m.onnx", "--input", "x.mat"]) == 2
    assert "labels, z" in capsys.readouterr().err
    assert main([*command.split(), "m.onnx", "--input", "x.mat:z"]) == 0


def test_a_source_with_options_is_not_overwritten(capsys):
    onnx.save(real(12), "m.onnx")
    np.savez("x.npz", a=IQ.real, b=IQ.imag)
    assert main(["explain", "m.onnx", "--input", "x.npz:a", "-o", "x.npz"]) == 2
    assert "is the input file" in capsys.readouterr().err


def test_pictures_agree_with_arrays_in_either_channel_order():
    os.mkdir("set")
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"set/{number}.png")
    matlab("5", "x.mat", x=PIXELS.transpose(1, 2, 3, 0))
    with pytest.raises(InputError, match="as in set:scale=unit"):
        read("set", real(5, 6, 3))
    for shape, expected in ((5, 6, 3), PIXELS), ((3, 5, 6), PIXELS.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(read("set:scale=unit", real(*shape)), expected / 255)
        np.testing.assert_array_equal(read("x.mat", real(*shape)), expected)
    np.testing.assert_array_equal(read_data("set:scale=none,colour=bgr"), PIXELS[..., ::-1])


def test_a_real_picture_is_complex_only_for_a_complex_model():
    Image.fromarray(PIXELS[0, ..., 0].astype("u2") * 257).save("deep.png")
    found = read("deep.png:scale=unit", magnitudes(1, 5, 6, 2, axis=4))
    np.testing.assert_allclose(found, PIXELS[:1, None, ..., 0] / 255 + 0j, strict=True)
    with pytest.raises(InputError, match="does not fit"):
        read("deep.png:scale=unit", real(2, 5, 6))


def test_a_jpeg_is_upright_and_a_palette_is_looked_up():
    exif = Image.Exif()
    exif[0x0112] = 6
    ramp = np.tile(np.arange(0, 240, 10, dtype="u1"), (8, 1))
    Image.fromarray(ramp).save("x.jpg", quality=100, exif=exif)
    found = read("x.jpg:scale=none", real(24, 8))[0]
    np.testing.assert_allclose(found, np.rot90(ramp, -1).astype(float), atol=2)
    Image.fromarray(PIXELS[0]).quantize(30).save("p.png")
    np.testing.assert_array_equal(read("p.png:scale=none", real(5, 6, 3)), PIXELS[:1])


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_a_square_matlab_array_must_be_settled(version):
    square = np.arange(16.0).reshape(4, 4)
    matlab(version, "x.mat", z=square)
    with pytest.raises(InputError, match=r"samples=first .* or samples=last"):
        read("x.mat", real(4))
    np.testing.assert_array_equal(read("x.mat:samples=last", real(4)), square.T)
    np.testing.assert_array_equal(read("x.mat", real(1, 4, 4)), square[None, None])


def test_arrays_for_several_inputs():
    model, expected = real(12, mask=(2,)), {"x": IQ.real, "mask": PAIRS[:, 0]}
    matlab("5", "named.mat", **expected)
    hdf5("other.h5", a=expected["x"], b=expected["mask"], labels=[1, 2, 3])
    os.mkdir("set")
    for name, array in expected.items():
        np.save(f"set/{name}.npy", array)
    for source in ("named.mat", "other.h5:x=a,mask=b", "set"):
        np.testing.assert_equal(read(source, model), expected)
    e = Explainer(model, fixed="mask")({"x": "other.h5:a", "mask": "named.mat"})
    np.testing.assert_array_equal(e.data, IQ.real)


def test_frames():
    stream = IQ.ravel()
    raw("x.cf32", stream)
    model = magnitudes(10, 2, axis=2)
    expected = [stream[start : start + 10] for start in (3, 11, 19)]
    np.testing.assert_array_equal(read("x.cf32:hop=8,start=3", model), expected)
    np.testing.assert_array_equal(read("x.cf32:hop=8,start=3,only=1-2", model), expected[1:])
    np.testing.assert_array_equal(read("x.cf32", magnitudes(2, "time", axis=1)), stream[None])
    np.testing.assert_array_equal(read("x.cf32:frame=12", magnitudes(2, "time", axis=1)), IQ)
    found = read("x.cf32:frame=3x4", magnitudes(3, 4, 2, axis=3))
    np.testing.assert_array_equal(found, IQ.reshape(3, 3, 4))
    sigmf("cf32_le", IQ.T, channels=3)
    np.testing.assert_array_equal(read("r.sigmf-meta", magnitudes(3, 12, 2, axis=3)), IQ[None])
    wav("x.wav", PAIRS)
    np.testing.assert_array_equal(read("x.wav:stereo=right", real(12)), IQ.imag)
    np.testing.assert_array_equal(read("x.wav", real(2, 12)), PAIRS.mT)


REFUSALS = [
    ("x.npz", real(12), r"several arrays: x, x_imag.*x\.npz:x"),
    ("x.npz:y", real(12), "no array 'y', only x, x_imag"),
    ("x.npz:x", real(3, 4), r"shape \(3, 12\) does not fit"),
    ("x.npz:x,hop=2", real(12), "no option hop="),
    ("x.npz:x,samples=2", real(12), "none, first, last"),
    ("x.npz:x,only=3", real(12), "within 0-2"),
    ("x.npz:x,take=0", real(12), "1 or more"),
    ("x.npz:x,scale=1/0", real(12), "a factor"),
    ("halves", real(24), r"0\.npy.*does not fit"),
    ("odd.h5", real(12, 2), r"fields=a\+b"),
    ("x.iq", real(12, 2), "type=cf32_le"),
    ("x.iq:type=complex", real(12, 2), "no sample type"),
    ("x.iq:type=ci16_le", real(12, 2), "scale=unit .* or scale=none"),
    ("x.iq:type=cf32_le", real(10, 2), r"hop=10 \(which leaves out the last 6\)"),
    ("x.iq:type=cf32_le", real(50, 2), "36 samples, and one frame takes 50"),
    ("x.iq:type=cf32_le", real(3, 3, 2), "frame=AxB"),
    ("x.wav", real(24), "stereo=iq .* or stereo=left"),
    ("x.png", real(3, 3, 3), "scale=unit"),
    ("x.png:scale=none", real(3, 3, 3), "channels=keep .* or channels=move"),
    ("x.png:scale=none", real(1, 3, 3), "colour=gray"),
    ("x.png:scale=none", real(27), "does not fit"),
]


@pytest.mark.parametrize(("source", "model", "words"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_could_be_misread_is_refused_with_the_choices(source, model, words):
    np.savez("x.npz", x=IQ.real, x_imag=IQ.imag)
    os.mkdir("halves")
    for number in range(2):
        np.save(f"halves/{number}.npy", IQ[number].real)
    hdf5("odd.h5", z=compound("a", "b"))
    raw("x.iq", IQ)
    wav("x.wav", PAIRS)
    Image.fromarray(PIXELS[0, :3, :3]).save("x.png")
    with pytest.raises(InputError, match=words):
        read(source, model)


def test_complex_data_for_a_real_model_is_refused():
    raw("x.cf32", IQ[0, :7])
    with pytest.raises(InputError, match="complex"):
        Explainer(real(7))("x.cf32")


@pytest.mark.parametrize(
    "name", ["last5.mat", "last73.mat", "named.h5", "x.pb", "x.cfile", "r.sigmf-data", "16.wav"]
)
def test_a_truncated_file_is_named(name):
    WRITERS[name]()
    for length in (os.path.getsize(name) // 2 | 1, 3, 0):
        os.truncate(name, length)
        with pytest.raises(InputError, match=f"cannot read {name}"):
            read(name, real(12, 2))


def test_a_missing_library_names_the_extra(monkeypatch):
    hdf5("x.h5", z=IQ)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"h5py: pip install 'onnxcshap\[formats\]'"):
        read_data("x.h5")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.mat", "x.cf32", "x.wav"])
def test_a_subsample_reads_little_of_a_large_file(name):
    rows = (np.arange(1000)[:, None] + 1j * np.arange(1024)).astype(np.complex64)
    {
        "x.npy": lambda: np.save(name, rows),
        "x.npz": lambda: np.savez(name, rows),
        "x.h5": lambda: hdf5(name, z=rows),
        "x.mat": lambda: matlab("7.3", name, z=rows.T),
        "x.cf32": lambda: raw(name, rows),
        "x.wav": lambda: wav(name, rows.view("f4")),
    }[name]()
    wanted = Intake(magnitudes(1024, 2, axis=2)).wanted()
    whole = open_data(name, wanted)
    assert len(whole) == len(rows)
    for key in (slice(990, None), slice(5, 5), [7, 2, 7], -1):
        np.testing.assert_array_equal(whole[key], rows[key])
    tracemalloc.start()
    found = read_data(f"{name}:take=8", wanted)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 10
    chosen = np.sort(np.random.default_rng(0).choice(1000, 8, replace=False))
    np.testing.assert_array_equal(found, rows[chosen])
    assert not np.array_equal(found, read_data(f"{name}:take=8,seed=1", wanted))
