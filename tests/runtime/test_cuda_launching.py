"""Graphs, streams and the steady state of the CUDA back end."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import Graph
from measures import relative_error
from method_cases import complex_cnn
from small_models import normal
from streams import recurrent, with_outputs

from onnxcshap import Explainer
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.stencil import Stencil
from onnxcshap.plumbing.arrays import on_host
from onnxcshap.runtime.cuda import device
from onnxcshap.runtime.cuda.compiling import in_modules
from onnxcshap.runtime.cuda.layers import CompiledLayer
from onnxcshap.runtime.cuda.tiles import THIN
from onnxcshap.runtime.device import Operand

SINGLE = np.dtype("float32")


class Doublings:
    """A stretch whose each launch doubles one number of an array into the next."""

    def __init__(self, cuda, count):
        doubling = Layer(Stencil.pointwise(1), np.full((1, 1, 1, 1), 2))
        layer = CompiledLayer(doubling, SINGLE, cuda.card, cuda.xp)
        launch = layer(Operand(1, 0, 4, 1), Operand(1, 4, 4, 1), 1, THIN)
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


def attending():
    """Each frame multiplies two varying matrices, which is a call of CuPy between its kernels."""
    graph = Graph()
    x, h = graph.input("x", [4], 1), graph.input("h", [2, 2], 1)
    new = (x.op("Reshape", [1, 2, 2]).op("Tanh").op("MatMul", h + 0.5) / 2.0).op("Tanh")
    return with_outputs(graph, {"y": (new.op("Flatten"), [1, 4]), "h_out": (new, [1, 2, 2])})


@pytest.mark.parametrize("model", [recurrent, attending])
def test_a_replayed_loop_gives_the_bits_of_an_unrolled_one(cuda, monkeypatch, model):
    references, samples = normal(2, 7, 4), normal(2, 7, 4, seed=1)

    def explain(name):
        explainer = Explainer(model(), references, device=name, stream=True)
        found = [explainer(samples, [3, 13]).values for _ in range(2)]
        assert not explainer.redone_in_float64 and np.array_equal(*found)
        return found[0]

    unrolled = explain("cuda")
    monkeypatch.setattr(device, "MOST_UNROLLED", 0)
    assert np.array_equal(explain("cuda"), unrolled)
    assert relative_error(unrolled, explain("cpu")) <= 1e-5


def test_a_stream_takes_one_graph_a_frame_and_no_new_code_for_a_new_length(host, monkeypatch):
    monkeypatch.setattr(device, "MOST_UNROLLED", 64)
    explainer, captured, sources = Explainer(recurrent(), device="cuda", stream=True), [], []
    for frames in (40, 60):
        samples = normal(1, frames, 4)
        explainer(samples, 2 * frames - 1)
        captured.append(max(event[1] for event in host.xp.events if event[0] == "capture"))
        sources.append({source for source in host.xp.sources if "turn * " in source})
        kinds(host)
        explainer(samples, 2 * frames - 1)
        assert 2 * frames <= len(kinds(host)) <= 2 * frames + 30  # forwards and backwards
    assert captured[0] == captured[1] < 30
    assert sources[0] == sources[1] != set()


def test_short_sources_share_modules_whatever_their_order():
    short, alone = [f"kernel {i}" for i in range(20)], ["x" * 10**4, "#define y"]
    modules = in_modules([*short, *alone])
    assert list(map(len, modules)) == [1, 1, 16, 4]
    assert modules == in_modules([*alone, *short[::-1], *short])
