"""Writing small ONNX graphs by hand."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Tensor:
    """A named value. Arithmetic on it adds nodes to its graph."""

    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__

    def __init__(self, graph, name):
        self.graph = graph
        self.name = name

    def op(self, op_type, *others, **attributes):
        return self.graph.op(op_type, self, *others, **attributes)

    def __add__(self, other):
        return self.op("Add", other)

    def __sub__(self, other):
        return self.op("Sub", other)

    def __mul__(self, other):
        return self.op("Mul", other)

    def __rmul__(self, other):
        return self.graph.op("Mul", other, self)

    def __truediv__(self, other):
        return self.op("Div", other)


class Graph:
    def __init__(self):
        self.inputs, self.constants, self.nodes = [], [], []

    def input(self, name, shape, batch="batch", element_type=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, element_type, [batch, *shape]))
        return Tensor(self, name)

    def constant(self, value):
        """Integers become int64, and everything else float32."""
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return Tensor(self, name)

    def op(self, op_type, *operands, results=1, **attributes):
        inputs = [(v if isinstance(v, Tensor) else self.constant(v)).name for v in operands]
        name = f"{op_type}{len(self.nodes)}"
        outputs = [Tensor(self, f"{name}_{index}") for index in range(results)]
        output_names = [output.name for output in outputs]
        self.nodes.append(helper.make_node(op_type, inputs, output_names, name, **attributes))
        return outputs[0] if results == 1 else outputs

    def model(self, output, shape, opset=18):
        """The model whose output `y` is this tensor; `shape` leaves out the batch."""
        nodes = [*self.nodes, helper.make_node("Identity", [output.name], ["y"])]
        result = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, *shape])
        graph = helper.make_graph(nodes, "test", self.inputs, [result], self.constants)
        others = sorted({node.domain for node in nodes} - {""})
        opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(d, 1) for d in others]]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)
