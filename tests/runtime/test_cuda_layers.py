"""The CUDA kernel of a layer, in each tile and form, against the layer's NumPy meaning."""

import numpy as np
import pytest
from measures import relative_error
from stencils import stencil_of

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, variable
from onnxcshap.graph.primitives import linear
from onnxcshap.plumbing.arrays import on_host
from onnxcshap.runtime.cuda.device import Cuda
from onnxcshap.runtime.cuda.layer_source import layer_source
from onnxcshap.runtime.cuda.layers import CompiledLayer, RowOrder
from onnxcshap.runtime.cuda.tiles import THIN, Card
from onnxcshap.runtime.cuda.tiles import MatrixSizes as Product
from onnxcshap.runtime.device import Operand
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.scratch import Scratch

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")
BACKWARD = Axes.SAMPLE | Axes.REFERENCE | Axes.TARGET
TOLERANCE = {SINGLE: 1e-6, DOUBLE: 1e-14}
VARIANTS = [
    (tile, dtype, aligned)
    for dtype, aligned, tf32 in [
        *[(dtype, aligned, False) for dtype in TOLERANCE for aligned in (True, False)],
        (SINGLE, True, True),
    ]
    for tile in Card(1, tf32).tiles(Product(1, 1, 1, 64, aligned), dtype)
]
VARIANTS += [(THIN, dtype, aligned) for dtype in TOLERANCE for aligned in (True, False)]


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


def launched(cuda, layer, x, dtype=SINGLE, tile=None, margin=4):
    """The layer at turn 1 of a loop, between margins that it must neither read nor write."""
    source = np.pad(x.astype(dtype), ((0, 0), (2 * margin, 0)), constant_values=np.nan)
    target = np.full((len(x), layer.size + 2 * margin), np.nan, dtype)
    step = margin * dtype.itemsize
    with cuda.active():
        arrays = [cuda.xp.asarray(array) for array in (source, target)]
        operands = [Operand(1 + i, step, step, array.shape[1]) for i, array in enumerate(arrays)]
        launch = CompiledLayer(layer, dtype, cuda.card, cuda.xp)(*operands, len(x), tile)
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
    found = launched(cuda, layer, x, margin=margin)
    assert relative_error(found, truth(layer, x)) <= 1e-6
    assert np.array_equal(launched(cuda, layer, x, tile=THIN, margin=margin), found)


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
        return Card(132, tf32).tile(Product(1, *product, True), SINGLE)

    assert tile(62500, 1152, 128).columns >= 64 and tile(62500, 1152, 128).rows == 128
    assert tile(16, 9216, 1024).rows * tile(16, 9216, 1024).columns <= 1024
    assert tile(78400, 288, 2).columns == 16
    assert [tile(rows, 64, 64, tf32=True).tensor_cores for rows in (1, 10**6)] == [True, True]


def test_tf32_needs_a_request_and_tensor_cores(host, monkeypatch):
    assert Cuda(host.xp, 0, tf32=True).card.tf32 and not host.card.tf32
    monkeypatch.setattr(host.xp.cuda.Device, "compute_capability", "75")
    assert not Cuda(host.xp, 0, tf32=True).card.tf32


def run_layer(cuda, layer, x, counts, axes=BACKWARD, dtype=SINGLE):
    """As a program would, three times: the last replays a graph if there is one."""
    node = variable("x", x.shape[1], axes)
    source, target = (
        Place(Buffer(size, axes, FIRST_OPEN + i)) for i, size in enumerate((node.size, layer.size))
    )
    with cuda.active():
        outputs = [(linear(node, layer), target, layer.size)]
        program = Program({node: source}, outputs, Scratch(cuda, dtype), counts.references, 2**30)
        arrays = [cuda.xp.asarray(x.astype(dtype).ravel()), cuda.empty(len(x) * layer.size, dtype)]
        for _ in range(3):
            program.run(counts, arrays, False)
        return on_host(arrays[1]).reshape(len(x), -1)


FORMS = {
    "direct": convolution((6, 6), (3, 3), 8, 40),
    "slices 2": convolution((2, 2), (3, 3), 64, 5, groups=2),
    "wide product": convolution((8, 8), (3, 3), 32, 2),
    "neighbours": convolution((8, 8), (3, 3), 2, 2),
    "Winograd 6×6": convolution((4, 8), (3, 3), 16, 20),
    "Winograd 1×6": convolution((4, 8), (3, 3), 16, 20),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(cuda, forced, name):
    layer, offered = FORMS[name], forced(name, "cuBLAS", "thin")
    x = inputs(layer, 4)
    assert relative_error(run_layer(cuda, layer, x, Counts(2, 2)), truth(layer, x)) <= 1e-5
    assert name in offered
    assert ("cuBLAS" in offered) == (name in ("wide product", "Winograd 6×6"))


def test_a_depthwise_layer_is_elementwise(cuda, forced):
    layer, offered = convolution((6, 6), (3, 3), 1, 1, groups=5), forced()
    x = inputs(layer, 2)
    assert relative_error(run_layer(cuda, layer, x, Counts(2)), truth(layer, x)) <= 1e-6
    assert not offered


@pytest.mark.parametrize("name", ["neighbours", "Winograd 6×6", "wide product"])
def test_the_forward_pass_sums_every_position_alike(host, forced, name):
    layer, offered = FORMS[name], forced(name, "cuBLAS", "thin")
    run_layer(host, layer, inputs(layer, 4), Counts(2, 2), Axes.SAMPLE | Axes.REFERENCE)
    assert offered <= {"direct", "wide product", "tiles", "thin"}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("image", [(1, 1), (3, 2)])
def test_cublas_gives_a_sample_the_same_bits_among_others(cuda, forced, image, dtype):
    layer, offered = convolution(image, (1, 1), 37, 6, groups=3).unbiased, forced("cuBLAS")
    x = inputs(layer, 3 * 8)
    together = run_layer(cuda, layer, x, Counts(3, 4, 2), dtype=dtype)
    assert "cuBLAS" in offered and relative_error(together, truth(layer, x)) <= TOLERANCE[dtype]
    assert np.array_equal(
        run_layer(cuda, layer, x[16:], Counts(1, 4, 2), dtype=dtype), together[16:]
    )


@pytest.mark.parametrize("tf32", [False, True])
def test_cublas_has_one_shape_joins_the_graph_and_is_strict_unless_asked(host, forced, tf32):
    forced("cuBLAS")
    cuda = Cuda(host.xp, 0, tf32)
    launch = cuda.compile_layer(convolution((4, 1), (1, 1), 8, 8).unbiased, SINGLE)
    operands = [Operand(slot, 0, 0, 32, (64, 32, 32)) for slot in (1, 2)]
    stretch = cuda.stretch([(launch(*operands, 6), 0)] * 3)
    slots = [None, *[cuda.xp.zeros(6 * 32, SINGLE) for _ in operands]]
    for _ in range(2):
        stretch(slots, False)
    assert [kind for kind, _ in host.xp.events] == ["cuBLAS"] * 9 + ["capture", "graph"]
    assert set(host.xp.cublas_library.shapes) == {(1, 8, 2 * 4, 8)}
    assert host.xp.cublas_library.mode == 3 * tf32


@pytest.mark.parametrize(("fan_in", "fan_out"), [(20, 256), (256, 1152)])
def test_a_small_layer_is_offered_blocks_for_every_multiprocessor(host, forced, fan_in, fan_out):
    """The digits' dense layers, backwards."""
    layer = host.compile_layer(convolution((1, 1), (1, 1), fan_in, fan_out), SINGLE)
    operands = Operand(1, 0, 0, fan_in), Operand(2, 0, 0, fan_out)
    forced("tiles")
    assert layer(*operands, 100).units < 132
    forced("thin")
    assert layer(*operands, 100).units >= 3 * 132
