"""Streams of samples in time: raw IQ, SigMF and WAV."""

import re
import tarfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import library, reading
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Stored, joined, part_of
from onnxcshap.plumbing.arrays import Array

# Suffixes that state the sample type, by the names that SigMF gives the types.
RAW_TYPES = {
    **dict.fromkeys([".cfile", ".cf32", ".fc32"], "cf32_le"),
    **dict.fromkeys([".cf64", ".fc64"], "cf64_le"),
    **dict.fromkeys([".cs16", ".sc16", ".ci16"], "ci16_le"),
    **dict.fromkeys([".cs8", ".sc8", ".ci8"], "ci8"),
    ".cu8": "cu8",
}
_SAMPLE_TYPE = re.compile(r"([cr])(f16|f32|f64|[iu](?:8|16|32))(?:_([lb])e)?")
_UNKNOWN_LENGTH = 2**31 - 2**16  # a WAV that was written to a pipe claims at least so many bytes


def open_raw(source: Source) -> Contents:
    stated = source.options.get("type") or RAW_TYPES.get(source.path.suffix.lower())
    if stated is None:
        common = {"cf32_le": "GNU Radio", "ci16_le": "USRP", "ci8": "HackRF", "cu8": "RTL-SDR"}
        choices = {f"type={name}": user for name, user in common.items()}
        raise source.needs("raw samples do not state their type", choices)
    is_complex, part = _sample_type(stated)
    width, size = part.itemsize * (1 + is_complex), source.path.stat().st_size
    if not size or size % width:
        raise InputError(
            f"its {size:,} bytes are not one or more {stated} samples of {width} bytes"
        )
    mapped = np.memmap(source.path, part, "r").reshape(-1, 1, 1 + is_complex)

    def read(time: Key) -> Array:
        parts = part_of(mapped, time)
        return joined(parts[..., 0], parts[..., 1]) if is_complex else parts[..., 0]

    return _recording((len(mapped), 1), is_complex, part, read, default_scale=None)


def open_sigmf(source: Source) -> Contents:
    sigmf, schema = library("sigmf"), library("jsonschema")
    damage = sigmf.error.SigMFError, schema.ValidationError, tarfile.TarError, AttributeError
    with reading(source.path, *damage, UserWarning), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of a file that ends within a sample
        # The checksum would read all of a recording that may be larger than memory.
        handle = sigmf.fromfile(source.path, skip_checksum=True, autoscale=False)
    if handle.data_file is None and handle.data_buffer is None:
        raise InputError("its .sigmf-data file is missing")
    if any(capture.get("core:header_bytes") for capture in handle.get_captures()[1:]):
        raise InputError("it has headers between its captures, which would be read as samples")
    is_complex, part = _sample_type(handle.get_global_field("core:datatype"))
    shape = len(handle), handle.get_global_field("core:num_channels", 1)
    return _recording(shape, is_complex, part, lambda t: handle[t].reshape(-1, shape[1]), "unit")


def open_wav(source: Source) -> Contents:
    soundfile = library("soundfile")
    info = soundfile.info(source.path)
    short = re.search(r"^data : (\d+) \(should be (\d+)\)", info.extra_info, re.MULTILINE)
    if short and int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH:
        raise InputError(f"it is truncated: it has {short[2]} of its {short[1]} bytes of sound")
    pcm = re.fullmatch(r"PCM_[SU]?(\d+)", info.subtype)
    full_scale = 2 ** (int(pcm[1]) - 1) if pcm else None
    dtype = "float64" if info.subtype in ("DOUBLE", "PCM_32") else "float32"

    def read(key: tuple[Any, ...]) -> Array:
        start, stop, _ = key[0].indices(info.frames)
        sound, _ = soundfile.read(source.path, start=start, stop=stop, dtype=dtype, always_2d=True)
        return np.asarray(sound * (full_scale or 1))

    stored = Stored((info.frames, info.channels), False, read, "recording", full_scale, "unit")
    return {"": lambda: stored}


def _sample_type(name: str) -> tuple[bool, np.dtype[Any]]:
    """Whether samples are complex, and the type of one part."""
    match = _SAMPLE_TYPE.fullmatch(name)
    if not match:
        raise InputError(
            f"{name!r} is no sample type. One is c (complex) or r (real), then f16, f32, f64, i8, "
            "i16, i32, u8, u16 or u32, then _le or _be, as in ci16_le"
        )
    order = ">" if match[3] == "b" else "<"
    return match[1] == "c", np.dtype(f"{order}{match[2][0]}{int(match[2][1:]) // 8}")


def _recording(
    shape: tuple[int, int],
    is_complex: bool,
    part: np.dtype[Any],
    read: Callable[[Key], Array],
    default_scale: str | None,
) -> Contents:
    full_scale = None if part.kind == "f" else 2 ** (8 * part.itemsize - 1)

    def centred(key: tuple[Key, ...]) -> Array:
        """Unsigned samples have their zero in the middle of their range."""
        values = read(key[0])
        if part.kind != "u" or not full_scale:
            return values
        return np.asarray(values - full_scale * (1 + 1j if is_complex else 1.0))

    stored = Stored(shape, is_complex, centred, "recording", full_scale, default_scale)
    return {"": lambda: stored}
