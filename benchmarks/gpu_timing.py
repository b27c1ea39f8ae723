"""The stages of `benchmarks.gpu` that time: the race, and each launch beside the card's limits."""

import math
import statistics
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.contenders import PEERS, Array, Job
from benchmarks.gpu import Row
from benchmarks.jobs import Bench, Cell, configure_torch
from benchmarks.race import OURS, Race, enter_peers
from benchmarks.timing import Call, interleaved_times
from onnxcshap import Explainer
from onnxcshap.plumbing.arrays import on_host
from onnxcshap.runtime.cuda.device import Cuda, open_cuda
from onnxcshap.runtime.cuda.launching import Launcher
from onnxcshap.runtime.cuda.layer_source import Arguments
from onnxcshap.runtime.cuda.layers import Tables
from onnxcshap.runtime.device import Launch, Stretch
from onnxcshap.runtime.planning.kernels import FIELDS, HEADER

# For one sample and 100 references in strict float32: the most milliseconds, and the least lead.
GOALS = {"cnn": (1, 10), "resnet18": (12, 4)}
GOAL_REFERENCES = 100
PAIRS_PER_BATCH = {"cnn": 3200, "resnet18": 200}  # for the peers: enough to fill a GPU
REPEATS, SECONDS_A_TOOL = 9, 2
MATRIX_SIDE, COPIED_NUMBERS = 8192, 2**28
LAUNCHES_IN_A_GRAPH, LAUNCHES_SHOWN = 10, 6


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def gpu_job(arguments: Namespace, network: str, samples: int) -> Job:
    configure_torch(torch.get_num_threads())
    bench = Bench(arguments.exports, "cuda", torch.get_num_threads())
    job = bench.job(Cell(network, arguments.references, samples))
    return replace(job, pairs_per_batch=PAIRS_PER_BATCH[network])


def ours(job: Job, tf32: bool) -> Callable[[Array], Array]:
    explainer = Explainer(job.model, job.references, device="cuda", tf32=tf32)
    return lambda samples: np.asarray(explainer(samples, job.outputs).values)


def back_to_back(call: Call) -> float:
    """The median seconds with no pause between calls, after two that bind and capture."""
    call()
    count = min(200, math.ceil(SECONDS_A_TOOL / timeit.timeit(call, number=1)))
    return statistics.median(timeit.repeat(call, number=1, repeat=count))


def race_row(job: Job, explain: Callable[[], Array], tf32: bool) -> Row:
    """Each tool's calls follow a pause here, as they do in the race on the CPU."""
    race, steady = Race(job), back_to_back(explain)
    allow_tf32(tf32)
    tools = {OURS: explain} | enter_peers(race, SECONDS_A_TOOL / 2)
    race.values = {name: tool() for name, tool in tools.items()}
    race.times = interleaved_times(tools, REPEATS, SECONDS_A_TOOL)
    allow_tf32(False)  # PyTorch judges the sums
    peer = race.faster_peer()
    return {
        "back to back, ms": 1e3 * steady,
        "after a pause, ms": 1e3 * race.median(OURS),
        **{name: race.describe(name) for name in PEERS},
        "lead": peer and race.ratio(peer, OURS),
        "our sum's error": race.local_accuracy_error(OURS),
    }


def race(arguments: Namespace) -> Iterator[Row]:
    for tf32, network in product((False, True), arguments.networks):
        job = gpu_job(arguments, network, max(arguments.samples))
        explain = ours(job, tf32)
        for count in arguments.samples:
            part = replace(job, samples=job.samples[:count])
            row = race_row(part, partial(explain, part.samples), tf32)
            (most, least), passed = GOALS[network], None
            if (count, tf32, arguments.references) == (1, False, GOAL_REFERENCES):
                passed = row["back to back, ms"] <= most and (row["lead"] or 0) >= least
            yield {"network": network, "samples": count, "tf32": tf32, **row, "passed": passed}


def device_seconds(cupy: Any, call: Call) -> float:
    """The least of three calls by the GPU's clock, after two that bind and capture."""

    def once() -> float:
        stream = cupy.cuda.get_current_stream()
        start = stream.record()
        call()
        end = stream.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

    return min([once() for _ in range(5)][2:])


@dataclass(frozen=True)
class Limits:
    """Measured with a large copy and a large product."""

    bytes_a_second: float
    flops: dict[bool, float]  # by whether TF32 is allowed

    @classmethod
    def measured(cls, cupy: Any) -> "Limits":
        matrix, flops = torch.randn(MATRIX_SIDE, MATRIX_SIDE).to("cuda"), {}
        for tf32 in (True, False):
            allow_tf32(tf32)
            flops[tf32] = 2 * MATRIX_SIDE**3 / device_seconds(cupy, lambda: matrix @ matrix)
        numbers = matrix.ravel().repeat(COPIED_NUMBERS // matrix.numel())
        return cls(2 * numbers.nbytes / device_seconds(cupy, numbers.clone), flops)


def layer_work(launch: Launch) -> tuple[str, int, int]:
    """A name, the operations apart from padding, and the numbers to move."""
    tables = Tables(*launch.tables)
    given, groups = Arguments(*on_host(launch.arguments).tolist()), len(tables.weights)
    reads, matrix = on_host(tables.reads), groups * given.fan_in * given.fan_out
    reads = reads[reads >= 0]
    example = groups * (np.unique(reads).size * given.fan_in + given.outputs * given.fan_out)
    sizes = f"{groups} × {given.fan_in}→{given.fan_out}, {given.taps} taps"
    name = f"layer of {given.examples} × {given.outputs} rows, {sizes}"
    operations = 2 * given.examples * reads.size * matrix
    return name, operations, given.examples * example + given.taps * matrix


def fused_work(launch: Launch) -> tuple[str, int, int]:
    """The same, roughly: overlapping windows count each time, and an instruction counts as two."""
    words = on_host(launch.arguments).tolist()
    header = dict(zip(HEADER, words, strict=False))
    rows_in_all = header["planes"] * header["rows"]
    counts = {"by_sample": launch.units // (rows_in_all * header["references"])}
    counts |= {"by_reference": header["references"], "by_target": header["targets"]}
    rows = np.reshape(words[len(HEADER) :], (-1, len(FIELDS))).tolist()
    accesses = [dict(zip(FIELDS, row, strict=True)) for row in rows]
    copies = sum(a["terms"] * math.prod(n for by, n in counts.items() if a[by]) for a in accesses)
    name = f"fused, {launch.units * launch.unit_size} threads, {len(accesses)} accesses"
    return name, 2 * launch.work, copies * rows_in_all * header["length"]


def time_launches(job: Job, tf32: bool, limits: Limits) -> tuple[float, list[Row]]:
    """The seconds of a call, and a row for each launch. Repeats may find their data in cache."""
    rows: list[Row] = []
    recording = False

    def timed(cuda: Cuda, launch: Launch, turn: int, slots: Sequence[Any]) -> Row:
        repeated = Launcher(cuda.xp, [(launch, turn)] * LAUNCHES_IN_A_GRAPH)
        seconds = device_seconds(cuda.xp, lambda: repeated(slots, False)) / LAUNCHES_IN_A_GRAPH
        name, operations, numbers = (layer_work if launch.tables else fused_work)(launch)
        return {
            "launch": name,
            "µs": 1e6 * seconds,
            "arithmetic, µs": 1e6 * operations / limits.flops[tf32 and bool(launch.tables)],
            "memory, µs": 1e6 * 4 * numbers / limits.bytes_a_second,
        }

    def stretch(cuda: Cuda, launches: Sequence[tuple[Launch, int]]) -> Stretch:
        whole = Launcher(cuda.xp, launches)

        def run(slots: Sequence[Any], shared: bool) -> None:
            if recording:
                rows.extend(timed(cuda, *launch, slots) for launch in launches)
            else:
                whole(slots, shared)

        return run

    with mock.patch.object(Cuda, "stretch", stretch):
        explain = partial(ours(job, tf32), job.samples)
        seconds, recording = back_to_back(explain), True
        explain()
    return seconds, rows


def launches(arguments: Namespace) -> Iterator[Row]:
    limits = Limits.measured(open_cuda(0).xp)
    yield {
        "copy, TB/s": limits.bytes_a_second / 1e12,
        "float32, TFLOP/s": limits.flops[False] / 1e12,
        "TF32, TFLOP/s": limits.flops[True] / 1e12,
    }
    for tf32, network in product((False, True), arguments.networks):
        seconds, rows = time_launches(gpu_job(arguments, network, 1), tf32, limits)
        case, times = {"network": network, "tf32": tf32}, ("µs", "arithmetic, µs", "memory, µs")
        totals = {key: sum(row[key] for row in rows) for key in times}
        floor = sum(max(row[key] for key in times[1:]) for row in rows)
        call = {"call, µs": 1e6 * seconds, "call / limit": 1e6 * seconds / floor}
        yield case | {"launches": len(rows)} | totals | call
        shown = [] if tf32 else sorted(rows, key=lambda row: row["µs"])[-LAUNCHES_SHOWN:]
        yield from (case | row | {"detail": row not in shown} for row in rows)
