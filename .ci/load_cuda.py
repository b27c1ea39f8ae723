"""Loads each part of CuPy that onnxcshap uses, and checks that all are of one CUDA.

Usage: load_cuda.py MAJOR [MODULE...], where the modules are imported first. It needs no GPU.
"""

import importlib
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

import numpy as np

from onnxcshap.errors import DeviceError
from onnxcshap.runtime.cuda.cublas import load_library
from onnxcshap.runtime.cuda.installation import check_cufft, working_cupy
from onnxcshap.runtime.cuda.layer_source import layer_source
from onnxcshap.runtime.cuda.source import OPTIONS
from onnxcshap.runtime.cuda.tiles import Tile

major = int(sys.argv[1])
for name in (*sys.argv[2:], "onnxruntime", "cupy", "cupy.fft"):
    importlib.import_module(name)
cupy, onnxruntime = sys.modules["cupy"], sys.modules["onnxruntime"]

assert cupy.cuda.runtime.runtimeGetVersion() // 1000 == major
assert cupy.cuda.nvrtc.getVersion()[0] == major
assert cupy.cuda.cublas.getMathMode and cupy.cuda.Stream.begin_capture
assert load_library().cublasSgemmStridedBatched and load_library().cublasSetWorkspace_v2
check_cufft(cupy)
source = layer_source(Tile(64, 64, 2, 1), np.dtype(np.float32), aligned=True)
program = cupy.cuda.nvrtc.createProgram(source, "layer.cu", [], [])
cupy.cuda.nvrtc.compileProgram(program, [*OPTIONS, "-arch=sm_90"])

assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
assert importlib.import_module("onnxruntime.capi.build_and_package_info").cuda_version.startswith(
    f"{major}."
)

# The libraries must be those that pip installed, and not those of a toolkit on this machine.
mapped = Path("/proc/self/maps").read_text()
for library in ("nvrtc", "cublas", "cufft"):
    paths = set(re.findall(rf"/\S+/lib{library}\.so\S*", mapped))
    assert len(paths) == 1 and paths.pop().startswith(sys.prefix), (library, paths)

shown = [each for each in distributions() if re.match("cupy|onnxruntime|torch$", each.name)]
print(*sorted(f"{each.name} {each.version}" for each in shown), sep=", ")
try:
    working_cupy(0)
    print("the GPU works")
except DeviceError as error:
    print(error)
