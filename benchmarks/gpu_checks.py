"""The stages of `benchmarks.gpu` that check results."""

import importlib.util
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from benchmarks.gpu import Row
from onnxcshap import Explainer, Explanation
from onnxcshap.methods.table import METHODS

TOLERANCE = 1e-4
DIGITS = Path("models/digits")
LAYER_TESTS = ["tests/runtime/test_cuda_layers.py", "tests/runtime/test_cuda_launching.py"]
# Without CuPy's pool, each array ends where its allocation does.
PYTEST_WITHOUT_POOL = (
    "import cupy, pytest; cupy.cuda.set_allocator(None); raise SystemExit(pytest.main())"
)


def distance(found: Explanation, expected: Explanation) -> float:
    """The relative L2 error."""
    a, b = (np.concatenate([*map(np.ravel, e.parts.values())]) for e in (found, expected))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))


def against_cpu(folder: Path, examples: int | None = None, **options: Any) -> Row:
    """Three calls on the GPU: one launches each kernel, one captures, and one replays."""
    inputs, background = (
        {name: array[:examples] for name, array in np.load(folder / f"{file}.npz").items()}
        for file in ("inputs", "background")
    )
    explainer = partial(Explainer, folder / "model.onnx", background, threads=1, **options)
    on_cpu, on_gpu = explainer(device="cpu"), explainer(device="cuda")
    expected = on_cpu(inputs)
    found, *again = (on_gpu(inputs, expected.targets) for _ in range(3))
    repeats = all(distance(other, found) == 0 for other in again)
    row = {"difference": distance(found, expected), "repeats": repeats}
    row["more redone in float64"] = max(0, on_gpu.redone_in_float64 // 3 - on_cpu.redone_in_float64)
    if row["difference"] > TOLERANCE:  # which of the two is off, if either is more than the other?
        exact = explainer(device="cpu", dtype="float64")(inputs, expected.targets)
        row["CPU from float64"], row["GPU from float64"] = (
            distance(each, exact) for each in (expected, found)
        )
    return row


def compared(cases: dict[str, dict[str, Any]], workers: int) -> Iterator[Row]:
    differences = []
    # A process for each case, so that one's fault does not fail the next.
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=1) as pool:
        names = {pool.submit(against_cpu, **case): name for name, case in cases.items()}
        for future in as_completed(names):
            if error := future.exception():
                yield {"case": names[future], "error": repr(error), "passed": False}
                continue
            row = future.result()
            differences.append(row["difference"])
            passed = row["difference"] <= TOLERANCE and row["repeats"]
            passed = passed and not row["more redone in float64"]
            yield {"case": names[future], **row, "passed": passed, "detail": True}
    largest = max(differences, default=np.nan)
    yield {
        "compared": len(differences),
        "largest difference": largest,
        "passed": largest <= TOLERANCE,
    }


def methods(arguments: Namespace) -> Iterator[Row]:
    """Four patches as the players, which even exact Shapley values can afford."""
    cases = {name: {"folder": DIGITS, "examples": 3, "method": name} for name in METHODS}
    return compared(
        {name: case | {"groups": 14} for name, case in cases.items()}, arguments.workers
    )


def models(arguments: Namespace) -> Iterator[Row]:
    folders = [path.parent for path in sorted(arguments.models.rglob("model.onnx"))]
    return compared({str(folder): {"folder": folder} for folder in folders}, arguments.workers)


def pytest_rows(name: str, command: Sequence[str], output: Path) -> Iterator[Row]:
    report = output / f"{name}.xml"
    report.unlink(missing_ok=True)
    options = ["-v", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    status = subprocess.run([*command, *options, f"--junitxml={report}"]).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    for case in cases:
        for problem in [*case.iter("failure"), *case.iter("error")]:
            test = f"{case.get('classname')} {case.get('name')}"
            yield {"test": test, "error": problem.get("message"), "passed": False}
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = status == 0 and skipped < len(cases)
    yield {"run": name, "tests": len(cases), "skipped": skipped, "status": status, "passed": passed}


def pytest_command(workers: int) -> list[str]:
    in_parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", *in_parallel]


def kernels(arguments: Namespace) -> Iterator[Row]:
    """The tests of the back end, which the whole suite might not reach in time."""
    files = map(str, sorted(Path("tests").rglob("test_cuda*.py")))
    command = [*pytest_command(arguments.workers), "-m", "on_gpu", *files]
    return pytest_rows("kernels", command, arguments.output)


def suite(arguments: Namespace) -> Iterator[Row]:
    """Every test that names no device takes the GPU."""
    return pytest_rows("suite", pytest_command(2 * arguments.workers), arguments.output)


def sanitizer(arguments: Namespace) -> Iterator[Row]:
    if not (program := shutil.which("compute-sanitizer")):
        yield {"skipped": "compute-sanitizer is not on PATH"}
        return
    whole_networks = [
        "tests/runtime/test_cuda_shaped.py",
        "tests/runtime/test_cuda.py::test_digits",
        "tests/runtime/test_cuda.py::test_real_exports",
    ]
    for tool, tests in (("racecheck", LAYER_TESTS), ("memcheck", LAYER_TESTS + whole_networks)):
        # CuPy asks for attributes that a card may lack, and handles the error.
        command = [program, "--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no"]
        command += [sys.executable, "-c", PYTEST_WITHOUT_POOL, "-m", "on_gpu", *tests]
        yield from pytest_rows(tool, command, arguments.output)
