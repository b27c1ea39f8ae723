"""Cutting a recording into the frames that a model takes."""

import math
import re
from dataclasses import replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Key, Rows, Stored, as_key, joined
from onnxcshap.inputs.formats.wanted import Wanted, aligned, shown
from onnxcshap.plumbing.arrays import Array

_STEREO = {
    "iq": "left is I, right is Q",
    "qi": "the reverse",
    "left": "",
    "right": "",
    "channels": "two real channels",
}


def framed(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    stereo = source.choice("stereo", list(_STEREO))
    is_stereo = stored.shape[1] == 2 and not stored.is_complex
    if stereo and not is_stereo:
        raise InputError("stereo= is for a real recording of two channels")
    if is_stereo:
        stereo = stereo or ("iq" if wanted and wanted.takes_complex(name) else "channels")
        stored = _from_stereo(stored, stereo)
    start = source.number("start", least=0) or 0
    duration = stored.shape[0] - start
    if duration < 1:
        raise InputError(f"it has {stored.shape[0]:,} samples, and so none from start={start} on")

    ways = _ways(stored, _stated_frame(source), duration, wanted, name)
    if len(ways) == 2 and (move := source.choice("channels", ["keep", "move"])):
        ways = {key: shape for key, shape in ways.items() if key[1] == (move == "move")}
    if not ways:
        kind = "complex" if stored.is_complex else "real"
        problem = f"a {kind} recording of shape {shown(stored.shape)} does not fit {wanted}"
        if stereo == "channels":
            raise source.needs(problem, {f"stereo={k}": v for k, v in list(_STEREO.items())[:-1]})
        if "frame" in source.options:
            raise InputError(f"in frames of {source.options['frame']}, {problem}")
        raise source.needs(problem, {"frame=AxB": "if it holds A × B arrays, row after row"})
    if len(ways) > 1:
        choices = {
            f"frame={length},channels={'move' if moved else 'keep'}": f"shape {shown(shape)}"
            for (length, moved), shape in ways.items()
        }
        raise source.needs("its frames fit the model in several ways", choices)
    (((length, channels_first), shape),) = ways.items()
    if duration < length:
        raise InputError(f"it has {duration:,} samples, and one frame takes {length:,}")
    hop = source.number("hop")
    if hop is None and duration % length:
        raise source.needs(
            f"its {duration:,} samples are not a whole number of frames of {length:,}",
            {f"hop={length}": f"which leaves out the last {duration % length:,}"},
        )
    step = hop or length

    def run_of(first: int, count: int) -> Array:
        begin = start + first * step
        values = stored.read((slice(begin, begin + (count - 1) * step + length),))
        windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[::step]
        return (windows if channels_first else windows.mT).reshape(count, *shape)

    def fetch(indices: Array) -> Array:
        if isinstance(as_key(indices), slice) and step <= length:
            return run_of(int(indices[0]), len(indices))
        return np.concatenate([run_of(int(index), 1) for index in indices])

    return Rows((duration - length) // step + 1, fetch)


def _from_stereo(stored: Stored, stereo: str) -> Stored:
    if stereo == "channels":
        return stored

    def read(key: tuple[Key, ...]) -> Array:
        left, right = np.split(stored.read(key), 2, axis=1)
        first, second = (left, right) if stereo in ("iq", "left") else (right, left)
        return joined(first, second) if is_complex else first

    is_complex = stereo in ("iq", "qi")
    return replace(stored, shape=(stored.shape[0], 1), is_complex=is_complex, read=read)


def _stated_frame(source: Source) -> tuple[int, ...] | None:
    text = source.options.get("frame")
    if text is not None and not re.fullmatch(r"[1-9]\d{0,11}(x[1-9]\d{0,11})*", text):
        raise InputError(f"frame= takes a length or a shape, such as 1024 or 32x32, not {text!r}")
    return tuple(map(int, text.split("x"))) if text else None


def _ways(
    stored: Stored,
    frame: tuple[int, ...] | None,
    duration: int,
    wanted: Wanted | None,
    name: str | None,
) -> dict[tuple[int, bool], tuple[int, ...]]:
    """One sample's shape, by the frame's length and by whether its channels come first."""
    channels = stored.shape[1]
    if wanted is None:
        frame = frame or (duration,)
        return {(math.prod(frame), False): (*frame, channels) if channels > 1 else frame}
    ways: dict[tuple[int, bool], tuple[int, ...]] = {}
    for form in wanted.forms(name, stored.is_complex):
        lengths = [duration] if None in form else filter(None, form)
        for tried in [frame] if frame else [(length,) for length in lengths]:
            orders = [(*tried, channels), (channels, *tried)] if channels > 1 else [tried]
            for moved, shape in enumerate(orders):
                if (found := aligned(shape, form)) is not None:
                    ways.setdefault((math.prod(tried), bool(moved)), found)
    return ways
