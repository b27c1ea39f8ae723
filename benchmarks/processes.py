"""Models of real size: whole processes with an empty kernel cache, by time and peak memory."""

import os
import shlex
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import varnet
from benchmarks.growing import GROWING
from benchmarks.terminal import milliseconds, new_parser, positive, print_table

ROOT = Path(__file__).parents[1]
DATA = "model.onnx --input inputs.npz --background background.npz"
EXPLAIN = f"onnxcshap explain {DATA}"
IMPORT = 'python -c "import torch, captum.attr"'
COMPILE = """python -c "
import time, numpy, onnxcshap.explainer
background, start = numpy.load('background.npz')['x'], time.perf_counter()
onnxcshap.Explainer('model.onnx', background)
print(time.perf_counter() - start)"
"""
FORWARD = """python -c "
import time, numpy, onnxruntime
session, feeds = onnxruntime.InferenceSession('model.onnx'), dict(numpy.load('inputs.npz'))
start = time.perf_counter()
session.run(None, feeds)
print(time.perf_counter() - start)"
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def run_once(line: str, folder: Path) -> Cost:
    """A script that times a part of itself prints the seconds."""
    program, *arguments = shlex.split(line)
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        process = subprocess.Popen(
            [Path(sysconfig.get_path("scripts"), program), *arguments],
            cwd=folder,
            env=os.environ | {"ONNXCSHAP_CACHE": cache, "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    verdicts = (1, 2) if b"Incomplete:" in printed else (1,)  # 2 is otherwise an error
    if os.waitstatus_to_exitcode(status) not in ((0, *verdicts) if "validate" in line else (0,)):
        raise subprocess.CalledProcessError(status, line)
    return Cost(float(printed) if line in (COMPILE, FORWARD) else seconds, usage.ru_maxrss / 1024)


def median_cost(repeats: int, line: str, folder: Path) -> Cost:
    costs = [run_once(line, folder) for _ in range(repeats)]
    return Cost(statistics.median(c.seconds for c in costs), max(c.mebibytes for c in costs))


Measure = Callable[[str, Path], Cost]


def write_in_a_child(folder: Path, module: str, *arguments: object) -> None:
    """A child's peak memory counts what its parent held, so this process must stay small."""
    call = f"write_job(*{arguments!r}, pathlib.Path())"
    run_once(f'python -c "import pathlib; from {module} import write_job; {call}"', folder)


def varnet_rows(measure: Measure, folder: Path) -> Iterator[list[object]]:
    for coils, cascades in ((8, 4), (15, 12)):
        write_in_a_child(folder, varnet.__name__, coils, cascades)
        ours = measure(f"{EXPLAIN} --fixed sens --target region.npy", folder)
        forward = measure(FORWARD, folder).seconds
        yield [coils, cascades, ours, f"{forward:.2f} s", f"{ours.seconds / forward:.1f}"]


def growing_rows(measure: Measure, folder: Path) -> Iterator[list[object]]:
    for name, build in GROWING.items():
        compiling = []
        for times in (1, 10):
            model = build(times)
            onnx.save(model, folder / "model.onnx")
            shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
            for seed, file in enumerate(("inputs.npz", "background.npz")):
                np.savez(folder / file, x=np.random.default_rng(seed).standard_normal(shape, "f"))
            compiling.append(measure(COMPILE, folder).seconds)
        whole = (measure(line, folder).seconds for line in (EXPLAIN, f"onnxcshap validate {DATA}"))
        yield [name, *map(milliseconds, [*compiling, *whole])]


def pretrained_rows(measure: Measure, folder: Path) -> Iterator[list[object]]:
    module = "benchmarks.pretrained_models"
    for name in ("resnet50", "vit", "wav2vec2"):
        write_in_a_child(folder, module, name)
        ours = measure(f"{EXPLAIN} --target 0", folder)
        theirs = measure(f"python -m {module} {name} DeepLiftShap .", folder)
        yield [name, ours, theirs, f"{theirs.seconds / ours.seconds:.1f}"]


def folder_rows(measure: Measure, folders: list[Path]) -> Iterator[list[object]]:
    yield ["import torch, captum.attr", milliseconds(measure(IMPORT, ROOT).seconds), "", ""]
    for folder in folders:
        lines = EXPLAIN, "onnxcshap inspect model.onnx", f"onnxcshap validate {DATA}"
        try:
            yield [folder.name, *(milliseconds(measure(line, folder).seconds) for line in lines)]
        except subprocess.CalledProcessError:
            yield [folder.name, "refused", "", ""]


TABLES = {
    "varnet": (["coils", "cascades", "explain", "ONNX Runtime, forwards", "ratio"], varnet_rows),
    "growing": (["model", "compiling", "at ten times", "explain", "validate"], growing_rows),
    "pretrained": (["model", "onnxcshap", "Captum", "Captum ÷ ours"], pretrained_rows),
}


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--repeats", type=positive, default=3)
    add("--table", choices=TABLES, action="append", help="by default, all")
    add(
        "folders",
        nargs="*",
        type=Path,
        help="to time instead, each with model.onnx, inputs.npz and background.npz",
    )
    arguments = parser.parse_args()
    measure = partial(median_cost, arguments.repeats)
    if arguments.folders:
        header = ["model", "explain", "inspect", "validate"]
        print_table(header, folder_rows(measure, arguments.folders))
        return
    for header, rows in map(TABLES.get, arguments.table or TABLES):
        with tempfile.TemporaryDirectory() as folder:
            print_table(header, rows(measure, Path(folder)))
        print()


if __name__ == "__main__":
    main()
