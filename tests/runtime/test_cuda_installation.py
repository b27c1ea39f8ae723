"""Each way in which CUDA can be broken gets one line that names it. The failures are CuPy 14's."""

import builtins
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import numpy as np
import pytest

from onnxcshap.errors import DeviceError
from onnxcshap.graph.routines import CumulativeSum, Fourier
from onnxcshap.runtime.cuda.device import open_cuda
from onnxcshap.runtime.machine import open_device


@pytest.fixture
def cupy(monkeypatch):
    """A CuPy for CUDA 12 that works, with two GPUs."""
    mock = MagicMock()
    mock.cuda.runtime.driverGetVersion.return_value = 12020
    mock.cuda.runtime.runtimeGetVersion.return_value = 12090
    mock.cuda.runtime.getDeviceCount.return_value = 2
    mock.cuda.Device().compute_capability = "90"
    monkeypatch.setitem(sys.modules, "cupy", mock)
    return mock


def complaint(name="cuda"):
    with pytest.raises(DeviceError) as caught:
        open_device(name, None)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_working_gpu(cupy):
    assert [open_device(name, None).name for name in ("auto", "cuda:1")] == ["cuda:0", "cuda:1"]
    assert [open_cuda(0, tf32).card.tf32 for tf32 in (False, True)] == [False, True]


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "pip install 'onnxcshap[gpu]'" in complaint()
    assert open_device("auto", None).name == "cpu"


def test_a_cupy_that_fails_to_load(monkeypatch):
    def load(name, *args, works=builtins.__import__, **options):
        if name == "cupy":
            raise ImportError("\n====\nadvice") from OSError("libcudart.so.12: no such file")
        return works(name, *args, **options)

    monkeypatch.setattr(builtins, "__import__", load)
    assert "fails to load (libcudart.so.12: no such file)" in complaint()


def test_two_wheels(cupy, tmp_path, monkeypatch):
    for name in ("cupy_cuda12x", "cupy_cuda13x"):
        (folder := tmp_path / f"{name}-14.2.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall cupy-cuda12x cupy-cuda13x" in complaint()


@pytest.mark.parametrize(
    ("part", "outcome", "words"),
    [
        ("cuda.runtime.driverGetVersion", 0, "no NVIDIA driver"),
        ("cuda.runtime.driverGetVersion", 11080, "up to 11.8, and this CuPy is for CUDA 12"),
        ("cuda.runtime.getDeviceCount", RuntimeError("cudaErrorNoDevice"), "CUDA_VISIBLE_DEVICES"),
        ("asarray", RuntimeError("cudaErrorDevicesUnavailable"), "cuda:0 cannot be used"),
        ("add", RuntimeError('Failure finding "libnvrtc.so.12"\n  listdir'), "NVRTC is missing"),
        ("matmul", ImportError("libcublas.so.12: cannot open"), "cuBLAS is missing"),
        ("cuda.runtime.runtimeGetVersion", RuntimeError("cudaErrorUnknown"), "driver or runtime"),
    ],
)
def test_a_missing_part(cupy, part, outcome, words):
    failed = isinstance(outcome, Exception)
    cupy.configure_mock(**{f"{part}.{'side_effect' if failed else 'return_value'}": outcome})
    assert words in complaint()
    assert not failed or str(outcome).splitlines()[0] in complaint()
    assert open_device("auto", None).name == "cpu"


def test_only_a_model_with_an_fft_needs_cufft(cupy):
    cupy.cuda.cufft.getVersion.side_effect = ImportError("libcufft.so.11")
    device, float32 = open_device("auto", None), np.dtype(np.float32)
    assert device.name == "cuda:0" and device.compile_routine(CumulativeSum(1, 8), float32) is None
    with pytest.raises(DeviceError, match=r"cuFFT.*\(libcufft.so.11\).*'cupy-cuda12x\[ctk\]'"):
        device.compile_routine(Fourier(1, 8), float32)


@pytest.mark.parametrize("file", ["cupy/cuda/notes.txt", "cupy/__init__.py", "cupy.py"])
def test_something_else_named_cupy(file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.setitem(sys.modules, "cupy", None)  # so that the import is undone afterwards
    del sys.modules["cupy"]
    monkeypatch.syspath_prepend(tmp_path)
    if not str(find_spec("cupy").origin or tmp_path).startswith(str(tmp_path)):
        pytest.skip("an installed CuPy comes before a plain folder")
    assert "CUDA needs CuPy" in complaint()
    assert open_device("auto", None).name == "cpu"


def test_a_number_past_the_last(cupy):
    assert complaint("cuda:2") == "there is no cuda:2; CUDA finds cuda:0, cuda:1"
