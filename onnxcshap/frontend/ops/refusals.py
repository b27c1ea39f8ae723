"""Operators that no explanation can go through, each refused with its reason."""

from __future__ import annotations

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.folding import can_fold, fold
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor

SHAPED_BY_DATA = "the shape of its result depends on the data"
RANDOM = (
    "its result is random, so there is no one function to explain; "
    "export the model in evaluation mode, or make the noise an input"
)


@op("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
@op("Bernoulli", "Multinomial")
def random(node: OnnxNode, *inputs: Tensor) -> Tensor:
    """Refused: the result is random."""
    raise UnsupportedError(RANDOM)


@op("NonZero", "Unique", "NonMaxSuppression")
def shaped_by_data(node: OnnxNode, *inputs: Tensor | None) -> list[Tensor]:
    """Refused unless all inputs are constant: the shape of the result depends on the data."""
    if not can_fold("", node.op_type, [tensor for tensor in inputs if tensor is not None]):
        raise UnsupportedError(SHAPED_BY_DATA)
    return fold(node, *inputs)
