"""Models of a few operators, of any type and domain, and what their explanations must satisfy."""

import numpy as np
from graphs import Graph, Tensor
from judge import assert_sums_match
from measures import relative_error
from onnx import helper, numpy_helper

from onnxcshap import Explainer

MICROSOFT = "com.microsoft"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class TypedGraph(Graph):
    """NumPy's values keep their types, and None is an omitted input."""

    def constant(self, value):
        if value is None:
            return Tensor(self, "")
        if not isinstance(value, np.ndarray | np.generic):
            return super().constant(value)
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return Tensor(self, name)


def model_of(body, shape, opset=23, dtype=np.float32):
    """The model y = body(x), where one example of x has this shape."""
    graph = TypedGraph()
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = graph.model(body(graph.input("x", shape, 1, element_type)), [], opset)
    model.graph.output[0].ClearField("type")
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
    model.ir_version = 11
    return model


def samples_for(model, dtype=np.float32):
    """Inputs and a background."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    return normal(2, *shape, seed=1).astype(dtype), normal(3, *shape, seed=2).astype(dtype)


def explained(model, inputs=None, background=None, targets="all", **options):
    if inputs is None:
        inputs, background = samples_for(model)
    return Explainer(model, background, device="cpu", threads=1, **options)(inputs, targets)


def _as_complex(outputs):
    return outputs[0][..., 0] + 1j * outputs[0][..., 1]


def assert_sums(model, inputs=None, background=None, targets="all"):
    """The sums are ONNX Runtime's own. Returns the explanation."""
    if inputs is None:
        inputs, background = samples_for(model)
    e = explained(model, inputs, background, targets)
    complex_output = {"pick": _as_complex} if np.iscomplexobj(e.outputs) else {}
    assert_sums_match(model, {"x": inputs}, {"x": background}, e, **complex_output)
    return e


def assert_same_parts(found, expected):
    assert relative_error(found.parts, expected.parts) < 1e-4
