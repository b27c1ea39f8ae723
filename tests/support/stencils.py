"""Stencils from the settings of a convolution."""

from onnxcshap.graph.stencil import Stencil, Window


def stencil_of(shape, kernel, padding=0, stride=1, dilation=1):
    """`padding` is one number, or one for each axis, or a pair for each: before and after."""
    paddings = [padding] * len(shape) if isinstance(padding, int) else padding
    windows = []
    for size, taps, sides in zip(shape, kernel, paddings, strict=True):
        before, after = (sides, sides) if isinstance(sides, int) else sides
        offsets = range(-before, taps * dilation - before, dilation)
        outputs = (size + after - offsets[-1] - 1) // stride + 1
        windows.append(Window(size, outputs, tuple(offsets), stride))
    return Stencil(tuple(windows))
