"""Gives each block the name that its author would, and follows which values are complex."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.graph.index import Index
from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import Node, ancestors, consumers
from onnxcshap.graph.primitives import StepKind, is_step, results, rules_of, scan_of, step_of
from onnxcshap.graph.routines import Fourier
from onnxcshap.graph.top import Top
from onnxcshap.inspection.activations import complex_activation, real_activation, split_name
from onnxcshap.inspection.blocks import WHOLE_OPERATORS, Block
from onnxcshap.inspection.origins import Origins
from onnxcshap.inspection.weights import is_complex_layer, is_fourier_basis
from onnxcshap.structure.merging import merge_layers
from onnxcshap.structure.selections import Selection

_ROUTINES = {"Fourier": "DFT", "CumulativeSum": "cumulative sum"}
_STEPS: dict[str, str] = {StepKind.LOOKUP: "embedding", StepKind.SAMPLING: "gather"}
_QUANTISERS = ("Quant", "IntQuant", "BipolarQuant", "Trunc")


@dataclass(frozen=True)
class Name:
    text: str
    is_complex: bool  # of the result
    copies: int = 1  # of the layer, side by side on the same sources
    detail: str = ""
    origin: str = ""  # if it is not that of the block's first node


def _values(block: Block) -> list[Node]:
    return [v for node in block.nodes for v in (results(node) if node.op == "step" else [node])]


def _operators(block: Block) -> int:
    return len({node.origin for node in block.nodes})


def _distinct_weights(block: Block) -> int:
    """A sign does not count: exporters fold the minus of a complex product into the weights."""
    return len({np.abs(node.layer.weights).tobytes() for node in block.nodes})


class Namer:
    """Blocks must come in running order."""

    def __init__(self, output: Node, origins: Origins, complex_inputs: Collection[Block]) -> None:
        self.origins, self.complex = origins, set(complex_inputs)
        self.users = consumers(ancestors([output]))
        self.merged_as_complex = {
            node.origin: node.layer.weights.shape
            for node in ancestors(merge_layers([output], np.float32))
            if node.op == "linear" and is_complex_layer(node.layer.weights)
        }

    def __call__(self, block: Block) -> Name:
        name = self._operator(block) if block.kind in WHOLE_OPERATORS else self._name(block)
        if name.is_complex:
            self.complex.add(block)
        return name

    def _reads_complex(self, block: Block) -> bool:
        return not self.complex.isdisjoint(block.sources)

    def _imaginary_part_is_read(self, transform: Block) -> bool:
        """Of a DFT, whose parts alternate."""
        pending = [node for node in transform.nodes if isinstance(node.attr, Fourier)]
        while pending:
            node = pending.pop()
            for user in self.users[node] or [node]:
                if user.is_elementwise and user is not node and user in transform.nodes:
                    pending.append(user)  # the scale of an inverse
                elif (
                    user.op != "take" or user.index.through(Index.repeating(2, node.size)).bounds[1]
                ):
                    return True
        return False

    def _name(self, block: Block) -> Name:
        first, inherited = block.nodes[0], self._reads_complex(block)
        match block.kind:
            case "layer":
                return self._layer(block)
            case "activation":
                return self._on_each_part(block, self._real_activation(first))
            case "pair":
                return Name(*complex_activation(first), len(block.nodes))
            case "selection":
                return self._pool(block)
            case "product":
                return self._product(block)
            case "add":
                skips = any(
                    not source.upstream().isdisjoint(block.sources) for source in block.sources
                )
                return Name("residual add" if skips else "add", inherited)
            case "scale":
                is_norm = self.origins.operator(first.origin) == "BatchNormalization"
                follows_layer = all(source.kind == "layer" for source in block.sources)
                return Name("batch norm" if is_norm or follows_layer else "scale", inherited)
            case "sum":
                is_mean = "Mean" in self.origins.operator(first.origin)
                return Name("mean" if is_mean else "sum", inherited)
            case "call":
                routine = type(first.attr).__name__
                return Name(_ROUTINES.get(routine, routine), inherited or routine == "Fourier")
            case "scan":
                return Name(f"loop, {counted(scan_of(first).length, 'step')}", inherited)
            case "mask":
                return Name("product with a fixed input", inherited)
            case "two-player":
                return Name("function of two values", inherited)
            case "normalisation" if StepKind.MASKED_SOFTMAX in rules_of(block.nodes):
                return Name("softmax", inherited)
            case "step":
                is_complex = inherited and len(_values(block)) >= len(first.args)
                keeps = inherited and is_step(first, StepKind.SAMPLING)
                return Name(self._step(first), is_complex or keeps)
        return Name(block.kind, inherited)

    def _step(self, step: Node) -> str:
        detail = step_of(step).detail
        if isinstance(detail, Top):
            what = f"top {detail.count}" if detail.count > 1 else "place of the greatest"
            return f"{what} of {detail.length:,}"
        if isinstance(detail, Inverse):
            return f"matrix inverse {detail.order}×{detail.order}"
        return _STEPS.get(step_of(step).rule, str(step.attr))

    def _real_activation(self, step: Node) -> str:
        if self.origins.operator(step.origin) in _QUANTISERS:
            return "quantiser"
        name = real_activation(step)
        is_leaky = name == "PReLU" and self.origins.operator(step.origin) == "LeakyRelu"
        return "leaky ReLU" if is_leaky else name

    def _on_each_part(self, block: Block, name: str) -> Name:
        """A real function is split if it meets both parts: one by one, or packed in one tensor."""
        count = _operators(block)
        values = [_values(source) for source in block.sources]
        parts = [own[0].size / (2 if len(own) == 1 else 1) for own in values]
        covers = len(block.nodes) > 1 or block.nodes[0].args[0].size > min(parts)
        if covers and self.complex.issuperset(block.sources):
            return Name(split_name(name), True, max(1, count // 2))
        return Name(name, False, count)

    def _complex_form(self, block: Block) -> tuple[str, int, int, int]:
        """A layer's adjective, its copies, and a group's channels in and out, complex or real."""
        first, count, distinct = block.nodes[0], len(block.nodes), _distinct_weights(block)
        _, _, fan_in, fan_out = first.layer.weights.shape
        if is_complex_layer(first.layer.weights):
            return "complex ", count, fan_in // 2, fan_out // 2
        merged = self.merged_as_complex.get(first.origin)
        shared = self._reads_complex(block) and count == 2 * distinct
        if merged and count == 2 * distinct and distinct % 2 and merged[3] == distinct * fan_out:
            return "complex ", distinct, fan_in, fan_out // 2  # both sets of filters in one
        if merged and merged[2] == fan_in:
            return "complex ", max(1, count // 2), fan_in // 2, fan_out  # both parts in one input
        if shared and distinct % 2 == 0:
            return "complex ", max(1, distinct // 2), fan_in, fan_out
        if shared:
            return "split ", distinct, fan_in, fan_out
        # Gauss's form has a third set of weights, which reads the sum of the parts.
        gauss = len({node.args[0] for node in block.nodes}) == 3 and count % 3 == 0
        if merged or (gauss and self._reads_complex(block)):
            return "complex ", max(1, count // (3 if gauss else 4)), fan_in, fan_out
        return "", count, fan_in, fan_out

    def _layer(self, block: Block) -> Name:
        first, operator = block.nodes[0], self.origins.operator(block.nodes[0].origin)
        if all(is_fourier_basis(node.layer.weights) for node in block.nodes):
            return Name("DFT", True, detail="as a matrix")
        groups, taps = first.layer.weights.shape[:2]
        adjective, copies, fan_in, fan_out = self._complex_form(block)
        what = "conv" if "Conv" in operator or taps > 1 else "dense"
        what = "transposed conv" if operator == "ConvTranspose" else what
        details = {
            "kernel {}": self.origins.window(first.origin),
            "stride {}": self.origins.stride(first.origin),
            "{} groups": groups > 1 and groups,
        }
        detail = ", ".join(form.format(value) for form, value in details.items() if value)
        text = f"{adjective}{what} {groups * fan_in}→{groups * fan_out}"
        return Name(text, bool(adjective), copies, detail)

    def _pool(self, block: Block) -> Name:
        first = block.nodes[0]
        pool = step_of(first).detail_as(Selection)
        players = pool.players
        origin = self.origins.pool_behind(first.origin, players)
        window = self.origins.window(origin) or f"of {players}"
        if len(first.args) == 1:
            name = self._on_each_part(block, f"max pool {window}")
            return Name(name.text, name.is_complex, name.copies, origin=origin)
        if pool.by_magnitude:
            return Name(f"magnitude pool {window}", True, len(block.nodes), origin=origin)
        detail = "by a key that is not the magnitude of what it selects"
        return Name(f"pool {window}", self._reads_complex(block), len(block.nodes), detail, origin)

    def _product(self, block: Block) -> Name:
        count, reads_complex = len(block.nodes), self._reads_complex(block)
        if step_of(block.nodes[0]).body.outputs[0].op == "call":
            both = self.complex.issuperset(block.sources)
            if both and count == 1:
                return Name("complex matrix product", False, detail="one part")
            return Name("complex " * both + "matrix product", reads_complex)
        if reads_complex and count % 4 == 0:
            return Name("complex product", True, count // 4)
        return Name("product", reads_complex)

    def _operator(self, block: Block) -> Name:
        first, text = block.nodes[0], WHOLE_OPERATORS[block.kind]
        count = _operators(block)
        text = f"{text} {self.origins.window(first.origin)}".strip()
        scans = [scan_of(node) for node in block.nodes if node.op == "scan"]
        if block.kind in ("DFT", "STFT"):
            text = "inverse " * self.origins.is_inverse(first.origin) + text
            return Name(text, self._imaginary_part_is_read(block), count)
        if "Softmax" in block.kind and count == 2 and self._reads_complex(block):
            return Name(split_name(text), True)
        if not scans:
            return Name(text, self._reads_complex(block))
        detail = "both directions" * (len({scan.backwards for scan in scans}) > 1)
        text = f"{text}, {counted(scans[0].length, 'step')}"
        if self._reads_complex(block) and count in (2, 4):  # a complex product of two real ones
            return Name(f"{'complex' if count == 4 else 'split'} {text}", True, 1, detail)
        return Name(text, False, count, detail)
