"""One sample's output, as we compute it, against ONNX Runtime's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxcshap.errors import MismatchError
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.frontend.number_types import computes_in_float64
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal, Session, Tensors
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.example import feed
from onnxcshap.structure.network import Network
from onnxcshap.validation.cost import NUMPY, pass_seconds
from onnxcshap.validation.precision import (
    CONDITIONING,
    Limits,
    Precision,
    distance,
    precision_of,
)

_SHARE = 0.1  # of the run, that the check may take
# Seconds, measured on one core: to import ONNX Runtime and open a session, and then for each
# node and byte of the file.
_START, _NODE, _BYTE = 0.05, 1e-4, 4e-9
_SHAKES = 8  # since only some change a pool's winner


def expected_seconds(source: ModelSource, model: Model, network: Network) -> float:
    """Roughly what the check takes: our pass in NumPy, and ONNX Runtime's."""
    size = source.ByteSize() if isinstance(source, onnx.ModelProto) else os.path.getsize(source)
    ours = pass_seconds([network.output], NUMPY)
    return _START + len(model.graph.nodes) * _NODE + size * _BYTE + ours


def _flat_output(network: Network, tensors: Tensors, name: str) -> Array:
    """As `Network.output` has it, without the copies that fill a batch of fixed size."""
    layout, shape = network.output_layout, network.output_shape
    parts = layout.parts(tensors) if layout else [tensors[name]]
    if shape[:1] == (1,) and parts[0].shape[1:] == shape[1:]:
        parts = [part[:1] for part in parts]
    return np.concatenate([np.ravel(part) for part in parts]).astype(np.float64)


def _runtime_output(
    source: ModelSource, model: Model, network: Network, sample: Tensors, threads: int | None
) -> Array | None:
    names = list(network.output_layout.names if network.output_layout else [model.outputs[0].name])
    try:
        # Unoptimised, since its optimiser takes time, and crashes on some files.
        session = Session(source, model, names, model.is_cut, threads, is_optimised=False)
        tensors = session(feed(network.examples, [sample]))
    except (CannotRun, RuntimeRefusal):
        return None
    return _flat_output(network, tensors, names[0]) if len(tensors) == len(names) else None


def _our_outputs(network: Network, rows: Tensors, dtype: Any) -> Array:
    given = {node: rows[name].astype(dtype) for name, node in network.inputs.items()}
    return evaluate([network.output], given, dtype)[0]


def _rounding_noise(network: Network, sample: Tensors, ours: Array, precision: Precision) -> float:
    """How far the output moves in other arithmetic, or if the input is rounded other ways."""
    rng, shaken = np.random.default_rng(0), {}
    for name, row in sample.items():
        steps = rng.choice([-1, 1], (_SHAKES, row.size)) * (np.trunc(row) != row)  # not tokens
        shaken[name] = row * (1 + precision.unit * steps)
    others = [_our_outputs(network, sample, dtype) for dtype in (np.float32, np.float64)]
    others += list(_our_outputs(network, shaken, np.float64))
    return max(distance(other, ours) for other in others)


def check_first_output(
    source: ModelSource,
    model: Model,
    network: Network,
    samples: Points,
    seconds: float,
    threads: int | None = None,
    reported: Mapping[int, complex] | None = None,
) -> float | None:
    """Raises `MismatchError` unless the first sample's output is ONNX Runtime's.

    `network` and `samples` are what `Intake.points` gives. `reported` has what an explanation gave
    for some outputs, by flat index, so that the compiled kernels are compared too.

    Returns the relative distance. None means that ONNX Runtime is absent or refuses the model, or
    that the check would take over a tenth of `seconds`.
    """
    if expected_seconds(source, model, network) > _SHARE * seconds:
        return None
    sample = {n: on_host(rows[:1]) for n, rows in zip(network.inputs, samples.rows, strict=True)}
    if (wanted := _runtime_output(source, model, network, sample, threads)) is None:
        return None
    ours = _our_outputs(network, sample, np.float64 if computes_in_float64(model) else np.float32)
    found = ours.astype(np.float64).reshape(1 + network.is_complex, -1)
    for index, value in (reported or {}).items():
        found[:, index] = (value.real, value.imag)[: len(found)]
    gap, precision = distance(found, wanted), precision_of(model)
    limit = Limits.of(precision.output, None).worst_limit
    # An output that is a small difference of large numbers is mostly rounding, in any runtime.
    if gap <= limit or gap <= CONDITIONING * _rounding_noise(network, sample, ours, precision):
        return gap
    raise MismatchError(
        f"the first sample's output {model.outputs[0].name!r} differs from ONNX Runtime's by "
        f"{gap:.2g} of its size (limit {limit:g} in {precision.name}), so the explanation is not "
        "of what that runtime computes; `onnxcshap validate` names the first node that differs"
    )
