"""The table of networks × references × samples × targets."""

from collections.abc import Callable, Iterable, Iterator

from benchmarks.contenders import PEERS
from benchmarks.jobs import Cell, all_targets
from benchmarks.race import FLOOR, OURS, PEER_GIGABYTES, Race, excuse
from benchmarks.terminal import print_table
from onnxcshap.errors import OnnxCShapError

ONE, ALL = False, True
# (references, samples, targets). The full product would take hours.
EVERY_NETWORK = [(1, 1, ONE), (16, 1, ONE), (100, 1, ONE), (16, 1, ALL), (1, 256, ONE)]
EXTRA = {
    "cnn": [(100, 1, ALL), (1, 256, ALL), (16, 256, ONE), (100, 256, ONE)],
    "iq": [(16, 256, ONE)],
    "odd": [(16, 256, ONE)],
}
CELL_COLUMNS = ["network", "references", "samples", "targets"]
TOOLS = [OURS, *PEERS, FLOOR]
RATIO_COLUMNS = ["faster peer ÷ ours", "ours ÷ floor", "further target ÷ first"]
LEGEND = f"""
Medians of n calls. "Scaled from a/b": the peer was timed on a of the b samples. A peer may take
{PEER_GIGABYTES} GB. The floor is ONNX Runtime's forward pass on as many samples as there are pairs.
The U-Net's targets are adjacent pixels at the centre."""


def matrix_cells(networks: Iterable[str], unet_size: int) -> Iterator[Cell]:
    for name in networks:
        for references, samples, every in EVERY_NETWORK + EXTRA.get(name, []):
            yield Cell(name, references, samples, all_targets(name) if every else 1, unet_size)


def matrix_row(cell: Cell, run: Callable[[Cell], Race]) -> list[object]:
    row: list[object] = [cell.label, cell.references, cell.samples, cell.targets]
    try:
        race = run(cell)
    except OnnxCShapError as error:
        return [*row, excuse(error), *"–" * (len(TOOLS + RATIO_COLUMNS) - 1)]
    peer = race.faster_peer()
    return [
        *row,
        *map(race.describe, TOOLS),
        f"{race.ratio(peer, OURS):.1f}" if peer else "–",
        f"{race.ratio(OURS, FLOOR):.2f}",
        f"{race.further_target():.2f}" if cell.targets > 1 else "–",
    ]


def print_matrix(cells: Iterable[Cell], run: Callable[[Cell], Race]) -> None:
    print_table(CELL_COLUMNS + TOOLS + RATIO_COLUMNS, (matrix_row(cell, run) for cell in cells))
    print(LEGEND)
