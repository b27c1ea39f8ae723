"""Whether an output that is shaped like a complex input may be complex too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.graph.stencil import box
from onnxcshap.structure.layout import Layout, Shapes
from onnxcshap.structure.sampling import Sampler

_UNCHANGED = 1e-3  # of the change that another input makes
_LOUD = 100  # a probe's scale that outweighs the biases
_SAMPLED, _SHORT_AXIS = 2**12, 16  # positions of the output that are looked at


def mirrored_layout(
    layouts: Sequence[Layout], inputs: Shapes, name: str, shape: tuple[int, ...]
) -> Layout | None:
    """The layout that this output has if it is of an input's kind, as a masked spectrum is."""
    fitting = (
        Layout("axis", (name,), layout.axis)
        for layout in layouts
        if layout.kind == "axis" and inputs[layout.names[0]] == shape and math.prod(shape) > 2
    )
    return next(fitting, None)


def _centre(shape: tuple[int, ...]) -> Index:
    side = round(_SAMPLED ** (1 / max(1, sum(n > _SHORT_AXIS for n in shape))))
    return box([range(max(n - side, 0) // 2, n)[:side] for n in shape], shape)


def is_plainly_real(
    output: Node,
    shape: tuple[int, ...],
    inputs: Mapping[str, Node],
    layouts: Sequence[Layout],
    shapes: Shapes,
) -> bool:
    """Whether the output ignores the input's phase, or keeps one sign, as probabilities do."""
    rng = np.random.default_rng(3)
    arrays = {name: np.zeros((4, *shapes[name])) for layout in layouts for name in layout.names}
    for layout in layouts:
        real, imaginary = layout.parts(arrays)
        a, b = rng.standard_normal((2, 2, *real.shape[1:]))
        z, other = a + 1j * b
        probes = np.stack([z, z * np.exp(1j), other, -_LOUD * z])
        real[:], imaginary[:] = probes.real, probes.imag
    given = {
        node: arrays.get(name, np.ones((1, node.size))).reshape(-1, node.size).astype(np.float32)
        for name, node in inputs.items()
    }
    values = Sampler(given)([(output, _centre(shape))])[0]
    if len(values) == 1 or not np.isfinite(values[:3]).all():
        return False
    by_turn, by_other = np.linalg.norm(values[1:3] - values[0], axis=1)
    keeps_sign = not ((values > 0).any() and (values < 0).any())
    return bool(by_other > 0 and (keeps_sign or by_turn < _UNCHANGED * by_other))
