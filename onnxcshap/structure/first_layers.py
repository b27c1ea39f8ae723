"""Whether the first layer to mix an input's two parts is a complex product."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import enclosing, support
from onnxcshap.graph.node import ZERO, Node, downstream
from onnxcshap.graph.stencil import box
from onnxcshap.graph.transpose import VIEWS
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.phase import Skeleton, as_complex
from onnxcshap.structure.regions import Regions

_ROUNDING = 1e-6  # weights that should be equal may have been rounded to float32 apart
_WHOLE = 2**15  # elements. Of a larger value, only those at a few positions are looked at.
_SIDE = 8  # positions along an axis
_DEEPEST = 6  # layers in a row that may treat the parts apart
_BUDGET, _BY_INPUT = 2**22, 32  # numbers to work out: so many, and so many for each of the input's
_MOST_RESULTS = 64  # of the layers that first mix them


def _mixed_squares(answer: Array) -> tuple[complex, float]:
    """Σ |s|·s² and Σ |s|³, over the answers s that mix a probe's two parts unequally."""
    a, b = np.abs(answer.reshape(2, -1))
    is_mixed = np.minimum(np.minimum(a, b), np.abs(a - b)) > _ROUNDING * (a + b)
    values = as_complex(answer.reshape(2, -1)[:, is_mixed])
    sizes = np.abs(values)
    return (sizes * values * values).sum(), (sizes * sizes * sizes).sum()


def _few_positions(layer: Node) -> Index:
    """With all their channels. A dense layer's rows may be the two parts, one after the other."""
    stencil = layer.layer.stencil
    shape = stencil.output_shape
    if len(shape) == 1 and shape[0] % 2 == 0:
        shape = [2, shape[0] // 2]
    spans = [range(max(n - _SIDE, 0) // 4 * 2, n)[:_SIDE] for n in shape]
    return box(spans, shape).widened(layer.size // stencil.outputs)


class _Samples(dict[Node, Index]):
    """For each answer, elements among which each has its other part too."""

    def __missing__(self, node: Node) -> Index:
        self[node] = Index.counting(node.size)
        is_large = node.size > _WHOLE or any(self[a].size < a.size for a in node.args if a.axes)
        if is_large and (found := self._following(node)):
            self[node] = found
        return self[node]

    def _following(self, node: Node) -> Index | None:
        if node.op == "linear":
            return _few_positions(node)
        if node.is_elementwise:
            return min((self[arg] for arg in node.args if arg.axes), key=lambda each: each.size)
        if node.op == "take":
            marks = [node.index.through(support(self[node.args[0]], node.args[0].size))]
        elif node.op == "reduce":
            read = node.reduction.index.through(support(self[node.args[0]], node.args[0].size))
            windows = Index.repeating(node.size, read.size)
            marks = [] if read.is_empty else [support(read.present().through(windows), node.size)]
        elif node.op == "pack":
            pieces = zip(node.args, node.places, strict=True)
            marks = [support(self[a].through(place), node.size) for a, place in pieces if a.axes]
        else:
            return None
        marks = [each for each in marks if not each.is_empty]
        return enclosing(marks).present() if marks else None


def feeds_complex_layer(regions: Regions, given: Mapping[Node, Array]) -> bool:
    """Its results then pair off as s and ±i·s, so |s|·s² cancels: within one node, or two. (Plain
    squares would also cancel after any orthogonal map, such as the DFT of a real signal.)"""
    slopes, samples = regions.skeleton.slopes, _Samples()
    skeleton = Skeleton(given, regions.varying, regions.bent_roots, 1, False, np.float64, slopes)
    past_mixing: set[Node] = set()
    depths = dict.fromkeys(given, 0)
    squares: list[complex] = [0]
    views, measured = set(given), set[Node]()
    budget = _BUDGET + _BY_INPUT * sum(node.size for node in given)

    def passes(node: Node) -> bool:
        return node in depths or node in regions.bent or node.op == "step"

    for node in downstream(given, regions.users, passes):
        needs = [] if node.op in ("step", "scan") else skeleton.needs(node)
        skeleton.answered |= {each: ZERO for each in needs if each not in depths}
        if not (reached := [depths[each] for each in needs if each in depths]):
            continue
        depth, goes_on = (
            max(reached) + (node.op == "linear"),
            node.is_elementwise or node.op == "take",
        )
        ends = not past_mixing.isdisjoint(needs) and (node in regions.bent or not goes_on)
        if ends or depth > _DEEPEST or (answer := skeleton.answer(node)) is ZERO:
            continue
        skeleton.answered[node], depths[node] = answer, depth
        past_mixing.update([node] * (not past_mixing.isdisjoint(needs)))
        is_view = answer.op in VIEWS and all(arg in views for arg in answer.args)
        views.update([answer] * is_view)
        if answer in measured or answer in views:  # a bias or a ReLU leaves an answer as it is
            continue
        measured.add(answer)
        if samples[answer].size > budget // 4:  # as attention's scores, which outgrow the input
            break
        square, energy = _mixed_squares(skeleton.sample([(answer, samples[answer])])[0])
        if energy:
            past_mixing.add(node)
            if np.abs(square + np.array(squares)).min() < _ROUNDING * energy:
                return True
            squares.append(square)
        if len(squares) > _MOST_RESULTS or skeleton.sample.spent > budget:
            break
    return False
