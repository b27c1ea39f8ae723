"""Faults that users of other explainers report, each on the smallest model that shows it.

That a sample's values do not depend on its batch is in test_properties.py.
"""

import tracemalloc

import numpy as np
import pytest
from graphs import Graph
from measures import relative_error
from networks import magnitude
from onnx import TensorProto

from onnxcshap import Explainer


def model_of(function, shape, outputs=1, batch="batch", opset=18):
    graph = Graph()
    return graph.model(function(graph.input("x", shape, batch)), [outputs], opset)


def explain(function, x, r, **model_options):
    """The values for output 0 of a function of one real tensor, for one sample and reference."""
    x, r = np.float32([x]), np.float32([r])
    model = model_of(function, x.shape[1:], **model_options)
    return Explainer(model, r)(x, targets=0).values[0, ..., 0]


def explain_complex(function, z, r):
    """The values of a function of the two parts of one complex feature."""
    graph = Graph()
    model = graph.model(function(graph.input("re", [1]), graph.input("im", [1])), [1])
    return Explainer(model, np.complex64([[r]]))(np.complex64([[z]]), targets=0).values[0, ..., 0]


def assert_close(values, expected):
    assert relative_error(values, np.array(expected, float)) <= 1e-6


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def total(tensor):
    return tensor.op("Flatten").op("ReduceSum", [1])


def test_the_imaginary_part_is_kept():
    assert_close(explain_complex(lambda real, imag: imag, 2j, 0), [2])


@pytest.mark.parametrize(("z", "r", "value"), [(3 + 4j, 0, 5), (0, 3 + 4j, -5), (4j, 0, 4)])
def test_a_magnitude_is_one_feature_and_finite_at_zero(z, r, value):
    assert_close(explain_complex(magnitude, z, r), [value])


def test_a_magnitude_with_sample_and_reference_at_zero():
    assert explain_complex(magnitude, 0, 0).tolist() == [0]


def test_a_pair_on_a_trailing_axis_is_one_feature():
    def size(x):
        return magnitude(x.op("Gather", 0, axis=-1), x.op("Gather", 1, axis=-1))

    assert_close(explain(size, [[3, 4]], [[0, 0]]), [5])


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(lambda x: x.op("Relu"), id="relu"),
        pytest.param(lambda x: x.op("Gelu"), id="gelu"),
        pytest.param(lambda x: 0.5 * x * ((x / 2**0.5).op("Erf") + 1.0), id="spelled-out-gelu"),
    ],
)
def test_an_activation_is_not_missed(activation):
    assert_close(explain(activation, [1], [-1], opset=20), [1])


def test_one_layer_used_twice():
    assert_close(explain(lambda x: (x.op("Relu") - 1.0).op("Relu"), [3], [-1]), [2])


def test_overlapping_windows_add_up():
    def pooled(x):
        return total(x.op("MaxPool", kernel_shape=[2], strides=[1]))

    assert_close(explain(pooled, [[0, 5, 0]], [[0, 0, 0]]), [[0, 10, 0]])


@pytest.mark.parametrize("seed", range(4))
def test_pools_in_a_row_where_x_equals_r_in_places(seed):
    def pooled(x):
        once = x.op("MaxPool", kernel_shape=[2], strides=[1])
        return total(once.op("MaxPool", kernel_shape=[3], strides=[2]))

    def expected(x):
        return sum(x[0, start : start + 4].max() for start in range(0, 9, 2))

    x, r = normal(seed, 2, 1, 12)
    r[:, seed::3] = x[:, seed::3]
    values = explain(pooled, x, r)
    assert values.sum() == pytest.approx(expected(x) - expected(r), abs=1e-5)
    assert not values[x == r].any()


def test_global_max():
    assert_close(explain(lambda x: x.op("ReduceMax", [1]), [1, 3], [0, 0]), [0.5, 2.5])


def test_softmax():
    values = explain(lambda x: x.op("Softmax"), [0, 2], [0, 0], outputs=2)
    assert_close(values, [0, 1 / (1 + np.exp(2)) - 0.5])


def test_layer_norm():
    def normalised(x):
        return x.op("LayerNormalization", np.ones(3))

    values = explain(normalised, [1, 0, 4], [1, 2, 3], outputs=3)
    assert values.sum() == pytest.approx(0.8325, abs=5e-5)


def test_a_small_output_is_still_explained():
    assert_close(explain(lambda x: 0.001 * x.op("Relu"), [1], [-1]), [0.001])


def lstm_step(x, state, weight, recurrence):
    hidden, cell = state
    gates = x.op("Gemm", weight, transB=1) + hidden.op("Gemm", recurrence, transB=1)
    admit, emit, keep, candidate = gates.op("Split", [1] * 4, axis=1, results=4)
    cell = keep.op("Sigmoid") * cell + admit.op("Sigmoid") * candidate.op("Tanh")
    return emit.op("Sigmoid") * cell.op("Tanh"), cell


def gru_step(x, state, weight, recurrence):
    def gate(row, hidden):
        from_hidden = hidden.op("Gemm", recurrence[[row]], transB=1)
        return x.op("Gemm", weight[[row]], transB=1) + from_hidden

    hidden = state[0]
    update, reset = gate(0, hidden).op("Sigmoid"), gate(1, hidden).op("Sigmoid")
    candidate = gate(2, reset * hidden).op("Tanh")
    return ((x.graph.constant(1.0) - update) * candidate + update * hidden,)


@pytest.mark.parametrize(
    ("op_type", "gates", "step"), [("LSTM", 4, lstm_step), ("GRU", 3, gru_step)]
)
def test_a_fused_recurrent_cell_equals_its_unrolled_graph(op_type, gates, step):
    weight, recurrence = normal(0, gates, 3), normal(1, gates, 1)

    def fused(x):
        steps_first = x.op("Transpose", perm=[1, 0, 2])
        _, last = steps_first.op(op_type, weight[None], recurrence[None], hidden_size=1, results=2)
        return last.op("Squeeze", [0])

    def unrolled(x):
        state = [x.graph.constant([[0.0]])] * 2
        for time in range(2):
            state = step(x.op("Gather", time, axis=1), state, weight, recurrence)
        return state[0]

    x, r = normal(2, 2, 2, 3)
    assert relative_error(explain(fused, x, r), explain(unrolled, x, r)) <= 1e-5


def test_integer_tokens_get_a_value_each_at_the_embedding():
    table, weight = normal(0, 6, 4), normal(1, 3, 4)
    graph = Graph()
    embedded = graph.op("Gather", table, graph.input("tokens", [3], element_type=TensorProto.INT64))
    model = graph.model(embedded.op("Flatten").op("Gemm", weight.reshape(-1, 1)), [1])
    tokens, reference = np.int64([[4, 1, 5]]), np.int64([[0, 1, 2]])
    values = Explainer(model, reference)(tokens, targets=0).values
    assert_close(values[..., 0], ((table[tokens] - table[reference]) * weight).sum(-1))


def test_a_thousand_references_in_bounded_memory():
    def wide(x):
        # The hidden values of all the references would take 125 MiB.
        hidden = x.op("Conv", normal(0, 32, 1, 3, 3), pads=[1] * 4).op("Relu")
        return hidden.op("Flatten").op("Gemm", normal(1, 32**3, 1) / 32**1.5)

    model, limit = model_of(wide, (1, 32, 32)), 32 * 2**20
    x, references = normal(2, 1, 1, 32, 32), normal(3, 1000, 1, 32, 32)
    unbounded = Explainer(model, references, device="cpu")(x, targets=0).values
    tracemalloc.start()
    try:
        bounded = Explainer(model, references, device="cpu", memory_limit=limit)(
            x, targets=0
        ).values
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert relative_error(bounded, unbounded) <= 1e-5
    assert peak <= limit + 2 * references.nbytes


@pytest.mark.parametrize("batch", [1, 8])
def test_a_fixed_batch_size_gives_the_values_of_the_dynamic_model(batch):
    def values(declared_batch, baked_batch):
        def network(x):
            flat = x.op("Reshape", [baked_batch, 12])
            return flat.op("Gemm", normal(0, 12, 6)).op("Relu").op("Gemm", normal(1, 6, 3))

        model = model_of(network, (3, 4), outputs=3, batch=declared_batch)
        return Explainer(model, normal(2, 7, 3, 4))(normal(3, 5, 3, 4), targets="all").values

    dynamic = values("batch", -1)
    assert dynamic.shape == (5, 3, 4, 3)
    assert_close(values(batch, batch), dynamic)
