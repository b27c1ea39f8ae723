"""Choosing a raster's channels: by `bands=`, or as a model takes a polarimetric matrix."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import listed
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Key, Stored, raster
from onnxcshap.plumbing.arrays import Array

Fits = Callable[[Stored], bool]

_ELEMENT = re.compile(r"([TC])([1-6])([1-6])")
_POLARISATIONS = ("HH", "HV", "VH", "VV")
_PAULI = {"HH+VV": (1, 0, 0, 1), "HH-VV": (1, 0, 0, -1), "HV+VH": (0, 1, 1, 0)}
_REAL_PART = re.compile(r"i_(?P<snap>.+)|(?P<stem>.+)_real")
_MOST_SUGGESTED = 20  # bands
_PARTS: dict[str, Callable[[Array], Array]] = {
    "whole": np.asarray,
    "conjugate": np.conj,
    "real": np.real,
    "imag": np.imag,
}


@dataclass(frozen=True)
class _Band:
    name: str
    weights: dict[int, complex]  # of the stored channels that it sums
    part: Literal["whole", "conjugate", "real", "imag"] = "whole"


def _is_matrix(stored: Stored) -> bool:
    names = stored.channel_names
    return stored.is_complex and bool(names) and all(map(_ELEMENT.fullmatch, names))


def _is_diagonal(name: str) -> bool:
    return name[1] == name[2]


def _offered(stored: Stored) -> list[_Band]:
    """The stored channels, and then what can be made of each."""
    names, is_matrix = stored.channel_names or [""] * stored.shape[2], _is_matrix(stored)
    bands = [
        _Band(name, {place: 1}, "real" if is_matrix and _is_diagonal(name) else "whole")
        for place, name in enumerate(names)
    ]
    for band in [each for each in bands if stored.is_complex and each.part == "whole"]:
        name = band.name or str(1 + min(band.weights))
        bands += [
            _Band(f"{name}_real", band.weights, "real"),
            _Band(f"{name}_imag", band.weights, "imag"),
        ]
        if is_matrix and (mirrored := name[0] + name[:0:-1]) not in names:
            bands.append(_Band(mirrored, band.weights, "conjugate"))
    return bands


def _sets(stored: Stored) -> dict[str, list[_Band]]:
    """What `bands=` takes in one word."""
    offered, names = _offered(stored), stored.channel_names
    if _is_matrix(stored):
        parts = [band for band in offered if band.part in ("real", "imag")]
        elements = [band for band in offered if "_" not in band.name]
        return {
            "matrix": sorted(elements, key=lambda band: band.name),
            "real": sorted(parts, key=lambda band: min(band.weights)),
        }
    if stored.is_complex and sorted(names) == list(_POLARISATIONS):
        places = [names.index(name) for name in _POLARISATIONS]
        return {
            "pauli": [
                _Band(name, {p: s / math.sqrt(2) for p, s in zip(places, signs, strict=True) if s})
                for name, signs in _PAULI.items()
            ]
        }
    return {}


def _listed(stored: Stored) -> str:
    return f" ({listed(stored.channel_names)})" if stored.channel_names else ""


def _named(stored: Stored, text: str) -> list[_Band]:
    if found := _sets(stored).get(text):
        return found
    offered, count, bands = _offered(stored), stored.shape[2], []
    for word in map(str.strip, text.split("+")):
        matches = [band for band in offered if word and band.name.lower() == word.lower()]
        if not matches and word.isdecimal() and len(word) < 9 and 1 <= int(word) <= count:
            matches = [offered[int(word) - 1]]
        if len(matches) != 1:
            problem = "several bands are" if matches else "no band is"
            sets = "".join(f", or {name}" for name in _sets(stored))
            raise InputError(
                f"{problem} named {word!r}; bands= takes names{_listed(stored)} or numbers from 1 "
                f"to {count}, joined by +{sets}"
            )
        bands += matches
    return bands


def _made_of(stored: Stored, bands: Sequence[_Band]) -> Stored:
    is_complex = stored.is_complex and any(band.part in ("whole", "conjugate") for band in bands)

    def read(rows: slice, columns: slice, chosen: list[int]) -> Array:
        needed = sorted({place for each in chosen for place in bands[each].weights})
        values, planes = stored.read((rows, columns, np.array(needed))), []
        for band in (bands[each] for each in chosen):
            terms = [(values[..., needed.index(place)], w) for place, w in band.weights.items()]
            total = terms[0][0] if len(terms) == 1 else sum(term * w for term, w in terms)
            planes.append(_PARTS[band.part](np.asarray(total)))
        return np.stack(planes, -1, dtype=values.dtype if is_complex else None)

    names = tuple(band.name or f"band {1 + min(band.weights)}" for band in bands)
    made = raster((*stored.shape[:2], len(bands)), is_complex, read)
    return replace(
        stored, shape=made.shape, is_complex=is_complex, read=made.read, channel_names=names
    )


def _paired(stored: Stored) -> Stored | None:
    """Real bands that are named as parts, such as i_VV and q_VV, as complex channels."""
    names, bands, used = stored.channel_names, [], set()
    for place, name in enumerate(names):
        found = _REAL_PART.fullmatch(name)
        other = found and (f"q_{found['snap']}" if found["snap"] else f"{found['stem']}_imag")
        if found and other in names:
            bands.append(_Band(found["snap"] or found["stem"], {place: 1, names.index(other): 1j}))
            used.add(other)
        else:
            bands.append(_Band(name, {place: 1}))
    if stored.is_complex or not used:
        return None

    def read(key: tuple[Key, ...]) -> Array:
        values = stored.read(key)
        return values.astype(np.result_type(values, np.complex64))

    kept = [band for band in bands if band.name not in used]
    return _made_of(replace(stored, is_complex=True, read=read), kept)


def _chosen(stored: Stored, text: str) -> Stored:
    """The name that two parts share chooses them as one complex channel."""
    if paired := _paired(stored):
        new = {*paired.channel_names, *_sets(paired)} - {*stored.channel_names}
        stored = paired if new & {*map(str.strip, text.split("+"))} else stored
    return _made_of(stored, _named(stored, text))


def _suggestions(stored: Stored) -> dict[str, str]:
    """Usual choices that the number of a model's channels does not settle."""
    names = stored.channel_names
    if _is_matrix(stored):
        return {"+".join(filter(_is_diagonal, names)): "the diagonal"}
    if "pauli" in _sets(stored):
        return {"HH+HV+VV": "", "pauli": "HH+VV, HH-VV and HV+VH, over √2", "HH+VV": ""}
    return {}


def _channels_text(stored: Stored) -> str:
    kind, count = "complex" if stored.is_complex else "real", stored.shape[2]
    return f"{count} {kind} channel{'s' * (count > 1)}{_listed(stored)}"


def chosen_bands(
    stored: Stored,
    source: Source,
    fits: Fits | None,
    wanted: str,
    takes_complex: Callable[[], bool] = bool,
) -> Stored:
    """The raster with channels that fit. `wanted` says what the model takes."""
    if (text := source.options.get("bands")) is not None:
        stored = _chosen(stored, text)
    if fits and (paired := _paired(stored)) and takes_complex():
        stored = paired if fits(paired) or not fits(stored) else stored
    if fits is None or fits(stored):
        return stored
    problem = f"it has {_channels_text(stored)}, and the model takes {wanted}"
    if text is not None:
        raise InputError(f"with bands={text}, {problem}")
    for bands in _sets(stored).values() if _is_matrix(stored) else ():
        if fits(made := _made_of(stored, bands)):
            return made
    choices = {
        f"bands={text}": meaning
        for text, meaning in _suggestions(stored).items()
        if fits(_made_of(stored, _named(stored, text)))
    }
    words = [
        name if re.fullmatch(r"[\w.-]+", name) else str(number)
        for number, name in enumerate(stored.channel_names or [""] * stored.shape[2], 1)
    ]
    for count in range(min(len(words), _MOST_SUGGESTED), 0, -1) if not choices else ():
        if fits(_made_of(stored, _offered(stored)[:count])):
            choices = {f"bands={'+'.join(words[:count])}": "or others, in the model's order"}
            break
    raise source.needs(problem, choices) if choices else InputError(problem)
