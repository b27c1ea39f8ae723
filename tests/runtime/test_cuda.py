"""The CUDA kernels give the CPU's results: on a GPU where there is one, and always on the host."""

from pathlib import Path

import numpy as np
import pytest
from host_cuda import HostCupy
from measures import relative_error
from method_cases import cheap_options, complex_cnn
from networks import build_model, feed
from specimens import RECIPES, specimen

from onnxcshap import Explainer
from onnxcshap.methods.table import METHODS

DIGITS = Path(__file__).parents[2] / "models" / "digits"
SHARED_MODELS = [
    "exports/cm_stft_gru_dynamo_dyn",
    "exports/cm_iq1d_legacy_b1",
    "exports/cm_attn_legacy_dyn_functions",
    "exports/tc_unet_dynamo_dyn",
    "exports/pt_mri_dynamo_b1",
    "exports/keras_lstm_tf2onnx_dyn",
]


@pytest.fixture
def compare(cuda, request):
    """Explains on the CPU and through the CUDA back end, and checks that they agree."""

    def run(model, background, inputs, dtype="float32", **options):
        expected = Explainer(model, background, device="cpu", dtype=dtype, **options)(
            inputs, [0, 2]
        )
        explainer = Explainer(model, background, device="cuda", dtype=dtype, **options)
        found = explainer(inputs, [0, 2])
        assert not explainer.redone_in_float64  # which would hide a fault of the float32 kernels
        assert found.device == "cuda:0"
        tolerance = {"float32": 1e-4, "float64": 1e-10}[dtype]
        assert relative_error(found.parts, expected.parts) <= tolerance
        assert relative_error(found.outputs, expected.outputs) <= tolerance
        if isinstance(cuda.xp, HostCupy):
            assert cuda.xp.modules
            for source in cuda.xp.modules:
                request.getfixturevalue("nvrtc")(source)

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


def test_digits_in_other_forms(compare, forced):
    wanted = {"slices 2", "slices 4", "neighbours", "Winograd 6×6", "cuBLAS", "thin"}
    offered = forced(*wanted)
    compare_folder(compare, DIGITS)
    assert wanted <= offered


@pytest.mark.parametrize("name", SHARED_MODELS)
def test_real_exports(compare, shared, name):
    compare_folder(compare, shared / name)
