"""The memory that a tool takes, measured in a fresh process. Ours runs without PyTorch."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import release_freed_memory, restart_peak, status_bytes


@dataclass(frozen=True)
class Footprint:
    peak: int
    after_set_up: int
    peak_growth: int  # from after set-up, so without the weights
    lasting_growth: int  # from after the first call to after the last


def set_up_ours(model: str, data: str, targets: list[int], **options: Any) -> Callable[[], object]:
    from onnxcshap import Explainer

    arrays = np.load(data)
    explainer = Explainer(model, arrays["references"], device="cpu", **options)
    return partial(explainer, arrays["samples"], targets=targets)


def set_up_captum(exports: str, threads: int, cell: dict[str, Any]) -> Callable[[], object]:
    from benchmarks.contenders import with_captum
    from benchmarks.jobs import Bench, Cell, configure_torch

    configure_torch(threads)
    return with_captum(Bench(Path(exports), "cpu", threads).job(Cell(**cell)))


def measure(set_up: Callable[[], Callable[[], object]], calls: int) -> Footprint:
    explain = set_up()
    set_up_peak, after_set_up = status_bytes("VmHWM"), restart_peak()

    def resident_after(count: int) -> int:
        for _ in range(count):
            explain()
        release_freed_memory()
        return status_bytes("VmRSS")

    first, last = resident_after(1), resident_after(calls - 1)
    peak = status_bytes("VmHWM")
    return Footprint(max(peak, set_up_peak), after_set_up, peak - after_set_up, last - first)


if __name__ == "__main__":
    task = json.load(sys.stdin)
    calls, set_up = task.pop("calls"), set_up_ours if "model" in task else set_up_captum
    print(*vars(measure(partial(set_up, **task), calls)).values())
