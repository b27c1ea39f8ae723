"""`onnxcshap.inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend.limits import OutOfMemory
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.frontend.state import find_pairs
from onnxcshap.frontend.walker import Refusal, UnsupportedNodes
from onnxcshap.graph.primitives import StepKind, rules_of
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.shapes import PROBE_LENGTH, completed_examples
from onnxcshap.inspection.blocks import Block, find_blocks
from onnxcshap.inspection.naming import Namer
from onnxcshap.inspection.origins import Origins
from onnxcshap.inspection.report import Inspection, LayerInfo, TensorInfo
from onnxcshap.multipliers.passes import stabilised
from onnxcshap.multipliers.registry import RULES, GivenRules, own_rules
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.masks import without_counts
from onnxcshap.structure.network import Network

_LONGER_GUESSES = (512, 16_000)


class _Surveyed(Intake):
    """Remembers the samples' sizes, which are shown even if the model is then refused."""

    length = PROBE_LENGTH  # of a dynamic axis that no sample shows

    def examples(self, given: Mapping[str, Example] | None = None) -> dict[str, Example]:
        self.sizes = given or {}
        return completed_examples(self.model, self.sizes, self.length)

    def guessed_network(self) -> Network:
        """A model of signals may need longer ones than the first guess."""
        errors: list[ModelError] = []
        for length in (PROBE_LENGTH, *_LONGER_GUESSES):
            self.length = length
            try:
                return self.network()
            except (UnsupportedError, OutOfMemory):
                raise
            except ModelError as error:
                errors.append(error)
        raise errors[0]


def inspect(
    model: ModelSource,
    inputs: Any = None,
    *,
    layout: str | None = None,
    output: str | None = None,
    fixed: str | Sequence[str] = (),
    rules: GivenRules | None = None,
    output_layout: str | None = None,
) -> Inspection:
    """Finds a model's complex layers and the rule that each gets. It compiles no kernel.

    Args:
        model: a path, or an `onnx.ModelProto`.
        inputs: samples, as `Explainer` takes them. They only give the dynamic sizes.
        layout, output, fixed, rules, output_layout: as for `Explainer`.
    """
    intake = _Surveyed(model, layout, output, fixed, output_layout)
    pairing = find_pairs(intake.model)
    found = _inspected(intake, inputs, rules)
    return replace(found, state=pairing.pairs, state_doubt=pairing.doubt)


def _inspected(intake: _Surveyed, inputs: Any, rules: GivenRules | None) -> Inspection:
    loaded = intake.model
    try:
        given = None if inputs is None else intake.samples(inputs)
        network = stabilised(intake.network(given) if given else intake.guessed_network())
    except UnsupportedNodes as error:
        described = _inputs(intake, intake.fixed, None)
        return Inspection(tuple(described), unsupported=error.refusals, advice=error.advice)
    shown = tuple(_inputs(intake, list(network.fixed), network.layouts))
    layers = tuple(_layers(loaded, network))
    ruled = {"linear", *[step for _, step in (*RULES, *own_rules(rules))]}
    if refusals := tuple(
        Refusal(layer.node, f"no rule {rule!r}")
        for layer in layers
        for rule in layer.rules
        if rule not in ruled
    ):
        return Inspection(shown, unsupported=refusals)
    return Inspection(shown, tuple(_outputs(loaded, network)), layers)


def _batch_size(examples: Mapping[str, Example]) -> int:
    return max([1, *[example.batch for example in examples.values()]])


def _inputs(
    intake: _Surveyed, fixed: Sequence[str], layouts: Sequence[Layout] | None
) -> Iterator[TensorInfo]:
    model, given, examples = intake.model, intake.sizes, intake.examples(intake.sizes)
    batch = _batch_size(examples)
    for port in model.inputs:
        example = examples[port.name]
        own = [str(layout) for layout in layouts or () if port.name in layout.names]
        layout = None if layouts is None else next(iter(own), "real")
        dims = zip(port.dims or (), example.onnx_shape, strict=False)
        guessed = port.name not in given and any(isinstance(d, str) and n > 1 for d, n in dims)
        shape, dtype = list(example.onnx_shape), port.dtype.name
        if example.axis is not None:
            shape[example.axis] = batch
        yield TensorInfo(port.name, tuple(shape), dtype, layout, port.name in fixed, guessed)


def _outputs(model: Model, network: Network) -> Iterator[TensorInfo]:
    layout, shape = network.output_layout, network.output_shape
    if shape[:1] == (1,):
        shape = (_batch_size(network.examples), *shape[1:])
    dtypes = {port.name: port.dtype.name for port in model.outputs}
    for name in layout.names if layout else [model.outputs[0].name]:
        packed = layout.packed_shape(shape) if layout else shape
        yield TensorInfo(name, tuple(map(int, packed)), dtypes[name], str(layout or "real"))


def _layers(model: Model, network: Network) -> Iterator[LayerInfo]:
    complex_names = [layout.names for layout in network.layouts]
    paired = {name for names in complex_names for name in names}
    groups = [*complex_names, *[(name,) for name in network.explained if name not in paired]]
    labels: dict[Block, Sequence[int | str]] = {
        Block("input", nodes=[network.explained[name] for name in names]): names for names in groups
    }
    origins, network = (
        Origins(model.graph),
        replace(network, output=without_counts([network.output])[0]),
    )
    namer = Namer(network.output, origins, list(labels)[: len(complex_names)])
    blocks = find_blocks(
        network.output, {n: block for block in labels for n in block.nodes}, origins
    )
    labels |= {block: [number] for number, block in enumerate(blocks, 1)}
    places = {block: place for place, block in enumerate(labels)}
    for block in blocks:
        name = namer(block)
        sources = [
            label for b in sorted(block.sources, key=places.__getitem__) for label in labels[b]
        ]
        rules = tuple(rules_of(block.nodes) or ["linear"])
        if StepKind.MASKED_SOFTMAX in rules:  # which stands in for all the others
            rules = (str(StepKind.MASKED_SOFTMAX),)
        origin = name.origin or block.nodes[0].origin
        yield LayerInfo(name.text, name.detail, name.copies, tuple(sources), rules, origin)
