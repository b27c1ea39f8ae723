"""The CUDA back end on the host and on a GPU, and the compiler that checks its source."""

import ctypes
import importlib.metadata
import re
import shutil
from functools import cache

import pytest
from host_cuda import HostCupy
from host_kernels import HostKernels

from onnxcshap.errors import DeviceError
from onnxcshap.runtime.cuda import device
from onnxcshap.runtime.cuda.device import Cuda, open_cuda
from onnxcshap.runtime.cuda.source import OPTIONS


def pytest_configure(config):
    config.addinivalue_line("markers", "on_gpu: needs a GPU, and skips without one")


@pytest.fixture(scope="session")
def nvrtc():
    """Compiles CUDA C for an H100, which needs no GPU. Gives the bytes that spill to the stack."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cuda-nvrtc-cu12")
    paths = sorted(str(file.locate()) for file in files if ".so." in file.name)
    library = [ctypes.CDLL(path) for path in paths if ".alt." not in path][-1]
    added_by_cupy = "-ftz=true", "-arch=sm_90"
    options = [option.encode() for option in (*OPTIONS, *added_by_cupy, "--ptxas-options=-v")]

    @cache
    def spills(source):
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
        given = (ctypes.c_char_p * len(options))(*options)
        status = library.nvrtcCompileProgram(program, len(options), given)
        library.nvrtcGetProgramLog(program, log)
        library.nvrtcDestroyProgram(ctypes.byref(program))
        assert status == 0, log.value.decode()
        return int(re.search(r"(\d+) bytes stack frame", log.value.decode())[1])

    return spills


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++ to run CUDA source on the host")
    return HostKernels(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def host(host_kernels, monkeypatch):
    """The stand-in, which `device="cuda"` then opens too."""
    cupy = HostCupy(host_kernels)
    monkeypatch.setattr(device, "working_cupy", lambda number: cupy)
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
