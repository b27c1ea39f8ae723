"""Models whose input can be made larger, written as plain ONNX with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass
class Writer:
    shape: list[int]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def constant(self, value: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape: int, fan_in: int) -> str:
        return self.constant((self.rng.normal(size=shape) / fan_in**0.5).astype(np.float32))

    def op(self, op_type: str, *inputs: str | list[int], **attributes: object) -> str:
        names = [i if isinstance(i, str) else self.constant(np.array(i)) for i in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def model(self, output: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, *self.shape])
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "growing", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def convolutions(shape: list[int], widths: list[int]) -> tuple[Writer, str]:
    writer, y = Writer(shape), "x"
    for inputs, outputs in zip([shape[0], *widths], widths, strict=False):
        filters = writer.random(outputs, inputs, 3, 3, fan_in=9 * inputs)
        y = writer.op("Relu", writer.op("Conv", y, filters, pads=[1] * 4))
    return writer, y


def segmenter(times: int) -> onnx.ModelProto:
    """Four layers. At ten times, a scene of 750 × 1024."""
    writer, y = convolutions([6, *{1: (240, 320), 10: (750, 1024)}[times]], [16, 16, 16, 8])
    return writer.model(writer.op("Softmax", y, axis=1))


def spectrogram_classifier(times: int) -> onnx.ModelProto:
    """Four layers on 300 frames of 257 bins."""
    writer, y = convolutions([1, 257, 300 * times], [16, 16, 32, 32])
    means = writer.op("ReduceMean", y, [2, 3], keepdims=0)
    return writer.model(writer.op("MatMul", means, writer.random(32, 10, fan_in=32)))


def inverse_stft(times: int) -> onnx.ModelProto:
    """One ConvTranspose on 20 frames."""
    writer = Writer([514, 20 * times])
    filters = writer.random(514, 1, 512, fan_in=514)
    return writer.model(writer.op("ConvTranspose", "x", filters, strides=[256]))


def encoder(times: int, width: int = 256, heads: int = 4) -> onnx.ModelProto:
    """Four blocks of attention on 100 tokens."""
    tokens, y = 100 * times, "x"
    writer = Writer([tokens, width])

    def dense(x: str, inputs: int = width, outputs: int = width) -> str:
        return writer.op("MatMul", x, writer.random(inputs, outputs, fan_in=inputs))

    def by_head(x: str, order: list[int]) -> str:
        return writer.op("Transpose", writer.op("Reshape", x, [tokens, heads, -1]), perm=order)

    def normalised(x: str) -> str:
        return writer.op("LayerNormalization", x, writer.random(width, fan_in=1))

    for _ in range(4):
        x = normalised(y)
        scores = writer.op("MatMul", by_head(dense(x), [1, 0, 2]), by_head(dense(x), [1, 2, 0]))
        mixed = writer.op("MatMul", writer.op("Softmax", scores), by_head(dense(x), [1, 0, 2]))
        joined = writer.op(
            "Reshape", writer.op("Transpose", mixed, perm=[1, 0, 2]), [1, tokens, -1]
        )
        y = writer.op("Add", y, dense(joined))
        hidden = writer.op("Gelu", dense(normalised(y), width, 4 * width))
        y = writer.op("Add", y, dense(hidden, 4 * width))
    return writer.model(dense(writer.op("ReduceMean", y, [1], keepdims=0), width, 10))


GROWING: dict[str, Callable[[int], onnx.ModelProto]] = {
    "segmenter, 240×320 pixels": segmenter,
    "classifier, 300 frames": spectrogram_classifier,
    "inverse STFT, 20 frames": inverse_stft,
    "encoder, 100 tokens": encoder,
}
