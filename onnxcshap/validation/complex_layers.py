"""Complex layers are complex: a wrong sign fails, and what is merely unusual is described."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.graph.node import Node, ancestors, consumers
from onnxcshap.graph.primitives import concatenate, inline_steps, rebuild, rewrite, scan_of
from onnxcshap.graph.routines import Fourier
from onnxcshap.inspection.blocks import Block, find_blocks
from onnxcshap.inspection.origins import Origins
from onnxcshap.inspection.weights import is_filter_bank
from onnxcshap.structure.regions import Regions
from onnxcshap.structure.steps import find_steps
from onnxcshap.structure.ties import Tie
from onnxcshap.validation.complex_products import find_products
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.local_weights import LocalWeights, local_weights, tie_of
from onnxcshap.validation.subject import Subject

_ROWS_TRIED = 4  # of each result
_ADVICE = "(a + ib)(c + id) is (ac − bd) + i(ad + bc); correct the layer's code and export again"


@dataclass
class Census:
    """The nodes of each layer or product, by what it is."""

    complex: list[list[str]] = field(default_factory=list)
    conjugate: list[list[str]] = field(default_factory=list)
    real: list[list[str]] = field(default_factory=list)
    wrong: list[tuple[list[str], Tie]] = field(default_factory=list)
    # Complex, if anything else is. A real transformer turns its positions by a complex product,
    # and the broad filters of one real matrix are tied by chance.
    unsure: list[list[str]] = field(default_factory=list)
    # One matrix with a plain wrong sign is tied as a bank of shifted filters is.
    suspect: list[tuple[list[str], Tie]] = field(default_factory=list)
    # One matrix with a whitening folded in is tied as a cosine transform is.
    doubtful: list[tuple[list[str], Tie]] = field(default_factory=list)


def _without_rounding(outputs: Sequence[Node]) -> list[Node]:
    """A quantised model rounds and clips each real product before the products are added."""
    rounded: set[Node] = set()

    def change(node: Node, args: list[Node]) -> Node:
        moving = [i for i, arg in enumerate(node.args) if arg.axes]
        follows = len(moving) == 1 and node.args[moving[0]] in rounded
        if node.op == "rint" or (follows and node.op in ("add", "max", "min")):
            rounded.add(node)
            if moving and node.op != "add":
                return args[moving[0]]
        return rebuild(node, args)

    return rewrite(outputs, change)


def _ties_by_result(weights: LocalWeights) -> Iterator[Tie]:
    """One tie for each value on the side of the rows. One that is not complex must be the rule."""
    alive = weights.matrix.any(1)
    for owner in range(len(weights.results.nodes)):
        rows = np.flatnonzero((weights.results.owners == owner) & alive)[:_ROWS_TRIED]
        wrong = []
        for row in rows:
            if (tie := tie_of(weights, int(row))) and tie.is_complex:
                yield tie
                break
            wrong += [tie] if tie else []
        else:
            yield from wrong[:1] if 2 * len(wrong) >= len(rows) else ()


def _spelling(results: Sequence[Node], layers: Sequence[Node]) -> list[str]:
    """The layers behind these results, and the sums that join them."""
    earliest = min(layer.serial for layer in layers)
    nodes = ancestors(results, lambda n: n.op in ("linear", "result") or n.serial < earliest)
    behind = {node: {node} for node in nodes if node in layers}
    joins = []
    for node in nodes:
        if parts := [behind[arg] for arg in node.args if arg in behind]:
            behind[node] = set().union(*parts)
            if len(parts) > 1 and node.op != "pack" and parts[0] != parts[1]:
                joins.append(node)
    return list(dict.fromkeys(node.origin for node in [*joins, *[n for n in nodes if n in layers]]))


def _count_layers(census: Census, layers: Sequence[Node], users: Mapping[Node, list[Node]]) -> None:
    if len(layers) == 1 and is_filter_bank(layers[0].layer.weights):
        census.real.append([layers[0].origin])
        return
    with np.errstate(all="ignore"):
        weights = local_weights(layers, users)
    if weights is None or not np.isfinite(weights.matrix).all():
        return
    found: dict[tuple[Node, ...], Tie] = {}
    for tie in _ties_by_result(weights):
        found[tuple(weights.results.nodes[i] for i in weights.results.owners[list(tie.rows)])] = tie
    if not found:  # a filter of one or two weights shows nothing, but all of them together do
        found = {tuple(weights.results.nodes): tie for tie in _ties_by_result(weights.transposed)}
    if not found:
        census.real.append(list(dict.fromkeys(layer.origin for layer in layers)))
    spelled: dict[frozenset[str], tuple[list[str], list[Tie]]] = {}
    for results, tie in found.items():  # one layer may be read through several views
        nodes = _spelling(results, layers)
        spelled.setdefault(frozenset(nodes), (nodes, []))[1].append(tie)
    for nodes, ties in spelled.values():
        if wrong := [tie for tie in ties if not tie.is_complex]:
            alone = census.suspect if wrong[0].is_plain else census.doubtful
            (census.wrong if len(layers) > 1 else alone).append((nodes, wrong[0]))
        elif len(layers) == 1 and not any(tie.is_plain for tie in ties):
            census.unsure.append(nodes)
        elif all(tie.is_conjugate for tie in ties):
            census.conjugate.append(nodes)
        else:
            census.complex.append(nodes)


def _count(census: Census, outputs: Sequence[Node], origins: Origins) -> None:
    output = concatenate([node for node in outputs if node.size])
    nodes = ancestors([output])
    users, start = consumers(nodes), Block("input")
    for block in find_blocks(output, {n: start for n in nodes if n.op == "input"}, origins):
        if block.kind == "layer":
            _count_layers(census, block.nodes, users)
    for product in find_products(inline_steps([output])):
        sums = list(dict.fromkeys(node.origin for node in product.sums))
        if product.tie.is_complex:
            (census.unsure if product.is_rotation else census.complex).append(sums)
        else:
            census.wrong.append((sums, product.tie))
    for scan in dict.fromkeys(scan_of(node) for node in nodes if node.op == "scan"):
        _count(census, scan.body.outputs, origins)


def take_census(subject: Subject) -> Census:
    """Of all the outputs, and with no layout, since a wrong sign hides that."""
    census, outputs = Census(), _without_rounding(subject.lowered.outputs)
    regions = Regions(outputs, subject.lowered.inputs.values(), {})
    _count(census, find_steps(regions, outputs), Origins(subject.model.graph))
    is_complex = (
        bool(census.complex or census.conjugate or census.wrong or census.suspect[1:])
        or any(regions.pairs.values())
        or any(isinstance(node.attr, Fourier) for node in regions.nodes)
        or bool(not subject.refusal and subject.network.layouts)
    )
    if is_complex:
        census.complex += census.unsure
        census.wrong += census.suspect
    if census.complex or census.conjugate or census.wrong:
        census.wrong += census.doubtful
    return census


def check_complex_layers(subject: Subject, census: Census) -> Iterator[Finding]:
    for nodes, tie in census.wrong:
        yield Finding(
            Status.FAIL,
            "a complex product has a wrong sign: a factor i on its input acts on its result as "
            f"{tie}, which is no quarter turn",
            nodes,
            _ADVICE,
        )
    sound = len(census.complex) + len(census.conjugate)
    if sound and not census.wrong:
        yield Finding(
            Status.PASS, f"{counted(sound, 'complex product')}, each with the right signs"
        )
    # Where most layers look conjugate, an optimiser has put the imaginary parts first.
    if 0 < len(census.conjugate) < max(2, len(census.complex)):
        evidence = "a conjugated input, or the parts in the other order"
        nodes = [node for layer in census.conjugate for node in layer]
        yield Finding(
            Status.INFO, f"{counted(len(census.conjugate), 'layer')} with {evidence}", nodes
        )
    if not (sound or census.wrong or (subject.network.layouts and census.real)):
        yield Finding(Status.INFO, "no layer is a complex product")
    elif census.real:
        evidence = "no complex product: real, or treating the parts separately"
        nodes = [node for layer in census.real for node in layer]
        yield Finding(Status.INFO, f"{counted(len(census.real), 'layer')} with {evidence}", nodes)
