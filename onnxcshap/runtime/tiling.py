"""Cuts the samples, references and targets into tiles that suit the device and the memory limit."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcshap.runtime.budget import Budget
from onnxcshap.runtime.device import Device
from onnxcshap.runtime.memory import Counts

_REUSE = 512
# Bytes of weights from which threads share a tile, and so one pass over them, unless there is a
# full tile for each; and from which they always do.
_SHARED_WEIGHTS, _ALWAYS_SHARED = 2**23, 2**26


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Near-equal slices no longer than `most`, their number a `multiple` where it can be."""
    pieces = -(-count // max(most, 1))
    pieces = min(count, -(-pieces // multiple) * multiple)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


@dataclass(frozen=True)
class Tiling:
    samples: list[slice]
    references: list[slice]
    targets: list[slice]
    threads: int  # that each take whole tiles; with 1, all the threads share each tile


@dataclass
class Tiler:
    device: Device
    example_bytes: int  # of working memory for one sample, reference and target
    weight_bytes: int
    reuse: float  # of a weight, in one example
    budget: Budget
    _latest: tuple[object, Tiling] | None = None

    def tiling(self, counts: Counts) -> Tiling:
        latest, key = self._latest, (counts, self.budget.limit)
        if latest is None or latest[0] != key:
            latest = self._latest = key, self._cut(counts)
        return latest[1]

    def _cut(self, counts: Counts) -> Tiling:
        device = self.device
        fitting = max(1, self.budget.tiles // self.example_bytes)
        # Each tile reads all the weights. It should use each often, or outweigh them.
        repaying = min(2 * self.weight_bytes // self.example_bytes, _REUSE // max(self.reuse, 1))
        best = max(1, device.tile_bytes // self.example_bytes, int(repaying))
        enough = device.threads * (1 if self.weight_bytes < _SHARED_WEIGHTS else best)
        apart = min(fitting, counts.total) >= enough and self.weight_bytes < _ALWAYS_SHARED
        threads = device.threads if apart else 1
        size = max(1, min(best, fitting // threads))
        # Targets share their slopes, so they stay together as long as the outer cache holds them.
        together = max(size, min(16, 16 * device.tile_bytes // self.example_bytes))
        lone = counts.samples * counts.references < threads
        targets = even_slices(
            counts.targets, min(together, fitting // threads), threads if lone else 1
        )
        size //= targets[-1].stop - targets[-1].start
        few = counts.samples * len(targets) < 8 * threads
        references = even_slices(counts.references, size, threads if few else 1)
        size = size // counts.references if len(references) == 1 else 1
        return Tiling(even_slices(counts.samples, size, threads), references, targets, threads)
