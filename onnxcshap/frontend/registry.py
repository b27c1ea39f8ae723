"""The table of ONNX operators that can be lowered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnxcshap.frontend.tensor import Tensor

Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[tuple[str, str], Lowering] = {}


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. `run(inputs, outer)` lowers it, with `outer` in place of `captured`."""

    captured: Mapping[str, Tensor]
    run: Callable[[Sequence[Tensor], Mapping[str, Tensor]], list[Tensor]]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.run(inputs, self.captured)


@dataclass(frozen=True)
class OnnxNode:
    """What a lowering may know of its node, apart from the inputs."""

    op_type: str
    opset: int
    attrs: Mapping[str, Any]  # tensors are Constants, and graphs are Subgraphs
    wanted: tuple[bool, ...]  # for each output, whether anything reads it

    def get(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def setting(self, name: str, operand: Tensor | None, default: Any = None) -> Any:
        """Numbers that older opsets give as an attribute and newer ones as an input."""
        return self.get(name, default) if operand is None else operand.value.tolist()


def op(*op_types: str, domain: str = "") -> Callable[[L], L]:
    """Registers `lowering(node, *inputs)` for these operators. An omitted input is None."""

    def register(lowering: L) -> L:
        for op_type in op_types:
            LOWERINGS[domain, op_type] = lowering
        return lowering

    return register
