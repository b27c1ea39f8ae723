"""Targets as text, which the command line and the API both take. See docs/api.md."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import split_source
from onnxcshap.regions import FORMS, PREDICTED, Region, Term, read_region
from onnxcshap.targets import Difference, Mask, PerSample

_INDEX = re.compile(r"\d{1,18}")
_NAMES_LISTED = 12


class _Named(int):
    """A class that was given by its name, and so is never a flat position in a map or a stream."""


def _array(path: str, is_labels: bool = False) -> Array:
    from onnxcshap.inputs.formats.maps import read_map  # slow to import

    return read_map(path, is_labels)


def _from_file(path: str) -> PerSample | Region | Array:
    array = None if "from=" in split_source(path)[1] else _array(path)
    if array is not None and array.dtype.kind not in "iu":
        return array  # weights, unless the number of samples shows that they may be labels
    labels = _array(path, is_labels=True)
    return PerSample(labels.tolist()) if labels.ndim == 1 else Region(classes=(labels,))


def _is_term(text: str, names: Sequence[str]) -> bool:
    return bool(_INDEX.fullmatch(text)) or text in (*names, PREDICTED) or _is_file(text)


def _is_file(text: str) -> bool:
    path = split_source(text)[0]
    return bool(os.path.splitext(path)[1]) and os.path.isfile(path)


def _term(term: Any, names: Sequence[str]) -> Term:
    """An index, "predicted", or an index for each sample."""
    if not isinstance(term, str):
        return np.asarray(term) if np.ndim(term) else term
    if not _is_term(term, names):
        listed = ", ".join(map(repr, names[:_NAMES_LISTED])) + ", …" * (len(names) > _NAMES_LISTED)
        known = f"the classes are {listed}" if names else "names need --class-names"
        raise InputError(f"there is no class {term!r}: {known}")
    if _INDEX.fullmatch(term):
        return int(term)
    if names.count(term) > 1:
        raise InputError(f"several classes are called {term!r}; give the index of one")
    if term in names:
        return _Named(names.index(term))
    return term if term == PREDICTED else _array(term, is_labels=True)


def _terms(text: str, names: Sequence[str]) -> tuple[str, ...]:
    """One, or the two of a difference. A name may have a hyphen of its own."""
    if _is_term(text := text.strip(), names):
        return (text,)
    cuts = [
        (text[: dash.start()].strip(), text[dash.end() :].strip())
        for dash in re.finditer("-", text)
    ]
    found = [pair for pair in cuts if all(_is_term(term, names) for term in pair)]
    if len(found) > 1:
        raise InputError(f"{text!r} may be {' or '.join(map(' minus '.join, found))}; give indices")
    return found[0] if found else ()


def _with_data(region: Region, names: Sequence[str]) -> Region:
    """With its names looked up and its files read."""
    terms, mask = region.classes, region.mask
    if len(terms) == 1 and isinstance(terms[0], str):
        terms = _terms(terms[0], names) or terms
    if isinstance(mask, str | os.PathLike) and mask != PREDICTED:
        mask = _array(os.fspath(mask))
    return replace(region, classes=tuple(_term(term, names) for term in terms), mask=mask)


def _from_text(text: str, names: Sequence[str]) -> Any:
    if text == "all":
        return text
    items = [item.strip() for item in text.split(",")]
    if all(_is_term(item, names) and not _is_file(item) and item != PREDICTED for item in items):
        return [_term(item, names) for item in items]
    if len(terms := _terms(text, names)) == 2:
        return read_targets(Difference(*terms), names)
    if terms and not _is_file(text):
        return None if text == PREDICTED else [_term(text, names)]
    if region := read_region(text):
        return _with_data(region, names)
    if _is_file(text) or text.lower().endswith(".npy"):
        return _from_file(text)
    classes = ", class names in place of indices" if names else " (class names need --class-names)"
    raise InputError(
        f"--target takes an index (3), a list (3,8), all, a difference (8-3){classes}, "
        f"a file of labels or weights, {FORMS}; not {text!r}"
    )


def read_targets(targets: Any, names: Sequence[str] | None = None) -> Any:
    """With no text and no file left in them. What needs the output's axes becomes a `Region`."""
    names = list(names or ())
    if isinstance(targets, str):
        return _from_text(targets, names)
    if isinstance(targets, Mask):
        of = targets.of
        terms = (of.first, of.second) if isinstance(of, Difference) else (of,) * (of is not None)
        return _with_data(Region(classes=terms, mask=targets.mask), names)  # type: ignore[arg-type]
    if isinstance(targets, Difference):
        terms = _term(targets.first, names), _term(targets.second, names)
        is_plain = not any(isinstance(term, str | np.ndarray) for term in terms)
        return Difference(*terms) if is_plain else Region(classes=terms)
    if isinstance(targets, list | tuple) and any(isinstance(t, str | Mask) for t in targets):
        read = [read_targets(each, names) for each in targets]
        if len(read) == 1:
            return read[0]
        items = [item for each in read for item in (each if isinstance(each, list) else [each])]
        if not all(isinstance(item, int | np.integer | Region) for item in items):
            raise InputError("several targets must be classes or regions; give any other alone")
        return items
    return targets


def as_channels(targets: Any) -> Any:
    """For an output whose classes are channels: a class by name is its mean over all places."""
    if isinstance(targets, list):
        return list(map(as_channels, targets))
    terms = (targets.first, targets.second) if isinstance(targets, Difference) else (targets,)
    return Region(classes=terms) if any(isinstance(t, _Named) for t in terms) else targets


def of_samples(targets: Any, numbers: Array, count: int) -> Any:
    """Regions for some of so many samples, which may each have their own class or mask."""
    if isinstance(targets, list):
        return [of_samples(each, numbers, count) for each in targets]
    if not isinstance(targets, Region):
        return targets

    def own(given: Any, rank: int) -> Any:
        if np.ndim(given) < rank or (rank > 1 and len(given) == 1):
            return given
        if len(given) != count:
            raise InputError(f"there are {count} samples, but targets for {len(given)}")
        return np.asarray(given)[numbers]

    classes = tuple(own(term, 1) if np.ndim(term) == 1 else term for term in targets.classes)
    # A volume's one mask has three axes too.
    is_own = np.ndim(targets.mask) > 2 and len(targets.mask) == count
    return replace(targets, classes=classes, mask=own(targets.mask, 3) if is_own else targets.mask)
