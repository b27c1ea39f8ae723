"""QONNX's quantisers, against levels worked out from their definitions, and the qonnx package."""

import numpy as np
import onnx
import pytest
from graphs import Graph
from varying_reads import finished

from onnxcshap import Explainer, validate

QONNX = "qonnx.custom_op.general"
STEPS = np.float32([[-9, -3.5, -2.5, -1.1, -0.5, 0, 0.5, 1.5, 1.6, 2.5, 6.5, 9]])
THREE_BITS = {
    (1, 0, "ROUND"): [-4, -4, -2, -1, 0, 0, 0, 2, 2, 2, 3, 3],
    (1, 1, "ROUND"): [-3, -3, -2, -1, 0, 0, 0, 2, 2, 2, 3, 3],
    (0, 0, "CEIL"): [0, 0, 0, 0, 0, 0, 1, 2, 2, 3, 7, 7],
    (0, 1, "floor"): [0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 6, 6],
    (1, 0, "UP"): [-4, -4, -3, -2, -1, 0, 1, 2, 2, 3, 3, 3],
    (1, 0, "DOWN"): [-4, -3, -2, -1, 0, 0, 0, 1, 1, 2, 3, 3],
    (1, 0, "HALF_UP"): [-4, -4, -3, -1, -1, 0, 1, 2, 2, 3, 3, 3],
    (1, 0, "HALF_DOWN"): [-4, -3, -2, -1, 0, 0, 0, 1, 2, 2, 3, 3],
}
SIGNS = [-1] * 5 + [1] * 7
NODES = [
    *[
        ("Quant", (0.5, 0.0, 3.0), {"signed": s, "narrow": n, "rounding_mode": mode}, levels)
        for (s, n, mode), levels in THREE_BITS.items()
    ],
    ("Quant", (0.5, 2.0, 2.0), {"signed": 0, "narrow": 0}, [-2, -2, -2, -1, 0, 0, 0] + [1] * 5),
    ("Quant", (0.5, 0.0, 1.0), {"signed": 1, "narrow": 0}, SIGNS),
    ("BipolarQuant", (0.5,), {}, SIGNS),
    (
        "Trunc",
        (0.5, 0.0, 5.0, 4.0),
        {"rounding_mode": "FLOOR"},
        [-5, -2, -1, -1, 0, 0, 0, 1, 1, 1, 3, 4],
    ),
    (
        "Trunc",
        (0.5, 0.0, 5.0, 1.0, 3.0),
        {"rounding_mode": "FLOOR"},
        [-8, -4, -2, -2, 0, 0, 0, 2, 2, 2, 6, 6],
    ),
]


def model_of(op_type, operands, attributes):
    x = Graph().input("x", [STEPS.size], batch=1)
    return finished(x.op(op_type, *operands, domain=QONNX, **attributes))


@pytest.mark.parametrize(("op_type", "operands", "attributes", "levels"), NODES)
def test_each_input_gets_the_change_in_its_level(op_type, operands, attributes, levels):
    x, wanted = STEPS * 0.5, np.multiply(levels, 0.5)
    explanation = Explainer(model_of(op_type, operands, attributes), x[:, ::-1])(x, "all")
    np.testing.assert_array_equal(explanation.outputs[0], wanted)
    np.testing.assert_allclose(explanation.values[0], np.diag(wanted - wanted[::-1]), atol=1e-6)


@pytest.mark.parametrize(("op_type", "operands", "attributes", "levels"), NODES)
def test_qonnx_gives_those_levels(op_type, operands, attributes, levels):
    registry = pytest.importorskip("qonnx.custom_op.registry")
    graph = model_of(op_type, operands, attributes).graph
    values = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    values["x"], version = STEPS * 0.5, 1 + (len(operands) == 5)
    registry.getCustomOp(graph.node[0], onnx_opset_version=version).execute_node(values, graph)
    np.testing.assert_array_equal(values[graph.node[0].output[0]][0], np.multiply(levels, 0.5))


def run_in_qonnx(path, samples):
    """Its quantisers, between ONNX's reference operators."""
    quant = pytest.importorskip("qonnx.custom_op.general.quant").quant
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Quant(OpRun):
        op_domain = ""

        def _run(self, x, scale, zero, bits, narrow, signed):
            return (quant(x, scale, zero, np.asarray(bits), signed, narrow, "ROUND"),)

    model = onnx.load(path)
    model.opset_import[0].version = 15  # whose reference batch norm does not train
    evaluator = ReferenceEvaluator(model, new_ops=[Quant])
    return np.concatenate([evaluator.run(None, {"inp.1": x[None]})[0] for x in samples])


def test_a_published_modulation_classifier(shared):
    folder = shared / "public/radioml_vgg10"
    # The first sample has an activation so near between two levels that the order of a sum decides.
    x, r = (np.load(folder / f"{name}.npz")["inp.1"][1:2] for name in ("inputs", "background"))
    at_x, at_r = run_in_qonnx(folder / "model.onnx", [*x, *r])
    explanation = Explainer(folder / "model.onnx", r)(x, "all")
    np.testing.assert_allclose(explanation.outputs[0], at_x, 1e-5, 1e-4)
    np.testing.assert_allclose(explanation.values.sum((0, 1, 2)), at_x - at_r, 1e-4, 1e-3)


@pytest.mark.parametrize("domain", [QONNX, ""])
def test_validation_does_without_onnx_runtime(domain):
    x = Graph().input("x", [STEPS.size])
    model = x.graph.model(x.op("Quant", 0.5, 0.0, 3.0, domain=domain, narrow=0), [STEPS.size])
    report = validate(model, STEPS * 0.5)
    (skipped,) = [each for each in report.findings if each.status in ("fail", "not run")]
    assert (skipped.check, skipped.status) == ("forward", "not run")
    assert "ONNX Runtime has no operator Quant" in skipped.evidence
    record = np.float32([THREE_BITS[1, 0, "ROUND"]]) * 0.5
    assert validate(model, STEPS * 0.5, expected=record).passed
    assert not validate(model, STEPS * 0.5, expected=record + 0.5).passed
