"""Shapley values of a model's input from ONNX Runtime alone, and the file that holds them."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
Worth = Callable[[Array], float]

MOST_ENUMERATED = 12
PAIRS_A_ROUND, MOST_ROUNDS = 50, 20
NOISE_WANTED = 0.03


@dataclass(frozen=True)
class Case:
    """One sample of a model whose inputs have a batch axis of 1, which these arrays lack.

    Attributes:
        references: several on axis 0. None is one of zeros.
        groups: the player of each feature, broadcast to their shape. None is a player a feature.
        fixed: the other inputs, as the model takes them.
        is_complex, complex_output: whether the input, and the output, end in an axis of parts.
        state: of a stream, whose sample has frames along axis 0: the output for each state input.
        energy: the first frame and the bins of an enhancer's output, if its energy is the target.
    """

    model: Path
    sample: Array
    references: Array | None = None
    groups: Array | None = None
    explained: str = "x"
    fixed: dict[str, Array] = field(default_factory=dict)
    is_complex: bool = False
    complex_output: bool = False
    state: dict[str, str] = field(default_factory=dict)
    energy: tuple[int, range] | None = None

    @property
    def features(self) -> Array:
        """The player of each feature."""
        shape = self.sample.shape[:-1] if self.is_complex else self.sample.shape
        groups = np.arange(math.prod(shape)).reshape(shape) if self.groups is None else self.groups
        return np.broadcast_to(groups, shape).astype(np.int32)

    @property
    def players(self) -> Array:
        """The player of each number in the input."""
        return np.stack([self.features] * 2, -1) if self.is_complex else self.features


def enumerated(worth: Worth, count: int) -> Array:
    codes = np.arange(2**count)
    members = (codes[:, None] >> np.arange(count) & 1).astype(bool)
    worths = np.array([worth(coalition) for coalition in members])
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    values = np.zeros(count)
    for player in range(count):
        without = codes[~members[:, player]]
        gains = worths[without | 1 << player] - worths[without]
        values[player] = weights[members[without].sum(1)] @ gains
    return values


def sampled(worth: Worth, count: int) -> tuple[Array, Array]:
    """The values and their standard errors, from random orders, each paired with its reverse."""

    def gains(ranks: Array) -> Array:
        return np.diff([worth(ranks < size) for size in range(count + 1)])[ranks]

    random, pairs = np.random.default_rng(0), []
    for _ in range(MOST_ROUNDS):
        for _ in range(PAIRS_A_ROUND):
            ranks = random.permutation(count)
            pairs.append((gains(ranks) + gains(count - 1 - ranks)) / 2)
        values, errors = np.mean(pairs, 0), np.std(pairs, 0, ddof=1) / math.sqrt(len(pairs))
        if np.linalg.norm(errors) < NOISE_WANTED * np.linalg.norm(values):
            break
    return values, errors


def outputs_of(case: Case) -> Callable[[Array], Array]:
    """The real parts of the first output, flat, as a function of the explained input."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    wanted = [session.get_outputs()[0].name, *case.state.values()]
    shapes = {port.name: port.shape for port in session.get_inputs()}

    def outputs(point: Array) -> Array:
        state, rows = {name: np.zeros(shapes[name], np.float32) for name in case.state}, []
        for frame in point if case.state else [point]:
            row, *new = session.run(wanted, {case.explained: frame[None], **case.fixed, **state})
            state, rows = dict(zip(case.state, new, strict=True)), [*rows, row[0] if state else row]
        found = np.array(rows, np.float64)
        if case.energy:
            return 10 * np.log10([np.square(found[case.energy[0] :, case.energy[1]]).sum() + 1e-10])
        return found.ravel()[:: 2 if case.complex_output else 1]

    return outputs


def solved(case: Case) -> dict[str, Any]:
    """The largest output, its change from the references' mean, the values and their errors."""
    outputs, players = outputs_of(case), case.players
    found = outputs(case.sample)
    last = found.size - found.size // len(case.sample) if case.state and not case.energy else 0
    target = last + int(found[last:].argmax())  # of a stream, in its last frame
    references = np.zeros_like(case.sample)[None] if case.references is None else case.references
    # A player that equals every reference is worth nothing, and would double the coalitions.
    active = np.unique(players[(references != case.sample).any(0)])

    def worth(coalition: Array) -> float:
        present = np.zeros(players.max() + 1, bool)
        present[active] = coalition
        points = np.where(present[players], case.sample, references)
        return float(sum(outputs(point)[target] for point in points) / len(points))

    count = len(active)
    values, errors = np.zeros((2, players.max() + 1))
    if count <= MOST_ENUMERATED:
        values[active] = enumerated(worth, count)
    else:
        values[active], errors[active] = sampled(worth, count)
    if not np.isfinite(values).all():
        raise ValueError(f"{case.model} is not finite for some coalition")
    change = worth(np.ones(count, bool)) - worth(np.zeros(count, bool))
    return {"target": target, "shapley": values, "errors": errors, "change": change}


def write(case: Case, path: Path) -> dict[str, Any]:
    """Solves the case, and saves it with its model's path relative to the file."""
    arrays = solved(case) | {
        "model": os.path.relpath(case.model.resolve(), path.parent.resolve()),
        "fixed": np.array(list(case.fixed), str),
        "explained": case.explained,
        "players": case.players,
        f"x/{case.explained}": case.sample[None] if case.state else case.sample[None, None],
        **{f"x/{name}": value[None] for name, value in case.fixed.items()},
    }
    if case.references is not None:
        arrays[f"r/{case.explained}"] = case.references if case.state else case.references[:, None]
    if case.state:
        arrays["stream"] = True
    if case.energy:
        first, bins = case.energy
        arrays["target"] = f"energy:frame={first}-{len(case.sample) - 1},bin={bins[0]}-{bins[-1]}"
    if case.groups is not None:
        arrays["groups"] = case.features
    np.savez_compressed(path, **arrays)
    return arrays
