"""Finds from the graph which layout its inputs and outputs have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import ZERO, Node, ancestors
from onnxcshap.graph.routines import Fourier
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.structure.conjugates import multiplies_by_conjugate
from onnxcshap.structure.first_layers import feeds_complex_layer
from onnxcshap.structure.forms import moving_args
from onnxcshap.structure.layout import Layout, Shapes, listed, named_layouts, possible_layouts
from onnxcshap.structure.phase import Orientation, Skeleton
from onnxcshap.structure.regions import CLEARLY_COMPLEX, Regions
from onnxcshap.structure.sampling import middle, samples_of

# A real signal, read as interleaved parts, turns a little like a complex one (2/π on average).
_CLEAR_WITHOUT_HINT = 0.9
_FIRST_PAIRS = 3
_PROMISING, _FEW_SAMPLES = 0.5, 32  # of one probe's score
_SCREENED = 2**21  # elements of probes, in one pass
_FEW_INPUTS = 6
_NOISE = 2**17 - 1  # a prime number of random numbers, which then repeat


def seeds(
    layouts: Sequence[Layout],
    inputs: Mapping[str, Node],
    shapes: Shapes,
    probes: int,
    real: bool = False,
) -> dict[Node, Array]:
    """The inputs' answers if they have these layouts. A `real` probe has no imaginary part."""
    rng = np.random.default_rng(1)
    arrays = {
        n: np.zeros((2 * probes, *shapes[n]), np.float32)
        for layout in layouts
        for n in layout.names
    }
    for layout in layouts:
        first, second = layout.parts(arrays)
        drawn = first[: probes if real else None]
        noise = rng.standard_normal(min(drawn.size, _NOISE), np.float32)
        drawn[:] = np.resize(noise, drawn.shape)
        np.negative(first[:probes], second[probes:])  # as `turned` has it
        second[: 0 if real else probes] = first[probes : probes if real else None]
    return {inputs[name]: array.reshape(len(array), -1) for name, array in arrays.items()}


def _real_signals(regions: Regions) -> set[Node]:
    """What some DFT reads with no imaginary part, before anything mixes it.

    A short DFT turns such a signal's entries by ±i, just as if they were packed parts.
    """

    def is_real(pairs: Node) -> bool:
        odd = Index.strided((pairs.size // 2, 2), start=1)
        if pairs.op == "pack":
            return all(odd.through(place.inverse(pairs.size)).is_empty for place in pairs.places)
        return pairs.op == "take" and odd.through(pairs.index).is_empty

    def mixes(node: Node) -> bool:
        return len(moving_args(node, regions.varying)) > 1 or node.op in ("linear", "call")

    read = [node.args[0] for node in regions.nodes if isinstance(node.attr, Fourier)]
    return set(ancestors(filter(is_real, read), mixes))


def _first_pairs(regions: Regions, given: Mapping[Node, Array]) -> Iterator[list[Array]]:
    """The answers of the first values that are known to be complex."""
    skeleton = Skeleton(
        given, regions.varying, regions.bent_roots, 0, False, slopes=regions.skeleton.slopes
    )
    for pair in [pair for pair in regions.pairs.values() if pair][:_FIRST_PAIRS]:
        if ZERO not in (answers := skeleton.answers(*pair)):
            yield skeleton.sample(samples_of(*answers), is_sketch=True)


def _turning(
    regions: Regions, layouts: Sequence[Layout], inputs: Mapping[str, Node], shapes: Shapes
) -> Iterator[Layout]:
    """The layouts in which one of those values turns with the input.

    One probe of each, in one pass for many, rules out most. The rest get all the probes.
    """
    nodes = {inputs[name] for layout in layouts for name in layout.names}
    together = _SCREENED // (1 + sum(node.size for node in nodes))
    for span in (
        even_slices(len(layouts), together) if nodes and any(regions.pairs.values()) else ()
    ):
        given = {node: np.zeros((2 * length(span), node.size), np.float32) for node in nodes}
        for i, layout in enumerate(layouts[span]):
            for node, seed in seeds([layout], inputs, shapes, 1).items():
                given[node][2 * i : 2 * i + 2] = seed
        pairs = list(_first_pairs(regions, given))
        for i, layout in enumerate(layouts[span]):
            rough = [Orientation.of(*[part[2 * i : 2 * i + 2] for part in pair]) for pair in pairs]
            if any(0 < o.samples < _FEW_SAMPLES or abs(o.score) > _PROMISING for o in rough):
                level = CLEARLY_COMPLEX if layout.is_explicit else _CLEAR_WITHOUT_HINT
                own = _first_pairs(
                    regions, seeds([layout], inputs, shapes, regions.skeleton.probes)
                )
                if any(Orientation.of(*pair).exceeds(level) for pair in own):
                    yield layout


def _candidates(regions: Regions, inputs: Mapping[str, Node], shapes: Shapes) -> list[Layout]:
    """Among many inputs of one shape, such as caches, two parts must meet before any third."""
    behind: dict[Node, frozenset[str]] = {inputs[name]: frozenset([name]) for name in shapes}
    for node in regions.nodes:
        behind.setdefault(node, frozenset().union(*[behind[arg] for arg in node.args]))
    counts, real_signals = Counter(shapes.values()), _real_signals(regions)
    meetings = {
        frozenset(name for name in names if shapes[name] == shape)
        for names in set(behind.values())
        for shape in counts
    }
    return [
        layout
        for layout in possible_layouts(shapes)
        if (layout.is_explicit or inputs[layout.names[0]] not in real_signals)
        and (
            layout.kind != "inputs"
            or counts[shapes[layout.names[0]]] <= _FEW_INPUTS
            or frozenset(layout.names) in meetings
        )
    ]


def input_layouts(
    outputs: Sequence[Node], inputs: Mapping[str, Node], shapes: Shapes, hints: Sequence[Layout]
) -> list[Layout]:
    """The layout of each complex input; none for a network that reads its inputs as real."""
    found = list(dict.fromkeys([*hints, *named_layouts(shapes)]))
    regions = Regions(outputs, inputs.values(), None)
    candidates = _candidates(regions, inputs, shapes)

    def supported(tried: Sequence[Layout], exactly: bool) -> Iterator[Layout]:
        turning = [] if exactly else list(_turning(regions, tried, inputs, shapes))
        for layout in tried:
            if (
                feeds_complex_layer(regions, seeds([layout], inputs, shapes, 1, real=True))
                if exactly
                else layout in turning
                or multiplies_by_conjugate(regions.users, layout, inputs, shapes)
            ):
                yield layout

    for exactly, explicit in ((True, True), (True, False), (False, True), (False, False)):
        taken = {name for layout in found for name in layout.names}
        tried = [c for c in candidates if c.is_explicit == explicit and taken.isdisjoint(c.names)]
        passed = list(supported(tried, exactly))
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
    skeleton = regions.skeleton
    answers = {n: skeleton.answers(v)[0] for n, v in outputs.items() if v in regions.varying}
    reached = {name: shapes[name] for name, answer in answers.items() if answer is not ZERO}
    layouts = [layout for layout in possible_layouts(reached) if first in layout.names]
    parts = [
        (
            answers[name],
            middle(part.index.size, part.shape[-1] if part.shape else 1).through(part.index),
        )
        for layout in layouts
        for name, part in zip(
            (layout.names[0], layout.names[-1]), layout.readings(shapes[first]), strict=True
        )
    ]
    values = skeleton.sample(parts, is_sketch=True)
    scored = zip(map(Orientation.of, values[::2], values[1::2]), layouts, strict=True)
    clear = [(abs(o.score), layout) for o, layout in scored if o.exceeds(CLEARLY_COMPLEX)]
    hinted = [layout for layout in named_layouts(shapes) if first in layout.names]
    return max(clear, key=lambda entry: entry[0])[1] if clear else next(iter(hinted), None)
