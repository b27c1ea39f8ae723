"""Recurrent layers. The inputs of all steps are projected at once, and the rest is a scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.loops import scan
from onnxcshap.frontend.registry import LOWERINGS, OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, full, stack
from onnxcshap.graph.formula import maximum, minimum, tanh, where

_Activation = Callable[[Tensor], Tensor]

_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
# How many of alpha and beta each activation takes from the node's lists.
_PARAMETERS = {
    "Relu": 0,
    "Tanh": 0,
    "Sigmoid": 0,
    "Softsign": 0,
    "Softplus": 0,
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Elu": 1,
    "HardSigmoid": 2,
    "Affine": 2,
    "ScaledTanh": 2,
}


def _activation(name: str, attrs: dict[str, float], opset: int) -> _Activation:
    if name == "Affine":
        return lambda x: x * attrs.get("alpha", 1) + attrs.get("beta", 0)
    if name == "ScaledTanh":
        return lambda x: tanh(x * attrs.get("beta", 1)) * attrs.get("alpha", 1)
    lowering: Callable[..., Tensor] = LOWERINGS["", name]  # type: ignore[assignment]
    return lambda x: lowering(OnnxNode(name, opset, attrs, (True,)), x)


def _activations(node: OnnxNode, directions: int) -> list[_Activation]:
    lists = {key: list(node.get(f"activation_{key}", [])) for key in ("alpha", "beta")}
    spelling = {name.lower(): name for name in _PARAMETERS}
    functions = []
    for given in node.get("activations") or _DEFAULT_ACTIVATIONS[node.op_type] * directions:
        text = given.decode() if isinstance(given, bytes) else given
        if (name := spelling.get(text.lower())) is None:
            raise UnsupportedError(f"no rule for the activation {text!r}")
        attrs = {key: lists[key].pop(0) for key in list(lists)[: _PARAMETERS[name]] if lists[key]}
        functions.append(_activation(name, attrs, node.opset))
    return functions


@dataclass(frozen=True)
class _Cell:
    """One direction's step, from the projected input and the state to the next state."""

    node: OnnxNode
    activations: Sequence[_Activation]
    recurrence: Tensor  # (hidden, gates · hidden)
    bias: Tensor
    peepholes: Tensor
    product: Callable[[Tensor, Tensor], Tensor]

    def _gate(self, number: int, x: Tensor) -> Tensor:
        clip = self.node.get("clip")
        return self.activations[number](x if clip is None else minimum(maximum(x, -clip), clip))

    def _split(self, gates: Tensor) -> list[Tensor]:
        size = self.recurrence.shape[0]
        return [gates[..., start : start + size] for start in range(0, gates.shape[-1], size)]

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(0, x + (matmul(h, self.recurrence) + self.bias))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        resets_last = self.node.get("linear_before_reset", 0)
        early = h.shape[-1] * (3 if resets_last else 2)
        xz, xr, xn = self._split(x)
        hz, hr, *hn = self._split(matmul(h, self.recurrence[:, :early]) + self.bias[:early])
        update, reset = self._gate(0, xz + hz), self._gate(0, xr + hr)
        if resets_last:
            recalled = reset * hn[0]
        else:
            recalled = matmul(reset * h, self.recurrence[:, early:]) + self.bias[early:]
        return [(1 - update) * self._gate(1, xn + recalled) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        recalled = self._split(self.product(h, self.recurrence) + self.bias)
        i, o, f, g = (a + b for a, b in zip(self._split(x), recalled, strict=True))
        peep_i, peep_o, peep_f = self._split(self.peepholes)
        admit = self._gate(0, i + peep_i * c)
        keep = 1 - admit if self.node.get("input_forget", 0) else self._gate(0, f + peep_f * c)
        c = keep * c + admit * self._gate(1, g)
        return [self._gate(0, o + peep_o * c) * self.activations[2](c), c]

    def run(
        self, projected: Tensor, states: Sequence[Tensor], live: Tensor | None, backwards: bool
    ) -> list[Tensor]:
        """The output at each step, and the last states. Past a sequence's end, nothing changes."""

        def body(
            old: Sequence[Tensor], rows: Sequence[Tensor]
        ) -> tuple[list[Tensor], list[Tensor]]:
            new = getattr(self, self.node.op_type.lower())(rows[0], *old)
            if live is None:
                return new, new[:1]
            kept = [
                where(rows[1], a, 0) + where(rows[1], 0, b) for a, b in zip(new, old, strict=True)
            ]
            return kept, [where(rows[1], new[0], 0)]

        last, outputs = scan(
            body, states, [projected] if live is None else [projected, live], backwards
        )
        return outputs + last


@op("RNN", "GRU", "LSTM")
def recurrent(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    product: Callable[[Tensor, Tensor], Tensor] = matmul,  # a quantised LSTM has its own
) -> list[Tensor]:
    """A scan of the cell, with the values of the unrolled graph."""
    batch_first = node.get("layout", 0)
    x = x.moveaxis(0, 1) if batch_first else x
    steps, batch, _ = x.shape
    directions, width, hidden = recurrence.shape
    biases = biases or full((directions, 2 * width), 0, x.dtype)
    peepholes = peepholes or full((directions, 3 * hidden), 0, x.dtype)
    states = [
        full((directions, batch, hidden), 0, x.dtype)
        if state is None
        else state.moveaxis(0, batch_first)
        for state in (first_h, first_c)[: 1 + (node.op_type == "LSTM")]
    ]
    live = None if lengths is None else lengths[:, None] > Constant(np.arange(steps)[:, None, None])
    if isinstance(live, Constant) and live.value.all():
        live = None
    activations, count = _activations(node, directions), len(_DEFAULT_ACTIVATIONS[node.op_type])
    results = []
    for d in range(directions):
        cell = _Cell(
            node,
            activations[d * count :],
            recurrence[d].transpose(1, 0),
            biases[d, width:],
            peepholes[d],
            product,
        )
        projected = product(x, weights[d].transpose(1, 0)) + biases[d, :width]
        backwards = d == 1 or node.get("direction") == "reverse"
        results.append(cell.run(projected, [state[d] for state in states], live, backwards))
    outputs, *last = (stack(values, -3) for values in zip(*results, strict=True))
    return [t.moveaxis(-2, 0) if batch_first else t for t in (outputs, *last)]
