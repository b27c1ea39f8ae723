"""The forms in which a GPU may compute a layer. Timing them on the card decides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, Node, variable
from onnxcshap.graph.primitives import linear, reduce
from onnxcshap.runtime.binding import bind
from onnxcshap.runtime.cuda.choices import Choices, Trial
from onnxcshap.runtime.cuda.launching import Launcher
from onnxcshap.runtime.cuda.tiles import DEPTH, Card, MatrixSizes
from onnxcshap.runtime.device import Device, Workload
from onnxcshap.runtime.forms.basic import as_elementwise, as_scatter, biased, is_depthwise
from onnxcshap.runtime.forms.neighbours import in_rows
from onnxcshap.runtime.forms.sums import in_rounds
from onnxcshap.runtime.forms.winograd import Winograd, winograd_forms
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.planning.plan import plan
from onnxcshap.runtime.resources import Resources

# Each form that is timed must be compiled, so only those with a chance are offered.
_NARROW = 32  # fewer output channels leave a block more to load than to multiply
_SHORTEST_SLICE = 256  # terms; so that the partial sums cost little when there are many examples
_HEAVY = 2**24  # products of all examples; fewer take no longer than one more launch
_MOST_TIMED = 2**26  # numbers of the input and the output; these fill any card


class Form(NamedTuple):
    of: Callable[[Node], Node]
    extra_bytes: int = 0  # of weights


_Named = Iterator[tuple[str, Form]]


def in_slices(x: Node, layer: Layer, count: int) -> Node:
    """Each slice of the input channels as a group, and then their sum.

    A layer of few rows and large weights then has blocks for the whole GPU.
    """
    groups, taps, _, fan_out = layer.weights.shape
    sliced = layer.weights.reshape(groups, taps, count, -1, fan_out).swapaxes(1, 2)
    partials = linear(x, Layer(layer.stencil, sliced.reshape(groups * count, taps, -1, fan_out)))
    terms = Index.transposing([layer.stencil.outputs * groups, count, fan_out], [1, 0, 2])
    return biased(reduce("add", partials, terms, count), layer)


@dataclass(frozen=True)
class _Offers:
    layer: Layer
    workload: Workload
    card: Card

    def sliced(self) -> _Named:
        """The fewest slices that give each multiprocessor two blocks, or else the most."""
        layer, card = self.layer, self.card
        _, taps, fan_in, _ = layer.weights.shape
        direct = MatrixSizes.of(layer.stencil, layer.weights.shape, self.workload.examples)

        def fills(count: int) -> bool:
            product = direct._replace(groups=direct.groups * count, depth=direct.depth / count)
            blocks = product.blocks(card.tile(product, self.workload.dtype))
            return blocks >= 2 * card.multiprocessors

        counts = range(1, max(1, taps * fan_in // _SHORTEST_SLICE) + 1)
        even = [count for count in counts if fan_in % (count * math.gcd(fan_in, DEPTH)) == 0]
        if (count := next(filter(fills, even), even[-1])) > 1:
            yield f"slices {count}", Form(partial(in_slices, layer=layer, count=count))

    def scattered(self) -> _Named:
        """A transposed convolution with a stride then is one product, of the same work."""
        _, taps, _, fan_out = self.layer.weights.shape
        is_spaced = any(window.spacing > 1 for window in self.layer.stencil.windows)
        if taps > 1 and (fan_out < _NARROW or is_spaced):
            yield "wide product", Form(partial(as_scatter, layer=self.layer))

    def widened(self) -> _Named:
        groups, _, _, fan_out = self.layer.weights.shape
        if groups == 1 and 2 * fan_out <= _NARROW and self.layer.stencil.outputs > 1:
            rows = in_rows(self.layer, _NARROW // fan_out)
            yield "neighbours", Form(lambda x: rows.result(linear(x, rows.layer)))

    def filtered(self) -> _Named:
        """Winograd's with the fewest products, along one axis and along two.

        It would multiply TF32's rounding errors, and few channels do not repay its transforms.
        """
        layer, dtype = self.layer, self.workload.dtype
        if self.card.tf32 or min(layer.weights.shape[2:]) < _NARROW // 2:
            return

        def products(form: Winograd) -> int:
            return form.points * form.stencil.reads

        spare = (self.workload.spare_bytes or 0) // 4  # which leaves some for other layers
        forms = [f for f in winograd_forms(layer) if f.extra_weights * dtype.itemsize <= spare]
        best = {f.grid[0] > 1: f for f in sorted(forms, key=products, reverse=True)}
        for form in best.values():
            if products(form) < layer.stencil.reads:
                name, extra = "Winograd {}×{}".format(*form.grid), form.extra_weights
                yield name, Form(partial(form.convolve, dtype=dtype), extra * dtype.itemsize)


def offered_forms(layer: Layer, workload: Workload, card: Card) -> dict[str, Form]:
    offers = _Offers(layer, workload, card)
    forms = {"direct": Form(lambda x: linear(x, layer)), **dict(offers.sliced())}
    if layer.products * workload.examples >= _HEAVY:
        forms |= offers.scattered()
        if workload.spare_bytes is not None:
            forms |= [*offers.widened(), *offers.filtered()]
    return forms


def _trial(device: Device, form: Form, x: Node, workload: Workload) -> Trial:
    """The layer alone, on zeros."""
    (y,), dtype, examples = in_rounds([form.of(x)]), workload.dtype, workload.examples
    source, target = (Place(Buffer(n.size, x.axes, FIRST_OPEN + i)) for i, n in enumerate((x, y)))
    operations = plan({x: source}, [(y, target, y.size)], device.lanes(dtype))
    resources = Resources(device, dtype, operations)
    counts = Counts(1, examples) if x.axes & Axes.REFERENCE else Counts(examples)
    (stretch,), arena = bind(resources, operations, counts)
    assert isinstance(stretch, Launcher)
    sizes = max(arena, 1), x.size * examples, y.size * examples
    return Trial(stretch.launches, [None, *[device.xp.zeros(n, dtype) for n in sizes]], resources)


def best_form(
    x: Node, layer: Layer, workload: Workload, device: Device, card: Card, choices: Choices
) -> Node:
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    is_backward = workload.spare_bytes is not None
    axes = x.axes if is_backward else Axes.SAMPLE
    # Until a rule has read a reference, a backward pass has one example for each sample.
    examples = workload.examples if axes & Axes.REFERENCE or not is_backward else 1
    inputs = layer.stencil.inputs * layer.weights.shape[0] * layer.weights.shape[2]
    examples = max(1, min(examples, _MOST_TIMED // (inputs + layer.size)))
    timed = Workload(workload.dtype, examples, workload.spare_bytes)
    forms, stand_in = offered_forms(layer, timed, card), variable("x", inputs, axes)
    work = f"{examples} × {layer}, {layer.stencil}, {layer.bias is None}, {axes}, {timed.dtype}"
    trials = {name: partial(_trial, device, form, stand_in, timed) for name, form in forms.items()}
    form = forms[choices.fastest(work, trials)]
    if workload.spare_bytes is not None:
        workload.spare_bytes -= form.extra_bytes
    return form.of(x)
