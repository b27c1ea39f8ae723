"""Peak resident memory of onnxcshap and Captum, each job in a fresh process. Needs Linux."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.footprint import Footprint
from benchmarks.jobs import Bench, Cell, bench_parser, open_bench
from benchmarks.race import OURS
from benchmarks.terminal import positive, print_table

MIB = 2**20
CAPTUM = "Captum"
COMPARED = Cell("resnet18", 100)
LARGE = [Cell("resnet18", 1000), Cell("unet", 16, unet_size=512)]
REPEATED = Cell("cnn", 16)
JOB_COLUMNS = ["tool", "network", "references", "calls"]
MEMORY_COLUMNS = ["peak", "after set-up", "peak growth", "memory limit", "growth since call 1"]


def footprint(bench: Bench, tool: str, cell: Cell, calls: int, limit: int) -> Footprint:
    job = bench.job(cell)
    task: dict[str, object] = {"calls": calls, "threads": job.threads}
    with tempfile.NamedTemporaryFile(suffix=".npz") as data:
        if tool == OURS:
            np.savez(data.name, samples=job.samples, references=job.references)
            task |= {"model": str(job.model), "data": data.name, "targets": job.outputs}
            task |= {"memory_limit": limit}
        else:
            task |= {"exports": str(bench.exports), "cell": vars(cell)}
        command = [sys.executable, "-m", "benchmarks.footprint"]
        printed = subprocess.check_output(command, input=json.dumps(task), text=True)
    return Footprint(*map(int, printed.split()))


def mebibytes(count: int) -> str:
    return f"{count / MIB:,.1f} MiB"


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--calls", type=positive, default=10_000, help="on the CNN")
    parser.add_argument("--memory-limit", type=positive, default=2048, help="ours, in MiB")
    arguments = parser.parse_args()
    limit, peaks = arguments.memory_limit * MIB, {}
    runs = [(CAPTUM, COMPARED, 1), *((OURS, cell, 1) for cell in (COMPARED, *LARGE))]

    def rows(bench: Bench) -> Iterator[list[object]]:
        for tool, cell, calls in [*runs, (OURS, REPEATED, arguments.calls)]:
            found = footprint(bench, tool, cell, calls, limit)
            peaks[tool, cell] = found.peak
            yield [
                *(tool, cell.label, cell.references, calls),
                *map(mebibytes, (found.peak, found.after_set_up, found.peak_growth)),
                mebibytes(limit) if tool == OURS else "–",
                mebibytes(found.lasting_growth) if calls > 1 else "–",
            ]

    with open_bench(arguments) as bench:
        print_table(JOB_COLUMNS + MEMORY_COLUMNS, rows(bench))
    share = peaks[OURS, COMPARED] / peaks[CAPTUM, COMPARED]
    print(f"\nOn the same job, our peak is {share:.2f} of Captum's.")


if __name__ == "__main__":
    main()
