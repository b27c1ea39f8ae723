"""Finds a model's batch axis: the one that reaches the output, and that no node mixes.

The model is lowered for a small batch on each axis that could be it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend.complex_tensor import as_pairs, from_pairs
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.switches import guessed_value
from onnxcshap.frontend.tensor import Addressed, Tensor, flat_node, full
from onnxcshap.frontend.walker import label, lower, nodes_on_data
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import Node, variable
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.mixing import BOTH, FIRST, OTHERS, follow
from onnxcshap.structure.selections import find_selections

Axes = Mapping[str, int]  # by input name

_SMALL_INPUT = 2**9  # elements of one sample. A larger one is tried in a batch of 2, for speed.
_TRIAL_BATCH = 7  # a length that few other axes have
_TRIAL_LENGTHS = (8, 64, 512)  # of the other dynamic axes; the last is a frame of audio
_MOST_TRIALS = 4  # of ways to pair one input's axis with those of the others
_LARGEST_TRIAL = 2**15  # elements of the inputs, for trials that most models do not need
_ANSWERS_KEPT = 16
_ROUNDING = 1e-6
_LAYERS = ("linear", "call", "scan")  # which nobody runs along a batch by accident
_AVERAGES = ("ReduceMean", "ReduceSum")
_RECURRENT = ("RNN", "GRU", "LSTM", "Scan")
_ALONG_AN_AXIS = ("Reduce", "Unsqueeze", "CumSum", "DFT")


@dataclass(frozen=True)
class Batching:
    """Along which ONNX axis each input takes more samples. One that is not listed has none."""

    axes: Axes = field(default_factory=dict)
    size: int = 1  # that the model is fixed at; 1 if dynamic
    is_named: bool = False  # whether the file itself calls the axis a batch
    mixer: str = ""  # a node that mixes along it: so it is a faulty batch, or else no batch at all
    averager: str = ""  # a node that takes a mean over it, as batch norm does while training
    is_unlikely: bool = False  # whether an array that fits the whole shape is taken for one example
    is_untried: bool = False  # whether the model ran at none of the lengths that were tried, but 1


@dataclass(frozen=True)
class _Trial:
    axes: Axes
    is_clean: bool  # each sample has an equal share of the output, to itself and in order
    reaches_output: bool
    mixer: str
    is_layer: bool  # whether what spoils it is done on purpose, as by a layer


def _dims(port: Port) -> tuple[int | str, ...]:
    return port.dims or ()


def _named_axis(port: Port) -> int | None:
    return next((i for i, dim in enumerate(_dims(port)) if "batch" in str(dim).lower()), None)


def _dynamic_axes(port: Port) -> list[int]:
    return [axis for axis, dim in enumerate(_dims(port)) if isinstance(dim, str)]


def _pairings(model: Model, lead: Port, axis: int) -> list[Axes]:
    """The axes of all inputs that may go with this axis of one, the likeliest first."""
    dim = _dims(lead)[axis]

    def options(port: Port) -> Sequence[int | None]:
        dims = _dims(port)
        if port is lead or port.dims is None:
            return [axis if port is lead else 0]
        if isinstance(dim, int):
            return [*[i for i, own in enumerate(dims) if own == dim], None]
        if dim != "?" and dim in dims:
            return [dims.index(dim)]
        if (named := _named_axis(port)) is not None:
            return [named]
        free = [i for i in _dynamic_axes(port) if dims[i] == "?" or dims[i] not in _dims(lead)]
        return [*free, None]

    return [
        {port.name: i for port, i in zip(model.inputs, chosen, strict=True) if i is not None}
        for chosen in itertools.islice(itertools.product(*map(options, model.inputs)), _MOST_TRIALS)
    ]


def _shapes(model: Model, axes: Axes, size: int, length: int) -> dict[str, list[int]]:
    names = {_dims(p)[axes[p.name]] for p in model.inputs if p.name in axes} - {"?"}
    return {
        port.name: [
            size
            if axis == axes.get(port.name) or (isinstance(dim, str) and dim in names)
            else (length if isinstance(dim, str) else dim)
            for axis, dim in enumerate(_dims(port))
        ]
        for port in model.inputs
    }


@dataclass(frozen=True)
class _Lowered:
    output: Tensor
    inputs: Mapping[Node, tuple[list[int], int | None]]  # the shape and the batch axis of each

    def marks(self) -> dict[Node, Array]:
        marks = {}
        for node, (shape, axis) in self.inputs.items():
            if axis is not None:
                marks[node] = np.full(node.size, OTHERS, np.uint8)
                np.moveaxis(marks[node].reshape(shape), axis, 0)[0] = FIRST
        return marks

    def treats_alike(self, marks: Array) -> bool:
        """Whether equal samples get equal outputs. Positions in a table or a window do not."""
        rng, given = np.random.default_rng(0), {}
        for node, (shape, axis) in self.inputs.items():
            sample = rng.uniform(0.1, 1, [1 if i == axis else n for i, n in enumerate(shape)])
            given[node] = np.broadcast_to(sample, shape).reshape(1, -1)
        values = np.nan_to_num(evaluate(find_selections([flat_node(self.output)]), given)[0][0])
        first, others = (np.sort(values[marks == mark]) for mark in (FIRST, OTHERS))
        slack = _ROUNDING * abs(first).max()
        return np.allclose(others.reshape(len(first), -1), first[:, None], 0, slack)


def _lowered(model: Model, axes: Axes, size: int) -> _Lowered | None:
    """For a batch of this size. None if it does not run."""
    if any(port.dims is None for port in model.inputs):
        raise UnsupportedError("an input has no shape")
    tried: list[dict[str, list[int]]] = []
    for length in _TRIAL_LENGTHS:
        if (shapes := _shapes(model, axes, size, length)) in tried:
            break
        if len(tried) > 1 and sum(map(math.prod, shapes.values())) > _LARGEST_TRIAL:
            break
        tried.append(shapes)
        inputs, nodes = {}, {}
        try:
            for port in model.inputs:
                node = variable(port.name, math.prod(shape := shapes[port.name]))
                tensor: Tensor = Addressed.of(node, shape, port.dtype)
                if port.is_switch:
                    lead = model.inputs[0]
                    value = guessed_value(port.name, lead.dims, shapes[lead.name])
                    tensor = full(shape, value, port.dtype)
                inputs[port.name] = from_pairs(tensor) if port.is_complex else tensor
                nodes[node] = shape, axes.get(port.name)
            (output,) = lower(model, inputs, [model.outputs[0].name])
        except UnsupportedError:
            raise
        except ModelError:
            continue
        if output.size:
            return _Lowered(as_pairs(output), nodes)
    return None


def _trial(model: Model, axes: Axes, size: int) -> _Trial | None:
    if (lowered := _lowered(model, axes, size)) is None:
        return None
    output, node = lowered.output, flat_node(lowered.output)
    (marks,), mixer = follow([node], lowered.marks())
    counts = np.bincount(marks, minlength=BOTH + 1)
    is_shared_out = counts[FIRST] * (size - 1) == counts[OTHERS] and not counts[BOTH]
    is_in_order = marks[np.argmax(marks > 0)] != OTHERS
    is_clean, is_layer = bool(is_shared_out and is_in_order), bool(mixer and mixer.op in _LAYERS)
    is_named = any(_named_axis(port) is not None for port in model.inputs)
    is_small = sum(each.size for each in lowered.inputs) <= _LARGEST_TRIAL
    if is_clean and counts[FIRST] and is_small and not is_named and not lowered.treats_alike(marks):
        is_clean, is_layer = False, True
    reaches = is_clean
    if not is_clean and size in output.shape:  # which may be chance
        alone = _lowered(model, axes, 1)
        reaches = alone is not None and alone.output.shape != output.shape
    return _Trial(axes, is_clean, reaches, (mixer or node).origin, is_layer)


def _trials(model: Model, lead: Port, axis: int) -> Iterator[_Trial]:
    dims = _dims(lead)
    fixed = dim if isinstance(dim := dims[axis], int) and dim > 1 else 0
    each = math.prod(n for i, n in enumerate(dims) if i != axis and isinstance(n, int))
    sizes = [fixed or _TRIAL_BATCH, 2] if each <= _SMALL_INPUT else [2, fixed or 2]
    for axes in _pairings(model, lead, axis):
        found = (_trial(model, axes, size) for size in dict.fromkeys(sizes))
        yield from itertools.islice(filter(None, found), 1)


def _best_trial(model: Model, lead: Port, axis: int) -> _Trial | None:
    """The first that is clean, or else the first that runs."""
    first = None
    for trial in _trials(model, lead, axis):
        if trial.is_clean:
            return trial
        first = first or trial
    return first


def _listed_axes(node: gs.Node) -> list[int] | None:
    """The axes that a node works along. None if the file computes them."""
    if (listed := node.attrs.get("axes", node.attrs.get("axis"))) is None:
        place = 2 if node.op == "DFT" else 1
        if len(node.inputs) <= place or not node.inputs[place].name:
            return []
        listed = node.inputs[place]
        if not isinstance(listed, gs.Constant):
            listed = listed.inputs[0].attrs.get("value") if listed.inputs else None
        listed = listed.values if isinstance(listed, gs.Constant) else None
    return None if listed is None else [int(axis) for axis in np.ravel(listed)]


def _may_cross_first_axis(node: gs.Node, rank: int) -> bool:
    """`rank` is taken for its input's, where the file does not give that."""
    if node.op == "Transpose":
        return bool(node.attrs.get("perm", [1])[0])
    if not node.op.startswith(_ALONG_AN_AXIS):
        return node.op in _RECURRENT
    listed, shape = _listed_axes(node), node.inputs[0].shape
    return listed is None or not {0, -(len(shape) if shape else rank)}.isdisjoint(listed)


def _averager(model: Model, trial: _Trial) -> str:
    """A mean over a whole tensor is left out: it is of one sample, in a batch of one."""
    means = [n for n in nodes_on_data(model) if n.op in _AVERAGES and _listed_axes(n) != []]
    return trial.mixer if trial.mixer in map(label, means) else ""


def _as_declared(model: Model, lead: Port, axis: int) -> Axes:
    """Where the graph is not asked: the axes in front, and those that a name shows."""
    axes, dim = _pairings(model, lead, axis)[0], _dims(lead)[axis]
    name = dim if isinstance(dim, str) and dim != "?" else None
    return {
        port.name: own
        for port in model.inputs
        if (own := axes.get(port.name)) is not None
        and (own in (0, _named_axis(port)) or _dims(port)[own] == name)
    }


def _named(model: Model, lead: Port, axis: int) -> Batching:
    """The file is believed, unless the graph does with the axis what it would with a sequence."""
    pairings, rank = _pairings(model, lead, axis), len(_dims(lead))
    axes, trial = _as_declared(model, lead, axis), None
    if axis or pairings[1:] or any(_may_cross_first_axis(n, rank) for n in nodes_on_data(model)):
        with contextlib.suppress(UnsupportedError):
            trial = _best_trial(model, lead, axis)
    if trial is None or trial.is_clean:
        return Batching(trial.axes if trial else axes, is_named=True)
    averager = _averager(model, trial)
    is_doubtful = not (axis or averager) and (trial.is_layer or not trial.reaches_output)
    return Batching(axes, 1, True, trial.mixer if is_doubtful else "", averager)


def _dynamic(model: Model, lead: Port) -> Batching:
    """The axis in front is tried first, since users' arrays have their samples there."""
    declared = _as_declared(model, lead, 0)
    with contextlib.suppress(UnsupportedError):
        first = _best_trial(model, lead, 0)
        others = (_best_trial(model, lead, axis) for axis in _dynamic_axes(lead)[1:])
        for trial in itertools.chain([first], others):
            if trial and trial.is_clean:
                return Batching(trial.axes)
        if first is None:
            # Either a batch of 1 is baked in, or the axis is a length and the trials are too short.
            sizes_are_known = _shapes(model, declared, 1, 1) == _shapes(model, declared, 1, 2)
            if not _lowered(model, declared, 1) and (sizes_are_known or _lowered(model, {}, 1)):
                return Batching()
            return Batching(declared, is_untried=True)
        if first.reaches_output and not first.is_layer and len(_dims(lead)) > 1 + lead.is_complex:
            return Batching(first.axes, mixer=first.mixer, averager=_averager(model, first))
        return Batching()
    return Batching(declared)


def _fixed(model: Model, lead: Port) -> Batching:
    """Only an axis in front can be a batch of fixed size, and the output's must be as long."""
    size, output = int(_dims(lead)[0]), model.outputs[0].dims
    front = "?" if output is None else next(iter(output), 0)
    if len(_dims(lead)) <= 1 + lead.is_complex or (isinstance(front, int) and front != size):
        return Batching()
    axes, trial = _as_declared(model, lead, 0), None
    if size > 1 or any(
        node.op in _AVERAGES and _listed_axes(node) == [0] for node in nodes_on_data(model)
    ):
        with contextlib.suppress(UnsupportedError):
            trial = _best_trial(model, lead, 0)
    if size == 1:  # no other batch runs, but each sample less its own mean is zero
        return Batching(averager=_averager(model, trial) if trial and trial.reaches_output else "")
    if trial is None or trial.is_clean:
        return Batching(trial.axes if trial else axes, size)
    # ONNX's convolutions call an axis that they do not mix the batch.
    has_conv = any(node.op == "Conv" for node in nodes_on_data(model))
    is_likely = has_conv and trial.reaches_output and not trial.is_layer
    return Batching(axes, size, False, trial.mixer, _averager(model, trial), not is_likely)


def _find(model: Model) -> Batching:
    ports = [port for port in model.inputs if port.dims]
    for port in ports:
        if (axis := _named_axis(port)) is not None:
            return _named(model, port, axis)
    for port in ports:
        if isinstance(_dims(port)[0], str):
            return _dynamic(model, port)
    return _fixed(model, ports[0]) if ports else Batching()


def batching_of(model: Model) -> Batching:
    return model.batching.get(None, lambda: _find(model), _ANSWERS_KEPT)


def runs_at(model: Model, length: int) -> bool:
    """Whether the model runs with an untried axis at this length, which a batch of 1 would not.

    One that adds a table of positions runs only at the table's length, and at 1.
    """
    axes = batching_of(model).axes

    def runs() -> bool:
        with contextlib.suppress(UnsupportedError):
            return _lowered(model, axes, length) is not None
        return False

    shapes = _shapes(model, axes, length, _TRIAL_LENGTHS[0]).values()
    is_cheap = sum(map(math.prod, shapes)) <= _LARGEST_TRIAL
    return is_cheap and model.batching.get(length, runs, _ANSWERS_KEPT)
