"""Prints each primitive as ONNX. A value has shape (batch, size), and a batch of 1 broadcasts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.exporting import loops
from onnxcshap.exporting.tables import gather
from onnxcshap.exporting.tracing import Traced, Tracer
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import Op
from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import joined
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node, Reduction, ancestors
from onnxcshap.graph.primitives import Scan, scan_of
from onnxcshap.graph.routines import Fourier, Routine, routine_of
from onnxcshap.runtime.forms.basic import as_elementwise, as_patches, as_scatter, is_depthwise

FLOAT = np.dtype(np.float32)

_PRODUCTS_IN_A_COPY = 50  # multiply-adds that take as long as moving one number
_SHORT_FOURIER = 256  # up to this length, a matrix product is faster than ONNX Runtime's DFT

_LOGIC = ("and", "or", "not")
_ONNX_NAMES = {"less_equal": "LessOrEqual", "rint": "Round"}  # the others are only capitalised


def _log1p(a: Traced) -> Traced:
    small = (a / (a + 2)).then("Atanh") * 2
    return a.xp.where(a.then("Abs") < 0.5, small, a.xp.log(a + 1))


def _fmod(a: Traced, b: Traced) -> Traced:
    return a.then("Mod", b, shape=np.broadcast_shapes(a.shape, b.shape), fmod=1)


# What ONNX has no operator for, in forms that keep their digits next to zero.
_SPELLED_OUT: dict[str, Callable[..., Traced]] = {
    "expm1": lambda a: (a * 0.5).then("Tanh") * (a.xp.exp(a) + 1),
    "log1p": _log1p,
    "trunc": lambda a: a.then("Sign") * a.then("Abs").then("Floor"),
    "fmod": _fmod,
}


def layer_form(x: Node, layer: Layer) -> Node:
    """The layer as gathers and a pointwise product, in the order that moves less data."""
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    stencil, (_, _, fan_in, fan_out) = layer.stencil, layer.weights.shape
    products = fan_in * fan_out / _PRODUCTS_IN_A_COPY
    scatters = stencil.inputs * (products + 3 * fan_out) < stencil.outputs * (products + fan_in)
    return (as_scatter if scatters and stencil.taps > 1 else as_patches)(x, layer)


def _elementwise(xp: Tracer, op: Op, args: Sequence[Traced]) -> Traced:
    """Truth values stay boolean until arithmetic needs them as numbers."""
    if op == "where":
        return xp.where(args[0], args[1].astype(FLOAT), args[2].astype(FLOAT))
    args = [arg.astype(np.bool_ if op in _LOGIC else FLOAT) for arg in args]
    if op in _SPELLED_OUT:
        return _SPELLED_OUT[op](*args)
    name = _ONNX_NAMES.get(op, op.capitalize())
    return xp.binary(name, *args) if len(args) == 2 else args[0].then(name)


def _pack(xp: Tracer, pieces: Sequence[Traced], places: Sequence[Index], size: int) -> Traced:
    batch = max(map(len, pieces))
    whole = [xp.broadcast_to(p, (batch, i.size)) for p, i in zip(pieces, places, strict=True)]
    return gather(xp.concatenate(whole, 1), joined(places).inverse(size))


def _reduce(source: Traced, reduction: Reduction) -> Traced:
    op, fill = ("ReduceSum", 0.0) if reduction.combine == "add" else ("ReduceMax", -np.inf)
    rows = gather(source, reduction.index, fill).reshape(len(source), reduction.rows, -1)
    return rows.then(op, [1], shape=rows.shape[::2], keepdims=0)


def _pointwise(x: Traced, layer: Layer) -> Traced:
    """A layer as `layer_form` leaves it: one tap, and no bias."""
    xp, weights = x.xp, layer.weights[:, 0].astype(FLOAT, copy=False)
    groups, fan_in, fan_out = weights.shape
    if groups == 1:
        matrix = Traced(xp, xp.builder.matrix(weights[0]), (fan_in, fan_out), FLOAT)
        return xp.matmul(x.reshape(-1, fan_in), matrix).reshape(len(x), -1)
    products = xp.matmul(x.reshape(-1, groups, fan_in).swapaxes(0, 1), xp.asarray(weights))
    return products.swapaxes(0, 1).reshape(len(x), -1)


def _fourier(x: Traced, routine: Fourier) -> Traced:
    xp, length = x.xp, routine.length
    if length <= _SHORT_FOURIER:
        matrix = xp.asarray(routine.run(np, np.eye(2 * length)), FLOAT)
        return xp.matmul(x.reshape(-1, 2 * length), matrix).reshape(x.shape)
    # In float32, ONNX Runtime's DFT loses digits as the length grows.
    signal = x.reshape(-1, length, 2).astype(np.float64)
    spectrum = signal.then("DFT", axis=1, inverse=int(routine.backwards))
    return (spectrum * length if routine.backwards else spectrum).astype(FLOAT).reshape(x.shape)


def _call(xp: Tracer, routine: Routine, args: Sequence[Traced], origin: str) -> Traced:
    if isinstance(routine, Fourier):
        return _fourier(args[0], routine)
    try:
        result: Traced = routine.run(xp, *args)
    except (AttributeError, TypeError) as error:  # it uses more of NumPy than a Tracer has
        name = type(routine).__name__
        raise UnsupportedError(f"{origin}: the routine {name} has no ONNX form: {error}") from error
    return result


def _scan(xp: Tracer, scan: Scan, args: Sequence[Traced]) -> list[Traced]:
    batch, count = max(map(len, args)), scan.carries
    carries = [xp.broadcast_to(arg, (batch, arg.shape[1])) for arg in args[:count]]
    sequences = [arg.reshape(len(arg), scan.length, -1).swapaxes(0, 1) for arg in args[count:]]
    sizes = [*scan.sizes[:count], *scan.row_sizes]

    def turn(*params: Traced) -> list[Traced]:
        given = dict(zip(scan.body.params, params, strict=False))
        values = zip(Printer(xp, given)(scan.body.outputs), sizes, strict=True)
        return [xp.broadcast_to(value, (batch, size)) for value, size in values]

    # ONNX counts the turns by the sequences, so there must be one.
    ends = loops.scan(xp, turn, carries, sequences or [xp.arange(scan.length)], scan.backwards)
    return ends[:count] + [rows.swapaxes(0, 1).reshape(batch, -1) for rows in ends[count:]]


def _is_stored(node: Node) -> bool:
    """Constants go into the file as numbers, but one that repeats, as a bias does, only once."""
    return not node.axes and not (node.op == "take" and 0 < node.args[0].size < node.size)


class Printer:
    """Prints nodes into the builder's present graph, starting from values that are known."""

    def __init__(self, xp: Tracer, given: Mapping[Node, Any]) -> None:
        self.xp, self.values = xp, dict(given)

    def __call__(self, outputs: Sequence[Node]) -> list[Traced]:
        """The outputs' values, as numbers."""
        self.print(outputs)
        return [self.values[node].astype(FLOAT) for node in outputs]

    def print(self, outputs: Sequence[Node]) -> None:
        for node in ancestors(outputs, lambda node: node in self.values or _is_stored(node)):
            if node not in self.values:
                self.values[node] = self._value(node)

    def _value(self, node: Node) -> Traced | list[Traced]:
        xp = self.xp
        if _is_stored(node):
            return xp.asarray(evaluate([node], {})[0], FLOAT)
        args = [self.values[arg] for arg in node.args]
        if node.op == "result":
            return args[0][node.position]  # type: ignore[no-any-return]
        if node.op == "max" and node.args[1].is_literal(0):
            return xp.asarray(args[0], FLOAT).then("Relu")
        if node.is_elementwise:
            return _elementwise(xp, node.op, args)
        args = [arg.astype(FLOAT) for arg in args]
        match node.op:
            case "take":
                return gather(args[0], node.index)
            case "pack":
                return _pack(xp, args, node.places, node.size)
            case "reduce":
                return _reduce(args[0], node.reduction)
            case "linear":
                return _pointwise(args[0], node.layer)
            case "call":
                return _call(xp, routine_of(node), args, node.origin)
            case "scan":
                return _scan(xp, scan_of(node), args)
        raise UnsupportedError(f"{node.origin}: the primitive {node.op!r} has no ONNX form")
