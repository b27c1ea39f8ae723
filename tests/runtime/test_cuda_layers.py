"""The CUDA kernel of a layer, in each tile and form, against the layer's NumPy meaning."""

from dataclasses import dataclass

import numpy as np
import pytest
from measures import relative_error
from stencils import stencil_of

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, ancestors, variable
from onnxcshap.graph.primitives import linear
from onnxcshap.plumbing.arrays import on_host
from onnxcshap.runtime.cuda.device import Cuda
from onnxcshap.runtime.cuda.layer_source import layer_source
from onnxcshap.runtime.cuda.layers import RowOrder
from onnxcshap.runtime.cuda.tiles import Card
from onnxcshap.runtime.cuda.tiles import MatrixSizes as Product
from onnxcshap.runtime.device import Operand, Workload
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.scratch import Scratch

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")
TOLERANCE = {SINGLE: 1e-6, DOUBLE: 1e-14}
VARIANTS = [
    (tile, dtype, aligned)
    for dtype, aligned, tf32 in [
        *[(dtype, aligned, False) for dtype in TOLERANCE for aligned in (True, False)],
        (SINGLE, True, True),
    ]
    for tile in Card(1, tf32).tiles(Product(1, 1, 1, 64, aligned), dtype)
]


def name_of(variant):
    tile, dtype, aligned = variant
    kind = "tf32" if tile.tensor_cores else dtype.name
    return f"{tile.rows}x{tile.columns}-{kind}" + "-unaligned" * (not aligned)


def convolution(image, window, fan_in, fan_out, stride=1, groups=1, padding=None):
    """With weights that float32 holds exactly."""
    padding = [size // 2 for size in window] if padding is None else padding
    stencil = stencil_of(image, window, padding, stride)
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((groups, stencil.taps, fan_in, fan_out), np.float32)
    return Layer(stencil, weights, rng.standard_normal((groups, fan_out), np.float32))


def truth(layer, x):
    return layer(x.astype(float))


def inputs(layer, examples):
    groups, _, fan_in, _ = layer.weights.shape
    shape = examples, layer.stencil.inputs * groups * fan_in
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class OneTile(Card):
    tile: object = None

    def tiles(self, product, dtype):
        return (self.tile,)


def launched(cuda, layer, x, dtype=SINGLE, tile=None, margin=4):
    """The layer at turn 1 of a loop, between margins that it must neither read nor write."""
    if tile:
        cuda.card = OneTile(1, tile.tensor_cores, tile)
    source = np.pad(x.astype(dtype), ((0, 0), (2 * margin, 0)), constant_values=np.nan)
    target = np.full((len(x), layer.size + 2 * margin), np.nan, dtype)
    step = margin * dtype.itemsize
    with cuda.active():
        arrays = [cuda.xp.asarray(array) for array in (source, target)]
        operands = [Operand(1 + i, step, step, array.shape[1]) for i, array in enumerate(arrays)]
        launch = cuda.compile_layer(layer, dtype)(*operands, len(x))
        cuda.stretch([(launch, 1)])([None, *arrays], False)
        target = on_host(arrays[1])
    assert np.isnan(target[:, : 2 * margin]).all()
    return target[:, 2 * margin :]


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_no_register_spills(nvrtc, variant):
    assert nvrtc(layer_source(*variant)) == 0


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_each_tile(cuda, variant):
    """Two blocks down and two across, each pair with a ragged end."""
    tile, dtype, aligned = variant
    layer = convolution((5, 3), (3, 2), 12 if aligned else 7, tile.columns + 4 + (not aligned))
    x = inputs(layer, tile.rows // layer.stencil.outputs + 2)
    error = relative_error(launched(cuda, layer, x, dtype, tile), truth(layer, x))
    assert 1e-4 < error < 5e-4 if tile.tensor_cores else error <= TOLERANCE[dtype]


STRIDED = convolution((9, 7), (3, 3), 5, 16, stride=2)
LAYERS = {
    "dense": (convolution((1, 1), (1, 1), 37, 3), 70),
    "one-number": (convolution((1, 1), (1, 1), 1, 1), 1),
    "groups": (convolution((4, 5), (3, 3), 4, 6, groups=3), 4),
    "odd-groups": (convolution((4, 5), (1, 1), 3, 5, groups=4), 2),
    "strided": (STRIDED, 3),
    "strided-transposed": (STRIDED.transposed, 3),
    "short-last-bundle": (convolution((30, 23), (3, 3), 1, 16, stride=2).transposed, 8),
    "rows-of-padding-alone": (convolution((9, 9), (1, 1), 4, 32, stride=2).transposed, 3),
    "biased-rows-of-padding": (convolution((1, 2), (1, 1), 4, 3, padding=[(0, 0), (70, 0)]), 2),
    "more-taps-than-bits": (convolution((1, 40), (1, 67), 16, 2), 2),
    "parts-across-taps": (convolution((1, 30), (1, 101), 11, 2), 3),
    "all-64-parts": (convolution((4, 4), (8, 8), 16, 2), 2),
}


@pytest.mark.parametrize("margin", [4, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_shapes(cuda, name, margin):
    layer, examples = LAYERS[name]
    x = inputs(layer, examples)
    assert relative_error(launched(cuda, layer, x, margin=margin), truth(layer, x)) <= 1e-6


def test_neither_the_tile_nor_the_other_examples_change_a_bit(cuda):
    layer = convolution((4, 3), (3, 3), 16, 8)
    x = inputs(layer, 12)
    alone = launched(cuda, layer, x[7:8], margin=1)
    for tile in cuda.card.tiles(Product(1, 1, 1, 1, True), SINGLE):
        assert (launched(cuda, layer, x, tile=tile)[7] == alone).all()


def test_equal_patches_tie(cuda):
    layer = convolution((9, 9), (3, 3), 3, 5, padding=0)
    y = launched(cuda, layer, np.tile(np.float32([0.1, -0.7, 1.3]), (3, 81))).reshape(-1, 5)
    assert (y == y[0]).all()


def test_a_block_skips_the_taps_between_the_steps_of_a_stride(cuda):
    """A NaN among the weights of one tap reaches the rows of every block that multiplies it."""
    layer = convolution((16, 16), (2, 2), 4, 16, stride=2, padding=0).transposed
    layer.weights[0, 0] = np.nan
    y = launched(cuda, layer, inputs(layer, 2)).reshape(2, -1, 4)
    assert (np.isnan(y).any((0, 2)) == (layer.stencil.table()[:, 0] >= 0)).all()


def test_small_images_skip_their_borders_too():
    order = RowOrder(convolution((4, 4), (3, 3), 32, 1).stencil, 32)
    assert order.bundle >= 128
    assert np.bitwise_count(order.live_parts[order.pattern_of]).sum() == 4 * 4 + 8 * 6 + 4 * 9


def test_the_tile_follows_the_shape():
    def tile(*product, tf32=False):
        return Card(132, tf32).fastest(Product(1, *product, True), SINGLE)[1]

    assert tile(62500, 1152, 128).columns >= 64 and tile(62500, 1152, 128).rows == 128
    assert tile(16, 9216, 1024).rows * tile(16, 9216, 1024).columns <= 1024
    assert tile(78400, 288, 2).columns == 16
    assert [tile(rows, 64, 64, tf32=True).tensor_cores for rows in (1, 10**6)] == [True, True]


def test_tf32_needs_a_request_and_tensor_cores(host, monkeypatch):
    assert Cuda(host.xp, 0, tf32=True).card.tf32 and not host.card.tf32
    monkeypatch.setattr(host.xp.cuda.Device, "compute_capability", "75")
    assert not Cuda(host.xp, 0, tf32=True).card.tf32


def weight_shapes(cuda, layer, examples, spare_bytes):
    x = variable("x", inputs(layer, 1).size, Axes.SAMPLE)
    node = cuda.layer_form(x, layer, Workload(SINGLE, examples, spare_bytes))
    return {each.attr.weights.shape for each in ancestors([node]) if each.op == "linear"}


# A layer, the examples and spare bytes that it is formed for, and its weights' last axes then.
FORMS = {
    "direct": (convolution((6, 6), (3, 3), 8, 40), 1, None, (9, 8, 40)),
    "depthwise": (convolution((6, 6), (3, 3), 1, 1, groups=5), 1, None, None),
    "sliced": (convolution((2, 2), (3, 3), 192, 33, groups=2), 1, None, (9, 64, 33)),
    "scattered": (convolution((8, 8), (3, 3), 32, 2), 1000, None, (1, 32, 18)),
    "widened": (convolution((8, 8), (3, 3), 2, 2), 10**5, 0, None),
    "winograd": (convolution((4, 8), (3, 3), 128, 128), 10**4, 2**30, (1, 128, 128)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(cuda, name):
    layer, examples, spare_bytes, expected = FORMS[name]
    cuda.card = Card(132, False)
    shapes = {shape[1:] for shape in weight_shapes(cuda, layer, examples, spare_bytes)}
    if name == "widened":
        assert {shape[-1] for shape in shapes} == {32}
    else:
        assert shapes == ({expected} if expected else set())
    x = inputs(layer, 2)
    node = variable("x", x.shape[1], Axes.SAMPLE | Axes.TARGET)
    source, target = (
        Place(Buffer(size, node.axes, FIRST_OPEN + i))
        for i, size in enumerate((node.size, layer.size))
    )
    with cuda.active():
        outputs = [(linear(node, layer), target, layer.size)]
        program = Program({node: source}, outputs, Scratch(cuda, SINGLE), examples, spare_bytes)
        y = cuda.empty(2 * layer.size, SINGLE)
        program.run(Counts(2), [cuda.xp.asarray(x.ravel()), y], False)
        assert relative_error(on_host(y).reshape(2, -1), truth(layer, x)) <= 1e-5


@pytest.mark.parametrize("name", ["widened", "winograd"])
def test_the_forward_pass_sums_every_position_alike(host, name):
    layer, examples, spare_bytes, _ = FORMS[name]
    forward = weight_shapes(host, layer, examples, None)
    assert forward.isdisjoint(weight_shapes(host, layer, examples, spare_bytes))
