"""Times the ways to compute something once, and keeps the winner so that results repeat."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from onnxcshap.plumbing.files import atomic_write
from onnxcshap.runtime.cpu.compiler import cache_folder
from onnxcshap.runtime.cuda.compiling import Kernels
from onnxcshap.runtime.cuda.launching import Launcher
from onnxcshap.runtime.device import Launch, Turn

_IN_A_GRAPH, _REPLAYS = 8, 5
_CLEAR_GAIN = 0.95  # of a later way over the first, which is the plainest

_lock = threading.RLock()  # two timings at once would spoil each other
_chosen: dict[tuple[Path | None, str], str] = {}  # also where nothing can be written


class Trial(NamedTuple):
    launches: Sequence[tuple[Launch, int | Turn]]
    slots: Sequence[Any]
    owner: object = None  # of the constants that the launches point to


def seconds(kernels: Kernels, trial: Trial) -> float:
    """By the GPU's clock, in a graph, so that Python's time to launch does not count."""
    (launches, slots, _), cuda = trial, kernels.cupy.cuda
    launcher, stream = Launcher(kernels, [*launches] * _IN_A_GRAPH), cuda.get_current_stream()
    events = []
    for _ in range(2 + _REPLAYS):  # the first loads the code, and the second captures
        launcher(slots, False)
        events.append(stream.record())
    events[-1].synchronize()
    milliseconds = map(cuda.get_elapsed_time, events[1:-1], events[2:])
    return float(min(milliseconds)) / 1e3 / _IN_A_GRAPH


@cache
def _release() -> str:
    """The back end's own source, which decides a speed as the libraries' versions do."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def choices_folder() -> Path | None:
    folder = cache_folder()
    return folder and folder / "forms"


def _stored(path: Path | None, names: Sequence[str]) -> str | None:
    """A file that is missing or damaged only costs a timing."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if path and (name := json.loads(path.read_bytes())["chosen"]) in names:
            return str(name)
    return None


class Choices:
    """`card` names the GPU, and the versions of all that decides a speed."""

    def __init__(self, kernels: Kernels, card: str) -> None:
        self.kernels, self.card = kernels, card

    def _timed(self, ways: Mapping[str, Callable[[], Trial]]) -> dict[str, float]:
        times = {}
        for name, way in ways.items():
            try:
                times[name] = seconds(self.kernels, way())
            except MemoryError:  # it would not fit in a call either
                times[name] = math.inf
        return times

    def fastest(self, work: str, ways: Mapping[str, Callable[[], Trial]]) -> str:
        """`work` describes all that decides which of the ways wins."""
        names, folder = list(ways), choices_folder()
        if len(names) == 1:
            return names[0]
        key = hashlib.sha256(repr((_release(), self.card, work, names)).encode()).hexdigest()
        path = folder and folder / f"{key}.json"
        with _lock:
            if name := _chosen.get((folder, key)) or _stored(path, names):
                return _chosen.setdefault((folder, key), name)
            times = self._timed(ways)
            best = min(names, key=lambda n: times[n] * (_CLEAR_GAIN if n == names[0] else 1))
            # Another process may have chosen meanwhile, and all must agree.
            if not (name := _stored(path, names)) and path:
                record = {"card": self.card, "work": work, "seconds": times, "chosen": best}
                with contextlib.suppress(OSError):
                    path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
                    path.parent.mkdir(exist_ok=True)
                    with atomic_write(path) as file:
                        file.write(json.dumps(record).encode())
            return _chosen.setdefault((folder, key), name or best)
