"""Measures the coefficients in aᵢ = α·Tᵢᵅ + γ·Tᵢᵞ + Σ cᵢ(S)·I(S), by running methods on probes.

A probe has three features, x = (1, 1, 1) and r = 0, and an output for each kind of term:

    2·x₁                          a first-order term, for α
    relu(x₁ − ½)                  and an independent one, for γ
    relu(3·x₁ + x₂ − 3)           and an interaction, for the members' c
    3·x₀ − relu(x₁ + x₂ − 1.5)    an interaction that x₀ is not part of, for an outsider's c
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcshap.explainer import Explainer
from onnxcshap.plumbing.arrays import Array
from onnxcshap.taylor.expansion import interactions

_EXPAND_AT_INPUT = (
    "gradient",
    "gradient-x-input",
    "guided-z",
    "guided-c",
    "lrp-epsilon",
    "gradcam",
)
_OPTIONS: dict[str, dict[str, Any]] = {
    "integrated-gradients": {"steps": 1024},
    "expected-gradients": {"samples": 2**14},
    "gradcam": {"layer": "features"},
}
_TOLERANCE = 0.005  # half the last digit shown; the paths' integrals across a kink are closer


@dataclass(frozen=True)
class Coefficients:
    """None where the values are no weighted sum of the terms: they change with the unit of x."""

    method: str
    at_input: bool
    alpha: float | None = None
    gamma: float | None = None
    members: tuple[float, float] | None = None  # of an interaction, to which they bring 3 and 1
    outsider: float | None = None

    @property
    def keeps_own_terms(self) -> bool:
        """Principle 1: a feature gets its own terms, and part of its own interactions only."""
        if self.members is None:
            return False
        found = np.array([self.alpha, self.gamma, self.outsider], float)
        return np.allclose(found, [1, 1, 0], 0, _TOLERANCE) and min(self.members) > _TOLERANCE

    @property
    def shares_interactions(self) -> bool:
        """Principle 2: the members' shares of an interaction add up to all of it."""
        return self.members is not None and abs(sum(self.members) - 1) <= _TOLERANCE


def _probe(unit: float, with_positions: bool) -> onnx.ModelProto:
    """The probe, with x measured in other units. Its features are three channels."""
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def add(op_type: str, *operands: str | Array, name: str = "", **attributes: Any) -> str:
        names = [a if isinstance(a, str) else f"c{len(nodes)}_{i}" for i, a in enumerate(operands)]
        given = zip(operands, names, strict=True)
        constants.extend(numpy_helper.from_array(a, n) for a, n in given if not isinstance(a, str))
        nodes.append(helper.make_node(op_type, names, [name or f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def dense(source: str, weights: list[float], bias: float = 0, scale: float = unit) -> str:
        return add("Gemm", source, np.array(weights)[:, None] / scale, np.array([bias], float))

    x = add("Flatten", add("Identity", "x", name="features"))
    pair = add("Relu", dense(x, [0, 1, 1], -1.5))
    outputs = [
        dense(x, [0, 2, 0]),
        add("Relu", dense(x, [0, 1, 0], -0.5)),
        add("Relu", dense(x, [0, 3, 1], -3)),
        dense(add("Concat", x, pair, axis=1), [3 / unit, 0, 0, -1], scale=1),
    ]
    add("Concat", *outputs, name="y", axis=1)
    shapes = {"x": [1, 3] + [1] * with_positions, "y": [1, 4]}
    ports = [
        [helper.make_tensor_value_info(n, onnx.TensorProto.DOUBLE, s)] for n, s in shapes.items()
    ]
    graph = helper.make_graph(nodes, "probe", ports[0], ports[1], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@cache
def _terms(at_input: bool) -> tuple[Array, Array, Array]:
    """First-order and independent terms as (features, outputs), and each output's interaction."""
    x, r = np.ones((1, 3)), np.zeros((1, 3))
    found = interactions(
        _probe(1, False), *((r, x) if at_input else (x, r)), "all", device="cpu", layout="real"
    )
    sign = -1 if at_input else 1
    return (
        sign * found.first_order[0],
        sign * found.independent[0],
        sign * found.interaction_total[0],
    )


def _solved(method: str, unit: float) -> Array:
    """α, γ, the two members' c, and the outsider's."""
    model = _probe(unit, with_positions=method == "gradcam")
    options = _OPTIONS.get(method, {})
    explainer = Explainer(model, None, method, "cpu", "float64", layout="real", **options)
    sample = np.full((1, 3, 1) if method == "gradcam" else (1, 3), unit)
    values = np.reshape(np.asarray(explainer(sample, "all").values), (3, 4))
    first, independent, interaction = _terms(method in _EXPAND_AT_INPUT)
    alpha = values[1, 0] / first[1, 0]
    gamma = (values[1, 1] - alpha * first[1, 1]) / independent[1, 1]
    left = values - alpha * first - gamma * independent
    return np.array([alpha, gamma, *(left[1:, 2] / interaction[2]), left[0, 3] / interaction[3]])


def measure(method: str) -> Coefficients:
    found, in_other_units = _solved(method, 1.0), _solved(method, 2.0)
    if not np.allclose(found, in_other_units, 0, _TOLERANCE):
        return Coefficients(method, method in _EXPAND_AT_INPUT)
    alpha, gamma, first, second, outsider = (round(float(each), 2) + 0.0 for each in found)
    return Coefficients(method, method in _EXPAND_AT_INPUT, alpha, gamma, (first, second), outsider)
