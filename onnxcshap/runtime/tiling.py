"""Cuts the samples, references and targets into tiles that suit the device and the memory limit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxcshap.plumbing.spans import even_slices
from onnxcshap.runtime.budget import Budget
from onnxcshap.runtime.device import Device
from onnxcshap.runtime.planning.memory import Counts

_REUSE = 512
# Bytes of weights from which threads share a tile, and so one pass over them, unless each would
# use a weight often enough by itself: so many times for each lane of its vectors. Sharing is slow
# where cores have no cache in common.
_SHARED_WEIGHTS, _OFTEN_ENOUGH = 2**23, 5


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
        alone, threads = 1, device.threads
        if self.weight_bytes >= _SHARED_WEIGHTS:
            uses = _OFTEN_ENOUGH * device.lanes(np.dtype(np.float32))
            alone = min(best, math.ceil(uses / max(self.reuse, 1)))
        if min(fitting, counts.total) < threads * alone:
            threads = 1
        elif alone > 1:  # such tiles are large, so the threads divide one tile's memory
            best = max(alone, best // threads)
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
