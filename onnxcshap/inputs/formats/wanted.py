"""What a reader may ask about the arrays that are wanted of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

Dims = tuple[int | None, ...]  # None is a dynamic size


class Wanted(Protocol):
    """Where a method takes a name, None is an array that was given alone."""

    names: list[str]  # of the inputs
    is_stream: bool  # whether a sample is many frames, along the first axis of each form

    def forms(self, name: str | None, is_complex: bool, as_shown: bool = False) -> list[Dims]:
        """The shapes that one sample may have; `as_shown`, in the layouts that the graph shows."""

    def sample_axis(self, name: str | None, shape: tuple[int, ...], is_complex: bool) -> str | None:
        """Where the samples are, "first" or "none", if an array of this shape fits as it is."""

    def takes_integers(self, name: str | None) -> bool: ...

    def takes_complex(self, name: str | None) -> bool:
        """Whether one array can hold all of a complex input."""

    def may_take_complex(self, name: str | None) -> bool:
        """Whether it does, or has a second input or an axis of 2 for the imaginary part."""


def shown(dims: Sequence[int | None]) -> str:
    return f"({', '.join('any' if dim is None else str(dim) for dim in dims)})"


def aligned(shape: Sequence[int], form: Dims) -> tuple[int, ...] | None:
    """The form with its sizes filled in, if the shape differs from it only by axes of length 1."""
    if len(shape) == len(form) and all(d in (None, n) for n, d in zip(shape, form, strict=True)):
        return tuple(shape)
    lengths, slots = [n for n in shape if n != 1], [dim for dim in form if dim != 1]
    if len(lengths) != len(slots) or any(
        dim not in (None, n) for n, dim in zip(lengths, slots, strict=True)
    ):
        return None
    return tuple(1 if dim == 1 else lengths.pop(0) for dim in form)
