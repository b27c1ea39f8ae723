"""The CUDA kernels give the CPU's results: on a GPU where there is one, and always on the host."""

import ctypes
import importlib.metadata
import shutil
from pathlib import Path

import numpy as np
import pytest
from host_cuda import HostCuda
from measures import relative_error
from method_cases import cheap_options, complex_cnn
from networks import build_model, feed
from specimens import RECIPES, specimen

from onnxcshap import Explainer, explainer
from onnxcshap.errors import DeviceError
from onnxcshap.methods.table import METHODS
from onnxcshap.runtime.cuda.source import OPTIONS
from onnxcshap.runtime.device import open_device

DIGITS = Path(__file__).parents[1] / "models" / "digits"
SHARED_MODELS = [
    "exports/cm_stft_gru_dynamo_dyn",
    "exports/cm_iq1d_legacy_b1",
    "exports/cm_attn_legacy_dyn_functions",
    "exports/tc_unet_dynamo_dyn",
    "exports/pt_mri_dynamo_b1",
    "exports/keras_lstm_tf2onnx_dyn",
]


@pytest.fixture(scope="module")
def nvrtc():
    """Compiles CUDA C, which needs no GPU, and fails the test with the compiler's log."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cuda-nvrtc-cu12")
    paths = sorted(str(file.locate()) for file in files if ".so." in file.name)
    library = [ctypes.CDLL(path) for path in paths if ".alt." not in path][-1]
    options = [option.encode() for option in (*OPTIONS, "--gpu-architecture=sm_90")]
    done = set()

    def compile_all(sources):
        for source in set(sources) - done:
            program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
            library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
            given = (ctypes.c_char_p * len(options))(*options)
            status = library.nvrtcCompileProgram(program, len(options), given)
            library.nvrtcGetProgramLog(program, log)
            library.nvrtcDestroyProgram(ctypes.byref(program))
            assert status == 0, log.value.decode()
            done.add(source)

    return compile_all


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++ to run CUDA source on the host")
    return HostCuda(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["host", "gpu"])
def compare(request, monkeypatch):
    """Explains on the CPU and through the CUDA back end, and checks that they agree."""
    if request.param == "host":
        device, compile_all = request.getfixturevalue("host"), request.getfixturevalue("nvrtc")
    else:
        try:
            device = open_device("cuda", None)
        except DeviceError as error:
            pytest.skip(f"needs a GPU: {error}")

    def run(model, background, inputs, dtype="float32", **options):
        expected = Explainer(model, background, device="cpu", dtype=dtype, **options)(
            inputs, [0, 2]
        )
        monkeypatch.setattr(explainer, "open_device", lambda name, threads: device)
        found = Explainer(model, background, device="cuda", dtype=dtype, **options)(inputs, [0, 2])
        assert found.device == "cuda:0"
        tolerance = {"float32": 1e-4, "float64": 1e-10}[dtype]
        assert relative_error(found.parts, expected.parts) <= tolerance
        assert relative_error(found.outputs, expected.outputs) <= tolerance
        if request.param == "host":
            assert device.sources
            compile_all(device.sources)

    return run


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in RECIPES]
    + [(name, "float64") for name in ("resnet", "exp", "pool-4x4")],
)
def test_every_kind_of_layer(compare, name, dtype):
    case = specimen(name)
    model = build_model(case.layers, case.shape, "trailing")
    compare(model, feed(case.references, "trailing"), feed(case.samples, "trailing"), dtype)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "deepcshap"])
def test_every_method(compare, method):
    model, references, samples = complex_cnn()
    compare(model, references, samples, "float64", method=method, **cheap_options(method))


def compare_folder(compare, folder):
    background, inputs = (
        {name: array[:3] for name, array in np.load(folder / f"{file}.npz").items()}
        for file in ("background", "inputs")
    )
    compare(folder / "model.onnx", background, inputs)


def test_digits(compare):
    compare_folder(compare, DIGITS)


@pytest.mark.parametrize("name", SHARED_MODELS)
def test_real_exports(compare, shared, name):
    compare_folder(compare, shared / name)
