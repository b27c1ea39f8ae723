"""The shape of one example of each input: as the file declares it, and as an array shows it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxcshap.errors import InputError, UnsupportedError
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.switches import guessed_value, is_rate, is_scalar
from onnxcshap.frontend.walker import Refusal, UnsupportedNodes
from onnxcshap.structure.batching import Batching, batching_of, runs_at
from onnxcshap.structure.example import Example

PROBE_LENGTH = 64  # of a dynamic axis, where there is no data to tell
_PROBE_FRAMES = 16
_NO_BATCH = Batching()

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Fit:
    """A way to take an array as samples."""

    example: Example
    samples: int | None  # the array's axis that counts them; None if it is one sample
    is_inner: bool = False  # whether it omits or runs along a batch axis that is not in front


def _matches(shape: Sequence[int], dims: Sequence[int | str]) -> bool:
    return len(shape) == len(dims) and all(
        n == dim or (isinstance(dim, str) and n > 0) for n, dim in zip(shape, dims, strict=True)
    )


class _Form:
    """An input's dimensions for one example. A batch axis in front is dropped; another one is 1."""

    def __init__(self, port: Port, batching: Batching) -> None:
        dims = (1,) if port.dims is None else port.dims
        self.axis = 0 if port.dims is None else batching.axes.get(port.name)
        self.onnx_dims = [1 if i == self.axis else dim for i, dim in enumerate(dims)]
        self.batch = batching.size if self.axis == 0 else int(dims[:1] == (1,))
        self.dims = self.onnx_dims[bool(self.batch) :]

    def example(self, shape: Sequence[int]) -> Example:
        return Example(tuple(shape), self.batch, self.axis)

    def fits(self, shape: Shape) -> list[Fit]:
        """With the samples in front, or as one sample."""
        rests: list[tuple[Shape, int | None]] = [(shape[1:], 0)] * bool(shape) + [(shape, None)]
        rests += [(shape[2:], 0)] * bool(self.batch and shape[1:2] == (1,))
        return [Fit(self.example(s), axis) for s, axis in rests if _matches(s, self.dims)]

    def inner_fits(self, shape: Shape) -> Iterator[Fit]:
        """Without the 1 of a batch axis that is not in front, or with the samples along it."""
        if axis := self.axis:
            for samples in (0, axis, None):
                rest = [n for i, n in enumerate(shape) if i != samples]
                if len(shape) == len(self.onnx_dims) - (samples is None):
                    rest.insert(axis, 1)
                    if _matches(rest, self.onnx_dims):
                        yield Fit(self.example(rest[bool(self.batch) :]), samples, True)


def takes_rate(port: Port) -> bool:
    return is_rate(port.name) and is_scalar(port.dims)


def check_numeric(model: Model) -> None:
    if texts := [repr(port.name) for port in model.inputs if port.dtype.kind in "OSU"]:
        raise UnsupportedError(
            f"the model takes text in {', '.join(texts)}, and only numbers can be explained; "
            "export it without its encoder or tokenizer, and give it what that makes"
        )


def needed_ports(model: Model) -> list[Port]:
    """Those that data must have. State starts at zero, and a recording has its sample rate."""
    ports = [port for port in model.inputs if port.name not in (model.state or ())]
    return [port for port in ports if not takes_rate(port)] or ports


def fits(model: Model, port: Port, shape: Shape) -> list[Fit]:
    """The ways in which an array of this shape fits an input. The first is the likeliest."""
    found = _plain_fits(model, port, shape) if port.frames != "yes" else []
    for axis in (1, 0) if port.frames != "no" else ():  # that counts the frames
        frames = _plain_fits(model, port, (1, *shape[axis + 1 :])) if len(shape) > axis else []
        found = found or [
            Fit(replace(each.example, frames=shape[axis]), 0 if axis else None)
            for each in frames
            if each.samples == 0
        ]
    return found


def _plain_fits(model: Model, port: Port, shape: Shape) -> list[Fit]:
    batching = batching_of(model)
    form, whole = _Form(port, batching), _Form(port, _NO_BATCH).fits(shape)
    if port.dims is None:
        return [Fit(form.example(shape[1:]), 0 if shape else None)]
    if whole and batching.is_unlikely:
        return whole
    if whole and batching.is_untried and form.axis == 0:
        length = whole[0].example.shape[0]
        if length > 1 and runs_at(model, length):
            return whole
    # An array with one more axis shows that the user takes a whole batch as one sample.
    is_plain = len(port.dims) > 1 and not batching.mixer and batching.size == 1
    is_surely_batch = is_plain and (batching.is_named or form.axis == 0)
    found = form.fits(shape) or list(form.inner_fits(shape))
    return found or ([] if is_surely_batch else whole)


def fit(model: Model, port: Port, shape: Shape) -> Example | None:
    """One example's shape, if an array of this shape holds samples of this input, or one sample."""
    return next((found.example for found in fits(model, port, shape)), None)


def _misfit(port: Port, shape: Shape, role: str) -> str:
    dims = ", ".join(map(str, port.dims or ()))
    return (
        f"the {role} has shape {shape}, which does not fit the model's input {port.name!r} "
        f"of shape ({dims})"
    )


def only_fit(model: Model, port: Port, shape: Shape, role: str) -> Fit:
    found = fits(model, port, shape)
    if not found:
        frames = ", and axis 1 their frames" * (port.frames == "yes")
        raise InputError(f"{_misfit(port, shape, role)}; axis 0 counts samples{frames}")
    if len(found) > 1:
        ways = " or as ".join(
            f"{shape[each.samples or 0]} of shape {each.example.shape} along axis {each.samples}"
            for each in found
        )
        shapes = " or ".join(str((shape[each.samples or 0], *each.example.shape)) for each in found)
        raise InputError(
            f"the {role} has shape {shape}, whose samples fit {port.name!r} as {ways}, the "
            f"model's batch axis; give the shape {shapes}, with the samples in front"
        )
    return found[0]


def training_mode(node: str) -> UnsupportedNodes:
    reason = "a mean over the batch axis is training mode, which mixes samples; export in eval mode"
    return UnsupportedNodes([Refusal(node, reason)])


def check_unmixed(model: Model, port: Port, shape: Shape, role: str) -> None:
    """Refuses to split an array along an axis that the graph mixes, unless its shape says to."""
    batching, example = batching_of(model), fit(model, port, shape)
    if not batching.mixer or example is None or example.axis != 0 or example.frames:
        return
    mixes = f"{batching.mixer} mixes axis 0" + ", as in training mode" * bool(batching.averager)
    is_split = len(shape) == len(port.dims or ()) and shape[0] > 1
    if batching.is_unlikely or (is_split and batching.size not in (1, shape[0])):
        raise InputError(f"{_misfit(port, shape, role)}; {mixes}, so that is no batch axis")
    if is_split:
        raise InputError(
            f"the {role} has shape {shape}, which fits {port.name!r} as {shape[0]} samples or as "
            f"one, since {mixes}; give the shape {(shape[0], 1, *shape[1:])} for {shape[0]} "
            f"samples, or {(1, *shape)} for one"
        )
    if batching.averager:
        raise training_mode(batching.averager)


def _form(model: Model, port: Port, given: Mapping[str, Example] | None = None) -> _Form:
    """As the given examples of other inputs are read, if that shows."""
    batching = batching_of(model)
    shown = [example.axis is not None for n, example in (given or {}).items() if n in batching.axes]
    is_batched = any(shown) if shown else not batching.is_unlikely
    return _Form(port, batching if is_batched else _NO_BATCH)


def example_dims(model: Model, port: Port) -> tuple[int | None, ...]:
    """The declared sizes of one example. None is a dynamic size."""
    return tuple(None if isinstance(dim, str) else dim for dim in _form(model, port).dims)


def declared_example(model: Model, port: Port, guess: bool) -> Example | None:
    """The example that the file declares. Without `guess`, None if a size is dynamic."""
    dims = example_dims(model, port)
    if not guess and (port.dims is None or None in dims):
        return None
    return _form(model, port).example([PROBE_LENGTH if dim is None else dim for dim in dims])


def declared_examples(model: Model, guess: bool) -> dict[str, Example] | None:
    """The example of every input, or None if one has none."""
    found = {
        p.name: example for p in model.inputs if (example := declared_example(model, p, guess))
    }
    return found if len(found) == len(model.inputs) else None


def completed_examples(
    model: Model, given: Mapping[str, Example], length: int = PROBE_LENGTH
) -> dict[str, Example]:
    """With a guess for each input that is not given, as a background may leave out a mask.

    A dynamic size follows the given one of the same name, or else the one in the same place.
    """
    forms = {port.name: _form(model, port, given) for port in model.inputs}
    dynamic = {  # by axis, counted from the end
        name: {i: dim for i, dim in enumerate(form.dims, -len(form.dims)) if isinstance(dim, str)}
        for name, form in forms.items()
    }
    by_name: dict[str, int] = {}
    by_place: dict[int, int] = {}
    for name in (name for name in forms if name in given):
        for place, (axis, dim) in enumerate(dynamic[name].items()):
            by_name[dim] = size = (1, *given[name].shape)[axis]
            by_place.setdefault(place, size)
    by_name.pop("?", None)
    examples = {}
    frames = max([example.frames or 0 for example in given.values()], default=0) or _PROBE_FRAMES
    for port, (name, form) in zip(model.inputs, forms.items(), strict=True):
        shape = [length if isinstance(dim, str) else dim for dim in form.dims]
        for place, (axis, dim) in enumerate(dynamic[name].items()):
            is_state = name in (model.state or ())  # whose dynamic size is the batch's
            shape[axis] = 1 if is_state else by_name.get(dim) or by_place.get(place) or shape[axis]
        example = replace(form.example(shape), frames=frames if port.frames == "yes" else None)
        examples[name], lead = given.get(name, example), model.inputs[0]
        if port.is_switch and name not in given:
            value = guessed_value(name, lead.dims, examples[lead.name].onnx_shape)
            examples[name] = replace(example, value=value)
    return examples
