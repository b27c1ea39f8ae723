"""Users' data as arrays of finite numbers, by the name of the input that each is for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.state import find_pairs, unpaired
from onnxcshap.inputs import tables
from onnxcshap.inputs.shapes import fit, needed_ports
from onnxcshap.plumbing.arrays import Array, as_array, on_host

_LISTED = 4  # inputs, in a message
_NO_ARRAY = (ValueError, TypeError, RuntimeError, BufferError)


def by_name(model: Model, data: Any, role: str, wanted: Sequence[str]) -> dict[str | None, Any]:
    """What is given alone is for the one input that is `wanted`. Of several, its name is None."""
    names, data = [port.name for port in model.inputs], tables.by_input(model, data)
    given: Mapping[Any, Any] = data if isinstance(data, Mapping) else {None: data}
    if len(given) == 1 and next(iter(given)) not in names:
        return {wanted[0] if len(wanted) == 1 else None: next(iter(given.values()))}
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"{unknown[0]!r} in the {role} is not one of the model's inputs, {names}")
    return dict(given)


def _converted(value: Any, xp: Any) -> Array:
    try:
        return as_array(value, xp)
    except _NO_ARRAY:
        if not hasattr(value, "cpu"):
            raise
    return as_array(value.cpu(), xp)  # PyTorch exports a tensor only from its current GPU


def finite_array(value: Any, what: str, may_be_infinite: bool, may_be_nan: bool, xp: Any) -> Array:
    """With CuPy as `xp`, an array on a GPU stays there."""
    if any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value])):
        place = tuple(np.argwhere(np.ma.getmaskarray(np.ma.asarray(value)))[0].tolist())
        raise InputError(f"{what} is masked at index {place}; fill it, as with `.filled(0)`")
    try:
        array = _converted(value, xp)
    except _NO_ARRAY as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if array.dtype.kind not in "biufc" and "float" not in array.dtype.name:
        raise InputError(f"{what} must hold numbers, not {array.dtype}")
    if array.size == 0:
        raise InputError(f"{what} is empty: it has shape {array.shape}")
    good = ~np.isnan(array) if may_be_infinite else np.isfinite(array)
    if may_be_nan and array.dtype.kind == "f":
        good |= np.isnan(array)
    if not good.all():
        place = tuple(int(i) for i in np.argwhere(~on_host(good))[0])
        kind = "NaN" if np.isnan(array[place]) else "an infinity"
        raise InputError(f"{what} has {kind} at index {place}")
    return array


def lacking(missing: Sequence[str], names: Sequence[str], role: str) -> InputError:
    listed = ", ".join(map(repr, missing[:_LISTED]))
    listed += f" and {len(missing) - _LISTED} more" * (len(missing) > _LISTED)
    renamed = ",".join(f"{name}=NAME" for name in names[:_LISTED])
    renamed += ",..." * (len(names) > _LISTED)
    hold = f". To hold it at each sample's own value, give --fixed {missing[0]}"
    return InputError(
        f"the {role} lacks the model's input{'s' * (len(missing) > 1)} {listed}; give the {role} "
        f"as a dict by name, or on the command line --{role} with a .npz or a folder whose arrays "
        f"or files are named as the inputs, or with FILE:{renamed}" + hold * (role == "background")
    )


def check_complete(model: Model, arrays: Mapping[str | None, Array]) -> None:
    """Refuses samples that cannot hold every input. It does not wait for an analysis."""
    missing = {port.name: port for port in needed_ports(model) if port.name not in arrays}
    ports = {port.name: port for port in model.inputs}
    for name, array in arrays.items():
        if name is None:
            fitting = (n for n, port in missing.items() if fit(model, port, array.shape))
            name = next(fitting, next(iter(missing)))
            del missing[name]
        if array.dtype.kind == "c" and fit(model, ports[name], array.shape):  # two inputs' worth
            others = [n for n, port in missing.items() if fit(model, port, array.shape)]
            missing.pop(next(iter(others), ""), None)
    if missing and model.state is not None:
        raise unpaired(model, next(iter(missing)))
    if missing:
        state = find_pairs(model).pairs
        is_state = state and len(missing) <= len(state) and not state.keys() & arrays.keys()
        advice = ". That is state, which --stream, or stream=True, carries from frame to frame"
        lacked = list(state if is_state else missing)
        raise InputError(f"{lacking(lacked, list(ports), 'input')}{advice * bool(is_state)}")
