"""ARM's matrix kernel, checked on any machine. `.ci/platforms` runs it on aarch64 itself."""

from dataclasses import replace

import neon
import numpy as np
import pytest
from measures import relative_error
from stencils import stencil_of
from test_runtime import compiled

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import variable
from onnxcshap.graph.primitives import linear
from onnxcshap.runtime.cpu.device import _WALK_LAUNCHES
from onnxcshap.runtime.cpu.processor import Processor


@pytest.mark.parametrize("core", ["neoverse-n1", "apple-m1"])
@pytest.mark.parametrize("columns", [8, 12, 16])
def test_the_matrix_kernel_keeps_its_sums_in_registers(core, columns):
    block, loop = neon.matrix_loop(core, "float32", columns)
    counts = neon.counts(loop)
    assert counts["stack"] == 0
    assert counts["multiply-adds"] == 4 * block.rows * block.vectors >= 0.75 * counts["all"]
    assert any(each.endswith("[3]") for each in loop)


def test_threads_order_their_writes_on_arm():
    instructions = neon.assembly(_WALK_LAUNCHES, "cortex-a57").split()
    assert "stlxr" in instructions and "ldar" in instructions


def test_sve_stays_off_whatever_the_core_implies():
    listed = replace(neon.processor("neoverse-v2"), features={"neon": True, "sve": True})
    assert listed.flags == "+neon,-sme,-sve"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(("fan_in", "fan_out"), [(8, 16), (12, 11), (260, 6), (7, 2), (16, 1)])
def test_neons_tiles_give_the_layers_values(dtype, tolerance, fan_in, fan_out, monkeypatch):
    registers = neon.processor("generic").registers(np.dtype(dtype))
    monkeypatch.setattr(Processor, "registers", lambda *_: registers)
    rng = np.random.default_rng(0)
    layer = Layer(stencil_of([13], [3], 1, 1, 1), rng.normal(size=(2, 3, fan_in, fan_out)))
    x = variable("x", 13 * 2 * fan_in)
    rows = rng.normal(size=(3, x.size)).astype(dtype)
    assert relative_error(compiled(x, linear(x, layer), rows), layer(rows)) <= tolerance
