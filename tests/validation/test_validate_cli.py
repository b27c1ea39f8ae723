"""`onnxcshap validate`: its reports, its default data and its exit status."""

import json
import sys
from xml.etree import ElementTree

import export_faults as faults
import numpy as np
import onnx
import pytest
from judge import run_one_at_a_time

from onnxcshap.cli.main import main

pytest.importorskip("onnxruntime")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", **faults.cnn_data()[0])

    def run(model, *options):
        onnx.save(model, "model.onnx")
        return main(["validate", "model.onnx", *options]), *capsys.readouterr()

    return run


def test_a_pass_and_a_dry_run(run):
    status, out, _ = run(faults.cnn(), "--input", "x.npz")
    assert status == 0 and "On 4 samples" in out and "Passed" in out
    status, out, _ = run(faults.cnn())
    assert status == 0 and "Dry run" in out


def test_names_stay_text_in_every_report(run):
    model, _ = faults.wrong_sign_in_the_first_layer()
    for node in model.graph.node:
        node.name += "\x1b[2J\x00<&]]>"
    status, out, _ = run(model, "--input", "x.npz", "--junit", "report.xml")
    assert status == 1 and "FAIL" in out and "\x1b" not in out
    suite = ElementTree.parse("report.xml").find("testsuite")
    (failure,) = suite.iter("failure")
    assert suite.get("failures") == "1" and "<&]]>" in failure.text
    status, out, _ = run(model, "--input", "x.npz", "--json")
    document = json.loads(out)
    assert (status, document["status"], document["passed"]) == (1, "fail", False)
    assert len(document["findings"]) == int(suite.get("tests"))


def test_without_onnx_runtime_there_is_no_pass(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, _ = run(faults.cnn(), "--input", "x.npz", "--junit", "report.xml")
    assert status == 2 and "onnxcshap[cpu]" in out and "Passed" not in out
    cases = ElementTree.parse("report.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("error") is not None] == [
        "forward",
        "batch",
    ]
    model, nodes = faults.logarithm_without_a_guard()
    status, out, _ = run(model, "--input", "x.npz")
    assert status == 1 and f"nodes: {nodes[0]}\n" in out


@pytest.mark.parametrize(("error", "wanted"), [(0, 0), (0.1, 1)])
def test_the_folders_beside_the_model_hold_recorded_outputs(run, tmp_path, error, wanted):
    model, (inputs, _) = faults.cnn(), faults.cnn_data()
    (outputs,) = run_one_at_a_time(model, inputs)
    for i, (x, y) in enumerate(zip(inputs["x"][:, None], outputs + error, strict=True)):
        (folder := tmp_path / f"test_data_set_{i}").mkdir()
        for role, array in ("input", x), ("output", y):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"{role}_0.pb")
    status, out, _ = run(model)
    assert status == wanted and "4 test_data_set_* folders" in out and "from the record" in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--junit", "model.onnx"], "would be overwritten"),
        (["--junit", "absent/report.xml"], "cannot write"),
        (["--against", "absent.onnx"], "cannot read absent.onnx"),
        (["--expected", "x.npz"], "need the inputs"),
        (["--layout", "axis:2"], "does not fit"),
        (["--fixed", "mask"], "unknown input to fix"),
        (["--output-tensor", "logits"], "no tensor 'logits'"),
        (["--max-output-drift", "-1"], "0 or more"),
    ],
)
def test_bad_input(run, options, words):
    status, out, err = run(faults.cnn(), *options)
    assert (status, out) == (2, "") and words in err
