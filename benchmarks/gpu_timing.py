"""The stages of `benchmarks.gpu` that time: the race, and each launch beside the card's limits."""

import math
import statistics
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.contenders import PEERS, Array, Job
from benchmarks.gpu import Row
from benchmarks.jobs import Bench, Cell, configure_torch
from benchmarks.race import OURS, Race, enter_peers
from benchmarks.timing import Call, interleaved_times
from onnxcshap import Explainer
from onnxcshap.graph.index import PAD
from onnxcshap.runtime.cuda.device import Cuda, open_cuda
from onnxcshap.runtime.cuda.launching import Launcher
from onnxcshap.runtime.cuda.products import TimedLayer
from onnxcshap.runtime.device import Launch, Operand
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.memory import Counts

# For one sample and 100 references in strict float32: the most milliseconds, and the least lead.
GOALS = {"cnn": (1, 10), "resnet18": (12, 4)}
GOAL_REFERENCES = 100
PAIRS_PER_BATCH = {"cnn": 3200, "resnet18": 200}  # for the peers: enough to fill a GPU
REPEATS, SECONDS_A_TOOL = 9, 2
MATRIX_SIDE, COPIED_NUMBERS = 8192, 2**28
LAUNCHES_IN_A_GRAPH, LAUNCHES_SHOWN = 10, 6


STRICT, DEFAULTS, TF32 = "TF32 off", "own defaults", "TF32 on"


def set_precision(mode: str) -> None:
    """By default, PyTorch convolves in TF32, multiplies strictly, and tries no algorithms."""
    torch.backends.cuda.matmul.allow_tf32 = mode == TF32
    torch.backends.cudnn.allow_tf32 = mode != STRICT
    torch.backends.cudnn.benchmark = mode != DEFAULTS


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


def race_row(job: Job, explain: Callable[[], Array], mode: str) -> Row:
    """Each tool's calls follow a pause here, as they do in the race on the CPU."""
    race, steady = Race(job), back_to_back(explain)
    set_precision(mode)
    tools = {OURS: explain} | enter_peers(race, SECONDS_A_TOOL / 2)
    race.values = {name: tool() for name, tool in tools.items()}
    race.times = interleaved_times(tools, REPEATS, SECONDS_A_TOOL)
    set_precision(STRICT)  # PyTorch judges the sums
    peer = race.faster_peer()
    return {
        "back to back, ms": 1e3 * steady,
        "after a pause, ms": 1e3 * race.median(OURS),
        **{name: race.describe(name) for name in PEERS},
        "lead": peer and race.ratio(peer, OURS),
        "our sum's error": race.local_accuracy_error(OURS),
    }


def race(arguments: Namespace) -> Iterator[Row]:
    """The rows that the goals are for come first, in case the time runs out."""
    jobs = {name: gpu_job(arguments, name, max(arguments.samples)) for name in arguments.networks}
    explainer = cache(lambda network, tf32: ours(jobs[network], tf32))
    for count, mode in product(arguments.samples, (STRICT, DEFAULTS, TF32)):
        for network, job in jobs.items():
            explain = explainer(network, mode == TF32)
            part = replace(job, samples=job.samples[:count])
            row = race_row(part, partial(explain, part.samples), mode)
            (most, least), passed = GOALS[network], None
            if (count, mode, arguments.references) == (1, STRICT, GOAL_REFERENCES):
                passed = row["back to back, ms"] <= most and (row["lead"] or 0) >= least
            yield {"network": network, "samples": count, "mode": mode, **row, "passed": passed}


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
            set_precision(TF32 if tf32 else STRICT)
            flops[tf32] = 2 * MATRIX_SIDE**3 / device_seconds(cupy, lambda: matrix @ matrix)
        numbers = matrix.ravel().repeat(COPIED_NUMBERS // matrix.numel())
        return cls(2 * numbers.nbytes / device_seconds(cupy, numbers.clone), flops)


class Work(NamedTuple):
    name: str
    operations: int
    numbers: int  # to move
    is_layer: bool


def layer_work(launch: Launch, layer: TimedLayer, x: Operand, y: Operand, examples: int) -> Work:
    """Apart from padding."""
    stencil, matrix = layer.stencil, layer.groups * layer.fan_in * layer.fan_out
    read = np.setdiff1d(stencil.table(), [PAD]).size
    example = layer.groups * (read * layer.fan_in + stencil.outputs * layer.fan_out)
    sizes = f"{layer.groups} × {layer.fan_in}→{layer.fan_out}, {stencil.taps} taps"
    way = "cuBLAS" if callable(launch.function) else f"{launch.units} blocks"
    name = f"layer of {examples} × {stencil.outputs} rows, {sizes}, {way}"
    operations = 2 * examples * stencil.reads * matrix
    return Work(name, operations, examples * example + stencil.taps * matrix, True)


def fused_work(
    launch: Launch, cuda: Cuda, kernel: Kernel, dtype: Any, operands: Any, counts: Counts
) -> Work:
    """Roughly: overlapping windows count each time, and an instruction counts as two."""
    copies = sum(a.terms * counts.along(a.place.buffer.axes).total for a in kernel.accesses)
    name = f"fused, {launch.units * launch.unit_size} threads, {len(kernel.accesses)} accesses"
    return Work(name, 2 * launch.work, copies * kernel.size, False)


def time_launches(job: Job, tf32: bool, limits: Limits) -> tuple[float, list[Row]]:
    """The seconds of a call, and a row for each launch. Repeats may find their data in cache."""
    rows, works = list[Row](), dict[Any, Work]()

    def described(method: Callable[..., Launch], work: Callable[..., Work]) -> Any:
        def call(*arguments: Any) -> Launch:
            launch = method(*arguments)
            works[launch.function] = work(launch, *arguments)
            return launch

        return call

    def timed(launcher: Launcher, slots: Sequence[Any], shared: bool) -> None:
        for launch, turn in launcher.launches:
            repeated = Launcher(launcher.kernels, [(launch, turn)] * LAUNCHES_IN_A_GRAPH)
            seconds = device_seconds(launcher.kernels.cupy, partial(run, repeated, slots, False))
            work = works[launch.function]
            rows.append(
                {
                    "launch": work.name,
                    "µs": 1e6 * seconds / LAUNCHES_IN_A_GRAPH,
                    "arithmetic, µs": 1e6 * work.operations / limits.flops[tf32 and work.is_layer],
                    "memory, µs": 1e6 * 4 * work.numbers / limits.bytes_a_second,
                }
            )

    run = Launcher.__call__
    with (
        mock.patch.object(TimedLayer, "__call__", described(TimedLayer.__call__, layer_work)),
        mock.patch.object(Cuda, "shaped", described(Cuda.shaped, fused_work)),
    ):
        explain = partial(ours(job, tf32), job.samples)
        seconds = back_to_back(explain)
    with mock.patch.object(Launcher, "__call__", timed):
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
