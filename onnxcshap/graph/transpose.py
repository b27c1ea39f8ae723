"""Transposition: from a linear map of differences to the backward graph of its multipliers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.index_sets import are_disjoint
from onnxcshap.graph.node import ZERO, Node, ancestors, dependents, originating_in, total, variable
from onnxcshap.graph.primitives import (
    Function,
    Scan,
    concatenate,
    linear,
    pack,
    reduce,
    results,
    scan_of,
    sized,
    take,
)
from onnxcshap.graph.routines import routine_of
from onnxcshap.plumbing.arrays import Array

VIEWS = ("take", "pack")
LINEAR_MAPS = (*VIEWS, "linear", "reduce")

# A cotangent, and the positions of the argument that it belongs to (None for all, in order).
_Share = tuple[Node, Index | None]
_Piece = tuple[Node, Index]

_MOST_PIECES = 16


def is_linear_in(node: Node, varying: Container[Node]) -> bool:
    """Whether an elementwise node is affine in its varying arguments taken together."""
    moves = [arg in varying for arg in node.args]
    if node.op == "mul":
        return not all(moves)
    if node.op == "div":
        return not moves[1]
    if node.op == "where":
        return not moves[0]
    return node.op in ("add", "sub", "neg")


def is_affine(node: Node, varying: Container[Node]) -> bool:
    """The same for any node: whether it only moves, scales, shifts or adds what varies."""
    if node.op == "call":
        return routine_of(node).is_linear_in([arg in varying for arg in node.args])
    if node.op == "reduce":
        return node.reduction.combine == "add"
    return node.op in LINEAR_MAPS or is_linear_in(node, varying)


def _scatter_add(source: Node, reads: Array, targets: Array, size: int, width: int) -> Node:
    """out[targets[i]] += source[reads[i]], as a gather, which needs no atomic writes.

    All count rows of this width.
    """
    order = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
    reads, targets = reads[order], targets[order]
    counts = np.bincount(targets, minlength=size)
    ranks = positions(targets.size) - (np.cumsum(counts) - counts)[targets]
    if counts.max() * size > 16 * (targets.size + size):
        # A few crowded positions would pad the whole table: add up their shares in groups first.
        firsts = ranks % 8 == 0
        groups = int(firsts.sum())
        partial = _scatter_add(source, reads, np.cumsum(firsts) - 1, groups, width)
        return _scatter_add(partial, positions(groups), targets[firsts], size, width)
    table = np.full((counts.max(), size), PAD, np.int32)
    table[ranks, targets] = reads
    return reduce("add", source, Index(table).widened(width), len(table))


def _by_table(pieces: Sequence[_Piece], size: int) -> Node:
    """The sum of pieces that overlap in any way."""
    source = concatenate([node for node, _ in pieces], [index.size for _, index in pieces])
    width = math.gcd(*[index.row_width(size) for _, index in pieces])
    targets = np.concatenate([index.rows(width).dense() for _, index in pieces])
    return _scatter_add(source, positions(targets.size), targets, size // width, width)


def _summed_over_repeats(node: Node, index: Index) -> _Piece:
    """What was broadcast along an axis gets the sum along it."""
    kept = index.without_repeats()[0]
    return reduce("add", node, index.repeats_first(), index.size // kept.size), kept


def _in_layers(pieces: Sequence[_Piece], size: int) -> list[list[_Piece]] | None:
    """Groups of pieces that do not overlap, if a few will do."""
    if are_disjoint([index for _, index in pieces], size):
        return [list(pieces)]
    if len(pieces) > _MOST_PIECES:
        return None
    layers: list[list[_Piece]] = []
    for piece in pieces:
        free = (each for each in layers if are_disjoint([i for _, i in (*each, piece)], size))
        if (layer := next(free, None)) is None:
            layers.append(layer := [])
        layer.append(piece)
    return layers


def _gathered(shares: Sequence[_Share], size: int) -> Node:
    whole = total(node for node, index in shares if index is None)
    placed: dict[Index, Node] = {}
    for node, index in shares:
        if index is not None and node is not ZERO and not index.is_empty:
            node, index = _summed_over_repeats(node, index)
            placed[index] = placed.get(index, ZERO) + node
    pieces = [(node, index) for index, node in placed.items() if index.injective]
    layers = _in_layers(pieces, size) if pieces else []
    tangled = [(node, i) for i, node in placed.items() if layers is None or not i.injective]
    whole += total(pack(layer, size) for layer in layers or ())
    return whole + _by_table(tangled, size) if tangled else whole


def _shares(node: Node, g: Node, linear_nodes: Container[Node]) -> Iterator[tuple[Node, _Share]]:
    """What the cotangent `g` of a node passes to each argument that carries differences."""
    args = node.args
    if node.is_elementwise and not is_linear_in(node, linear_nodes):
        raise TypeError(f"a rule gave a map that is not linear: {node.op} at {node.origin}")
    for i, arg in enumerate(args):
        if arg not in linear_nodes:
            continue
        match node.op:
            case "add" | "sub" | "neg":
                yield arg, (-g if (node.op, i) in (("sub", 1), ("neg", 0)) else g, None)
            case "mul":
                yield arg, (g * args[1 - i], None)
            case "div":
                yield arg, (g / args[1], None)
            case "where":
                yield arg, (where(args[0], g, 0) if i == 1 else where(args[0], 0, g), None)
            case "take":
                yield arg, (g, node.index)
            case "pack":
                yield arg, (take(g, node.places[i]), None)
            case "reduce":
                index = node.reduction.index
                yield arg, (take(g, Index.repeating(node.size, index.size)), index)
            case "linear":
                yield arg, (linear(g, node.layer.transposed), None)
            case "guide":
                passes = (g > 0) & (take(g, node.index) > 0) if node.attr else g > 0
                yield arg, (where(passes, g, 0), None)
            case "call":
                yield arg, (routine_of(node).transpose(sized(g, node.size), args, i), None)
            case _:
                raise TypeError(f"a rule gave a map that is not linear: {node.op}")


def _scan_shares(
    node: Node, cotangents: Sequence[Node], linear_nodes: Container[Node]
) -> Iterator[tuple[Node, _Share]]:
    """A linear scan's transpose is the scan of its body's transpose, run the other way."""
    scan = scan_of(node)
    params, carries = scan.body.params, scan.carries
    moving = [i for i, arg in enumerate(node.args) if i < carries or arg in linear_nodes]
    held = [i for i in range(len(params)) if i not in moving]
    used = [i for i, g in enumerate(cotangents) if i < carries or g is not ZERO]
    sizes = [param.size for param in params[:carries]] + list(scan.row_sizes)
    seeds = [variable("cotangent", sizes[i]) for i in used]
    outputs = transpose([scan.body.outputs[i] for i in used], seeds, [params[i] for i in moving])
    body = Function((*seeds, *[params[i] for i in held]), tuple(outputs))
    row_sizes = tuple(params[i].size for i in moving[carries:])
    reverse = Scan(body, carries, scan.length, row_sizes, not scan.backwards)
    values = reverse(*[cotangents[i] for i in used], *[node.args[i] for i in held])
    for i, value in zip(moving, values, strict=True):
        yield node.args[i], (value, None)


def transpose(
    outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    """The cotangents of `inputs`, in which the outputs must be linear."""
    nodes = ancestors(outputs)
    linear_nodes = dependents(nodes, inputs)
    shares: dict[Node, list[_Share]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        shares[output].append((cotangent, None))
    for node in reversed(nodes):
        if node not in linear_nodes or node.op in ("input", "result"):
            continue
        with originating_in(node.origin):
            if node.op == "scan":
                arriving = [_gathered(shares[value], value.size) for value in results(node)]
                leaving = _scan_shares(node, arriving, linear_nodes)
            else:
                leaving = _shares(node, _gathered(shares.pop(node, []), node.size), linear_nodes)
            for arg, share in leaving:
                shares[arg].append(share)
    return [_gathered(shares[node], node.size) for node in inputs]
