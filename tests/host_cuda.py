"""The CUDA back end without a GPU: NumPy stands in for CuPy, and the host runs the CUDA source."""

import contextlib
import ctypes
import subprocess

import numpy as np
from device_arrays import DeviceLibrary

from onnxcshap.runtime.cuda.device import Cuda
from onnxcshap.runtime.cuda.source import cuda_source
from onnxcshap.runtime.memory import SLOTS

HEADER = """
#include <math.h>
#include <string.h>
#define __global__
#define __launch_bounds__(threads)
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static float __int_as_float(int bits) { float value; memcpy(&value, &bits, 4); return value; }
typedef long long word;
extern "C" void launch(void (*kernel)(PARAMETERS), unsigned blocks, unsigned threads, word* a) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(ARGUMENTS);
}
""".replace("PARAMETERS", ", ".join(["word"] * (SLOTS + 2))).replace(
    "ARGUMENTS", ", ".join(f"a[{i}]" for i in range(SLOTS + 2))
)


class HostCuda(Cuda):
    """Compiles all the kernels that are waiting in one run of the C++ compiler."""

    def __init__(self, folder):
        super().__init__(DeviceLibrary(), 0)
        self.folder, self.sources, self.libraries = folder, {}, {}

    def compile(self, code, dtype):
        source = cuda_source(code, dtype)
        name = self.sources.setdefault(source, f"kernel{len(self.sources)}")

        def launch(grid, block, arguments):
            if name not in self.libraries:
                self._build()
            words = np.array([self.address(arguments[0]), *arguments[1:]], np.int64)
            library = self.libraries[name]
            library.launch(library[name], *grid, *block, ctypes.c_void_p(words.ctypes.data))

        return launch

    def _build(self):
        waiting = {name: text for text, name in self.sources.items() if name not in self.libraries}
        units = [
            f"namespace in_{name} {{\n{text.replace(' fused(', f' {name}(')}\n}}"
            for name, text in waiting.items()
        ]
        path = self.folder / f"{next(iter(waiting))}.so"
        command = ["g++", "-x", "c++", "-shared", "-fPIC", "-ffp-contract=off", "-o", path, "-"]
        subprocess.run(command, input="\n".join([HEADER, *units]), text=True, check=True)
        self.libraries |= dict.fromkeys(waiting, ctypes.CDLL(str(path)))

    def address(self, array):
        return array.memory.ctypes.data

    def active(self):
        return contextlib.nullcontext()
