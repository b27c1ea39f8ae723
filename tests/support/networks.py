"""ONNX models for the layer lists of `definitions`, in each way of laying out complex values."""

import math
from dataclasses import dataclass

import numpy as np
from definitions import (
    EPSILON,
    MODRELU_THRESHOLD,
    Activation,
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    MagnitudePool,
    Product,
    RealHead,
    Residual,
    per_channel,
)
from graphs import Graph
from onnx import TensorProto

END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Layout:
    """How the input and the hidden values are packed, and whether weights are 2x2 blocks."""

    input: str
    hidden: str
    block_weights: bool = False


LAYOUTS = {
    "two-inputs": Layout("apart", "apart"),
    "imag-input-first": Layout("apart-imag-first", "apart"),
    "trailing": Layout("trailing", "trailing"),
    "halves": Layout("halves", "halves", block_weights=True),
    "interleaved": Layout("interleaved", "interleaved"),
    "imag-half-first": Layout("halves", "halves-imag-first"),
    "imag-block-first": Layout("halves", "halves-imag-first", block_weights=True),
}


def lay_out(real, imag, layout):
    """Two arrays of (samples, channels, *positions), as the model's inputs by name."""
    match LAYOUTS[layout].input:
        case "apart":
            return {"re": real, "im": imag}
        case "apart-imag-first":
            return {"im": imag, "re": real}
        case "trailing":
            return {"x": np.stack([real, imag], -1)}
        case "halves":
            return {"x": np.concatenate([real, imag], 1)}
        case "interleaved":
            return {"x": np.stack([real, imag], 2).reshape(len(real), -1, *real.shape[2:])}
    raise ValueError(layout)


def feed(z, layout):
    return lay_out(z.real.astype(np.float32), z.imag.astype(np.float32), layout)


@dataclass
class Value:
    """A complex tensor in the graph. `zeros` has its shape, for a batch of one."""

    tensors: list
    packing: str
    zeros: np.ndarray

    @property
    def parts(self):
        """The real and the imaginary part, or the real part alone if there is no other."""
        packed, channels = self.tensors[0], self.zeros.shape[1]
        match self.packing:
            case "apart" | "real":
                parts = self.tensors
            case "apart-imag-first":
                parts = self.tensors[::-1]
            case "trailing":
                parts = [packed.op("Gather", part, axis=-1) for part in (0, 1)]
            case "halves":
                parts = packed.op("Split", [channels] * 2, axis=1, results=2)
            case "halves-imag-first":
                parts = [packed.op("Slice", [at], [at + channels], [1]) for at in (channels, 0)]
            case "interleaved":
                parts = [packed.op("Slice", [part], [END], [1], [2]) for part in (0, 1)]
        return parts


def pack(parts, packing, zeros):
    def stack(axis):
        real, imag = (part.op("Unsqueeze", [axis]) for part in parts)
        return real.op("Concat", imag, axis=axis)

    if len(parts) == 1:
        return Value(parts, "real", zeros)
    real, imag = parts
    match packing:
        case "apart":
            tensors = parts
        case "trailing":
            tensors = [stack(-1)]
        case "halves":
            tensors = [real.op("Concat", imag, axis=1)]
        case "halves-imag-first":
            tensors = [imag.op("Concat", real, axis=1)]
        case "interleaved":
            tensors = [stack(2).op("Reshape", [0, 2 * zeros.shape[1], *zeros.shape[2:]])]
    return Value(tensors, packing, zeros)


def magnitude(real, imag, guard=None):
    squares = real * real + imag * imag
    return (squares if guard is None else squares + guard).op("Sqrt")


def activation(name, real, imag):
    match name:
        case "modrelu":
            size = magnitude(real, imag, EPSILON)
            gain = (size - MODRELU_THRESHOLD).op("Relu") / size
        case "zrelu":
            inside = real.op("Greater", 0.0).op("And", imag.op("Greater", 0.0))
            gain = inside.op("Cast", to=TensorProto.FLOAT)
        case "cardioid":
            gain = 0.5 * (real / magnitude(real, imag, EPSILON) + 1.0)
        case "tilted-swish":
            gain = (real + 0.5 * imag).op("Sigmoid")
        case "exp":
            size = real.op("Exp")
            return [size * imag.op("Cos"), size * imag.op("Sin")]
        case "square":
            return [real * real - imag * imag, 2.0 * real * imag]
        case "real-gate":
            return [(magnitude(real, imag) - 1.0).op("Sigmoid")]
        case "magnitude":
            return [magnitude(real, imag)]
    return [real * gain, gain * imag]


def window_attributes(kernel, stride, padding=0):
    rank = len(kernel)
    return {"kernel_shape": kernel, "strides": [stride] * rank, "pads": [padding] * 2 * rank}


def real_map(layer, tensor, weight, *bias, groups=None):
    if isinstance(layer, Dense):
        return tensor.op("Flatten").op("Gemm", weight, *bias, transB=1)
    kernel = weight.shape[2:]
    attributes = window_attributes(kernel, layer.stride, layer.padding)
    dilations = [layer.dilation] * len(kernel)
    return tensor.op(
        "Conv", weight, *bias, dilations=dilations, group=groups or layer.groups, **attributes
    )


def four_products(layer, real, imag):
    weight, bias = layer.weight, layer.bias
    return [
        real_map(layer, real, weight.real, bias.real) - real_map(layer, imag, weight.imag),
        real_map(layer, imag, weight.real, bias.imag) + real_map(layer, real, weight.imag),
    ]


def three_products(layer, real, imag):
    weight, bias = layer.weight, layer.bias
    reals, imags = real_map(layer, real, weight.real), real_map(layer, imag, weight.imag)
    sums = real_map(layer, real + imag, weight.real + weight.imag)
    return [reals - imags + bias.real, sums - reals - imags + bias.imag]


def block_product(layer, value, packing):
    """One real map from a tensor of two halves to another."""
    weight = layer.ungrouped_weight() if isinstance(layer, Conv) else layer.weight
    order_in, order_out = (1 if each == "halves" else -1 for each in (value.packing, packing))
    rows = [[weight.real, -weight.imag], [weight.imag, weight.real]]
    block = np.concatenate([np.concatenate(row[::order_in], 1) for row in rows[::order_out]])
    bias = np.concatenate([layer.bias.real, layer.bias.imag][::order_out])
    return real_map(layer, value.tensors[0], block, bias, groups=1)


def real_head(layer, real, imag):
    both = real.op("Concat", imag, axis=1)
    weight = np.concatenate([layer.weight.real, -layer.weight.imag], 1)
    return [real_map(layer, both, weight, layer.bias.real)]


def batch_norm(layer, real, imag, zeros):
    mean, shift = per_channel(layer.mean, zeros), per_channel(layer.shift, zeros)
    real, imag = real - mean.real, imag - mean.imag
    return [
        per_channel(row[0], zeros) * real + per_channel(row[1], zeros) * imag + offset
        for row, offset in zip(layer.matrix, (shift.real, shift.imag), strict=True)
    ]


def magnitude_pool(layer, real, imag, zeros):
    attributes = window_attributes(layer.kernel, layer.stride, layer.padding)
    _, winners = magnitude(real, imag).op("MaxPool", results=2, **attributes)
    within_channel = winners.op("Mod", math.prod(zeros.shape[2:])).op("Reshape", [0, 0, -1])
    return [
        part.op("Reshape", [0, 0, -1])
        .op("GatherElements", within_channel, axis=2)
        .op("Reshape", [0, *layer(zeros).shape[1:]])
        for part in (real, imag)
    ]


def multiply(left, right):
    if len(left) == 1:
        return [left[0] * part for part in right]
    return [left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]]


def write_layer(layer, value, layout):
    zeros = np.zeros_like(layer(value.zeros))

    def along(branch):
        return write_layers(branch, value, layout)

    match layer:
        case Activation("crelu"):
            return Value([tensor.op("Relu") for tensor in value.tensors], value.packing, zeros)
        case Activation(name):
            parts = activation(name, *value.parts)
        case RealHead():
            parts = real_head(layer, *value.parts)
        case Dense(gauss=True):
            parts = three_products(layer, *value.parts)
        case Conv() | Dense() if layout.block_weights:
            return Value([block_product(layer, value, layout.hidden)], layout.hidden, zeros)
        case Conv() | Dense():
            parts = four_products(layer, *value.parts)
        case BatchNorm():
            parts = batch_norm(layer, *value.parts, value.zeros)
        case AveragePool(kernel, stride):
            attributes = window_attributes(kernel, stride)
            parts = [part.op("AveragePool", **attributes) for part in value.parts]
        case MagnitudePool():
            parts = magnitude_pool(layer, *value.parts, value.zeros)
        case Residual(branch, shortcut):
            parts = [a + b for a, b in zip(along(branch).parts, along(shortcut).parts, strict=True)]
        case Product(left, right):
            parts = multiply(along(left).parts, along(right).parts)
    return pack(parts, layout.hidden, zeros)


def write_layers(layers, value, layout):
    for layer in layers:
        value = write_layer(layer, value, layout)
    return value


def build_model(layers, shape, layout):
    """The model for complex samples of this shape. A complex output has a last axis of 2."""
    graph, zeros = Graph(), np.zeros((1, *shape), complex)
    inputs = [graph.input(name, array.shape[1:]) for name, array in feed(zeros, layout).items()]
    result = write_layers(layers, Value(inputs, LAYOUTS[layout].input, zeros), LAYOUTS[layout])
    output_shape = result.zeros.shape[1:]
    if result.packing == "real":
        return graph.model(result.tensors[0], output_shape)
    return graph.model(pack(result.parts, "trailing", result.zeros).tensors[0], (*output_shape, 2))
