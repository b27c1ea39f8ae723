"""Whether rasters that go together have the same channels."""

import re
from collections.abc import Mapping

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import listed
from onnxcshap.legend import CHANNEL, Axes, named

_POLARIMETRIC = re.compile(r"[TC]\d\d(_real|_imag)?|[HV]{2}([-+][HV]{2})?")


def channel_names(axes: Axes) -> tuple[str, ...]:
    return channels.labels if (channels := named(axes, CHANNEL)) else ()


def check_same_channels(both: Mapping[str, Axes]) -> None:
    """Other names may differ, as some files name each band after its file or its date."""
    (one, first), (other, second) = ((who, channel_names(axes)) for who, axes in both.items())
    is_known = first and second and all(map(_POLARIMETRIC.fullmatch, first + second))
    if first != second and (is_known or sorted(first) == sorted(second)):
        raise InputError(
            f"{one} has the channels {listed(first)}, and {other} {listed(second)}; they must "
            "agree, and bands= chooses them by name"
        )
