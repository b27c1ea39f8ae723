"""Time onnxcshap at ten times the samples, the references and the pixels."""

from dataclasses import replace

from benchmarks.contenders import with_onnxcshap
from benchmarks.jobs import Bench, Cell, bench_parser, open_bench
from benchmarks.terminal import milliseconds, positive, print_table
from benchmarks.timing import interleaved_medians

# The small job, the field that grows, and its new value.
STEPS = [
    (Cell("cnn", 16, samples=25), "samples", 250),
    (Cell("cnn", 100), "references", 1000),
    (Cell("resnet18", 4, samples=2), "samples", 20),
    (Cell("resnet18", 16), "references", 160),
    (Cell("resnet18", 100), "references", 1000),  # more than the memory limit keeps
    (Cell("unet", 16, unet_size=48), "unet_size", 152),
    (Cell("unet", 16, unet_size=96), "unet_size", 304),
]
HEADER = ["network", "references", "samples", "grows", "work", "before", "after", "time"]


def work(cell: Cell) -> int:
    return cell.samples * cell.references * cell.unet_size**2


def scaling_row(bench: Bench, small: Cell, grows: str, value: int, repeats: int) -> list[object]:
    cells = {"before": small, "after": replace(small, **{grows: value})}
    calls = {name: with_onnxcshap(bench.job(cell)) for name, cell in cells.items()}
    before, after = interleaved_medians(calls, repeats).values()
    return [
        *(small.label, small.references, small.samples),
        f"{grows.replace('_', ' ')} to {value:,}",
        f"{work(cells['after']) / work(small):.2f}x",
        *map(milliseconds, (before, after)),
        f"{after / before:.2f}x",
    ]


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--repeats", type=positive, default=5, help="timed calls of each job")
    arguments = parser.parse_args()
    with open_bench(arguments) as bench:
        print_table(HEADER, (scaling_row(bench, *step, arguments.repeats) for step in STEPS))


if __name__ == "__main__":
    main()
