"""Fits users' arrays to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array, as_array, on_host
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Example, Network

_PROBE_LENGTH = 64  # of a dynamic axis, where there is no data to tell


def _batch_size(model: Model, port: Port) -> int:
    if port.dims is None:
        return 1
    lead = port.dims[0] if port.dims else 0
    if isinstance(lead, str) or lead == 1:
        return 1
    ends = [end.dims or (0,) for end in (model.inputs[0], model.outputs[0])]
    shared = (
        len(ends[0]) > 1 + model.inputs[0].is_complex
        and ends[0][0] == lead
        and (ends[1][0] == lead or isinstance(ends[1][0], str) or model.outputs[0].dims is None)
    )
    return lead if shared else 0


def _dims(model: Model, port: Port) -> tuple[int | str, ...]:
    """The declared dimensions, with a batch axis that stands elsewhere than in front set to 1."""
    lead = (model.inputs[0].dims or (0,))[0]
    is_batch = isinstance(lead, str) and lead != "?"
    return tuple(1 if is_batch and dim == lead else dim for dim in port.dims or ())


def _matches(shape: Sequence[int], dims: Sequence[int | str]) -> bool:
    return len(shape) == len(dims) and all(
        n == dim or (isinstance(dim, str) and n > 0) for n, dim in zip(shape, dims, strict=True)
    )


def fit(model: Model, port: Port, shape: tuple[int, ...]) -> Example | None:
    """One example's shape, if an array of this shape holds samples of this input, or one sample."""
    batch, dims = _batch_size(model, port), _dims(model, port)
    if port.dims is None:
        return Example(shape[1:], 1)
    if batch:
        for rest in (shape[1:], shape[2:] if shape[1:2] == (1,) else shape[1:], shape):
            if _matches(rest, dims[1:]):
                return Example(rest, batch)
        if batch == 1 and (len(dims) > 1 or port.dims[0] == 1):
            return None
        dims = port.dims  # what looked like a batch axis is part of the example
    for rest in (shape[1:], shape):
        if _matches(rest, dims):
            return Example(rest)
    inner_batch = [i for i, dim in enumerate(dims) if dim != port.dims[i]]
    filled = (
        (*shape[1 : 1 + inner_batch[0]], 1, *shape[1 + inner_batch[0] :]) if inner_batch else None
    )
    return Example(filled) if filled and _matches(filled, dims) else None


def example_dims(model: Model, port: Port) -> tuple[int | None, ...]:
    """The declared sizes of one example. None is a dynamic size."""
    dims = _dims(model, port)[bool(_batch_size(model, port)) :]
    return tuple(None if isinstance(dim, str) else dim for dim in dims)


def declared_example(model: Model, port: Port, guess: bool) -> Example | None:
    """The example that the file declares. Without `guess`, None if a size is dynamic."""
    batch, dims = _batch_size(model, port), example_dims(model, port)
    if not guess and (port.dims is None or None in dims):
        return None
    return Example(tuple(_PROBE_LENGTH if dim is None else dim for dim in dims), batch)


def declared_examples(model: Model, guess: bool) -> dict[str, Example] | None:
    """The example of every input, or None if one has none."""
    found = {
        p.name: example for p in model.inputs if (example := declared_example(model, p, guess))
    }
    return found if len(found) == len(model.inputs) else None


def _dynamic_axes(model: Model, port: Port) -> dict[int, int | str]:
    """The name of each dynamic size of an example, by its axis counted from the end."""
    dims = example_dims(model, port)
    return {i: (port.dims or ())[i] for i in range(-len(dims), 0) if dims[i] is None}


def completed_examples(model: Model, given: Mapping[str, Example]) -> dict[str, Example]:
    """With a guess for each input that is not given, as a background may leave out a mask.

    A dynamic size follows the given one of the same name, or else the one in the same place.
    """
    by_name: dict[int | str, int] = {}
    by_place: dict[int, int] = {}
    for port in (port for port in model.inputs if port.name in given):
        for place, (axis, name) in enumerate(_dynamic_axes(model, port).items()):
            by_name[name] = size = given[port.name].shape[axis]
            by_place.setdefault(place, size)
    by_name.pop("?", None)
    examples = (declared_examples(model, guess=True) or {}) | dict(given)
    for port in (port for port in model.inputs if port.name not in given):
        shape = list(examples[port.name].shape)
        for place, (axis, name) in enumerate(_dynamic_axes(model, port).items()):
            shape[axis] = by_name.get(name) or by_place.get(place) or shape[axis]
        examples[port.name] = Example(tuple(shape), examples[port.name].batch)
    return examples


def named_arrays(
    model: Model, data: Any, role: str, fixed: Sequence[str], xp: Any
) -> dict[str | None, Array]:
    """The data as finite arrays by input name. The name None is an array that was given alone.

    With CuPy as `xp`, arrays on a GPU stay there.
    """
    names = [port.name for port in model.inputs]
    given: Mapping[Any, Any] = data if isinstance(data, Mapping) else {None: data}
    if len(given) == 1 and next(iter(given)) not in names:
        given = {names[0] if len(names) == 1 else None: next(iter(given.values()))}
    elif unknown := [name for name in given if name not in names]:
        raise InputError(f"{unknown[0]!r} in the {role} is not one of the model's inputs, {names}")
    arrays = {}
    for name, value in given.items():
        what = f"the {role}" + f" {name!r}" * (len(given) > 1)
        try:
            array = as_array(value, xp)
        except (ValueError, TypeError, RuntimeError, BufferError) as error:
            raise InputError(f"{what} is not an array: {error}") from None
        if array.dtype.kind not in "biufc" and "float" not in array.dtype.name:
            raise InputError(f"{what} must hold numbers, not {array.dtype}")
        if array.size == 0:
            raise InputError(f"{what} is empty: it has shape {array.shape}")
        # An input that is held still may be an attention mask of −inf.
        if not (good := ~np.isnan(array) if name in fixed else np.isfinite(array)).all():
            place = tuple(int(i) for i in np.argwhere(~on_host(good))[0])
            kind = "NaN" if np.isnan(array[place]) else "an infinity"
            raise InputError(f"{what} has {kind} at index {place}")
        arrays[name] = array
    return arrays


def wrong_shape(port: Port, shape: tuple[int, ...], role: str) -> InputError:
    dims = ", ".join(map(str, port.dims or ()))
    return InputError(
        f"the {role} has shape {shape}, which does not fit the model's input {port.name!r} "
        f"of shape ({dims}); axis 0 counts samples"
    )


def _as_the_model_sees(array: Array, port: Port, role: str) -> Array:
    """Rounds the data for an input of a narrow floating-point type."""
    if port.dtype.itemsize >= 4 or "float" not in port.dtype.name:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(port.dtype).astype(np.float32)
    if (np.isinf(narrowed) & np.isfinite(array)).any():
        raise InputError(f"{port.name!r} in the {role} has values too large for {port.dtype}")
    return narrowed


@dataclass(frozen=True)
class Samples:
    """Real arrays of shape (count, *example) by input name."""

    arrays: dict[str, Array]
    examples: dict[str, Example]
    hints: tuple[Layout, ...] = ()  # the layouts that only the complex type of the data shows

    @classmethod
    def of(
        cls, model: Model, arrays: Mapping[str, Array], role: str, hints: tuple[Layout, ...] = ()
    ) -> Samples:
        fitted, examples = {}, {}
        for port in model.inputs:
            if (array := arrays.get(port.name)) is None:
                continue
            if (example := fit(model, port, array.shape)) is None:
                raise wrong_shape(port, array.shape, role)
            if (
                port.dtype.kind != "f"  # far quicker to ask than the name
                and is_integer(port.dtype)
                and ((array % 1 != 0) | (abs(array.astype(float)) > 2**24)).any()
            ):
                raise InputError(f"{port.name!r} in the {role} must hold whole numbers up to 2^24")
            array = _as_the_model_sees(array, port, role)
            fitted[port.name], examples[port.name] = array.reshape(-1, *example.shape), example
        return cls(fitted, examples, hints)

    def rows(self, names: Sequence[str], shared: Sequence[str], role: str) -> list[Array]:
        """These inputs as (count, size). One sample of an input in `shared` serves all."""
        if missing := [name for name in names if name not in self.arrays]:
            raise InputError(
                f"the {role} lacks the model's input {missing[0]!r}; give a dict by name"
            )
        counts = {name: len(self.arrays[name]) for name in names}
        count = max(counts.values())
        if any(n != count and not (n == 1 and name in shared) for name, n in counts.items()):
            raise InputError(
                f"the arrays of the {role} have different numbers of samples: {counts}"
            )
        flat = [self.arrays[name].reshape(counts[name], -1) for name in names]
        return [a if len(a) == count else np.broadcast_to(a, (count, a.shape[1])) for a in flat]

    def points(self, network: Network) -> Points:
        rows = self.rows(list(network.inputs), list(network.fixed), "input")
        return Points(rows[: len(network.explained)], rows[len(network.explained) :])
