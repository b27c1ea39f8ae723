"""Graphs, streams and the steady state of the CUDA back end."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from measures import relative_error
from method_cases import complex_cnn

from onnxcshap import Explainer
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.stencil import Stencil
from onnxcshap.plumbing.arrays import on_host
from onnxcshap.runtime.device import Operand

SINGLE = np.dtype("float32")


class Doublings:
    """A stretch whose each launch doubles one number of an array into the next."""

    def __init__(self, cuda, count):
        layer = cuda.compile_layer(Layer(Stencil.pointwise(1), np.full((1, 1, 1, 1), 2)), SINGLE)
        launch = layer(Operand(1, 0, 4, 1), Operand(1, 4, 4, 1), 1)
        self.cuda, self.count = cuda, count
        self.stretch = cuda.stretch([(launch, turn) for turn in range(count)])

    def array(self):
        return self.cuda.empty(self.count + 1, SINGLE)

    def check(self, array, first=1):
        with self.cuda.active():
            array[...] = first
            self.stretch([None, array], False)
            assert on_host(array)[-1] == first * 2**self.count


def kinds(host):
    """What has happened since the last look."""
    events, host.xp.events = host.xp.events, []
    return [entry[0] for entry in events]


def test_what_repeats_becomes_one_graph(host):
    doublings = Doublings(host, 5)
    array, other = doublings.array(), doublings.array()
    uses = [(array, ["kernel"] * 5), (array, ["capture", "graph"]), (other, ["kernel"] * 5)]
    for first, (used, expected) in enumerate([*uses, (array, ["graph"])], 1):
        doublings.check(used, first)
        assert kinds(host) == expected


def test_a_short_stretch_is_not_captured(host):
    doublings = Doublings(host, 2)
    array = doublings.array()
    for _ in range(3):
        doublings.check(array)
    assert kinds(host) == ["kernel"] * 6


def test_only_the_latest_graphs_are_kept(host):
    doublings = Doublings(host, 3)
    constant, *others = [doublings.array() for _ in range(40)]
    for array in others:
        for used in (array, array, constant):
            doublings.check(used)
    assert kinds(host).count("capture") == 40
    doublings.check(others[0])
    assert kinds(host) == ["kernel"] * 3


def test_a_spoiled_capture_runs_the_kernels_once(host):
    doublings, host.xp.spoils_captures = Doublings(host, 3), True
    array = doublings.array()
    for first in (1, 2):
        doublings.check(array, first)
    assert kinds(host) == ["kernel"] * 6


def test_threads_share_a_stretch(cuda):
    doublings = Doublings(cuda, 6)

    def work(first):
        array = doublings.array()
        for more in range(20):
            doublings.check(array, first + more)

    work(0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(0, 2400, 100)))


def test_work_falls_between_the_callers_earlier_and_later_work(host):
    doublings, callers = Doublings(host, 1), host.xp.cuda.Stream(non_blocking=True)
    with callers:
        with host.active():  # which nests
            doublings.check(doublings.array())
        assert host.xp.cuda.get_current_stream() is callers
    assert host.xp.events == [("wait", 0, callers.ptr), ("kernel", 0), ("wait", callers.ptr, 0)]


def test_cublas_is_strict_and_then_as_it_was(cuda):
    cublas, handle, tf32 = cuda.xp.cuda.cublas, cuda.xp.cuda.Device(0).cublas_handle, 3
    cublas.setMathMode(handle, tf32)
    try:
        with pytest.raises(KeyError), cuda.active():
            assert cublas.getMathMode(handle) == cublas.CUBLAS_DEFAULT_MATH
            raise KeyError
        assert cublas.getMathMode(handle) == tf32
    finally:
        cublas.setMathMode(handle, cublas.CUBLAS_DEFAULT_MATH)


def test_free_bytes(host):
    pool = host.xp.pool
    pool.unused, pool.used = 100, 1000
    assert host.free_bytes() == 2**33 + 100
    pool.limit = 1500
    assert host.free_bytes() == 500


def test_replays_explain_new_samples_on_the_callers_stream(cuda):
    model, references, samples = complex_cnn()
    expected = Explainer(model, references, device="cpu")(samples, 0).values
    on_gpu = Explainer(model, references, device="cuda")
    with cuda.xp.cuda.Stream(non_blocking=True):
        first, again = ([on_gpu(x[None], 0).values[0] for x in samples] for _ in range(2))
    assert relative_error(np.array(first), expected) <= 1e-4
    assert np.array_equal(first, again)
