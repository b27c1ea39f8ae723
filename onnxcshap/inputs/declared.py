"""What a model's file declares of its inputs, as a reader asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.inputs.formats.wanted import Dims, shown
from onnxcshap.inputs.shapes import declared_examples, example_dims, fits, needed_ports, only_fit
from onnxcshap.structure.layout import Layout, is_named_pair, possible_layouts


class Declared:
    """The answers to `Wanted`. `layouts` gives those that the graph shows, which takes longer."""

    def __init__(self, model: Model, layouts: Callable[[], Sequence[Layout]]) -> None:
        self.model, self._layouts = model, cache(layouts)
        self.names = [port.name for port in model.inputs]
        self.is_stream = model.state is not None

    def forms(self, name: str | None, is_complex: bool, as_shown: bool = False) -> list[Dims]:
        layouts = (self._layouts() if as_shown else self._possible) if is_complex else ()
        forms: list[Dims] = []
        for port in self._ports(name):
            dims = example_dims(self.model, port)
            own = self._complex_forms(port, dims, layouts) if is_complex else [dims]
            forms += [(None,) * (port.frames == "yes") + form for form in own]
        return list(dict.fromkeys(forms))

    def sample_axis(self, name: str | None, shape: tuple[int, ...], is_complex: bool) -> str | None:
        for port in self._ports(name):
            layouts = [each for each in self._possible if each.names[0] == port.name]
            for real in [each.packed_shape(shape) for each in layouts] if is_complex else [shape]:
                if fits(self.model, port, real):
                    return self._sample_axis(port, real)
        return None

    def _sample_axis(self, port: Port, shape: tuple[int, ...]) -> str | None:
        found = only_fit(self.model, port, shape, "array")
        if found.samples:
            raise InputError(
                f"its samples are along axis {found.samples}, the batch axis of {port.name!r}; "
                f"save them along axis 0, as {(shape[found.samples], *found.example.shape)}"
            )
        if found.is_inner:  # the reader puts the axis of 1 in
            return None
        return "first" if found.samples == 0 else "none"

    def takes_integers(self, name: str | None) -> bool:
        return all(is_integer(port.dtype) for port in self._ports(name))

    def takes_complex(self, name: str | None) -> bool:
        return any(name is None or (name,) == layout.names for layout in self._layouts())

    def may_take_complex(self, name: str | None) -> bool:
        names = [port.name for port in self._ports(name)]
        own = (each for each in self._possible if each.names[0] in names)
        is_state = set(self.model.state or ()).intersection
        plain = (each.kind in ("axis", "inputs") and not is_state(each.names) for each in own)
        return any(plain) or self.takes_complex(name)

    def __str__(self) -> str:
        return " and ".join(
            f"{port.name!r} of shape {shown(example_dims(self.model, port))}"
            for port in self._ports(None)
        )

    def _ports(self, name: str | None) -> list[Port]:
        return [p for p in self.model.inputs if p.name == name] or needed_ports(self.model)

    def _complex_forms(self, port: Port, dims: Dims, layouts: Sequence[Layout]) -> Iterator[Dims]:
        own = [layout for layout in layouts if layout.names[0] == port.name]
        is_paired = any(port.name in each.names for each in self._possible if is_named_pair(each))
        for layout in own:
            if -layout.axis > len(dims) or (is_paired and layout.kind != "inputs"):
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
