"""The CUDA back end on the host and on a GPU, and the compiler that checks its source."""

import importlib.metadata
import shutil

import pytest
from host_cuda import HostCupy, stand_in
from host_kernels import HostKernels
from nvrtc import PACKAGE, compiled, library

from onnxcshap.errors import DeviceError
from onnxcshap.runtime.cuda import forms, products
from onnxcshap.runtime.cuda.choices import Choices
from onnxcshap.runtime.cuda.device import Cuda, open_cuda


def pytest_configure(config):
    config.addinivalue_line("markers", "on_gpu: needs a GPU, and skips without one")


@pytest.fixture(scope="session")
def nvrtc():
    """Compiles CUDA C for an H100, which needs no GPU. Gives the bytes that spill to the stack."""
    try:
        library()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs the package {PACKAGE}")
    return lambda source: compiled(source).spills


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++ to run CUDA source on the host")
    return HostKernels(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def host(host_kernels, monkeypatch):
    """The stand-in, which `device="cuda"` then opens too."""
    cupy = HostCupy(host_kernels)
    stand_in(cupy, monkeypatch.setattr)
    return Cuda(cupy, 0)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.on_gpu)])
def cuda(request):
    """The host's stand-in, and then a GPU if there is one."""
    if request.param == "host":
        return request.getfixturevalue("host")
    try:
        return open_cuda(0)
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture
def forced(monkeypatch):
    """Lets the ways with these names win, however small the layer. Gives all that were offered."""
    offered = set()

    def force(*names):
        def fastest(self, work, ways):
            offered.update(ways)
            return next((name for name in ways if name in names), next(iter(ways)))

        monkeypatch.setattr(Choices, "fastest", fastest)
        return offered

    monkeypatch.setattr(forms, "_HEAVY", 0)
    monkeypatch.setattr(products, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(products, "FEWEST_ROWS", 0)
    return force
