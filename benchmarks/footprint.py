"""The memory that a tool takes, measured in a fresh process. Ours runs without PyTorch."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.process import release_freed_memory, restart_peak, status_bytes


@dataclass(frozen=True)
class Footprint:
    peak: int
    after_set_up: int
    peak_growth: int  # from after set-up, so without the weights
    lasting_growth: int  # from after the first call to after the last


def set_up_ours(
    model: Path, samples: Any, references: Any, targets: list[int], options: dict[str, int]
) -> Callable[[], object]:
    from onnxcshap import Explainer

    explainer = Explainer(model, references, device="cpu", **options)
    return lambda: explainer(samples, targets=targets)


def set_up_captum(job: Any) -> Callable[[], object]:
    from benchmarks.contenders import with_captum
    from benchmarks.jobs import configure_torch

    configure_torch(job.threads)
    return with_captum(job)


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
    print(*vars(measure(*pickle.load(sys.stdin.buffer))).values())
