"""Gathers a step graph's nodes into blocks: the layers that the network's author wrote.

A complex layer is several real nodes that do the same thing to values from the same blocks: four
convolutions, two ReLUs, four products. Views, biases and sums within a block belong to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxcshap.graph.node import Node, ancestors, dependents
from onnxcshap.graph.primitives import StepKind, is_step, step_of
from onnxcshap.graph.routines import CumulativeSum
from onnxcshap.inspection.activations import complex_activation, real_activation
from onnxcshap.inspection.origins import Origins
from onnxcshap.structure.selections import Selection

# Operators that lower to many nodes, and show as one layer.
WHOLE_OPERATORS = {
    **{name: name for name in ("LSTM", "GRU", "RNN", "DFT", "STFT")},
    "Attention": "attention",
    "AveragePool": "average pool",
    "GlobalAveragePool": "global average pool",
    "Det": "determinant",
    "GroupNormalization": "group norm",
    "InstanceNormalization": "instance norm",
    "LayerNormalization": "layer norm",
    "LpNormalization": "normalisation",
    "LRN": "local response norm",
    "RMSNormalization": "RMS norm",
    "LogSoftmax": "log-softmax",
    "Softmax": "softmax",
    "GridSample": "grid sample",
    "RoiAlign": "RoI align",
    "Normalizer": "normalisation",
    "SVMRegressor": "support vector regression",
    "Resize": "resize",
    "Upsample": "resize",
}
_VIEWS = ("take", "pack", "result")
_SCALINGS = ("product", "two-player", "quotient", "gain", "masked-softmax")
_GAMES = ("selection", *_SCALINGS)
_IN_A_NORMALISATION = ("add", "sum", "scale", "activation", "pair", "Det", *_GAMES)


@dataclass(eq=False)
class Block:
    """`kind` is "input", a key of WHOLE_OPERATORS, "normalisation", or what `_kind` gives."""

    kind: str
    place: int = -1  # in running order
    sources: frozenset[Block] = frozenset()
    nodes: list[Node] = field(default_factory=list)

    def upstream(self) -> set[Block]:
        found, pending = set(), list(self.sources)
        while pending:
            if (block := pending.pop()) not in found:
                found.add(block)
                pending += block.sources
        return found


def _kind(node: Node, feeds: Sequence[frozenset[Block]]) -> str | None:
    """What a node does, given the blocks behind each argument; None if it only passes them on."""
    if node.op == "step":
        if is_step(node, StepKind.ACTIVATION, StepKind.RELU, StepKind.PHASOR):
            return "pair" if step_of(node).detail == 2 else "activation"
        if is_step(node, StepKind.SOLVE):
            return "product"
        return str(step_of(node).rule) if step_of(node).rule in _GAMES else "step"
    if node.op in ("linear", "reduce", "call", "scan"):
        return {"linear": "layer", "reduce": "sum"}.get(node.op, node.op)
    still = [arg for arg, blocks in zip(node.args, feeds, strict=True) if not blocks]
    if node.op in ("mul", "div", "where") and any(arg.axes for arg in still):
        return "mask"
    if node.op in ("mul", "div") and any(arg.size for arg in still):
        return "scale"
    return "add" if node.op in ("add", "sub") and len(set(filter(None, feeds))) > 1 else None


def _likeness(node: Node, kind: str) -> Hashable:
    """What the real nodes of one complex layer have in common, apart from their kind."""
    if kind == "layer":
        return node.layer.weights.shape, node.layer.stencil
    if kind in ("activation", "pair"):
        return (real_activation if kind == "activation" else complex_activation)(node)
    if kind == "selection":
        pool = step_of(node).detail_as(Selection)
        return pool.players, pool.windows, len(node.args)
    if kind == "product":
        return str(step_of(node).body.outputs[0].op)
    if kind == "gain":  # those of a whitening matrix are not one layer with those that it scales
        return node.args[0].size
    if kind == "step":
        return str(step_of(node).rule)
    return type(node.attr).__name__ if kind == "call" else None


def _goes_on(block: Block, node: Node, kind: str) -> bool:
    """Whether a node that reads only this block is more of the same work."""
    if kind == "sum":  # in two rounds, or the overlap of a transposed convolution
        return any(node.origin == member.origin for member in block.nodes)
    return kind == "scale" and block.kind in ("scale", "sum")


def _gathered(nodes: Sequence[Node], members: Mapping[str, Sequence[Node]]) -> list[Node]:
    """A running order in which an operator's nodes wait until all that it reads is there."""
    turn: dict[Node, int] = {}
    for node in nodes:
        own = members.get(node.origin, ())
        earliest = own[-1].serial if node in own else node.serial
        turn[node] = max([earliest, *[turn.get(arg, 0) for arg in node.args]])
    return sorted(nodes, key=turn.__getitem__)


def find_blocks(output: Node, inputs: Mapping[Node, Block], origins: Origins) -> list[Block]:
    """The blocks between the inputs and the output, in running order."""
    varying = dependents(ancestors([output]), inputs) - set(inputs)
    nodes = sorted(varying, key=lambda node: node.serial)
    members: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if origins.operator(node.origin) in WHOLE_OPERATORS and node.op not in _VIEWS:
            members[node.origin].append(node)
    feeds = {node: frozenset([block]) for node, block in inputs.items()}
    blocks: dict[Hashable, Block] = {}
    by_origin: dict[tuple[str, str], Block] = {}
    for node in _gathered(nodes, members):
        given = [feeds.get(arg, frozenset()) for arg in node.args]
        feeds[node] = sources = frozenset().union(*given)
        if is_member := node in members.get(node.origin, ()):
            kind: str | None = origins.operator(node.origin)
        else:
            kind = _kind(node, given)
        if kind is None or (len(sources) == 1 and _goes_on(next(iter(sources)), node, kind)):
            continue
        # An operator on a concatenation is a node for each piece.
        block = by_origin.get((node.origin, kind)) if is_member or kind == "add" else None
        if block is None:
            if is_member:
                reads = [arg for member in members[node.origin] for arg in member.args]
                sources = frozenset().union(*[feeds.get(arg, ()) for arg in reads])
            likeness = origins.window(node.origin) if is_member else _likeness(node, kind)
            block = blocks.setdefault((kind, likeness, sources), Block(kind, len(blocks)))
        by_origin[node.origin, kind] = block
        block.nodes.append(node)
        block.sources |= sources - {block}
        feeds[node] = frozenset([block])
    return _with_normalisations(list(blocks.values()))


def _spreads(block: Block) -> bool:
    """Whether some value is repeated to meet a larger one, as a statistic is."""
    args = (arg for node in block.nodes for arg in node.args)
    return any(arg.op == "take" and not arg.index.injective for arg in args)


def _may_normalise(block: Block) -> bool:
    is_running_sum = any(isinstance(node.attr, CumulativeSum) for node in block.nodes)
    return block.kind in _IN_A_NORMALISATION or is_running_sum


def _normalisation_up_to(last: Block) -> list[Block]:
    """The blocks that scale one block's value by its own statistics, written out by hand."""
    inside: list[Block] = []
    frontier, found = {last}, []
    while _may_normalise(block := max(frontier, key=lambda b: b.place)):
        inside.append(block)
        if not (frontier := (frontier | block.sources) - set(inside)):
            return []
        if len(frontier) == 1:
            found = list(inside)
            (source,) = frontier
            # Taking the mean off is part of a norm, and exp is part of a softmax.
            is_exp = last.kind == "masked-softmax" and source.kind == "activation"
            if not (is_exp or source.kind == "add" and _spreads(source)):
                break
    scales = any(block.kind in _SCALINGS and _spreads(block) for block in found)
    return found if scales and any(b.kind in ("sum", "quotient", "gain") for b in found) else []


def _with_normalisations(blocks: Collection[Block]) -> list[Block]:
    absorbed: dict[Block, Block] = {}
    for last in reversed(list(blocks)):
        if last not in absorbed and len(last.sources) > 1 and (found := _normalisation_up_to(last)):
            last.sources = frozenset().union(*[block.sources for block in found]) - set(found)
            nodes = [node for block in found for node in block.nodes]
            last.kind, last.nodes = "normalisation", sorted(nodes, key=lambda node: node.serial)
            absorbed |= dict.fromkeys(found[1:], last)
    for block in blocks:
        block.sources = frozenset(absorbed.get(source, source) for source in block.sources)
        if block.kind == "scale" and [s.kind for s in block.sources] == ["normalisation"]:
            (absorbed[block],) = block.sources
    return [block for block in blocks if block not in absorbed]
