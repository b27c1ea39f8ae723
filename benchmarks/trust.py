"""Time what DeepCSHAP's guard, refining and check cost.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m benchmarks.trust

The guard is timed on healthy samples. A leg of `refine` stands beside one forward and one backward
pass: a sample among many, against one reference. The check is timed as whole commands.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.jobs import Bench, Cell, bench_parser, open_bench
from benchmarks.terminal import milliseconds, print_table
from onnxcshap import Explainer

LEGS = 240  # a whole number of loops
SECONDS = 4  # for each comparison


def medians(*calls: Callable[[], object]) -> list[float]:
    """Of calls that take turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 4 or sum(sum(own[1:]) for own in times) < SECONDS:
        for own, call in zip(times, calls, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def compared(before: float, after: float) -> str:
    return f"{milliseconds(before)} → {milliseconds(after)} ({after / before:.2f}×)"


def row(bench: Bench, network: str, references: int) -> Iterator[str]:
    job = bench.job(Cell(network, references, LEGS))
    explainer = partial(Explainer, job.model, device="cpu", threads=bench.threads)
    one = job.samples[:1]
    yield f"{network}, {references} references"
    off, on = (explainer(job.references, guard=guard) for guard in (False, True))
    yield compared(*medians(partial(off, one), partial(on, one)))
    plain, refined = (explainer(job.references[:1], refine=legs, guard=False) for legs in (0, LEGS))
    yield compared(*medians(partial(plain, job.samples), partial(refined, one)))
    with tempfile.TemporaryDirectory() as folder:
        inputs, background = Path(folder, "x.npy"), Path(folder, "r.npy")
        np.save(inputs, job.samples[:4])
        np.save(background, job.references)
        command = [sys.executable, "-m", "onnxcshap", "explain", job.model, "--device", "cpu"]
        command += ["--input", inputs, "--background", background]
        run = partial(subprocess.run, check=True, capture_output=True)
        yield compared(*medians(partial(run, [*command, "--no-check"]), partial(run, command)))


def main() -> None:
    cells = {"cnn": 100, "iq": 16, "transformer": 16, "resnet18": 16}
    header = ["job", "the guard", f"{LEGS} passes → {LEGS} legs", "the command's check"]
    with open_bench(bench_parser(__doc__).parse_args()) as bench:
        print_table(header, (list(row(bench, *cell)) for cell in cells.items()))


if __name__ == "__main__":
    main()
