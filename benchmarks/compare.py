"""Time onnxcshap beside Captum's DeepLiftShap and shap's DeepExplainer, in float32.

From the repository root:

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m benchmarks.compare [--matrix]

Those variables, where set, can hold NumPy's BLAS to slower kernels than the processor has.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.jobs import GTCRN, Cell, all_targets, bench_parser, open_bench
from benchmarks.matrix import matrix_cells, print_matrix
from benchmarks.networks import NETWORKS, UNET_SIZE
from benchmarks.process import keep_freed_memory
from benchmarks.race import FLOOR, OURS, Race, run_race
from benchmarks.terminal import positive
from benchmarks.timing import interleaved_medians, seconds

__all__ = ["interleaved_medians", "keep_freed_memory", "positive", "seconds"]

MATRIX_BUDGET = 1.0
GTCRN_REFERENCES = 16


def parse_arguments() -> argparse.Namespace:
    parser, names = bench_parser(__doc__), [*NETWORKS, GTCRN]
    add = parser.add_argument
    add("--matrix", action="store_true", help="a table over references, samples and targets")
    add("--network", nargs="+", choices=names, help="default: cnn and resnet18; all for --matrix")
    add("--references", type=positive, help="default: 16 or 100, by the network")
    add("--samples", type=positive, default=1)
    add("--targets", type=positive, default=1, help="how many outputs, up to all")
    add("--unet-size", type=positive, default=UNET_SIZE, help="the side of its image, from 8")
    add("--gtcrn", type=Path, help="its folder, with model.onnx, inputs.npz and background.npz")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--repeats", type=positive, default=9, help="the most timed calls of each tool")
    add("--budget", type=float, help=f"seconds a tool and cell; {MATRIX_BUDGET} for --matrix")
    add("--no-peers", action="store_true", help="leave out Captum and shap")
    add("--default-allocator", action="store_true", help="let malloc give freed memory back")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of PyTorch that can use it")
    if arguments.budget is None:
        arguments.budget = MATRIX_BUDGET if arguments.matrix else math.inf
    if arguments.budget <= 0 or arguments.unet_size < 8:
        parser.error("--budget must be positive, and --unet-size at least 8")
    arguments.network = arguments.network or (names if arguments.matrix else ["cnn", "resnet18"])
    if GTCRN in arguments.network and not (arguments.gtcrn / "model.onnx").exists():
        print(f"Skipping {GTCRN}: no model.onnx in {arguments.gtcrn}", file=sys.stderr)
        arguments.network.remove(GTCRN)
    return arguments


def chosen_cell(name: str, arguments: argparse.Namespace) -> Cell:
    usual = GTCRN_REFERENCES if name == GTCRN else NETWORKS[name].default_references
    references, targets = arguments.references or usual, min(arguments.targets, all_targets(name))
    return Cell(name, references, arguments.samples, targets, arguments.unet_size)


def print_race(cell: Cell, race: Race) -> None:
    print(
        f"{cell.label}: samples {cell.samples}, references {cell.references}, "
        f"targets {cell.targets}, {race.job.device}, threads {race.job.threads}"
    )
    print(f"  {'':20}{'median':>20}  local accuracy error")
    for tool in [*race.times, *race.excuses]:
        judged = race.job.network is not None and tool in race.values
        error = f"  {race.local_accuracy_error(tool):.1e}" if judged else ""
        print(f"  {tool:20}{race.describe(tool):>20}{error}")
    if peer := race.faster_peer():
        print(f"  {race.ratio(peer, OURS):.1f}x as fast as the faster peer, {peer}")
    print(f"  {race.ratio(OURS, FLOOR):.2f}x the time of ONNX Runtime's forward pass")
    if cell.targets > 1:
        print(f"  each further target costs {race.further_target():.2f} of the first")
    print(f"  cold start (compile, references, first call): {race.cold_start:.2f} s", flush=True)


def main() -> None:
    arguments = parse_arguments()
    if not arguments.default_allocator:
        keep_freed_memory()
    with open_bench(arguments) as bench:

        def run(cell: Cell) -> Race:
            job = bench.job(cell)
            return run_race(job, arguments.repeats, arguments.budget, not arguments.no_peers)

        if arguments.matrix:
            print_matrix(matrix_cells(arguments.network, arguments.unet_size), run)
            return
        for name in arguments.network:
            with tempfile.TemporaryDirectory() as kernels:
                # An empty kernel cache, so that the cold start compiles everything.
                os.environ["ONNXCSHAP_CACHE"] = kernels
                cell = chosen_cell(name, arguments)
                print_race(cell, run(cell))


if __name__ == "__main__":
    main()
