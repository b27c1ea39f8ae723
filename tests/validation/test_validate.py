"""`validate` fails each planted fault at its nodes, and raises no false alarm."""

import dataclasses

import export_faults as faults
import numpy as np
import onnx
import pytest
from export_faults import cnn, cnn_data, complex_normal, named, nodes_of, normal
from graphs import Graph
from judge import run_one_at_a_time
from networks import LAYOUTS

from onnxcshap import Explainer, validate
from onnxcshap.errors import InputError, LocalAccuracyError
from onnxcshap.frontend.registry import LOWERINGS

onnxruntime = pytest.importorskip("onnxruntime")


def found(report, check, status="fail"):
    return [f for f in report.findings if (f.check, f.status) == (check, status)]


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_fails_at_its_nodes(fault):
    (model, nodes), (check, layout) = fault(), faults.FAULTS[fault]
    report = validate(model, *cnn_data(layout))
    assert report.status == "fail"
    (finding,) = found(report, check)
    assert set(nodes) <= set(finding.nodes) and len(finding.nodes) <= 8
    assert finding.advice


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_healthy_model_passes(layout):
    report = validate(cnn(layout, gauss=True), *cnn_data(layout))
    assert report.passed, str(report)
    assert found(report, "complex", "pass")[0].evidence.startswith("5 complex products")


@pytest.mark.parametrize("spelling", faults.SPELLINGS)
def test_a_wrong_sign_is_found_in_each_spelling(spelling):
    model = faults.SPELLINGS[spelling]()
    report = validate(model)
    assert report.passed and found(report, "complex", "pass"), str(report)
    model, nodes = faults.flipped(model, nodes_of(model, "Sub")[0])
    (finding,) = found(validate(model), "complex")
    assert nodes[0] in finding.nodes


def test_folded_batch_norm_is_still_complex():
    model = cnn("halves")
    faults.change_weights(model, nodes_of(model, "Conv")[0], faults.folded_whitening)
    (finding,) = found(validate(model, *cnn_data("halves")), "complex", "pass")
    assert finding.evidence.startswith("5 complex products")


@pytest.mark.parametrize("words", ["conjugated", "separately"])
def test_a_conjugate_or_part_wise_layer_is_only_described(words):
    a, b = normal(5, 4), normal(5, 4, seed=1)

    def body(re, im):
        real, imag = re.op("MatMul", a), im.op("MatMul", a)
        if words == "separately":
            return real, imag
        return real + im.op("MatMul", b), re.op("MatMul", b) - imag

    model = faults.pair_model(body, [5], [4])
    report = validate(model)
    (finding,) = found(report, "complex", "info")
    assert report.passed and words in finding.evidence
    assert set(named(*nodes_of(model, "MatMul"))) <= set(finding.nodes)


@pytest.mark.parametrize("basis", ["dft", "dct", "hadamard", "smooth"])
def test_a_real_filter_bank_is_no_wrong_product(basis):
    n, k = np.ogrid[:16, :16]
    weights = {
        "dft": np.hstack([np.cos(np.pi * n * k / 8), np.sin(np.pi * n * k / 8)]),
        "dct": np.cos(np.pi * (n + 0.5) * k / 16),
        "hadamard": (-1.0) ** np.bitwise_count(n & k),
        "smooth": np.exp(-((n - k) ** 2) / 20),
    }[basis]
    graph = Graph()
    output = graph.input("x", [16]).op("MatMul", weights).op("Relu")
    report = validate(graph.model(output, [weights.shape[1]]))
    assert report.passed, str(report)


def test_mixing_is_found_in_a_batch_of_fixed_size():
    for (model, nodes), check in ((cnn(), []), "pass"), (faults.softmax_over_the_batch(), "fail"):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
        (finding,) = found(validate(model, *cnn_data()), "batch", check)
        assert list(finding.nodes) == nodes


def test_a_forward_pass_that_differs_names_the_node(monkeypatch):
    model = cnn()
    monkeypatch.setitem(LOWERINGS, ("", "Relu"), lambda node, x: abs(x))
    (finding,) = found(validate(model, *cnn_data()), "forward")
    assert list(finding.nodes) == named(nodes_of(model, "Relu")[0])


def test_a_cuda_provider_that_falls_back_is_not_counted(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    with pytest.warns(UserWarning):
        report = validate(cnn(), *cnn_data())
    assert len(found(report, "forward", "pass")) == 1
    assert "not compared" in found(report, "forward", "info")[0].evidence


def test_the_axioms_can_fail(monkeypatch):
    explain = Explainer.__call__

    def leaking(self, inputs):
        e = explain(self, inputs)
        return dataclasses.replace(e, parts={name: a + 1e-9 for name, a in e.parts.items()})

    def losing(self, inputs):
        raise LocalAccuracyError("the sum is first lost at Conv 'Conv2'")

    monkeypatch.setattr(Explainer, "__call__", leaking)
    (finding,) = found(validate(cnn(), *cnn_data()), "axioms")
    assert finding.figures["missingness_error"] == 1
    monkeypatch.setattr(Explainer, "__call__", losing)
    (finding,) = found(validate(cnn(), *cnn_data()), "axioms")
    assert list(finding.nodes) == ["Conv 'Conv2'"]


def test_recorded_outputs():
    model, (inputs, _) = cnn(), cnn_data()
    (outputs,) = run_one_at_a_time(model, inputs)
    assert found(validate(model, inputs, expected=outputs), "recorded", "pass")
    outputs[2] *= 1.01
    (finding,) = found(validate(model, inputs, expected={"y": outputs}), "recorded")
    assert np.argmax(finding.figures["drift"]) == 2 and finding.nodes
    assert validate(model, inputs, expected=outputs, max_output_drift=0.1).passed
    with pytest.raises(InputError, match="there are 4 samples"):
        validate(model, inputs, expected=outputs[:3])


def test_complex_arrays_and_an_inner_tensor():
    model = cnn("halves")
    inner = nodes_of(model, "Sqrt")[-1].output[0]
    assert validate(model, complex_normal(3, *faults.SHAPE), output=inner).passed


def test_the_answer_to_a_turn_of_phase():
    model = faults.SPELLINGS["einsum"]()
    assert "as it is" in found(validate(model), "phase", "info")[0].evidence
    assert found(validate(cnn()), "phase", "info")[0].figures["change"] > 0.1


def test_no_false_alarm_on_shared_models(shared):
    folders = [*shared.glob("cases/*"), *shared.glob("exports/*"), *shared.glob("public/*")]
    reports = {
        folder.name: validate(
            folder / "model.onnx",
            *[dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "background")],
        )
        for folder in folders
    }
    leak = reports.pop("tc_cnn_batchleak_dynamo_dyn")
    # QONNX's operators are not standard, and ONNX Runtime does not have them.
    assert reports.pop("radioml_vgg10").status == "not run"
    assert len(reports) >= 47
    assert {name: str(report) for name, report in reports.items() if not report.passed} == {}
    assert {finding.check for finding in leak.failures} == {"batch", "pools"}
    assert list(found(leak, "batch")[0].nodes) == ["GatherND 'node_GatherND_58'"]
    (at_zero,) = found(reports["gl_rf_rms_dynamo_dyn"], "zero", "info")
    assert "NaN" in at_zero.evidence and at_zero.nodes[0].startswith("Div")


@pytest.mark.parametrize("name", ["gl_rf_rms_dynamo_dyn", "tc_transformer_dynamo_b1"])
def test_a_model_that_is_singular_at_zero_needs_no_background(shared, name):
    assert validate(onnx.load(shared / "exports" / name / "model.onnx")).passed


def test_a_runtime_that_crashes_on_the_file_fails_the_forward_check(tmp_path, monkeypatch):
    onnx.save(cnn("halves"), tmp_path / "model.onnx")
    crash = "import signal; signal.raise_signal(signal.SIGKILL)"
    monkeypatch.setattr("onnxcshap.frontend.session._LOAD", crash)
    report = validate(tmp_path / "model.onnx", *cnn_data("halves"))
    (finding,) = report.failures
    assert finding.check == "forward" and "crashes on loading it" in finding.evidence
    assert found(report, "axioms", "pass")


def test_a_guessed_size_that_is_too_short_is_no_fault_of_the_model():
    graph = Graph()
    padded = graph.input("wave", ["time"]).op("Pad", [0, 64, 0, 64], mode="reflect")
    model = graph.model(padded.op("Tanh"), ["padded"])
    dry_run = validate(model)
    (finding,) = found(dry_run, "forward", "not run")
    assert "guess" in finding.evidence and not dry_run.failures
    assert found(validate(model, normal(2, 64)), "forward")
    assert validate(model, normal(2, 200)).passed
