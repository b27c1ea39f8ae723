"""What a WAV file says beside its sound: its markers and regions, and a receiver's tuning."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxcshap.inputs.formats.timing import Clock
from onnxcshap.legend import TIME, Mark

_AS_IN_DS64 = 2**32 - 1  # in place of the sound's size, in an RF64 file
_LONGEST = 2**24  # bytes that are read of a chunk
_CUE = struct.Struct("<2I12xI")  # its number, its place in a playlist, and its sample
_NAME = re.compile(rb"[ -~]{4}")
_XML_CENTRE = re.compile(rb'RadioCenterFreq="(\d+(?:\.\d*)?)"')


def _chunks(file: BinaryIO, end: int) -> Iterator[tuple[bytes, bytes]]:
    """From where the file stands, with those of a list of labels in its place. Not the sound."""
    place, sound_size = file.tell(), _AS_IN_DS64
    while place + 8 <= end:
        file.seek(place)
        kind, size = struct.unpack("<4sI", file.read(8))
        if not _NAME.fullmatch(kind):  # sound, whose size was never written or has overflowed
            return
        if kind == b"data":
            size = sound_size if size == _AS_IN_DS64 else size
        elif kind == b"LIST" and file.read(4) == b"adtl":
            size = 4
        else:
            yield kind, (body := file.read(min(size, _LONGEST)))
            sound_size = int.from_bytes(body[8:16], "little") if kind == b"ds64" else sound_size
        place += 8 + size + size % 2


def _centre(auxi: bytes) -> float | None:
    """SDR Console writes XML, in UTF-16. The others write two dates, and then the frequency."""
    if (text := auxi.replace(b"\0", b"").lstrip(b"\xff\xfe")).startswith(b"<"):
        return float(found[1]) or None if (found := _XML_CENTRE.search(text)) else None
    return float(int.from_bytes(auxi[32:36], "little")) or None


def wav_clock(path: Path, rate: float, channels: int) -> Clock:
    starts: dict[int, int] = {}
    lengths: dict[int, int] = {}
    texts: dict[tuple[bytes, int], str] = {}
    centre = None
    with path.open("rb") as file:
        is_riff = file.read(12)[:4] in (b"RIFF", b"RF64", b"BW64")
        for kind, body in _chunks(file, path.stat().st_size * is_riff):
            number = int.from_bytes(body[:4], "little")
            if kind == b"cue ":
                points = body[4:][: min(number, len(body[4:]) // _CUE.size) * _CUE.size]
                starts |= {own: sample or place for own, place, sample in _CUE.iter_unpack(points)}
            elif kind == b"ltxt":
                lengths[number] = int.from_bytes(body[4:8], "little")
            elif kind in (b"labl", b"note"):
                texts[kind, number] = body[4:].partition(b"\0")[0].decode(errors="replace")
            elif kind == b"auxi" and channels == 2:  # else it is what was demodulated
                centre = _centre(body)
    marks = [
        Mark(
            texts.get((b"labl", own)) or texts.get((b"note", own), ""),
            {TIME: (starts[own], starts[own] + max(lengths.get(own, 0), 1) - 1)},
        )
        for own in sorted(starts, key=starts.__getitem__)
    ]
    return Clock(rate, centre, tuple(marks))
