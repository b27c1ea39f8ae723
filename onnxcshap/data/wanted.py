"""What a model takes, as far as a reader needs to know it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxcshap.bound_model import BoundModel
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.samples import declared_examples, example_dims, fit
from onnxcshap.structure.layout import Layout, possible_layouts

Dims = tuple[int | None, ...]  # None is a dynamic size


@dataclass
class Wanted:
    """Where a method takes a name, None is an array that was given alone."""

    model: Model
    fixed: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.model.inputs]

    def forms(self, name: str | None, is_complex: bool) -> list[Dims]:
        """The shapes that one sample may have."""
        forms: list[Dims] = []
        for port in self._ports(name):
            dims = example_dims(self.model, port)
            forms += self._complex_forms(port, dims) if is_complex else [dims]
        return list(dict.fromkeys(forms))

    def sample_axis(self, name: str | None, shape: tuple[int, ...], is_complex: bool) -> str | None:
        """Where the engine finds the samples in an array of this shape, if it takes it as it is."""
        for port in self._ports(name):
            layouts = [each for each in self._possible if each.names[0] == port.name]
            for real in [each.packed_shape(shape) for each in layouts] if is_complex else [shape]:
                if example := fit(self.model, port, real):
                    return "none" if example.shape == real else "first"
        return None

    def takes_integers(self, name: str | None) -> bool:
        return all(is_integer(port.dtype) for port in self._ports(name))

    def takes_complex(self, name: str | None) -> bool:
        """Whether the graph shows that one array can hold all of a complex input."""
        return any(name is None or (name,) == layout.names for layout in self._shown)

    def __str__(self) -> str:
        return " and ".join(
            f"{port.name!r} of shape {shown(example_dims(self.model, port))}"
            for port in self.model.inputs
        )

    def _ports(self, name: str | None) -> list[Port]:
        return [port for port in self.model.inputs if name in (None, port.name)]

    def _complex_forms(self, port: Port, dims: Dims) -> Iterator[Dims]:
        for layout in self._possible:
            if layout.names[0] != port.name or -layout.axis > len(dims):
                continue
            form = list(dims)
            if layout.kind == "axis":
                del form[layout.axis]
            elif layout.kind != "inputs":
                if length := form[layout.axis]:
                    form[layout.axis] = length // 2
                elif 2 in dims:  # the parts lie there, and not in a dynamic axis
                    continue
            yield tuple(form)

    @cached_property
    def _possible(self) -> list[Layout]:
        examples = declared_examples(self.model, guess=True) or {}
        return list(possible_layouts({name: e.onnx_shape for name, e in examples.items()}))

    @cached_property
    def _shown(self) -> Sequence[Layout]:
        examples = declared_examples(self.model, guess=True) or {}
        try:
            bound = BoundModel(self.model, None, None, None, self.fixed)
            return bound.network(examples, ()).layouts
        except InputError:  # the graph leaves the layout open
            return ()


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
