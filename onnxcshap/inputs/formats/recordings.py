"""Streams of samples in time: raw IQ, SigMF and WAV."""

import codecs
import json
import os
import re
import string
import tarfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import library, reading
from onnxcshap.inputs.formats.riff import wav_clock
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Stored, joined, part_of
from onnxcshap.inputs.formats.timing import Clock
from onnxcshap.legend import FREQUENCY, TIME, Mark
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
_BYTES_LOOKED_AT = 2**14
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")  # samples have these bytes, and text has none
_NUMBERS = re.compile(r"[-+.,;()\[\]\deEij \t]+")


def open_raw(source: Source) -> Contents:
    if _is_text(source.path):
        raise InputError("it is text, and raw samples are binary; save its numbers as a .npy file")
    stated = source.options.get("type") or RAW_TYPES.get(source.path.suffix.lower())
    if stated is None:
        common = {"cf32_le": "GNU Radio", "ci16_le": "USRP", "ci8": "HackRF", "cu8": "RTL-SDR"}
        choices = {f"type={name}": user for name, user in common.items()}
        raise source.needs("raw samples do not state their type", choices)
    is_complex, part = sample_type(stated)
    width, size = part.itemsize * (1 + is_complex), source.path.stat().st_size
    if not size or size % width:
        raise InputError(
            f"its {size:,} bytes are not one or more {stated} samples of {width} bytes"
        )
    mapped = np.memmap(source.path, part, "r").reshape(-1, 1, 1 + is_complex)

    def read(time: Key) -> Array:
        parts = part_of(mapped, time)
        return joined(parts[..., 0], parts[..., 1]) if is_complex else parts[..., 0]

    return _recording((len(mapped), 1), is_complex, part, read, None, Clock())


def _is_text(path: Path) -> bool:
    """Whether it begins with lines of text, or with one line of numbers."""
    with path.open("rb") as file:
        start = file.read(_BYTES_LOOKED_AT)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = start.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    plain = sum(map(string.printable.__contains__, text))
    has_lines = not _CONTROL.search(text) and plain > 0.9 * len(text) and "\n" in text
    return has_lines or bool(_NUMBERS.fullmatch(text) and re.search(r"\d[^ ,;\t]*[ ,;\t]", text))


def _archived_data(handle: Any) -> tuple[int, int]:
    """The start and the size of an archive's data, in memory or in the archive itself."""
    if handle.data_file is None:
        return 0, len(handle.data_buffer.getbuffer())
    with tarfile.open(handle.data_file, "r:") as members:
        member = next(m for m in members if handle.data_offset < m.offset_data + m.size)
    return member.offset_data, member.size


def _sigmf_samples(sigmf: Any, path: Path) -> Any:
    """The recording, with only its samples mapped: no header before them, and nothing after."""
    # The checksum would read all of a recording that may be larger than memory.
    options = {"skip_checksum": True, "autoscale": False}
    described = path.with_suffix(".sigmf-meta")
    if path.suffix.lower() == ".sigmf":
        handle = sigmf.fromfile(path, **options)
        file = handle.data_file
        start, size = _archived_data(handle)
    elif described.exists():
        metadata = json.loads(described.read_bytes())
        handle = sigmf.SigMFFile(metadata, **options)
        file = sigmf.sigmffile.get_dataset_filename_from_metadata(described, metadata)
        if file is None:
            raise InputError("its .sigmf-data file is missing")
        start, size = 0, os.path.getsize(file)
    else:
        raise InputError("its .sigmf-meta file is missing")
    headed = [each for each in handle.get_captures() if each.get("core:header_bytes")]
    first = 0, handle.get_global_field("core:offset", 0)
    if any(each["core:sample_start"] not in first for each in headed):
        raise InputError("it has headers between its captures, which would be read as samples")
    header = sum(each["core:header_bytes"] for each in headed)
    size -= header + handle.get_global_field("core:trailing_bytes", 0)
    handle.set_data_file(
        file, handle.data_buffer, skip_checksum=True, offset=start + header, size_bytes=size
    )
    return handle


def _sigmf_clock(handle: Any) -> Clock:
    offset, marks, tunings = handle.get_global_field("core:offset", 0), [], []
    for each in handle.get_captures():
        centre = each.get("core:frequency")
        tunings.append(
            (each["core:sample_start"] - offset, centre if centre is None else float(centre))
        )
    for each in handle.get_annotations():
        start = each["core:sample_start"] - offset
        later = (first - start for first, _ in tunings if first > start)  # ends with its capture
        count = each.get("core:sample_count")
        count = next(later, len(handle) - start) if count is None else max(count, 1)
        spans = {TIME: (start, start + count - 1)}
        band = each.get("core:freq_lower_edge"), each.get("core:freq_upper_edge")
        if None not in band:
            spans[FREQUENCY] = float(band[0]), float(band[1])
        texts = (each.get(f"core:{key}") for key in ("label", "description", "comment"))
        marks.append(Mark(str(next(filter(None, texts), "")), spans))
    rate = handle.get_global_field("core:sample_rate")
    return Clock(float(rate) if rate else None, None, tuple(marks), tuple(tunings))


def open_sigmf(source: Source) -> Contents:
    sigmf, schema = library("sigmf"), library("jsonschema")
    damage = sigmf.error.SigMFError, schema.ValidationError, tarfile.TarError, AttributeError
    with reading(source.path, *damage, UserWarning), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of a file that ends within a sample
        handle = _sigmf_samples(sigmf, source.path)
    is_complex, part = sample_type(handle.get_global_field("core:datatype"))
    shape = len(handle), handle.get_global_field("core:num_channels", 1)
    with reading(source.path, KeyError, TypeError):
        clock = _sigmf_clock(handle)
    return _recording(
        shape, is_complex, part, lambda t: handle[t].reshape(-1, shape[1]), "unit", clock
    )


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

    shape, clock = (
        (info.frames, info.channels),
        wav_clock(source.path, float(info.samplerate), info.channels),
    )
    stored = Stored(shape, False, read, "recording", full_scale, "unit", clock)
    return {"": lambda: stored}


def sample_type(name: str) -> tuple[bool, np.dtype[Any]]:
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
    clock: Clock,
) -> Contents:
    full_scale = None if part.kind == "f" else 2 ** (8 * part.itemsize - 1)

    def centred(key: tuple[Key, ...]) -> Array:
        """Unsigned samples have their zero in the middle of their range."""
        values = read(key[0])
        if part.kind != "u" or not full_scale:
            return values
        return np.asarray(values - full_scale * (1 + 1j if is_complex else 1.0))

    stored = Stored(shape, is_complex, centred, "recording", full_scale, default_scale, clock)
    return {"": lambda: stored}
