"""Models that are malformed, reach outside their folder, or are past a limit."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from graphs import Graph, Tensor
from onnx import TensorProto, helper

from onnxcshap import Explainer
from onnxcshap.errors import InputError, ModelError, OnnxCShapError, UnsupportedError
from onnxcshap.frontend.limits import MAX_NODES
from onnxcshap.frontend.walker import UnsupportedNodes

HUGE = 2**20


def model_of(build, shape=(4,)):
    graph = Graph()
    return graph.model(build(graph.input("x", shape)), [None])


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((HUGE, HUGE), lambda x: x.op("Relu")),
        ((4,), lambda x: x.op("Expand", [HUGE, HUGE, 4])),
        ((4,), lambda x: x.op("Tile", [HUGE, HUGE])),
        ((4,), lambda x: x.op("Pad", [HUGE, HUGE, 0, 0])),
        ((4,), lambda x: x + x.graph.op("ConstantOfShape", [HUGE, HUGE, 1])),
        ((4,), lambda x: x.op("Gather", x.graph.op("Range", 0, 2**40, 1))),
        ((2**15, 1), lambda x: x * x.op("Transpose", perm=[0, 2, 1])),
        ((2**15, 1), lambda x: x.op("MatMul", x.op("Transpose", perm=[0, 2, 1]))),
        ((1, 4, 4), lambda x: x.op("Conv", np.ones((1, 1, 1, 1)), pads=[HUGE] * 4)),
        ((1, 4, 4), lambda x: x.op("MaxPool", kernel_shape=[HUGE] * 2, pads=[HUGE // 2] * 4)),
        ((1, 4, 4), lambda x: x.op("Resize", Tensor(x.graph, ""), [1.0, 1, HUGE, HUGE])),
    ],
)
def test_a_huge_tensor_is_refused_before_the_memory_is_taken(shape, build):
    model = model_of(build, shape)
    Explainer(model_of(lambda x: x.op("Relu")))  # so that imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="past the limit"):
            Explainer(model)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_too_many_nodes():
    model = model_of(lambda x: x)
    model.graph.node.extend([helper.make_node("Neg", ["x"], ["unused"])] * MAX_NODES)
    with pytest.raises(ModelError, match="limit of 200,000 nodes"):
        Explainer(model)


def with_functions(depth, calls, callee=lambda level: f"f{level - 1}"):
    """Each function calls the one below it several times; the lowest is Relu."""
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    model = model_of(lambda x: x.op(f"f{depth}", domain="local"))
    model.opset_import.append(imports[1])
    for level in range(depth + 1):
        op_type, domain = (callee(level), "local") if level else ("Relu", "")
        nodes = [
            helper.make_node(op_type, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)
        ]
        model.functions.append(
            helper.make_function("local", f"f{level}", ["v0"], [f"v{calls}"], nodes, imports)
        )
    return model


def test_functions_of_an_older_opset_need_no_types():
    model = with_functions(2, 2)
    model.opset_import[0].version = 22
    for function in model.functions:
        function.opset_import[0].version = 21
    assert Explainer(model)(np.array([1.0, -2, 3, 4]), 2).values.ravel().tolist() == [0, 0, 3, 0]


def test_functions_are_inlined_within_the_limits():
    values = Explainer(with_functions(3, 2))(np.array([1.0, -2, 3, 4]), 2).values
    np.testing.assert_array_equal(values.ravel(), [0, 0, 3, 0])
    with pytest.raises(ModelError, match="limit of 200,000 nodes"):
        Explainer(with_functions(12, 10))
    with pytest.raises(ModelError, match="nested past the limit"):
        Explainer(with_functions(1, 1, lambda level: "f1"))


def test_a_loop_that_never_ends():
    inputs = [helper.make_empty_tensor_value_info(name) for name in ("turn", "on", "state")]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("still", "next")]
    nodes = [
        helper.make_node("Identity", ["on"], ["still"]),
        helper.make_node("Neg", ["state"], ["next"]),
    ]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    model = model_of(lambda x: x.graph.op("Loop", 2**62, x.graph.op("Less", 0, 1), x, body=body))
    with pytest.raises(ModelError, match="unrolls past the limit"):
        Explainer(model)


@pytest.fixture
def external(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    model = model_of(lambda x: x.op("MatMul", np.eye(4) * 2))
    onnx.save(
        model,
        folder / "model.onnx",
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
    )
    return folder / "model.onnx"


def test_external_weights(external):
    assert Explainer(external)(np.ones(4), 0).values.sum() == 2
    with pytest.raises(ModelError, match="not loaded"):
        Explainer(onnx.load(external, load_external_data=False))
    (external.parent / "weights").write_bytes(b"short")
    with pytest.raises(ModelError, match="external weights"):
        Explainer(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_weights_outside_the_folder_are_refused(external, way):
    outside = (external.parent / "weights").rename(external.parent.parent / "weights")
    (external.parent / "link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    entry = next(e for e in model.graph.initializer[0].external_data if e.key == "location")
    entry.value = {"relative": "../weights", "absolute": str(outside), "link": "link"}[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="external weights"):
        Explainer(external)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x.op("MatMul", np.ones((5, 2))), ModelError, "MatMul 'MatMul0' cannot run"),
        (lambda x: x + Tensor(x.graph, "nowhere"), ModelError, "makes the tensor 'nowhere'"),
        (lambda x: (x + Tensor(x.graph, "Relu1_0")).op("Relu"), ModelError, "cycle"),
        (
            lambda x: x.op("Reshape", x.op("Cast", to=TensorProto.INT64)),
            UnsupportedError,
            "Reshape1.*depends on the data",
        ),
        (lambda x: x.op("NonZero"), UnsupportedError, "NonZero0"),
        (lambda x: x + x.graph.op("RandomNormal", shape=[4]), UnsupportedError, "RandomNormal0"),
    ],
)
def test_a_faulty_node_is_named(build, error, message):
    with pytest.raises(error, match=message):
        Explainer(model_of(build))


def test_a_model_that_is_not_finite_names_the_node():
    model = model_of(lambda x: (x.op("Relu") + x).op("Log").op("Neg"))
    with pytest.raises(InputError, match="reference 0, from Log 'Log2' on; give a background"):
        Explainer(model)(np.ones(4))
    with pytest.raises(InputError, match="sample 1, from Log 'Log2'"):
        Explainer(model, np.ones(4))(np.array([[1.0] * 4, [-1] * 4]))


def test_a_loop_of_too_many_turns_names_that_limit():
    inputs = [helper.make_empty_tensor_value_info(name) for name in ("turn", "on", "state")]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("on", "next")]
    body = helper.make_graph([helper.make_node("Neg", ["state"], ["next"])], "b", inputs, outputs)
    model = model_of(lambda x: x.graph.op("Loop", 2**20 + 1, Tensor(x.graph, ""), x, body=body))
    with pytest.raises(ModelError, match="1,048,577 turns are past the limit of 1,048,576"):
        Explainer(model)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_model_that_outgrows_the_process_names_its_limit(tmp_path):
    model = model_of(
        lambda x: x + x.graph.op("Range", 0, 2**28, 1).op("ReduceMax").op("Cast", to=1)
    )
    onnx.save(model, tmp_path / "model.onnx")
    program = (
        "import resource, sys; from onnxcshap import Explainer\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)); Explainer(sys.argv[1])"
    )
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model.onnx"], capture_output=True
    )
    assert b"more than the process's limit of 1 GiB" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("opset", [9, 13])
def test_batch_norm_with_its_statistics_is_training_mode(opset):
    graph = Graph()
    y, *_ = graph.input("x", [3, 2]).op("BatchNormalization", *np.ones((4, 3)), results=5)
    with pytest.raises(UnsupportedError, match="training mode"):
        Explainer(graph.model(y, [3, 2], opset))


def subclasses(kind):
    return [each for own in kind.__subclasses__() for each in (own, *subclasses(own))]


def test_every_error_survives_pickling():
    with pytest.raises(UnsupportedNodes) as caught:
        Explainer(model_of(lambda x: x.op("NoSuchOperator")))
    kinds = [kind for kind in subclasses(OnnxCShapError) if kind is not UnsupportedNodes]
    for error in (caught.value, *[kind("the cause") for kind in kinds]):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
