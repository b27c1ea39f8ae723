"""Compiles CUDA C for an H100 as CuPy would, which needs no GPU."""

import ctypes
import importlib.metadata
import re
from functools import cache
from typing import NamedTuple

from onnxcshap.runtime.cuda.source import OPTIONS

PACKAGE = "nvidia-cuda-nvrtc-cu12"
_ADDED_BY_CUPY = "-ftz=true", "-arch=sm_90"


class Compiled(NamedTuple):
    cubin: bytes
    spills: int  # bytes of the stack


@cache
def library():
    files = importlib.metadata.files(PACKAGE)
    paths = sorted(str(file.locate()) for file in files if ".so." in file.name)
    return [ctypes.CDLL(path) for path in paths if ".alt." not in path][-1]


@cache
def compiled(source):
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*OPTIONS, *_ADDED_BY_CUPY, "--ptxas-options=-v")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    given = (ctypes.c_char_p * len(options))(*options)
    status = nvrtc.nvrtcCompileProgram(program, len(options), given)
    results = []
    for part in ("ProgramLog", "CUBIN"):
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        results.append(ctypes.create_string_buffer(size.value))
        getattr(nvrtc, f"nvrtcGet{part}")(program, results[-1])
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = results[0].value.decode()
    assert status == 0, log
    return Compiled(results[1].raw, int(re.search(r"(\d+) bytes stack frame", log)[1]))
