"""A small data set on disk, and the means to run, watch and compare its stores."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import zarr
from graphs import Graph
from small_models import normal

FEATURES = (2, 5)


def complex_samples(count, seed=0):
    return normal(count, *FEATURES, seed=seed) + 1j * normal(count, *FEATURES, seed=seed + 100)


def classifier(seed=0):
    """A complex dense layer and CReLU, then three real logits."""
    graph = Graph()
    re, im = (graph.input(name, FEATURES).op("Flatten") for name in ("re", "im"))
    a, b = normal(2, 10, 6, seed=seed)
    real = (re.op("MatMul", a) - im.op("MatMul", b)).op("Relu")
    imaginary = (re.op("MatMul", b) + im.op("MatMul", a)).op("Relu")
    c, d = normal(2, 6, 3)
    return graph.model(real.op("MatMul", c) + imaginary.op("MatMul", d), [3])


def write_job(folder, count, bad=()):
    """Returns the arguments of `explain`, less its output, to be run in this folder."""
    samples = complex_samples(count)
    samples[list(bad), 1, 2] = np.nan
    onnx.save(classifier(), folder / "model.onnx")
    np.save(folder / "x.npy", samples)
    np.save(folder / "b.npy", complex_samples(3, seed=1))
    return ["explain", "model.onnx", "--input", "x.npy", "--background", "b.npy", "--device", "cpu"]


def command(*arguments):
    return [sys.executable, "-m", "onnxcshap", *map(str, arguments)]


@contextmanager
def started(arguments, **options):
    """A process in a group of its own, of which nothing outlasts the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_allowed(*arguments):
    try:
        return subprocess.run(arguments, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def contents(path):
    """Every file, less the note of digests, which depends on the input's age."""
    files = [each for each in Path(path).rglob("*") if each.is_file()]
    return {
        str(each.relative_to(path)): each.read_bytes()
        for each in files
        if each.name != ".onnxcshap-digests"
    }


def assert_same_explanation(found, expected):
    def check(ours, theirs):
        if isinstance(theirs, dict):
            assert ours.keys() == theirs.keys()
            for name in theirs:
                check(ours[name], theirs[name])
        elif isinstance(theirs, np.ndarray):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        else:
            assert ours == theirs

    check(asdict(found), asdict(expected))


def assert_right_so_far(path, whole):
    """What is marked done is right, and the rest is right or NaN. Returns the samples done."""
    if not (Path(path) / "zarr.json").exists():
        return 0
    ours, theirs = zarr.open(path, mode="r"), zarr.open(whole, mode="r")
    done = ours["status"][:] == 1
    for name in ("values", "parts/re", "outputs", "residual"):
        found, expected = ours[name][:], theirs[name][:]
        np.testing.assert_array_equal(found[done], expected[done])
        assert (np.isnan(found) | (found == expected)).all()
    return int(done.sum())
