"""Complex-valued PyTorch layers on (real, imaginary) pairs of tensors, and their ONNX export."""

from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]


def magnitude(real: Tensor, imag: Tensor) -> Tensor:
    return torch.sqrt(real * real + imag * imag)


class ComplexProduct(nn.Module):
    """A complex linear map spelled as four real ones, as complex network libraries do."""

    def __init__(self, real_map: nn.Module, imag_map: nn.Module) -> None:
        super().__init__()
        self.real_map = real_map
        self.imag_map = imag_map

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return self.real_map(real) - self.imag_map(imag), self.real_map(imag) + self.imag_map(real)


def complex_map(real_map: Callable[[], nn.Module]) -> ComplexProduct:
    return ComplexProduct(real_map(), real_map())


def complex_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True
) -> ComplexProduct:
    return complex_map(lambda: nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias))


def complex_dense(inputs: int, outputs: int) -> ComplexProduct:
    return complex_map(lambda: nn.Linear(inputs, outputs))


class CReLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Explainers that hook modules need a separate one for each use.
        self.real_relu = nn.ReLU()
        self.imag_relu = nn.ReLU()

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return self.real_relu(real), self.imag_relu(imag)


class ModReLU(nn.Module):
    """Shrinks the magnitude and keeps the phase (Arjovsky et al., 2016), on (channels, time)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(-0.2 * torch.rand(channels, 1))
        self.relu = nn.ReLU()

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        size = magnitude(real, imag)
        gain = self.relu(size + self.bias) / (size + 1e-6)
        return gain * real, gain * imag


class EachPart(nn.Module):
    """Applies one real function to both parts."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return self.function(real), self.function(imag)


class MagnitudePool(nn.Module):
    """Keeps the value of largest magnitude in each window."""

    def __init__(self, kernel: int, stride: int, padding: int = 0) -> None:
        super().__init__()
        self.window = kernel, stride, padding

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        keys = magnitude(real.detach(), imag.detach())
        _, winners = nn.functional.max_pool2d(keys, *self.window, return_indices=True)

        def pick(part: Tensor) -> Tensor:
            return part.flatten(2).gather(2, winners.flatten(2)).view_as(winners)

        return pick(real), pick(imag)


class ComplexBatchNorm(nn.Module):
    """Batch norm with 2x2 whitening (Trabelsi et al., 2018), in inference form.

    The whitening and the learned scale are one matrix per channel. The statistics start random,
    so that an untrained network has no zeros or ones for an exporter to fold away.
    """

    mean: Tensor
    matrix: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        mixing = torch.eye(2) + 0.1 * torch.randn(channels, 2, 2)
        variances, axes = torch.linalg.eigh(mixing @ mixing.mT)
        whitening = axes @ torch.diag_embed(variances.rsqrt()) @ axes.mT
        scale = torch.eye(2) + 0.1 * torch.randn(channels, 2, 2)
        matrix = (scale @ whitening).permute(1, 2, 0)
        self.register_buffer("mean", 0.1 * torch.randn(2, channels, 1, 1))
        self.register_buffer("matrix", matrix.reshape(2, 2, channels, 1, 1).contiguous())
        self.register_buffer("shift", 0.1 * torch.randn(2, channels, 1, 1))

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        real, imag = real - self.mean[0], imag - self.mean[1]
        return (
            self.matrix[0, 0] * real + self.matrix[0, 1] * imag + self.shift[0],
            self.matrix[1, 0] * real + self.matrix[1, 1] * imag + self.shift[1],
        )


class ComplexLayerNorm(nn.Module):
    """Centres the last axis, and scales it to unit mean power."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(width))
        self.shift = nn.Parameter(0.1 * torch.randn(2, width))

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        real, imag = real - real.mean(-1, keepdim=True), imag - imag.mean(-1, keepdim=True)
        gain = self.scale * torch.rsqrt((real * real + imag * imag).mean(-1, keepdim=True) + 1e-5)
        return gain * real + self.shift[0], gain * imag + self.shift[1]


class PositionCode(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.code = nn.Parameter(0.1 * torch.randn(2, tokens, width))

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return real + self.code[0], imag + self.code[1]


class ComplexAttention(nn.Module):
    """Self-attention whose scores are the real part of Q·Kᴴ (Eilers and Jiang, 2023)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (complex_dense(width, width) for _ in range(4))

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        query, key, value = (
            [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in project(real, imag)]
            for project in (self.query, self.key, self.value)
        )
        scores = query[0] @ key[0].transpose(2, 3) + query[1] @ key[1].transpose(2, 3)
        weights = torch.softmax(scores / query[0].shape[-1] ** 0.5, -1)
        mixed: Pair = self.out(*((weights @ part).transpose(1, 2).flatten(2) for part in value))
        return mixed


class Flatten(nn.Module):
    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return real.flatten(1), imag.flatten(1)


class GlobalAveragePool(nn.Module):
    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return real.mean((2, 3)), imag.mean((2, 3))


class Chain(nn.Module):
    """`nn.Sequential` for pairs. With no layers it is the identity."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        for layer in self.layers:
            real, imag = layer(real, imag)
        return real, imag


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        branch, shortcut = self.branch(real, imag), self.shortcut(real, imag)
        return branch[0] + shortcut[0], branch[1] + shortcut[1]


class Skip(nn.Module):
    """A U-Net's skip connection: the branch's channels, padded to size, after the input's."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        def join(kept: Tensor, new: Tensor) -> Tensor:
            missing = (0, kept.shape[3] - new.shape[3], 0, kept.shape[2] - new.shape[2])
            return torch.cat([kept, nn.functional.pad(new, missing) if any(missing) else new], 1)

        branch = self.branch(real, imag)
        return join(real, branch[0]), join(imag, branch[1])


class Classifier(nn.Module):
    """Takes a tensor whose last axis is (real, imaginary) and returns magnitudes as logits."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = Chain(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return magnitude(*self.body(x[..., 0], x[..., 1]))


class IqClassifier(Classifier):
    """Takes a signal whose two channels are I and Q."""

    def forward(self, x: Tensor) -> Tensor:
        return magnitude(*self.body(x[:, :1], x[:, 1:]))


def export_onnx(network: nn.Module, sample_shape: tuple[int, ...], path: Path) -> None:
    """Write one ONNX file with the input `x`, the output `logits` and a dynamic batch."""
    export_named(network, {"x": sample_shape}, "logits", path)


def export_named(
    network: nn.Module, sample_shapes: dict[str, tuple[int, ...]], output: str, path: Path
) -> None:
    """Write one ONNX file with inputs of these names, which share a dynamic batch."""
    batch = torch.export.Dim("batch")
    program = torch.onnx.export(
        network.eval(),
        tuple(torch.ones(2, *shape) for shape in sample_shapes.values()),
        input_names=list(sample_shapes),
        output_names=[output],
        dynamic_shapes=tuple({0: batch} for _ in sample_shapes),
        opset_version=18,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    # The exporter's notes hold stack traces, with the paths of the machine that ran it.
    graph = model.graph
    for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        entry.ClearField("metadata_props")
    onnx.save(model, path)
