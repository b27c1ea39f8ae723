"""`validate` on streams, and on models with an input that chooses a branch."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
from onnx.parser import parse_model

from onnxcshap import validate
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError
from onnxcshap.frontend.registry import LOWERINGS

pytest.importorskip("onnxruntime")
soundfile = pytest.importorskip("soundfile")

HEAD = '<ir_version: 9, opset_import: ["": 18]>\n'


def recurrent(step="Tanh(sum)", state="state_in", after="state_out"):
    """The next state is `step` of the frame plus half the state, and the output is twice that."""
    return parse_model(f"""{HEAD}
        g (float[N, 4] x, float[N, 4] {state}) => (float[N, 4] y, float[N, 4] {after})
        <float half = {{0.5}}> {{
            kept = Mul({state}, half)
            sum = Add(x, kept)
            {after} = {step}
            y = Div({after}, half)
        }}""")


def outputs_of(frames):
    state, found = 0, []
    for frame in frames:
        state = np.tanh(frame + state / 2)
        found.append(2 * state)
    return np.array(found)


def findings(report, check):
    return [finding for finding in report.findings if finding.check == check]


def test_a_sound_stream_passes_with_its_record_and_against_a_renamed_copy():
    x, background = np.random.default_rng(0).standard_normal((2, 2, 20, 4))
    other = recurrent(state="h0", after="hn")
    expected = np.array([outputs_of(each) for each in x])
    report = validate(recurrent(), x, background, stream=True, expected=expected, against=other)
    assert report.passed, str(report)
    compared, summed = findings(report, "stream")
    assert compared.figures["frames"] == 40 and compared.figures["state"] == {
        "state_in": "state_out"
    }
    moved = expected[0] - np.mean([outputs_of(each) for each in background], 0)
    assert f"change of {moved.flat[summed.figures['target']]:.4g}," in summed.evidence
    wrong = validate(recurrent(), x, stream=True, expected=np.roll(expected, 1, 1))
    assert [finding.check for finding in wrong.failures] == ["recorded"]


def test_the_first_frame_that_departs_is_named(monkeypatch):
    """We take Relu for Abs, which shows only once a sum is negative: at frame 22."""
    assert validate(recurrent("Relu(sum)"), stream=True).passed  # which also loads the lowerings

    def absolute(node, x):
        return LOWERINGS["", "Abs"](dataclasses.replace(node, op_type="Abs"), x)

    monkeypatch.setitem(LOWERINGS, ("", "Relu"), absolute)
    x = np.ones((1, 30, 4))
    x[0, [5, 15, 25]], x[0, 22] = [[3], [3], [4]], -1.5
    report = validate(recurrent("Relu(sum)"), x, stream=True, sample_rate=400, hop=4)
    assert findings(report, "forward")[0].status == "pass", str(report)
    compared, summed = findings(report, "stream")
    assert compared.status == "fail" and compared.figures["first_frame"] == 22
    assert "frame 22 (0.22 s)" in compared.evidence and compared.nodes[0].startswith("Relu")
    assert summed.status == "fail"


def test_the_frame_where_the_state_breaks_is_among_those_checked():
    x = np.ones((1, 30, 4))
    x[0, [5, 15, 25]], x[0, 17] = 3, -2
    report = validate(recurrent("Sqrt(sum)"), x, stream=True)
    assert report.data.endswith("0, 5, 15, 17, 25.")
    (finite,) = findings(report, "finite")
    assert finite.status == "fail" and "first at sample 3" in finite.evidence
    assert finite.nodes[0].startswith("Sqrt")


def test_a_time_invariant_stream_is_delayed_with_its_recording(tmp_path, capsys):
    """Each frame repeats two samples, and the model is a filter that also reads its state."""
    model = parse_model(f"""{HEAD}
        g (float[1, 10] x, float[1, 1] a) => (float[1, 8] y, float[1, 1] b)
        <int64[1] one = {{1}}, int64[1] zero = {{0}}, int64[1] two = {{2}},
         int64[1] seven = {{7}}, int64[1] eight = {{8}}, int64[1] ten = {{10}}> {{
            new = Slice(x, two, ten, one)
            early = Slice(x, zero, seven, one)
            old = Concat<axis = 1>(a, early)
            y = Sub(new, old)
            b = Slice(x, seven, eight, one)
        }}""")
    onnx.save(model, tmp_path / "model.onnx")
    soundfile.write(
        tmp_path / "x.wav",
        np.append([0, 0], np.random.default_rng(0).uniform(-1, 1, 96)),
        8000,
        "FLOAT",
    )
    arguments = [str(tmp_path / "model.onnx"), "--input", f"{tmp_path / 'x.wav'}:hop=8"]
    arguments += ["--background", str(tmp_path / "x.wav"), "--layout", "real"]
    assert main(["validate", *arguments, "--state", "a=b", "--json"]) == 0
    found = {each["check"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert found["time shift"]["evidence"].endswith("delays the output with it")
    assert found["time shift"]["figures"]["steps"][0] == 1 / 8000
    assert min(found["time shift"]["figures"]["changes"]) > 1


def test_bad_data_for_a_stream_gets_one_message():
    x = np.random.default_rng(0).standard_normal((1, 20, 4))
    with pytest.raises(InputError, match="the background has 5 frames, and the stream needs 20"):
        validate(recurrent(), x, x[:, :5], stream=True)
    with pytest.raises(InputError, match="state output"):
        validate(recurrent(), x, stream={"state_in": "next"})
    assert validate(recurrent(), stream=True).dry_run


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", [0, 2])
def test_an_input_may_choose_the_branch(stream, mode):
    model = parse_model(f"""{HEAD}
        g (float[N, 4] x, float[N, 4] state_in, int64 mode)
        => (float[N, 4] y, float[N, 4] state_out)
        <int64 two = {{2}}> {{
            state_out = Add(x, state_in)
            is_two = Equal(mode, two)
            y = If(is_two) <
                then_branch = a () => (float[N, 4] u) {{ u = Tanh(state_out) }},
                else_branch = b () => (float[N, 4] v) {{ v = Relu(state_out) }}>
        }}""")
    x = np.random.default_rng(0).standard_normal((1, 6, 4))
    sums = x.cumsum(1) if stream else x[0] + x[0]
    inputs = {"x": x} if stream else {"x": x[0], "state_in": x[0]}
    expected = np.tanh(sums) if mode else np.maximum(sums, 0)
    inputs["mode"] = np.array(mode)
    report = validate(model, inputs, stream=stream, expected=expected, against=model, layout="real")
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("name", "options"),
    [("dtln1", "stft=512,hop=128,window=rect"), ("silero_vad_if", "frame=576,hop=512")],
)
def test_public_streams_pass(shared, name, options):
    recording = f"{shared / 'data' / 'noisy_speech.wav'}:{options},stop=1s"
    report = validate(shared / "public" / name / "model.onnx", recording, stream=True)
    assert report.passed and len(findings(report, "stream")) == 2, str(report)
