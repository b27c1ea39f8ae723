"""What can still be explained in a model with nodes that have no rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend.model import Model, with_switches
from onnxcshap.frontend.ops.refusals import RANDOM, SHAPED_BY_DATA
from onnxcshap.frontend.state import find_pairs
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.frontend.tensor_names import SQUASHING
from onnxcshap.frontend.walker import (
    Refusal,
    UnsupportedNodes,
    is_custom,
    label,
    nodes_on_data,
    tensors_read,
)

_TENSORS_NAMED = 4
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
_NOT_NUMBERS = (*_COMPARISONS, "Not", "And", "Or", "ArgMax", "Cast")
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_PICKING = (*_VIEWS, "Gather", "Slice", "Split", "ReduceMax")

Lower = Callable[[Sequence[str]], Mapping[str, Tensor]]


def _is_refused(node: gs.Node, refusals: Sequence[Refusal]) -> bool:
    graphs = [value for value in node.attrs.values() if isinstance(value, gs.Graph)]
    inner = (_is_refused(each, refusals) for graph in graphs for each in graph.nodes)
    return label(node) in {refusal.node for refusal in refusals} or any(inner)


def _lost(model: Model, refusals: Sequence[Refusal]) -> set[str]:
    """The tensors behind the refused nodes."""
    lost = set[str]()
    for node in model.graph.nodes:
        if any(t.name in lost for t in tensors_read(node)) or _is_refused(node, refusals):
            lost.update(tensor.name for tensor in node.outputs if tensor.name)
    return lost


def _frontier(model: Model, refusals: Sequence[Refusal]) -> list[str]:
    """The last tensors before the refused nodes. If some are scores, then those alone."""
    lost, inputs = _lost(model, refusals), {port.name for port in model.inputs}
    sound: dict[str, str] = {}  # what to name in each tensor's place
    scores, taken, joining = set[str](), list[str](), list[str]()
    for node in nodes_on_data(model):
        read, made = [t.name for t in tensors_read(node)], [t.name for t in node.outputs]
        sources = [sound[name] for name in read if name in sound]
        if not lost.isdisjoint(made):
            (taken if _is_refused(node, refusals) else joining).extend(sources)
        elif node.op in _NOT_NUMBERS or (node.op in _PICKING and scores.intersection(sources[:1])):
            sound |= {name: source for name in made for source in sources[:1]}
        else:
            sound |= {name: name for name in made}
            scores.update(made if node.op in SQUASHING else ())
    found = [name for name in (*taken, *joining) if name in scores] or taken or joining
    return [name for name in dict.fromkeys(found) if name not in inputs]


def _lowered(model: Model, lower: Lower, names: Sequence[str]) -> dict[str, Tensor]:
    """Those that can be, and that vary."""
    try:
        tensors = lower(names) if names else {}
    except UnsupportedNodes as error:
        lost = _lost(model, error.refusals)
        rest = [name for name in names if name not in lost]
        return _lowered(model, lower, rest) if len(rest) < len(names) else {}
    except (UnsupportedError, ModelError):
        return {}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if hasattr(tensor, "shape") and tensor.size and not isinstance(tensor, Constant)
    }


def _listed(title: str, tensors: Mapping[str, Tensor]) -> list[str]:
    named = [f"{name!r} {list(t.shape)}" for name, t in tensors.items() if t.dtype.kind in "fc"]
    return [f"{title} (--output-tensor): {', '.join(named[-_TENSORS_NAMED:])}"] * bool(named)


@dataclass(frozen=True)
class WaysOn:
    output: str
    reasons: Sequence[str]
    has_custom_nodes: bool  # which ONNX Runtime cannot run either
    others: Mapping[str, Tensor]  # of the file's outputs
    last: Mapping[str, Tensor]
    settings: Sequence[str]  # single floats that choose a branch or a size

    @staticmethod
    def find(model: Model, refusals: Sequence[Refusal], lower: Lower) -> WaysOn:
        passed_over = _lost(model, refusals) | set(find_pairs(model).pairs.values())
        others = [port.name for port in model.declared_outputs if port.name not in passed_over]
        last = _frontier(model, refusals)
        found = _lowered(model, lower, [*others, *last])
        held = with_switches(model, [port.name for port in model.inputs])
        return WaysOn(
            model.outputs[0].name,
            [refusal.reason for refusal in refusals],
            any(map(is_custom, nodes_on_data(model))),
            {name: found[name] for name in others if name in found},
            {name: found[name] for name in last if name in found},
            [port.name for port in held.inputs if port not in model.inputs],
        )

    def tensors(self) -> list[str]:
        inner = {name: tensor for name, tensor in self.last.items() if name not in self.others}
        return [
            *[f"If {name!r} is a setting, hold it still: --fixed {name}" for name in self.settings],
            *_listed("Outputs that can be explained", self.others),
            *_listed("The last tensors that can be explained", inner),
        ]

    def methods(self) -> list[str]:
        if self.has_custom_nodes:
            return [
                "A few lines of Python can add an operator: --plugin FILE.py (docs/extending.md)"
            ]
        if any(RANDOM in reason for reason in self.reasons):
            return []
        condition = f", if {self.output!r} has the same size for every input"
        return [
            "The methods occlusion, shapley, kernel-shap and lime only run the model, and can do "
            f"so through ONNX Runtime{condition * (SHAPED_BY_DATA in self.reasons)}: explain with "
            "--method shapley, and --groups if there are many features"
        ]
