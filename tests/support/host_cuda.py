"""CuPy without a GPU: NumPy holds the arrays, and the host runs the kernels and the graphs."""

import contextlib
import ctypes
import itertools
import re
import threading
import uuid
from functools import partial
from types import SimpleNamespace

import numpy as np
from device_arrays import DeviceArray, DeviceLibrary

from onnxcshap.runtime.cuda import choices, cublas, device
from onnxcshap.runtime.cuda.source import NAME, OPTIONS

SECONDS = choices.seconds


class Stream:
    """Work runs at once, unless it is being captured."""

    def __init__(self, cupy, non_blocking=False):
        self.cupy, self.non_blocking, self.ptr = cupy, non_blocking, next(cupy.stream_numbers)
        self.captured, cupy.streams[self.ptr] = None, self

    def __enter__(self):
        self.cupy.thread.streams.append(self)
        return self

    def __exit__(self, *error):
        self.cupy.thread.streams.pop()

    def record(self):
        return SimpleNamespace(ptr=self.ptr, time=self.cupy.clock, synchronize=lambda: None)

    def wait_event(self, event):
        self.cupy.events.append(("wait", self.ptr, event.ptr))

    def begin_capture(self):
        if not self.non_blocking:  # any thread's use of the default stream would spoil it
            raise AssertionError("a stream that waits for the default one was captured")
        self.captured, self.cupy.thread.capturing = [], True

    def end_capture(self):
        launches, self.captured, self.cupy.thread.capturing = self.captured, None, False
        if self.cupy.spoils_captures:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        self.cupy.events.append(("capture", len(launches)))
        return SimpleNamespace(launch=partial(self.cupy.submit, "graph", launches))


class ThreadState(threading.local):
    capturing = False

    def __init__(self):
        self.streams = []


class Gpu(contextlib.nullcontext):
    attributes = {"MultiProcessorCount": 132}
    compute_capability = "90"
    cublas_handle = 1
    mem_info = 2**33, 2**34

    def __init__(self, number):
        super().__init__()


class Cublas:
    CUBLAS_DEFAULT_MATH = mode = 0

    def getVersion(self, handle):
        return 130000

    def getMathMode(self, handle):
        return self.mode

    def setMathMode(self, handle, mode):
        self.mode = mode


class CublasLibrary:
    """What ctypes would load: column-major products, on the handle's stream."""

    def __init__(self, cupy):
        self.cupy, self.stream, self.mode, self.workspace, self.shapes = cupy, None, 0, None, []
        self.cublasSgemmStridedBatched = partial(self._product, ctypes.c_float)
        self.cublasDgemmStridedBatched = partial(self._product, ctypes.c_double)

    def cublasCreate_v2(self, handle):
        self.cupy.refuse_in_capture("creating a handle")

    def cublasSetStream_v2(self, handle, stream):
        self.stream, self.workspace = self.cupy.streams[stream.value or 0], None

    def cublasSetWorkspace_v2(self, handle, address, size):
        self.workspace = size.value

    def cublasSetMathMode(self, handle, mode):
        self.mode = mode.value

    def _product(self, real, handle, *arguments):
        number, stack = ctypes.c_int, [ctypes.c_void_p, ctypes.c_int, ctypes.c_longlong]
        given = [getattr(each, "_obj", each) for each in arguments]  # a scalar comes by reference
        assert list(map(type, given)) == [*[number] * 5, real, *stack * 2, real, *stack, number]
        *transposes, m, n, k, alpha = (each.value for each in given[:6])
        a, b, c = ([each.value for each in given[i : i + 3]] for i in (6, 9, 13))
        assert self.workspace and transposes == [0, 0] and (alpha, given[12].value) == (1, 0)
        assert a[1] >= m and b[1] >= k and c[1] >= m

        def matrices(address, by_column, by_matrix, *shape):
            first = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(real)), [1])
            strides = [first.itemsize * step for step in (by_matrix, 1, by_column)]
            return np.lib.stride_tricks.as_strided(first, (given[-1].value, *shape), strides)

        def run():
            self.shapes.append((given[-1].value, m, n, k))
            matrices(*c, m, n)[...] = matrices(*a, m, k) @ matrices(*b, k, n)

        self.cupy.enqueue("cuBLAS", run, self.stream)


class Pool(SimpleNamespace):
    def free_bytes(self):
        return self.unused

    def used_bytes(self):
        return self.used

    def get_limit(self):
        return self.limit


class HostCupy(DeviceLibrary):
    """`events` has each launch, capture and wait. During a capture, all other work is refused.

    Each launch moves the clock on by `cost` of its source, or of "cuBLAS". While `is_dry`, it
    does no more than that.
    """

    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.events, self.sources, self.loaded = kernels, [], set(), set()
        self.thread, self.stream_numbers = ThreadState(), itertools.count()
        self.spoils_captures, self.pool = False, Pool(unused=0, used=0, limit=0)
        self.streams, self.clock, self.is_dry = {}, 0, False
        self.cost = lambda what: 1 + ("__syncthreads" in what)  # fibres are slow
        self.card_name = f"stand-in {uuid.uuid4()}".encode()  # no choice outlives its test
        self.modules, self.timed = [], set()  # `timed` has the sources that only ran dry
        self.cublas_library = CublasLibrary(self)
        new_stream = partial(Stream, self)
        new_stream.null = new_stream()
        self.cuda = SimpleNamespace(
            Stream=new_stream,
            get_current_stream=lambda: [new_stream.null, *self.thread.streams][-1],
            Device=Gpu,
            cublas=Cublas(),
            cufft=SimpleNamespace(getVersion=lambda: 12000),
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            get_elapsed_time=lambda start, end: end.time - start.time,
            runtime=SimpleNamespace(
                runtimeGetVersion=lambda: 13000,
                driverGetVersion=lambda: 13000,
                getDeviceProperties=lambda number: {"name": self.card_name},
                setDevice=lambda number: None,
            ),
        )

    def refuse_in_capture(self, what):
        assert not self.thread.capturing, f"{what} during a capture"

    def __getattr__(self, name):
        self.refuse_in_capture(name)
        return super().__getattr__(name)

    def asarray(self, array, *args):
        self.refuse_in_capture("a copy")
        return super().asarray(array, *args)

    def empty(self, size, dtype):
        """Poisoned, so that reading what nothing wrote shows."""
        self.refuse_in_capture("an allocation")
        return DeviceArray(np.full(size, np.nan, dtype))

    def get_default_memory_pool(self):
        return self.pool

    def submit(self, kind, launches):
        self.refuse_in_capture("a launch on another stream")
        self.events.append((kind, self.cuda.get_current_stream().ptr))
        for what, run in launches:
            self.clock += self.cost(what)
            if not self.is_dry:
                run()

    def enqueue(self, what, run, stream):
        if stream and stream.captured is not None:
            stream.captured.append((what, run))
        else:
            self.submit("cuBLAS" if what == "cuBLAS" else "kernel", [(what, run)])

    def RawModule(self, *, code, options):
        assert options == OPTIONS
        self.refuse_in_capture("compiling")
        self.modules.append(code)
        parts = re.findall(r"namespace part(\d+) {\n(.*?)\n}  // part\1", code, re.S)
        named = {NAME + i: text.replace(f" {NAME}{i}(", f" {NAME}(") for i, text in parts}
        self.sources.update(named.values())
        return SimpleNamespace(get_function=lambda name: self._kernel(named[name]))

    def _kernel(self, source):
        def run(*arguments):
            if source not in self.loaded:  # one run of g++ takes all that are waiting
                self.loaded = self.sources - self.timed | {source}
                self.kernels.build(self.loaded)
            self.kernels.run(source, *arguments)

        def launch(grid, block, arguments, stream=None):
            assert all(type(word) in (np.int64, DeviceArray) for word in arguments)
            (self.timed.add if self.is_dry else self.timed.discard)(source)
            # A graph keeps the addresses, and not the arrays.
            words = [word.data.ptr if type(word) is DeviceArray else word for word in arguments]
            self.enqueue(source, partial(run, *grid, *block, words), stream)

        return launch


def stand_in(cupy, patch):
    """Makes `device="cuda"` open it. Timings are dry, since only the clock matters to them."""

    def dry(*arguments):
        cupy.is_dry = True
        try:
            return SECONDS(*arguments)
        finally:
            cupy.is_dry = False

    patch(device, "working_cupy", lambda number: cupy)
    patch(cublas, "load_library", lambda: cupy.cublas_library)
    patch(choices, "seconds", dry)
