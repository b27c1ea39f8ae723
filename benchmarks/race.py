"""One job, timed for every tool that can run it."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.contenders import PEERS, Array, Explain, Job, forward_floor, with_onnxcshap
from benchmarks.process import memory_cap, release_freed_memory
from benchmarks.terminal import milliseconds
from benchmarks.timing import Call, interleaved_times, seconds

OURS, ONE_TARGET, FLOOR = "onnxcshap", "first target alone", "forward floor"
PEER_GIGABYTES, PEER_SECONDS = 7, 20


@dataclass
class Race:
    job: Job
    cold_start: float = 0.0
    times: dict[str, list[float]] = field(default_factory=dict)
    timed_samples: dict[str, int] = field(default_factory=dict)  # where fewer than the job's
    excuses: dict[str, str] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)

    def median(self, tool: str) -> float:
        total = len(self.job.samples)
        return statistics.median(self.times[tool]) * total / self.timed_samples.get(tool, total)

    def describe(self, tool: str) -> str:
        if tool not in self.times:
            return self.excuses.get(tool, "–")
        notes = [f"n={len(self.times[tool])}"]
        if tool in self.timed_samples:
            notes.append(f"scaled from {self.timed_samples[tool]}/{len(self.job.samples)}")
        return f"{milliseconds(self.median(tool))} ({', '.join(notes)})"

    def faster_peer(self) -> str | None:
        return min(PEERS.keys() & self.times, key=self.median, default=None)

    def ratio(self, tool: str, other: str) -> float:
        return self.median(tool) / self.median(other)

    def further_target(self) -> float:
        """The cost of each target after the first, as a fraction of a call with the first alone."""
        return (self.ratio(OURS, ONE_TARGET) - 1) / (self.job.targets - 1)

    def local_accuracy_error(self, tool: str) -> float:
        """The mean error of the values' sum, relative to the mean output. PyTorch is the judge."""
        job, values = self.job, self.values[tool]
        assert job.network is not None
        outputs, of_references = (
            job.network(job.tensor(data))[:, job.outputs].double().cpu().numpy()
            for data in (job.samples[: len(values)], job.references)
        )
        sums = values.reshape(len(values), -1, job.targets).sum(1, dtype=np.float64)
        return float(np.abs(sums - outputs + of_references.mean(0)).mean() / np.abs(outputs).mean())


class TooSlowError(Exception):
    pass


def excuse(error: Exception) -> str:
    if isinstance(error, TooSlowError):
        return f"over {PEER_SECONDS} s a call"
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "out of memory"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"


def affordable_samples(job: Job, set_up: Callable[[Job], Explain], budget: float) -> int:
    """Whole batches that fit the budget, and at least one. The trial also warms the peer up."""
    trial = replace(job, samples=job.samples[: job.samples_per_batch], targets=1)
    explain = set_up(trial)
    # A first call pays for fresh memory, so it alone does not rule a peer out.
    for _ in range(2):
        if (batch_seconds := seconds(explain) * job.targets) <= PEER_SECONDS:
            batches = int(min(budget / batch_seconds, len(job.samples)))
            return min(len(job.samples), max(1, batches) * len(trial.samples))
    raise TooSlowError


def enter_peers(race: Race, budget: float) -> dict[str, Explain]:
    job, entered = race.job, {}
    for name, set_up in PEERS.items():
        try:
            with memory_cap(PEER_GIGABYTES * 10**9) if job.device == "cpu" else nullcontext():
                count = affordable_samples(job, set_up, budget)
            entered[name] = set_up(replace(job, samples=job.samples[:count]))
        except Exception as error:
            race.excuses[name] = excuse(error)
        else:
            if count < len(job.samples):
                race.timed_samples[name] = count
    return entered


def run_race(job: Job, repeats: int, budget: float, with_peers: bool) -> Race:
    """`budget` is seconds for each tool. Only a peer may be timed on part of the samples."""
    release_freed_memory()
    race, start = Race(job), time.perf_counter()
    tools = {OURS: with_onnxcshap(job)}
    tools[OURS]()
    race.cold_start = time.perf_counter() - start
    calls: dict[str, Call] = {FLOOR: forward_floor(job)}
    if job.targets > 1:
        calls[ONE_TARGET] = with_onnxcshap(replace(job, targets=1))
        calls[ONE_TARGET]()
    if with_peers and job.network is not None:
        tools |= enter_peers(race, budget / 2)

    def keeping_values(name: str) -> Call:
        return lambda: race.values.update({name: tools[name]()})

    calls = {name: keeping_values(name) for name in tools} | calls
    race.times = interleaved_times(calls, repeats, budget)
    return race
