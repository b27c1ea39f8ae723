"""Checks the installed onnxcshap on the system that runs this. It needs the extra `cpu`.

python .ci/platform_checks.py [CASES]

Each folder in CASES has model.onnx, inputs.npz and background.npz, and in expected.npz the
`parts` for the targets 0 and 2. `.ci/platforms` runs this under emulation.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from onnxcshap import Explainer, Explanation, Store, explain_dataset
from onnxcshap.runtime.cpu import device

CHECKOUT = Path(__file__).resolve().parents[1]
DIGITS = CHECKOUT / "models" / "digits"
HEADER = '<ir_version: 9, opset_import: ["": 18]>'
# It waits, with the store's lock, once some samples are written.
STALLING_RUN = """
import sys, threading
from onnxcshap import explain_dataset

def stall(done, total):
    if done:
        print("stalled", flush=True)
        threading.Event().wait()

explain_dataset(*sys.argv[1:], targets=0, chunk_size=2, device="cpu", progress=stall)
"""


def assert_near(found, expected, tolerance):
    found, expected = (np.concatenate([np.ravel(a) for a in each]) for each in (found, expected))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error <= tolerance, f"a relative error of {error:.1e}"
    return f"relative error {error:.1e}"


def command(*arguments, status=0):
    ran = subprocess.run(
        [sys.executable, "-m", "onnxcshap", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == status and "Traceback" not in ran.stderr, (ran.returncode, ran.stderr)
    return ran.stdout + ran.stderr


def reference_case(folder):
    expected = dict(np.load(folder / "expected.npz"))
    explainer = Explainer(folder / "model.onnx", folder / "background.npz", device="cpu")
    parts = explainer(folder / "inputs.npz", targets=[0, 2]).parts
    return assert_near([parts[name] for name in expected], expected.values(), 1e-4)


def shared_kernels():
    """Threads that share each kernel must give one thread's bits, and ONNX Runtime's outputs."""
    model = onnx.parser.parse_model(
        f"{HEADER} f (float[N, 32, 40, 40] x) => (float[N, 32] y) {{"
        " a = Conv(x, w) b = Tanh(a) c = Conv(b, w) d = GlobalAveragePool(c) y = Flatten(d) }"
    )
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(32, 32, 3, 3)).astype("f4") / 17
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    x = rng.random((1, 32, 40, 40), "f4")
    one, four = (Explainer(model, device="cpu", threads=n, layout="real") for n in (1, 4))
    expected = one(x, 0)
    with patch.object(device, "ask_helper", wraps=device.ask_helper) as asked:
        for _ in range(3):  # the third call has optimised kernels, in place of drafts
            np.testing.assert_array_equal(four(x, 0).values, expected.values)
    assert "walk" in {call.args[1].__name__ for call in asked.mock_calls}, "no kernel was shared"
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    return assert_near([expected.outputs, expected.values.sum()], [y[0, 0]] * 2, 1e-5)


def c_library():
    """In float64, kernels call the system's functions. One feature gets all of f(x) − f(r)."""
    ops = {
        "Exp": np.exp, "Log": np.log, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan,
        "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh,
        "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Atanh": np.arctanh,
    }  # fmt: skip
    lines = " ".join(f"{op.lower()} = {op}(x)" for op in ops)
    model = onnx.parser.parse_model(
        f"{HEADER} f (double[N, 1] x) => (double[N, {len(ops)}] y)"
        f"{{ {lines} y = Concat<axis = 1>({', '.join(ops).lower()}) }}"
    )
    x, r = np.array([[0.2], [0.9]]), np.array([[0.5]])
    e = Explainer(model, r, device="cpu", dtype="float64", layout="real")(x, "all")
    return assert_near([e.values], [np.hstack([f(x) - f(r) for f in ops.values()])], 1e-12)


def store():
    """A run excludes a second one, is killed, and is resumed. Windows forbids its inputs' names."""
    names, rng = ["in:0", "aux", "a", "A"], np.random.default_rng(0)
    x, weights = rng.normal(size=(4, 10, 3)).astype("f4"), rng.normal(size=(12, 2)).astype("f4")
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [
            helper.make_node("Concat", names, ["all"], axis=1),
            helper.make_node("MatMul", ["all", "w"], ["y"]),
        ],
        "linear",
        [helper.make_tensor_value_info(name, kind, ["N", 3]) for name in names],
        [helper.make_tensor_value_info("y", kind, ["N", 2])],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "linear.onnx")
    np.savez("x.npz", **dict(zip(names, x, strict=True)))
    run = [sys.executable, "-c", STALLING_RUN, "linear.onnx", "x.npz", "s.zarr"]
    again = ["explain", "linear.onnx", "--input", "x.npz", "--target", 0, "-o", "s.zarr"]
    with subprocess.Popen(run, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline().strip() == b"stalled"
            assert "in use by another run" in command(*again, "--device", "cpu", status=2)
        finally:
            first.kill()
    done, reports = Store("s.zarr").counts()["done"], []
    assert 0 < done < 10
    resumed = explain_dataset(
        "linear.onnx", "x.npz", "s.zarr", targets=0, device="cpu",
        progress=lambda *report: reports.append(report),
    )  # fmt: skip
    assert reports[-1] == (10 - done, 10 - done), reports
    parts = resumed.read().parts
    return assert_near([parts[name] for name in names], x * weights[:, 0].reshape(4, 1, 3), 1e-6)


def plot():
    """The README's command, with a full path that has options, into a folder not named in ASCII."""
    folder = Path("Größe und 复数").absolute()
    folder.mkdir()
    printed = command(
        "explain", DIGITS / "model.onnx", "--input", f"{DIGITS / 'inputs.npz'}:take=2",
        "--background", f"{DIGITS / 'background.npz'}:take=4", "--device", "cpu", "--no-check",
        "--plot", folder / "p.png", "--report", folder / "r.html", "-o", folder / "e.npz",
    )  # fmt: skip
    assert "\\u2" not in printed, printed  # a sign that the pipe's encoding lacks
    assert "</html>" in (folder / "r.html").read_text("utf-8")
    with Image.open(folder / "p.png") as picture:
        red, _, blue = np.moveaxis(np.asarray(picture.convert("RGB"), int), 2, 0)
    assert min((red > blue + 20).mean(), (blue > red + 20).mean()) > 0.005
    e = Explanation.load(folder / "e.npz")
    sums = e.values.reshape(2, -1).sum(1)
    return assert_near([sums], [e.outputs - e.base_values], 1e-5)


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else CHECKOUT.parent / "shared" / "cases").absolute()
    cases = sorted(file.parent for file in folder.glob("*/expected.npz"))
    if not cases:
        sys.exit(f"{folder} holds no reference cases")
    checks = {case.name: partial(reference_case, case) for case in cases}
    checks |= {check.__name__: check for check in (shared_kernels, c_library, store, plot)}
    print(f"Python {sys.version.split()[0]} on {sysconfig.get_platform()}")
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ONNXCSHAP_CACHE"] = os.path.join(scratch, "kernels")
        os.chdir(scratch)
        for name, check in checks.items():
            try:
                print(f"ok      {name}: {check()}", flush=True)
            except Exception:
                failed += 1
                print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        os.chdir(CHECKOUT)
    print(f"{len(checks) - failed} of {len(checks)} checks passed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
