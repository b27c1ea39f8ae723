"""Standard operators with no lowering, folded by ONNX's own evaluator where all is constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.loops import PerTurn
from onnxcshap.frontend.registry import OnnxNode
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.plumbing.arrays import Array


def can_fold(domain: str, op_type: str, inputs: Sequence[Tensor | None]) -> bool:
    return (
        not domain
        and onnx.defs.has(op_type)
        and all(isinstance(t, Constant | PerTurn) for t in inputs)
    )


def _check_result_sizes(proto: onnx.NodeProto, opset: int, feeds: Mapping[str, Array]) -> None:
    """ONNX's shape inference tells how large the results are before they are made."""
    data = {name: onnx.numpy_helper.from_array(array, name) for name, array in feeds.items()}
    types = {n: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for n, t in data.items()}
    try:
        schema = onnx.defs.get_schema(proto.op_type, opset)
        results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise ValueError(error) from None
    for result in results.values():
        check_size(dim.dim_value for dim in result.tensor_type.shape.dim)


def fold(node: OnnxNode, *inputs: Tensor | None) -> list[Tensor]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feeds = {f"x{i}": tensor.value for i, tensor in enumerate(inputs) if tensor is not None}
    attrs: dict[str, Any] = {
        name: onnx.numpy_helper.from_array(value.value) if isinstance(value, Constant) else value
        for name, value in node.attrs.items()
    }
    names = ["" if tensor is None else f"x{i}" for i, tensor in enumerate(inputs)]
    outputs = [f"y{i}" for i in range(len(node.wanted))]
    proto = onnx.helper.make_node(node.op_type, names, outputs, **attrs)
    _check_result_sizes(proto, node.opset, feeds)
    try:
        values = ReferenceEvaluator(proto, opsets={"": node.opset}).run(None, feeds)
    except (NotImplementedError, RuntimeError):
        raise UnsupportedError("no rule for this operator") from None
    return [Constant(value) for value in values]
