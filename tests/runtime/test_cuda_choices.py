"""Choosing among forms by the GPU's clock, which is a fake one here, and keeping the choice."""

import json

import numpy as np
import pytest
from stencils import stencil_of

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, ancestors, variable
from onnxcshap.runtime.cuda import choices
from onnxcshap.runtime.cuda.device import Cuda
from onnxcshap.runtime.device import Operand, Workload

SINGLE = np.dtype("float32")
BACKWARD = Axes.SAMPLE | Axes.REFERENCE | Axes.TARGET


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCSHAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "forms"


def winner(cupy, cost_of_cublas, references=100, samples=1, tf32=False):
    """In a new process, where a kernel takes 1 ms."""
    choices._chosen.clear()
    cupy.cost = lambda what: cost_of_cublas if what == "cuBLAS" else 1
    layer = Layer(stencil_of((1,), (1,), [0], 1), np.ones((1, 1, 256, 256), "f"))
    operands = [Operand(slot, 0, 0, 256, (256 * references, 256, 256)) for slot in (1, 2)]
    launch = Cuda(cupy, 0, tf32).compile_layer(layer, SINGLE)(*operands, samples * references)
    return "cuBLAS" if callable(launch.function) else "kernel"


@pytest.mark.parametrize(("cost", "expected"), [(0.5, "cuBLAS"), (0.99, "kernel"), (2, "kernel")])
def test_the_clearly_faster_wins(host, folder, cost, expected):
    assert winner(host.xp, cost) == expected
    records = [json.loads(path.read_text()) for path in folder.iterdir()]
    (record,) = [each for each in records if "cuBLAS" in each["seconds"]]
    assert record["seconds"] == pytest.approx({"kernel": 1e-3, "cuBLAS": cost * 1e-3})


def test_the_choice_is_kept_for_any_number_of_samples(host):
    assert winner(host.xp, 0.5) == "cuBLAS"
    clock = host.xp.clock
    assert winner(host.xp, 2) == winner(host.xp, 2, samples=7) == "cuBLAS"
    assert host.xp.clock == clock


@pytest.mark.parametrize("change", ["card", "driver", "shape", "tf32", "damage"])
def test_what_is_timed_again(host, folder, change):
    assert winner(host.xp, 0.5) == "cuBLAS"
    if change == "card":
        host.xp.card_name = b"another"
    if change == "driver":
        host.xp.cuda.runtime.driverGetVersion = lambda: 13010
    for path in folder.iterdir() if change == "damage" else ():
        path.write_text("[1")
    assert winner(host.xp, 2, 100 + (change == "shape"), tf32=change == "tf32") == "kernel"


def test_a_process_keeps_its_choice_where_nothing_can_be_written(host, folder):
    folder.parent.write_text("no folder")
    assert winner(host.xp, 0.5) == "cuBLAS"
    assert "cuBLAS" in choices._chosen.values() and not folder.exists()


def test_of_two_processes_that_time_at_once_the_first_decides(host, monkeypatch):
    def timed(self, ways):
        monkeypatch.setattr(choices.Choices, "_timed", lambda *_: {"a": 2, "b": 1})
        assert self.fastest("work", ways) == "b"
        choices._chosen.clear()
        return {"a": 1, "b": 2}

    monkeypatch.setattr(choices.Choices, "_timed", timed)
    assert host.choices.fastest("work", dict.fromkeys("ab")) == "b"


@pytest.mark.parametrize(("cost_of_cublas", "groups"), [(1, 36), (1000, 1)])
def test_a_form_is_timed_whole_with_its_own_best_product(host, cost_of_cublas, groups):
    """Winograd's form has two more kernels, so it wins only if cuBLAS makes up for them."""
    host.xp.cost = lambda what: cost_of_cublas if what == "cuBLAS" else 1 + 9 * ("#define" in what)
    layer = Layer(stencil_of((8, 8), (3, 3), [1, 1], 1), np.ones((1, 9, 32, 32), "f"))
    workload = Workload(SINGLE, 100, 2**30)
    node = host.layer_form(variable("x", 64 * 32, BACKWARD), layer, workload)
    assert [len(each.layer.weights) for each in ancestors([node]) if each.op == "linear"] == [
        groups
    ]
    assert 2**30 - workload.spare_bytes == (27 * 32 * 32 * 4 if groups > 1 else 0)
