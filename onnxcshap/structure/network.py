"""A model, lowered and analysed for one example of given shapes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from onnxcshap.errors import InputError, ModelError, UnsupportedError
from onnxcshap.frontend.complex_tensor import as_pairs, from_pairs, is_complex
from onnxcshap.frontend.limits import within_memory
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal
from onnxcshap.frontend.tensor import Tensor, concatenate, flat_node, full, is_integer
from onnxcshap.frontend.walker import UnsupportedNodes, lower
from onnxcshap.graph import primitives
from onnxcshap.graph.node import Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import StepKind, is_step
from onnxcshap.graph.routines import Embedding
from onnxcshap.legend import Axes, Legend
from onnxcshap.regions import Region
from onnxcshap.structure.evidence import input_layouts, seeds, shown_output_layout
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout, Shapes, named_layouts, parse_layouts
from onnxcshap.structure.mirroring import is_plainly_real, mirrored_layout
from onnxcshap.structure.opaque import opaque_outputs
from onnxcshap.structure.regions import Regions, probe_count
from onnxcshap.structure.selections import find_selections
from onnxcshap.structure.steps import find_steps
from onnxcshap.structure.ways_on import WaysOn


@dataclass(frozen=True)
class Entry:
    """How a transformed network's inputs follow from those of the network that it was made from."""

    source: Network
    values: Mapping[str, Node]  # its new inputs. The others are the source's, by name.


class Transform(Protocol):
    """An exactly invertible linear map of an input's features. Equal ones compare equal."""

    def axes(self, given: Axes, is_complex: bool) -> tuple[Axes, bool]:
        """Of the coefficients, and whether those are complex."""

    def forward(self, signals: Any) -> Any:
        """Of arrays with a leading axis of samples."""

    def inverse(self, parts: Tensor, given: Axes, is_complex: bool) -> Tensor:
        """Back to a signal as it was given. The last axis has one part, or two."""


@dataclass(frozen=True)
class Wrapping:
    """How a network was built around the model's own."""

    base: Network = field(compare=False)
    examples: Mapping[str, Example] = field(compare=False)  # as the data has them
    inputs: Mapping[str, Node] = field(compare=False)  # the model's, from the network's own
    frames: range | None = None  # of a stream: those that are explained
    # Each with the layouts that it starts from, and the inputs that it changes.
    transforms: tuple[tuple[Transform, tuple[Layout, ...], tuple[str, ...]], ...] = ()
    measures: tuple[Region, ...] = ()
    first_axis: int = 0  # the axis of a frame's output that is moved in front


@dataclass(frozen=True)
class Network:
    examples: Mapping[str, Example]
    explained: Mapping[str, Node]
    fixed: Mapping[str, Node]
    layouts: Sequence[Layout]
    output: Node  # if complex, the real parts and then the imaginary ones
    output_shape: tuple[int, ...]
    output_layout: Layout | None
    entry: Entry | None = None
    carries: Mapping[str, Node] = field(default_factory=dict)  # a frame's next state, by input
    legend: Legend | None = None
    wrapping: Wrapping | None = None
    refused: str = ""  # the node for whose sake ONNX Runtime runs the whole model

    @property
    def inputs(self) -> dict[str, Node]:
        return {**self.explained, **self.fixed}

    @property
    def is_complex(self) -> bool:
        return self.output_layout is not None

    @property
    def has_tokens(self) -> bool:
        """Whether an explained input indexes a table."""
        steps = [node for node in ancestors([self.output]) if is_step(node, StepKind.LOOKUP)]
        read = ancestors([step.args[0] for step in steps], lambda node: node.op != "take")
        return not set(read).isdisjoint(self.explained.values())

    def by_input(self, slots: Any) -> list[Any]:
        """Views of the last axis, which has the explained inputs end to end."""
        ends = itertools.accumulate((node.size for node in self.explained.values()), initial=0)
        return [slots[..., start:end] for start, end in itertools.pairwise(ends)]


def _possible_partner(model: Model) -> list[str]:
    """An output that could be the imaginary part of the first: one of the same shape and type."""

    def form(port: Port) -> object:
        return port.dtype, [dim if isinstance(dim, int) else None for dim in port.dims or ()]

    return [p.name for p in model.outputs[1:] if form(p) == form(model.outputs[0])][:1]


def _lower_outputs(
    model: Model, given: Mapping[str, Tensor], wanted: Sequence[str]
) -> dict[str, Tensor]:
    if wanted:
        typed = {p.name: from_pairs(given[p.name]) for p in model.inputs if p.is_complex}
        inputs = {**given, **typed}
        return dict(zip(wanted, lower(model, inputs, wanted), strict=True))
    names = [model.outputs[0].name, *_possible_partner(model)]
    state = list((model.state or {}).values())
    if len(names) > 1:
        with contextlib.suppress(UnsupportedError):  # it is no partner if it has no rule
            return _lower_outputs(model, given, [*names, *state])
    return _lower_outputs(model, given, [names[0], *state])


def lower_example(
    model: Model,
    examples: Mapping[str, Example],
    nodes: Mapping[str, Node],
    wanted: Sequence[str] = (),
) -> dict[str, Tensor]:
    """The outputs that are wanted; by default the first, its other part and the next state."""
    inputs: dict[str, Tensor] = {
        port.name: examples[port.name].tensor(nodes[port.name], port) for port in model.inputs
    }
    batch = max(example.batch for example in examples.values())
    if batch <= 1:
        return _lower_outputs(model, inputs, wanted)
    try:
        outputs = _lower_outputs(model, inputs, wanted)
        if all(tensor.shape[:1] == (1,) for tensor in outputs.values()):
            return outputs
    except ModelError:
        pass  # the batch size is baked into its constants, so the example goes into a full batch
    for name, tensor in inputs.items():
        if (axis := examples[name].axis) is not None:
            others = (*tensor.shape[:axis], batch - 1, *tensor.shape[axis + 1 :])
            inputs[name] = concatenate([tensor, full(others, 0, tensor.dtype)], axis)
    return {
        name: tensor[:1] if tensor.shape[:1] == (batch,) else tensor
        for name, tensor in _lower_outputs(model, inputs, wanted).items()
    }


def _explained_names(
    model: Model, nodes: Mapping[str, Node], outputs: Sequence[Node], fixed: Collection[str]
) -> list[str]:
    """Integers are held at the sample's value, unless they are tokens or all that there is."""
    lookups = [node.args[0] for node in ancestors(outputs) if isinstance(node.attr, Embedding)]
    tokens = set(ancestors(lookups, lambda node: node.op != "take"))
    free = [port for port in model.inputs if port.name not in (*fixed, *(model.state or ()))]
    names = [
        port.name
        for port in free
        if nodes[port.name] in tokens or not (is_integer(port.dtype) or port.dtype == np.bool_)
    ]
    if not free:
        raise InputError("there is nothing to explain: the model has no input that is not fixed")
    return names or [port.name for port in free]


def _named_output_layout(text: str, shapes: Shapes) -> Layout | None:
    first = next(iter(shapes))
    named = next(iter(parse_layouts(text, shapes, "output layout")), None)
    if named and first not in named.names:
        raise InputError(f"the output layout {text!r} does not fit the output {first!r}")
    return named


def _next_state(
    model: Model, tensors: Mapping[str, Tensor], inputs: Mapping[str, Node]
) -> dict[str, Node]:
    nodes = {}
    for name, output in (model.state or {}).items():
        if tensors[output].size != inputs[name].size:
            raise ModelError(
                f"the state {name!r} has {inputs[name].size:,} values, and the output {output!r} "
                f"has {tensors[output].size:,}; a stream's state must keep its size"
            )
        nodes[name] = flat_node(tensors[output])
    return nodes


def _found_layouts(
    outputs: Sequence[Node],
    inputs: Mapping[str, Node],
    shapes: Shapes,
    hints: Sequence[Layout],
    state: Collection[str],
) -> list[Layout]:
    """Those of a stream's state only help to find complex values, and may stay open."""
    with contextlib.suppress(InputError):
        found = input_layouts(outputs, inputs, shapes, hints) if state else None
        if found is not None and all(len({n in state for n in f.names}) == 1 for f in found):
            return found
    return input_layouts(outputs, inputs, {n: shapes[n] for n in shapes if n not in state}, hints)


def _without_lowering(
    model: Model,
    examples: Mapping[str, Example],
    inputs: Mapping[str, Node],
    error: UnsupportedNodes,
    may_be_opaque: bool,
) -> tuple[dict[str, Tensor], list[Node]]:
    """The outputs from ONNX Runtime, and the last values that can be lowered, which still show the
    inputs' layouts."""
    ways = WaysOn.find(model, error.refusals, partial(lower_example, model, examples, inputs))
    if not may_be_opaque:
        raise UnsupportedNodes(error.refusals, [*ways.tensors(), *ways.methods()]) from None
    shapes = dict.fromkeys([model.outputs[0].name, *_possible_partner(model)], ())
    pairs = [each.names for each in named_layouts(shapes)]
    wanted = [model.outputs[0].name, *(model.state or {}).values()]
    try:
        names = [*(shapes if pairs else wanted[:1]), *wanted[1:]]
        tensors = opaque_outputs(model, examples, inputs, names, ways.tensors())
    except (CannotRun, RuntimeRefusal) as cause:
        cure = f": {cause.advice}" if isinstance(cause, CannotRun) and cause.advice else ""
        reason = f"ONNX Runtime cannot run it either. {cause}{cure}"
        raise UnsupportedNodes(error.refusals, [*ways.tensors(), reason]) from None
    return tensors, find_selections([flat_node(as_pairs(each)) for each in ways.last.values()])


@within_memory("the model")
def analyse(
    model: Model,
    examples: Mapping[str, Example],
    fixed: Collection[str],
    layout: str | None,
    hints: Sequence[Layout],
    output_layout: str | None = None,
    may_be_opaque: bool = False,
) -> Network:
    """The two layouts are the user's word, and `hints` are those that complex-typed data shows.

    If `may_be_opaque`, ONNX Runtime runs a model that cannot be lowered.
    """
    inputs = {}
    for name, example in examples.items():
        with originating_in(f"input {name!r}"):
            inputs[name] = variable(name, math.prod(example.shape))
    refused, shown = "", None
    try:
        tensors = lower_example(model, examples, inputs)
    except UnsupportedNodes as error:
        tensors, shown = _without_lowering(model, examples, inputs, error, may_be_opaque)
        refused = error.refusals[0].node
    first = next(iter(tensors))
    typed_output = Layout("axis", (first,), -1) if is_complex(tensors[first]) else None
    tensors = {name: as_pairs(tensor) for name, tensor in tensors.items()}
    if tensors[first].size == 0:
        raise ModelError(f"the output {first!r} is empty")
    state = _next_state(model, tensors, inputs)
    carried = (model.state or {}).values()
    tensors = {name: t for name, t in tensors.items() if name == first or name not in carried}
    output_shapes = {name: tensor.shape for name, tensor in tensors.items()}
    outputs = find_selections([*map(flat_node, tensors.values()), *state.values()])

    shown = outputs if shown is None else shown
    names = _explained_names(model, inputs, shown, fixed)
    explained = {name: inputs[name] for name in (*names, *state)}
    shapes = {name: examples[name].onnx_shape for name in explained}
    typed = [
        Layout("axis", (p.name,), -1) for p in model.inputs if p.is_complex and p.name in shapes
    ]
    if layout:
        named = parse_layouts(layout, {name: shapes[name] for name in names})
        layouts = typed + [own for own in named if all(t.names[0] not in own.names for t in typed)]
    else:
        free = [hint for hint in hints if shapes.keys() >= set(hint.names)]
        layouts = _found_layouts(shown, explained, shapes, [*typed, *free], state)
    given = seeds(layouts, explained, shapes, probe_count(ancestors(outputs)))
    regions = Regions([] if refused else outputs, explained.values(), given)
    if output_layout:
        pair = _named_output_layout(output_layout, output_shapes)
    else:
        by_name = dict(zip(tensors, outputs, strict=False))
        pair = typed_output or shown_output_layout(regions, by_name, output_shapes)
        if not pair and (mirrored := mirrored_layout(layouts, shapes, first, output_shapes[first])):
            is_real = is_plainly_real(outputs[0], output_shapes[first], inputs, layouts, shapes)
            pair = None if is_real else mirrored

    stepped = outputs if refused else find_steps(regions, outputs)
    values = dict(zip(tensors, stepped, strict=False))
    carries = dict(zip(state, stepped[len(tensors) :], strict=True))
    output, shape = primitives.sized(values[first], tensors[first].size), output_shapes[first]
    if pair:
        parts = pair.readings(output_shapes[first])
        sources = values[pair.names[0]], values[pair.names[-1]]
        halves = [
            primitives.take(node, part.index) for node, part in zip(sources, parts, strict=True)
        ]
        output, shape = (
            primitives.concatenate(halves, [parts[0].index.size] * 2),
            tuple(parts[0].shape),
        )
        output = primitives.sized(output, 2 * parts[0].index.size)
    held = {name: node for name, node in inputs.items() if name not in explained}
    return Network(
        examples,
        explained,
        held,
        layouts,
        output,
        shape,
        pair,
        None,
        carries,
        refused=refused,
    )
