"""Timing calls in turn."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]

# One tool's idle threads keep spinning for a while, and would slow the next.
PAUSE_SECONDS = 0.1
FEWEST_REPEATS = 3


def seconds(call: Call) -> float:
    """Every call ends with its result in host memory, which waits for the GPU."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved_times(
    calls: Mapping[str, Call], repeats: int, budget: float = math.inf
) -> dict[str, list[float]]:
    """Taking turns spreads any drift in the machine's speed over all the tools.

    A tool drops out after `budget` seconds, and may overrun to reach the fewest repeats.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(repeats):
        allowed = budget * (FEWEST_REPEATS if done < FEWEST_REPEATS else 1)
        for name, call in calls.items():
            if sum(times[name]) + done * PAUSE_SECONDS < allowed:
                times[name].append(seconds(call))
    return times


def interleaved_medians(calls: Mapping[str, Call], repeats: int) -> dict[str, float]:
    """The first round warms up, and does not count."""
    times = interleaved_times(calls, 1 + repeats)
    return {name: statistics.median(times[name][1:]) for name in calls}
