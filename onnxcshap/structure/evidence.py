"""Finds from the graph which layout its inputs and outputs have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.routines import Fourier
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.conjugates import multiplies_by_conjugate
from onnxcshap.structure.forms import moving_args
from onnxcshap.structure.layout import Layout, Shapes, listed, named_layouts, possible_layouts
from onnxcshap.structure.phase import Orientation, Skeleton, complex_blocks, turned
from onnxcshap.structure.regions import CLEARLY_COMPLEX, Regions

_ROUNDING = 1e-6  # weights that should be equal may have been rounded to float32 apart
# A real signal, read as interleaved parts, turns a little like a complex one (2/π on average).
_CLEAR_WITHOUT_HINT = 0.9
_FIRST_PAIRS = 3


def seeds(
    layouts: Sequence[Layout],
    inputs: Mapping[str, Node],
    shapes: Shapes,
    probes: int,
    real: bool = False,
) -> dict[Node, Array]:
    """The inputs' answers if they have these layouts. A `real` probe has no imaginary part."""
    rng = np.random.default_rng(1)
    arrays = {n: np.zeros((2 * probes, *shapes[n])) for layout in layouts for n in layout.names}
    for layout in layouts:
        first, second = layout.parts(arrays)
        first[:] = rng.standard_normal(first.shape)
        if real:
            first[probes:] = 0
        second[:] = turned(first)
    return {inputs[name]: array.reshape(len(array), -1) for name, array in arrays.items()}


def _real_signals(regions: Regions) -> set[Node]:
    """What some DFT reads with no imaginary part, before anything mixes it.

    A short DFT turns such a signal's entries by ±i, just as if they were packed parts.
    """

    def is_real(pairs: Node) -> bool:
        if pairs.op == "pack":
            return not any((place.dense() % 2).any() for place in pairs.places)
        return pairs.op == "take" and bool((pairs.index.dense()[1::2] < 0).all())

    def mixes(node: Node) -> bool:
        return len(moving_args(node, regions.varying)) > 1 or node.op in ("linear", "call")

    read = [node.args[0] for node in regions.nodes if isinstance(node.attr, Fourier)]
    return set(ancestors(filter(is_real, read), mixes))


def _mixed_squares(answer: Array) -> tuple[complex, float]:
    """Σ |s|·s² and Σ |s|³, over the answers s that mix a probe's two parts unequally."""
    square, energy = 0j, 0.0
    for block in complex_blocks(answer):
        a, b = np.abs(block.real), np.abs(block.imag)
        values = block[np.minimum(np.minimum(a, b), np.abs(a - b)) > _ROUNDING * (a + b)]
        sizes = np.abs(values)
        square += (sizes * values * values).sum()
        energy += (sizes * sizes * sizes).sum()
    return square, energy


def _feeds_complex_layer(regions: Regions, given: Mapping[Node, Array]) -> bool:
    """Whether the first layer to mix the parts is a complex product.

    Its results then pair off as s and ±i·s, so |s|·s² cancels: within one node, or two. (Plain
    squares would also cancel after any orthogonal map, such as the DFT of a real signal.)
    """
    skeleton = Skeleton(given, regions.varying, regions.bent_roots, 1, False, np.float64)
    past_mixing: set[Node] = set()
    squares: list[complex] = [0]
    for node in regions.nodes:
        if node not in regions.varying or node in skeleton.answered or node.op in ("step", "scan"):
            continue
        mixed_before = not past_mixing.isdisjoint(skeleton.needs(node))
        ends = mixed_before and not (node.is_elementwise or node.op == "take")
        answer = skeleton.answered[node] = (
            None if ends or mixed_before and node in regions.bent else skeleton.answer(node)
        )
        if answer is None:
            continue
        square, energy = _mixed_squares(answer)
        if energy:
            past_mixing.add(node)
            if np.abs(square + np.array(squares)).min() < _ROUNDING * energy:
                return True
            squares.append(square)
    return False


def _orients_first_pairs(regions: Regions, given: Mapping[Node, Array], level: float) -> bool:
    """Whether one of the first values known to be complex turns with the input."""
    skeleton = Skeleton(given, regions.varying, regions.bent_roots, regions.skeleton.probes, False)
    pairs = [pair for pair in regions.pairs.values() if pair][:_FIRST_PAIRS]
    return any(Orientation.of(*skeleton.answers(*pair)).exceeds(level) for pair in pairs)


def input_layouts(
    outputs: Sequence[Node], inputs: Mapping[str, Node], shapes: Shapes, hints: Sequence[Layout]
) -> list[Layout]:
    """The layout of each complex input; none for a network that reads its inputs as real."""
    found = list(dict.fromkeys([*hints, *named_layouts(shapes)]))
    regions = Regions(outputs, inputs.values(), None)
    real_signals = _real_signals(regions)

    def supported(layout: Layout, exactly: bool) -> bool:
        if not layout.is_explicit and inputs[layout.names[0]] in real_signals:
            return False
        if exactly:
            return _feeds_complex_layer(regions, seeds([layout], inputs, shapes, 1, real=True))
        given = seeds([layout], inputs, shapes, regions.skeleton.probes)
        level = CLEARLY_COMPLEX if layout.is_explicit else _CLEAR_WITHOUT_HINT
        return _orients_first_pairs(regions, given, level) or multiplies_by_conjugate(
            regions.nodes, layout, inputs, shapes
        )

    for exactly, explicit in ((True, True), (True, False), (False, True), (False, False)):
        taken = {name for layout in found for name in layout.names}
        free = {name: shape for name, shape in shapes.items() if name not in taken}
        tried = [layout for layout in possible_layouts(free) if layout.is_explicit == explicit]
        passed = [layout for layout in tried if supported(layout, exactly)]
        names = [name for layout in passed for name in layout.names]
        if len(names) > len(set(names)):
            raise InputError(
                "the graph does not show how real and imaginary parts lie in the input; "
                f"set the layout to one of {listed(passed)}"
            )
        found += passed
    return found


def shown_output_layout(
    regions: Regions, outputs: Mapping[str, Node], shapes: Shapes
) -> Layout | None:
    """The layout of the first output, if the graph or the outputs' names show it to be complex."""
    first = next(iter(outputs))
    nodes = [node for node in outputs.values() if node in regions.varying]
    answers = dict(zip(nodes, regions.skeleton.answers(*nodes), strict=True))
    arrays = {
        name: answer.reshape(-1, *shapes[name])
        for name, node in outputs.items()
        if (answer := answers.get(node)) is not None
    }
    scored = [
        (Orientation.of(*layout.parts(arrays)), layout)
        for layout in possible_layouts({name: shapes[name] for name in arrays})
        if first in layout.names
    ]
    clear = [(abs(o.score), layout) for o, layout in scored if o.exceeds(CLEARLY_COMPLEX)]
    hinted = [layout for layout in named_layouts(shapes) if first in layout.names]
    return max(clear, key=lambda entry: entry[0])[1] if clear else next(iter(hinted), None)
