"""`validate(against=...)`: honest copies pass, and a changed layer is named."""

from pathlib import Path

import export_faults as faults
import numpy as np
import onnx
import pytest
from export_copies import COPIES
from export_faults import change_weights, cnn, cnn_data, copy_of, named, nodes_of
from onnx import helper

from onnxcshap import validate
from onnxcshap.errors import InputError

pytest.importorskip("onnxruntime")

DIGITS = Path(__file__).resolve().parents[2] / "models" / "digits"


def drift(report, what):
    (finding,) = [f for f in report.findings if f.check == f"{what} drift"]
    return finding


@pytest.fixture(scope="module")
def digits():
    inputs, background = (np.load(DIGITS / f"{name}.npz")["x"] for name in ("inputs", "background"))
    feeds = [{"x": sample[None]} for sample in background]
    return onnx.load(DIGITS / "model.onnx"), inputs[:4], background[:8], feeds


@pytest.mark.parametrize("kind", ["float16", "int8-QDQ", "int8-QOperator"])
def test_digits_passes_against_its_copies(digits, kind, tmp_path):
    model, inputs, background, feeds = digits
    report = validate(model, inputs, background, against=COPIES[kind](model, feeds, tmp_path))
    assert report.passed, str(report)
    assert min(drift(report, "attribution").figures["drift"]) > 0


@pytest.mark.parametrize("kind", ["float32", "int8-QDQ"])
def test_digits_fails_against_negated_imaginary_weights(digits, kind, tmp_path):
    model, inputs, background, feeds = digits
    changed, convs = copy_of(model), nodes_of(model, "Conv")
    change_weights(changed, convs[5], np.negative)
    readers = [conv for conv in convs if conv.input[1] == convs[5].input[1]]
    changed = COPIES[kind](changed, feeds, tmp_path) if kind in COPIES else changed
    report = validate(model, inputs, background, against=changed)
    assert {f.check for f in report.failures} == {"output drift", "attribution drift"}
    nodes = drift(report, "output").nodes
    assert {node for node in nodes if node.startswith("Conv")} == set(named(*readers))


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_passes_against_its_source(kind, tmp_path):
    model, (inputs, background) = (
        faults.build_model(faults.layers()[:6], faults.SHAPE, "halves"),
        cnn_data("halves"),
    )
    feeds = [{"x": sample[None]} for sample in [*inputs["x"], *background["x"]]]
    report = validate(COPIES[kind](model, feeds, tmp_path), inputs, background, against=model)
    assert report.passed, str(report)


def channels_last(model):
    """The same network of halves, taking NHWC."""
    model.graph.node.insert(0, helper.make_node("Transpose", ["nhwc"], ["x"], perm=[0, 3, 1, 2]))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("nhwc", 1, ["batch", 6, 6, 4]))
    return model


@pytest.mark.parametrize("layout", ["two-inputs", "interleaved", "imag-block-first", "nhwc"])
def test_another_layout_passes_and_a_fault_in_it_is_located(layout):
    model = cnn(gauss=True)
    other = channels_last(cnn("halves")) if layout == "nhwc" else cnn(layout)
    report = validate(model, *cnn_data(), against=other)
    assert report.passed, str(report)
    assert max(drift(report, "attribution").figures["by_feature"]) < 1e-3
    layers = nodes_of(model, "Gemm")
    change_weights(model, layers[3], lambda bias: bias + 0.5, which=2)
    nodes = drift(validate(model, *cnn_data(), against=other), "output").nodes
    assert named(layers[3])[0] in nodes
    assert not set(nodes) & set(named(*layers[:3], *nodes_of(model, "Conv")))


def test_two_exporters_of_one_network(shared):
    folder = shared / "exports/cm_cnn_dynamo_dyn"
    data = [dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "background")]
    other = shared / "exports/cm_cnn_legacy_b1/model.onnx"
    assert validate(folder / "model.onnx", *data, against=other).passed


def test_the_limits_are_options():
    model, other = cnn(), cnn()
    change_weights(other, nodes_of(other, "Gemm")[0], lambda bias: bias + 0.01, which=2)

    def failed(**limits):
        return [f.check for f in validate(model, *cnn_data(), against=other, **limits).failures]

    assert "output drift" in failed()
    assert failed(max_output_drift=0.5, max_attribution_drift=0.5) == []
    assert failed(max_output_drift=0.5, max_attribution_drift=1e-6) == ["attribution drift"]
    with pytest.raises(InputError, match="0 or more"):
        failed(max_output_drift=float("nan"))


def test_another_network_is_bad_input():
    with pytest.raises(InputError, match="not an export of the same network"):
        validate(cnn(), against=faults.SPELLINGS["einsum"]())
