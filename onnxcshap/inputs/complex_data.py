"""Complex arrays on the way in, and one value for each complex feature on the way out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.model import Model
from onnxcshap.inputs.shapes import declared_examples, fit
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.layout import (
    Layout,
    is_named_pair,
    listed,
    parse_layouts,
    possible_layouts,
)


def _fitting_layouts(
    model: Model, name: str | None, shape: tuple[int, ...], layout: str | None, is_fixed: bool
) -> list[Layout]:
    examples = declared_examples(model, guess=True) or {}
    shapes = {name: example.onnx_shape for name, example in examples.items()}
    ports = {port.name: port for port in model.inputs}
    return [
        candidate
        # The user's word is of the inputs that are explained.
        for candidate in (
            parse_layouts(layout, shapes) if layout and not is_fixed else possible_layouts(shapes)
        )
        if (candidate.kind == "inputs" if name is None else name == candidate.names[0])
        and fit(model, ports[candidate.names[0]], candidate.packed_shape(shape))
    ]


def unpack_complex(
    model: Model,
    arrays: Mapping[str | None, Array],
    layout: str | None,
    fixed: Collection[str],
    found_for: Callable[[dict[str, Array]], Sequence[Layout]],
    role: str,
) -> tuple[dict[str, Array], list[Layout]]:
    """The model's own real arrays, and the layouts that only the data's type shows.

    `found_for(real arrays)` gives the layouts that the graph shows.
    """
    real = {name: a for name, a in arrays.items() if name is not None and a.dtype.kind != "c"}
    complex_ = {name: a for name, a in arrays.items() if a.dtype.kind == "c"}
    if len(real) + len(complex_) < len(arrays):
        names = [port.name for port in model.inputs]
        raise InputError(
            f"the model has the inputs {names}: give the {role} as a dict, or as a complex array"
        )
    choices = {
        name: [
            c
            for c in _fitting_layouts(model, name, a.shape, layout, name in fixed)
            if not set(c.names[1:]) & set(arrays)
        ]
        for name, a in complex_.items()
    }
    for name, fitting in choices.items():
        if not fitting:
            declared = {port.name: port.dims for port in model.inputs if name in (None, port.name)}
            raise InputError(
                f"the {role} is complex, of shape {complex_[name].shape}, "
                f"which fits no layout of {declared}"
            )
        real |= fitting[0].packed(complex_[name])
    hints = []
    for name, fitting in choices.items():
        shown, refusals = {}, []
        for candidate in fitting:
            try:
                shown[candidate] = found_for(real | candidate.packed(complex_[name]))
            except ModelError as error:  # dynamic sizes admit layouts that cannot run
                refusals.append(error)
        if not shown:
            raise refusals[0]
        chosen = [c for c in shown if c in shown[c]]
        if not chosen:
            open_ = [
                c for c in shown if not any(set(c.names) & set(other.names) for other in shown[c])
            ]
            # Two inputs of one shape may be anything, such as a magnitude and a phase.
            open_ = [c for c in open_ if c.kind != "inputs" or layout or is_named_pair(c)]
            # No analysis shows the layout of a fixed input, but it is likely that of the others.
            alike = [c for c in open_ if name in fixed and str(c) in map(str, shown[c])]
            chosen = alike or [c for c in open_ if c.is_explicit] or open_
            hints += chosen
        if not chosen and all(c.kind == "inputs" for c in fitting):
            first, second = fitting[0].names
            raise InputError(
                f"the {role} is complex, but neither their names nor the graph show that {first!r} "
                f"and {second!r} are a real and an imaginary part; give each input its own real "
                f"array by name, or set the layout to one of {listed(fitting)}"
            )
        if len(chosen) != 1:
            raise InputError(
                f"the {role} is complex, but the graph does not show that its shape "
                f"{complex_[name].shape} has one layout; "
                f"set the layout to one of {listed(chosen or fitting)}"
            )
        real |= chosen[0].packed(complex_[name])
    return real, hints


def by_feature(
    arrays: Mapping[str, Array], layouts: Sequence[Layout], join: Callable[[Array, Array], Array]
) -> Array | dict[str, Array]:
    """Joins the parts of each complex input. A pair of inputs takes the name of its real part."""
    features = dict(arrays)
    for layout in layouts:
        features[layout.names[0]] = join(*layout.parts(arrays))
        for name in layout.names[1:]:
            del features[name]
    return features if len(features) > 1 else next(iter(features.values()))
