"""A variational network for MRI (Sriram et al., 2020) of clinical size, with random weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.growing import Writer

SIDE, CHANNELS, POOLS = 320, 18, 4


def unet(writer: Writer, x: str, inputs: int, width: int, pools: int) -> str:
    def normalised(y: str, channels: int) -> str:
        ones = np.ones(channels, np.float32)
        y = writer.op("InstanceNormalization", y, writer.constant(ones), writer.constant(0 * ones))
        return writer.op("LeakyRelu", y, alpha=0.2)

    def block(y: str, fan_in: int) -> str:
        for channels in (fan_in, width):
            filters = writer.random(width, channels, 3, 3, fan_in=9 * channels)
            y = normalised(writer.op("Conv", y, filters, pads=[1] * 4), width)
        return y

    top = block(x, inputs)
    if not pools:
        return top
    pooled = writer.op("AveragePool", top, kernel_shape=[2, 2], strides=[2, 2])
    below = unet(writer, pooled, width, 2 * width, pools - 1)
    filters = writer.random(2 * width, width, 2, 2, fan_in=2 * width)
    up = normalised(writer.op("ConvTranspose", below, filters, strides=[2, 2]), width)
    return block(writer.op("Concat", top, up, axis=1), 2 * width)


def varnet(coils: int, cascades: int) -> onnx.ModelProto:
    """From k-space `x`, with the coils' maps `sens`, to a magnitude image."""
    writer = Writer([coils, SIDE, SIDE, 2])
    op = writer.op

    def fourier(y: str, inverse: int) -> str:
        for axis in (2, 3):
            y = op("DFT", y, "", writer.constant(np.array(axis)), inverse=inverse)
        return op("Mul", y, writer.constant(np.float32(SIDE if inverse else 1 / SIDE)))

    def times_maps(y: str, conjugate: bool) -> str:
        (a, b), (c, d) = ([op("Slice", z, [i], [i + 1], [-1]) for i in (0, 1)] for z in (y, "sens"))
        d = op("Neg", d) if conjugate else d
        real = op("Sub", op("Mul", a, c), op("Mul", b, d))
        return op("Concat", real, op("Add", op("Mul", a, d), op("Mul", b, c)), axis=-1)

    k, measured = "x", writer.constant((np.arange(SIDE) % 4 == 0).astype(np.float32)[:, None])
    for _ in range(cascades):
        image = op("ReduceSum", times_maps(fourier(k, 1), True), [1], keepdims=0)
        y = unet(writer, op("Transpose", image, perm=[0, 3, 1, 2]), 2, CHANNELS, POOLS)
        y = op("Conv", y, writer.random(2, CHANNELS, 1, 1, fan_in=100 * CHANNELS))
        y = op("Unsqueeze", op("Transpose", y, perm=[0, 2, 3, 1]), [1])
        k = op("Sub", k, op("Mul", op("Sub", k, "x"), measured))
        k = op("Sub", k, fourier(times_maps(y, False), 0))
    model = writer.model(op("ReduceL2", fourier(k, 1), [1, 4], keepdims=0))
    maps = helper.make_tensor_value_info("sens", onnx.TensorProto.FLOAT, [1, *writer.shape])
    model.graph.input.append(maps)
    return model


def write_job(coils: int, cascades: int, folder: Path) -> None:
    onnx.save(varnet(coils, cascades), folder / "model.onnx")
    x, sens, noise = np.random.default_rng(0).standard_normal((3, 1, coils, SIDE, SIDE, 2), "f")
    np.savez(folder / "inputs.npz", x=x, sens=sens / np.float32(2 * coils) ** 0.5)
    np.savez(folder / "background.npz", x=noise / 10)
    region = np.zeros((SIDE, SIDE), np.float32)
    region[150:170, 182:202] = 1 / 400
    np.save(folder / "region.npy", region)
