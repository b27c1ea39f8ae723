"""Compares a method that was compiled for a GPU with the same on the CPU, on one pair of examples.

Local accuracy does not vouch for a GPU: a wrong layer is just another model, whose sums hold too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import unreported
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import DeviceError, OnnxCShapError
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.runtime.machine import Machine, open_machine
from onnxcshap.targets import Targets

_RESULTS = ("outputs", "contributions")
_CANDIDATES = 16  # samples and references, of which one pair is taken
_ALWAYS_ALLOWED, _ALLOWED_IN_TF32 = 1e-3, 1e-2  # of a result's norm
_ROUNDINGS, _TF32_NOISE = 64, 2.0**-9  # how far the inputs are shaken, relative to their values
_SHAKES, _TIMES_THE_NOISE = 3, 3
_PATH_POINT = 0.6  # the position and the weight of a path method's one point


def _pair(runner: Runner, samples: Points, background: Background) -> Points:
    """A sample, then a reference far from it: equal ones would give zeros on any device."""
    some = samples[:_CANDIDATES].on_host()
    sample = some[abs(some.slots).max(1).argmax(keepdims=True)]
    network = runner.entrance.source if runner.entrance else runner.network
    references = Points(background.rows(network, sample))[:_CANDIDATES]
    distances = abs(references.slots.astype(float) - sample.slots).sum(1)
    reference = references[distances.argmax(keepdims=True)]
    both = zip(sample.explained, reference.explained, strict=True)
    return Points([np.concatenate(rows) for rows in both], list(map(on_host, sample.fixed)))


@np.errstate(all="ignore")
def _results(runner: Runner, pair: Points) -> list[Array]:
    """Both examples' outputs, and the contributions to a random sum of all the outputs."""
    forward = runner.forward
    records = runner.device.empty(2 * forward.record_size, runner.dtype).reshape(2, -1)
    records[...] = _PATH_POINT  # which stays where the forward pass writes nothing
    outputs = runner.typed(forward.record(pair.rows, records))
    if not isinstance(runner, Engine):  # the method only runs the model
        return [outputs]
    weights = np.random.default_rng(0).standard_normal((1, outputs.shape[1]))
    reference = replace(runner.recorded(pair[1:], 1), kept=records[1:])
    batch = runner.batch(pair[:1], records[:1], reference, Targets(np.array([[-1]]), weights))
    # One run of the backward program, whatever the method makes of many.
    return [outputs, Engine.attribute(runner, batch, unreported).contributions]


def _shaken(pair: Points, noise: float) -> Iterator[Points]:
    """Each shake in both directions. Equal values stay equal, so that a pool's ties stay too."""
    rng = np.random.default_rng(0)
    for _ in range(_SHAKES):
        changes = []
        for rows in pair.explained:
            values, places = np.unique(rows, return_inverse=True)
            changes.append((values * rng.uniform(-noise, noise, len(values)))[places])
        for sign in (1, -1):
            moved = zip(pair.explained, changes, strict=True)
            yield Points([rows + sign * change for rows, change in moved], pair.fixed)


@np.errstate(all="ignore")
def _distances(found: Sequence[Array], expected: Sequence[Array], machine: Machine) -> Array:
    """For each result, relative to its norm. Where the CPU is not finite, nothing is asked."""
    numbers, distances = np.finfo(machine.dtype), []
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)]
        # A GPU flushes the tiniest numbers to zero.
        unit = abs(theirs).max(initial=float(numbers.tiny / numbers.eps))
        norm = max(float(np.linalg.norm(theirs / unit)), 1)
        distances.append(np.linalg.norm((ours - theirs) / unit) / norm)
    return np.nan_to_num(distances, nan=np.inf, posinf=np.inf)


def _noise(
    cpu: Runner, exact: Runner, pair: Points, expected: Sequence[Array], machine: Machine
) -> Array:
    """How far rounding alone moves the results. At a kink or a near tie, that can be far."""
    size = _TF32_NOISE if machine.uses_tf32 else _ROUNDINGS * float(np.finfo(machine.dtype).eps)
    others = [_results(cpu, each) for each in _shaken(cpu.entered(pair), size)]
    others.append(_results(exact, exact.entered(pair)))
    return np.asarray(np.max([_distances(each, expected, machine) for each in others], 0))


@contextmanager
def blaming_the_gpu(machine: Machine) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NVRTC, the driver and each library raise their own kinds
        name = machine.device.name
        if name == "cpu" or isinstance(error, OnnxCShapError | MemoryError):
            raise
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise DeviceError(f"a kernel fails to compile or to run on {name} ({reason})") from error


def check_against_cpu(
    runner: Runner, compiled: Callable[[Machine], Runner], samples: Points, background: Background
) -> None:
    """Raises a DeviceError if the runner fails on its GPU, or differs from the CPU.

    `compiled` gives the same method for another machine. `samples` are at the model's inputs.
    """
    machine, name = runner.job.machine, runner.device.name
    with runner.device.active(), blaming_the_gpu(machine):
        pair = _pair(runner, samples, background)
        found = _results(runner, runner.entered(pair))

    host = open_machine("cpu", machine.dtype, None, None)
    cpu = compiled(host)
    expected = _results(cpu, cpu.entered(pair))
    distances = _distances(found, expected, machine)
    allowed = np.full(len(found), _ALLOWED_IN_TF32 if machine.uses_tf32 else _ALWAYS_ALLOWED)
    if (distances > allowed).any():
        exact = compiled(replace(host, dtype=np.dtype(np.float64)))
        allowed += _TIMES_THE_NOISE * _noise(cpu, exact, pair, expected, machine)
    for result, distance, most in zip(_RESULTS, distances, allowed, strict=False):
        if distance > most:
            how = f"differ from the CPU's by {distance:.1%}, and rounding explains {most:.1%}"
            raise DeviceError(
                f"{name} computes this model wrongly: its {result} for one sample and reference "
                + (how if np.isfinite(distance) else "are not finite, and the CPU's are")
            )
