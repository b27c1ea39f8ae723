"""How real and imaginary parts lie in a model's inputs and outputs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.plumbing.arrays import Array

Shapes = Mapping[str, tuple[int, ...]]

_REAL = re.compile(r"(?<![a-z])(real|re|r|i)(?![a-z])")
_IMAGINARY_FOR = {"real": ("imag", "imaginary"), "re": ("im",), "r": ("i",), "i": ("q",)}


@dataclass(frozen=True)
class Layout:
    """One complex tensor: two named tensors, or one whose `axis` holds both parts."""

    kind: str  # "inputs", "axis", "halves" or "interleaved"
    names: tuple[str, ...]
    axis: int = 0  # counted from the end, so that it holds with or without batch axes

    def __str__(self) -> str:
        return (
            f"inputs:{','.join(self.names)}"
            if self.kind == "inputs"
            else f"{self.kind}:{self.axis}"
        )

    @property
    def is_explicit(self) -> bool:
        """Whether the shapes alone suggest it."""
        return self.kind in ("inputs", "axis")

    def parts(self, arrays: Mapping[str, Array]) -> tuple[Array, Array]:
        """Views of the real and imaginary parts."""
        if self.kind == "inputs":
            return arrays[self.names[0]], arrays[self.names[1]]
        array, after = arrays[self.names[0]], (slice(None),) * (-1 - self.axis)
        half = array.shape[self.axis] // 2
        real, imaginary = {
            "axis": (0, 1),
            "halves": (slice(half), slice(half, None)),
            "interleaved": (slice(0, None, 2), slice(1, None, 2)),
        }[self.kind]
        keys: list[Any] = [(..., part, *after) for part in (real, imaginary)]
        return array[keys[0]], array[keys[1]]

    def readings(self, shape: tuple[int, ...]) -> list[Reading]:
        """Where each part lies in its tensor, which has this shape."""

        def part(which: int, array: Array) -> Array:
            return self.parts(dict.fromkeys(self.names, array))[which]

        return [Reading.of(partial(part, which), shape) for which in (0, 1)]

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the real array that holds a complex one."""
        dims = [1] * (-self.axis - len(shape) - (self.kind == "axis")) + list(shape)
        if self.kind == "axis":
            dims.insert(len(dims) + 1 + self.axis, 2)
        elif self.kind != "inputs":
            dims[self.axis] *= 2
        return tuple(dims)

    def packed(self, values: Array) -> dict[str, Array]:
        """The real arrays that hold a complex one."""
        shape = self.packed_shape(values.shape)
        arrays = {n: np.empty_like(values.real, order="C", shape=shape) for n in self.names}
        real, imaginary = self.parts(arrays)
        real[...], imaginary[...] = values.real, values.imag
        return arrays


def _named_as_parts(real: str, imaginary: str) -> bool:
    """Whether two names differ just as `x_re` and `x_im`, or `I` and `Q`, do."""
    real, imaginary = (
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in (real, imaginary)
    )
    return any(
        real[: word.start()] + other + real[word.end() :] == imaginary
        for word in _REAL.finditer(real)
        for other in _IMAGINARY_FOR[word.group()]
    )


def is_named_pair(layout: Layout) -> bool:
    return layout.kind == "inputs" and _named_as_parts(*layout.names)


def named_layouts(shapes: Shapes) -> list[Layout]:
    """The pairs of tensors that are named as the parts of one complex tensor."""
    return [
        Layout("inputs", (a, b))
        for a, b in itertools.permutations(shapes, 2)
        if shapes[a] == shapes[b] and _named_as_parts(a, b)
    ]


def possible_layouts(shapes: Shapes) -> Iterator[Layout]:
    """Every layout that the shapes allow, with the real part first."""
    for a, b in itertools.combinations(shapes, 2):
        if shapes[a] == shapes[b]:
            yield Layout("inputs", (b, a) if _named_as_parts(b, a) else (a, b))
    for name, shape in shapes.items():
        for axis, dim in enumerate(shape, -len(shape)):
            kinds = ["axis"] if dim == 2 else ["halves", "interleaved"] if dim % 2 == 0 else []
            yield from (Layout(kind, (name,), axis) for kind in kinds)


def parse_layouts(text: str, shapes: Shapes, what: str = "layout") -> list[Layout]:
    """The layout that a user names. One with an axis is for the first tensor that it fits."""
    if text == "real":
        return []
    kind, _, rest = text.partition(":")
    choices = list(possible_layouts(shapes))
    for layout in choices:
        shape = shapes[layout.names[0]]
        if layout.kind == "inputs":
            for names in (layout.names, layout.names[::-1]):
                if kind == "inputs" and rest in ("", ",".join(names)):
                    return [Layout(kind, names)]
        elif rest in (str(layout.axis), str(layout.axis + len(shape))) and (
            kind == layout.kind or (layout.kind == "axis" and kind in ("halves", "interleaved"))
        ):
            return [Layout(kind, layout.names, layout.axis)]
    raise InputError(
        f"the {what} {text!r} does not fit the model; the choices are {listed(choices)}"
    )


def listed(layouts: Sequence[Layout]) -> str:
    return ", ".join(repr(text) for text in dict.fromkeys([*map(str, layouts), "real"]))
