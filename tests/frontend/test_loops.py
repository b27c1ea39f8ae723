"""Recurrent layers and control flow, against ONNX Runtime and against their unrolled graphs."""

import numpy as np
import pytest
from graphs import Graph, Tensor
from judge import assert_sums_match
from measures import relative_error
from onnx import TensorProto, helper, numpy_helper

from onnxcshap import Explainer
from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend import loops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, HIDDEN = 3, 4


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def recurrent_model(op_type, steps, result=0, lengths=None, peepholes=False, **attributes):
    graph = Graph()
    directions = 1 + (attributes.get("direction") == "bidirectional")
    width, absent = GATES[op_type] * HIDDEN, Tensor(graph, "")
    x = graph.input("x", [steps, WIDTH], batch=1).op("Transpose", perm=[1, 0, 2])
    weights = [draw(directions, width, n, seed=n) / 2 for n in (WIDTH, HIDDEN)]
    if lengths:
        lengths = graph.op("Cast", [lengths], to=TensorProto.INT32)
    optional = [draw(directions, 2 * width), lengths or absent, draw(directions, 1, HIDDEN)]
    optional += [absent, draw(directions, 3 * HIDDEN)] * peepholes
    outputs = x.op(op_type, *weights, *optional, results=2, hidden_size=HIDDEN, **attributes)
    return graph.model(outputs[result].op("Reshape", [1, -1]), [None])


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("RNN", {}),
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "result": 1, "clip": 1.0}),
        ("GRU", {"direction": "bidirectional", "lengths": 3}),
        ("LSTM", {"direction": "bidirectional", "result": 1, "lengths": 4}),
        ("LSTM", {"peepholes": True}),
        (
            "LSTM",
            {
                "input_forget": 1,
                "activations": ["HardSigmoid", "Tanh", "Relu"],
                "activation_alpha": [0.2],
                "activation_beta": [0.5],
            },
        ),
    ],
)
def test_recurrent_layers(op_type, options):
    model, x, r = (
        recurrent_model(op_type, 5, **options),
        draw(2, 5, WIDTH),
        draw(3, 5, WIDTH, seed=1),
    )
    assert_sums_match(model, {"x": x}, {"x": r}, Explainer(model, r)(x, "all"))


def test_the_graph_does_not_grow_with_the_sequence():
    graphs = [Explainer(recurrent_model("GRU", n, 1)).multiplier_graph() for n in (40, 1000)]
    assert graphs[0].count("\n") == graphs[1].count("\n")


def body_graph(graph, inputs, outputs):
    def untyped(tensors):
        return [helper.make_empty_tensor_value_info(tensor.name) for tensor in tensors]

    typed = [helper.make_tensor_value_info(name, kind, shape) for name, kind, shape in inputs]
    return helper.make_graph(graph.nodes, "body", typed, untyped(outputs), graph.constants)


def inner_graph():
    """Its names start where the outer graph's never reach."""
    graph = Graph()
    graph.nodes += [
        helper.make_node("Constant", [], [f"unused{i}"], value_int=i) for i in range(50)
    ]
    graph.constants += [
        helper.make_tensor(f"spare{i}", TensorProto.INT64, [], [i]) for i in range(50)
    ]
    return graph


def cell(state, row, gain):
    return (state.op("MatMul", draw(WIDTH, WIDTH)) * gain + row).op("Tanh") * state.op("Sigmoid")


def looped_model(kind, steps=6):
    """One recurrence, with a gain that depends on the whole input, written in several ways."""
    graph, inner = Graph(), inner_graph()
    x = graph.input("x", [steps, WIDTH], batch=1).op("Squeeze", [0])
    gain, first = x.op("ReduceMean", [0], keepdims=0), np.ones(WIDTH)
    state, outer_x, outer_gain = (Tensor(inner, name) for name in ("state", x.name, gain.name))
    vector = TensorProto.FLOAT, [WIDTH]
    if kind == "unrolled":
        states = [graph.constant(first)]
        for t in range(steps):
            states.append(cell(states[-1], x.op("Gather", t), gain))
        stacked = graph.op("Concat", *states[1:], axis=0)
    elif kind == "scan":
        new = cell(state, Tensor(inner, "row"), outer_gain)
        body = body_graph(inner, [("state", *vector), ("row", *vector)], [new, new.op("Identity")])
        stacked = graph.op("Scan", first, x, results=2, body=body, num_scan_inputs=1)[1]
    else:
        turn, counter, on = (Tensor(inner, name) for name in ("turn", "counter", "on"))
        row = outer_x.op("Gather", counter if kind == "while" else turn)
        if kind == "slice":
            start = turn.op("Unsqueeze", [0])
            row = outer_x.op("Slice", start, start + [1], [0]).op("Squeeze", [0])
        new = cell(state, row, outer_gain)
        tests = {
            "while": lambda: (counter + 1).op("Less", steps),
            "data": lambda: new.op("ReduceSum", keepdims=0).op("Less", 9.0),
        }
        test = tests.get(kind, lambda: on.op("Identity"))()
        inputs = [("turn", TensorProto.INT64, []), ("on", TensorProto.BOOL, [])]
        inputs += [("counter", TensorProto.INT64, []), ("state", *vector)]
        body = body_graph(inner, inputs, [test, counter + 1, new, new.op("Identity")])
        trips, true = 2**63 - 1 if kind == "while" else steps, graph.op("Less", 0, 1)
        stacked = graph.op("Loop", trips, true, 0, first, results=3, body=body)[2]
    return graph.model(stacked.op("Reshape", [1, -1]), [None])


@pytest.mark.parametrize("kind", ["scan", "gather", "slice", "while"])
def test_loops_give_the_values_of_the_unrolled_graph(kind):
    x, r = draw(2, 6, WIDTH), draw(3, 6, WIDTH, seed=1)
    explainer = Explainer(looped_model(kind), r, dtype="float64")
    expected = Explainer(looped_model("unrolled"), r, dtype="float64")(x, "all")
    assert relative_error(explainer(x, "all").values, expected.values) <= 1e-10
    assert_sums_match(looped_model(kind), {"x": x}, {"x": r}, expected)
    assert kind == "while" or "scan(" in explainer.multiplier_graph()


def test_a_loop_that_the_data_ends_is_refused_by_name():
    with pytest.raises(
        UnsupportedError, match=r"Loop 'Loop\d+': its condition depends on the data"
    ):
        Explainer(looped_model("data"))


def branching_model(by_data, depth=1):
    graph = Graph()
    x = graph.input("x", [WIDTH])
    size = (
        x.op("ReduceSum", keepdims=0) if by_data else x.op("Size").op("Cast", to=TensorProto.FLOAT)
    )
    condition = size.op("Greater", 1.0)

    def branch(node):
        return helper.make_graph(
            [node], "branch", [], [helper.make_empty_tensor_value_info(node.output[0])]
        )

    node = helper.make_node("Relu", ["x"], ["level"])
    for level in range(depth):
        otherwise = branch(helper.make_node("Neg", ["x"], [f"other{level}"]))
        node = helper.make_node(
            "If",
            [condition.name],
            [f"level{level}"],
            "choice",
            then_branch=branch(node),
            else_branch=otherwise,
        )
    graph.nodes.append(node)
    return graph.model(Tensor(graph, node.output[0]), [WIDTH])


def test_a_constant_condition_picks_its_branch():
    values = Explainer(branching_model(False, 3))(np.array([2.0, -1, 3]), "all").values[0]
    np.testing.assert_allclose(values, np.diag([2, 0, 3]))


def test_a_condition_on_the_data_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="If 'choice': its condition depends on the data"):
        Explainer(branching_model(True))


def test_nesting_has_a_limit():
    with pytest.raises(ModelError, match="nested past the limit"):
        Explainer(branching_model(False, 26))


def streamed_gru(frames, steps=3):
    """A Scan over frames, whose body runs a GRU along each frame from the state so far."""
    graph = Graph()
    x = graph.input("x", [frames, steps, 1, WIDTH], batch=1).op("Squeeze", [0])
    weights = [draw(1, 3 * HIDDEN, n, seed=n) / 2 for n in (WIDTH, HIDDEN)]
    nodes = [
        helper.make_node(
            "GRU", ["frame", "w", "r", "", "", "state"], ["y", "next"], hidden_size=HIDDEN
        )
    ]
    constants = list(map(numpy_helper.from_array, weights, ["w", "r"]))
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, names))
        for names in (["state", "frame"], ["next", "y"])
    )
    inner = helper.make_graph(nodes, "body", inputs, outputs, constants)
    _, ys = graph.op("Scan", draw(1, 1, HIDDEN), x, body=inner, num_scan_inputs=1, results=2)
    return graph.model(ys.op("Reshape", [1, -1]), [None])


def test_a_loop_inside_a_loop_is_compiled_once():
    graphs = [Explainer(streamed_gru(n)).multiplier_graph() for n in (4, 3000)]
    assert graphs[0].count("\n") == graphs[1].count("\n")


@pytest.mark.parametrize("frames", [9, 11])
@pytest.mark.parametrize("longest_history", [2**24, 30])
def test_nested_loops_have_the_values_of_one_long_loop(frames, longest_history, monkeypatch):
    x, r = draw(2, frames, 3, 1, WIDTH), draw(3, frames, 3, 1, WIDTH, seed=1)
    graph = Graph()
    steps = graph.input("x", [frames, 3, 1, WIDTH], batch=1).op("Reshape", [-1, 1, WIDTH])
    weights, absent = (
        [draw(1, 3 * HIDDEN, n, seed=n) / 2 for n in (WIDTH, HIDDEN)],
        Tensor(graph, ""),
    )
    ys = steps.op("GRU", *weights, absent, absent, draw(1, 1, HIDDEN), hidden_size=HIDDEN)
    expected = Explainer(graph.model(ys.op("Reshape", [1, -1]), [None]), r)(x, "all")
    monkeypatch.setattr(loops, "_LONGEST_HISTORY", longest_history)
    found = Explainer(model := streamed_gru(frames), r)(x, "all")
    assert_sums_match(model, {"x": x}, {"x": r}, found)
    assert relative_error(found.values, expected.values) < 1e-5


def test_a_long_loop_that_runs_backwards_goes_in_chunks(monkeypatch):
    model = recurrent_model("LSTM", 14, direction="bidirectional")
    x, r = draw(2, 14, WIDTH), draw(3, 14, WIDTH, seed=1)
    whole = Explainer(model, r)
    monkeypatch.setattr(loops, "_LONGEST_HISTORY", 100)
    chunked = Explainer(model, r)
    assert "14 steps" in whole.multiplier_graph() and "14 steps" not in chunked.multiplier_graph()
    assert relative_error(chunked(x, "all").values, whole(x, "all").values) < 1e-5
