"""CuPy without a GPU: NumPy holds the arrays, and the host runs the kernels and the graphs."""

import contextlib
import itertools
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
from device_arrays import DeviceArray, DeviceLibrary

from onnxcshap.runtime.cuda.source import NAME, OPTIONS


class Stream:
    """Work runs at once, unless it is being captured."""

    def __init__(self, cupy, non_blocking=False):
        self.cupy, self.non_blocking, self.ptr = cupy, non_blocking, next(cupy.stream_numbers)
        self.captured = None

    def __enter__(self):
        self.cupy.thread.streams.append(self)
        return self

    def __exit__(self, *error):
        self.cupy.thread.streams.pop()

    def record(self):
        return self  # as the event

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

    def getMathMode(self, handle):
        return self.mode

    def setMathMode(self, handle, mode):
        self.mode = mode


class Pool(SimpleNamespace):
    def free_bytes(self):
        return self.unused

    def used_bytes(self):
        return self.used

    def get_limit(self):
        return self.limit


class HostCupy(DeviceLibrary):
    """`events` has each launch, capture and wait. During a capture, all other work is refused."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.events, self.sources, self.loaded = kernels, [], set(), set()
        self.thread, self.stream_numbers = ThreadState(), itertools.count()
        self.spoils_captures, self.pool = False, Pool(unused=0, used=0, limit=0)
        new_stream = partial(Stream, self)
        new_stream.null = new_stream()
        self.cuda = SimpleNamespace(
            Stream=new_stream,
            get_current_stream=lambda: [new_stream.null, *self.thread.streams][-1],
            Device=Gpu,
            cublas=Cublas(),
            cufft=SimpleNamespace(getVersion=lambda: 12000),
            runtime=SimpleNamespace(runtimeGetVersion=lambda: 13000),
        )

    def _refuse_in_capture(self, what):
        assert not self.thread.capturing, f"{what} during a capture"

    def __getattr__(self, name):
        self._refuse_in_capture(name)
        return super().__getattr__(name)

    def asarray(self, array, *args):
        self._refuse_in_capture("a copy")
        return super().asarray(array, *args)

    def empty(self, size, dtype):
        """Poisoned, so that reading what nothing wrote shows."""
        self._refuse_in_capture("an allocation")
        return DeviceArray(np.full(size, np.nan, dtype))

    def get_default_memory_pool(self):
        return self.pool

    def submit(self, kind, launches):
        self._refuse_in_capture("a launch on another stream")
        self.events.append((kind, self.cuda.get_current_stream().ptr))
        for launch in launches:
            launch()

    def RawKernel(self, source, name, options):
        assert (name, options) == (NAME, OPTIONS)
        self.kernels.add(source)
        self.sources.add(source)

        def launch(grid, block, arguments, stream=None):
            if source not in self.loaded:
                self._refuse_in_capture("compiling")
                self.kernels.build()
                self.loaded.add(source)
            assert all(type(word) is np.int64 for word in arguments[1:])
            # A graph keeps the addresses, and not the arrays.
            words = [arguments[0].data.ptr, *arguments[1:]]
            run = partial(self.kernels.run, source, *grid, *block, words)
            if stream and stream.captured is not None:
                stream.captured.append(run)
            else:
                self.submit("kernel", [run])

        return launch
