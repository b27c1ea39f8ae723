"""From regions to weights over the output. A class or a mask may differ from sample to sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.grid import Grid, as_labels
from onnxcshap.legend import CHANNEL, Axes, Legend, Mark, shape_of
from onnxcshap.plumbing.arrays import Array, as_array
from onnxcshap.regions import PREDICTED, Region, Span, Term
from onnxcshap.targets import Targets


@dataclass(frozen=True)
class Aim:
    """The arrays are (samples, targets)."""

    targets: Targets
    marks: tuple[Mark, ...]
    classes: Array | None = None  # of a map
    subtracted: Array | None = None


def needs_outputs(regions: Sequence[Region], legend: Legend) -> bool:
    """Whether one has a class or a mask that only the model can tell."""
    terms = [term for each in regions for term in (*_classes(each, legend), each.mask)]
    return regions[0].is_linear and any(isinstance(term, str) for term in terms)


def _classes(region: Region, legend: Legend) -> tuple[Term, ...]:
    """The mean over all classes says nothing, so the default is the highest."""
    place, span = legend.class_place, region.span(CHANNEL)
    if place is None and region.classes:
        raise InputError(
            f"the target has a class, and the output of shape {shape_of(legend.output)} has no "
            "known axis of classes; --class-names shows which it is"
        )
    if place is None or region.classes or region.position or span:
        return region.classes
    return (PREDICTED,)


def with_labels(region: Region, grid: Grid) -> Region:
    """A map of the whole scene gives each patch its class."""
    terms = (grid.labels_of(as_array(t)) if np.ndim(t) == 2 else t for t in region.classes)
    return replace(region, classes=tuple(terms))


def check_labels(labels: Array, classes: int) -> None:
    if (top := labels.max(initial=0)) >= classes:
        raise InputError(
            f"the labels reach {top}, and the classes are 0 to {classes - 1}"
            + "; if they count from 1, with 0 for none, give them as FILE:from=1"
            * int(top == classes)
        )


def in_scene(region: Region, cut: Grid | None, legend: Legend) -> Region:
    """For a patch or a crop, whose labels or mask may be of the whole scene."""
    if cut and np.shape(region.mask) == tuple(cut.scene_shape):
        region = replace(region, mask=cut.under_first(as_array(region.mask)))
    maps = [as_array(term) for term in region.classes if np.ndim(term) == 2]
    if not (cut and maps and legend.has_classes):
        return region
    for labels in maps:
        check_labels(as_labels(labels), legend.output[0].length)
        if cut.labels_of(labels)[0] < 0:
            raise InputError(f"the pixel at {cut.name(0)} has no label")
    return with_labels(region, cut)


def as_measure(region: Region) -> Region:
    """A measure is compiled, so it must be the same for all samples."""
    is_plain = len(region.classes) < 2 and all(isinstance(term, int) for term in region.classes)
    if region.mask is not None or not is_plain:
        raise InputError(f"{region.measure} takes a box and at most one class, and no mask")
    channels = tuple(Span(CHANNEL, term, term) for term in region.classes if isinstance(term, int))
    return replace(region, spans=region.spans + channels, classes=())


def _masks(region: Region, axes: Axes, count: int) -> Array:
    """(1 or samples, positions)."""
    shape = shape_of(axes)
    box = np.zeros(shape, bool)
    box[np.ix_(*region.places(axes))] = True
    if region.mask is None or isinstance(region.mask, str):
        return box.reshape(1, -1)
    mask = as_array(region.mask)
    long = tuple(length for length in mask.shape if length > 1)
    if long not in (shape, (count, *shape)) or mask.dtype.kind not in "biuf":
        raise InputError(
            f"the mask is {mask.dtype} of shape {mask.shape}; it must hold real numbers in the "
            f"output's shape {shape}, with a leading axis of {count:,} for each sample's own"
        )
    return np.asarray((np.nan_to_num(mask) != 0).reshape(-1, box.size) & box.ravel())


def _indices(term: Term, count: int, classes: int) -> Array:
    indices = as_array(term)
    if indices.dtype.kind not in "iu" or indices.ndim > 1 or indices.shape not in ((), (count,)):
        raise InputError(
            f"a class must be a whole number, or one for each of the {count:,} samples, and not "
            f"an array of {indices.dtype} of shape {indices.shape}"
            + "; floats weight the output, and mask=FILE is a region"
            * (indices.ndim > 1)
        )
    for index in indices[(indices < 0) | (indices >= classes)].ravel()[:1]:
        raise InputError(f"class {index} is out of range: the classes are 0 to {classes - 1}")
    return np.broadcast_to(indices.astype(np.int64), count)


def _column(
    region: Region, legend: Legend, outputs: Array | None, count: int
) -> tuple[Array, Array, list[Array], Mark]:
    """The distinct weights, each sample's among them, its classes, and the mark.

    Without `outputs`, class 0 stands for the predicted one, and the whole box for its mask.
    """
    terms, place, axes = _classes(region, legend), legend.class_place, legend.output
    if not terms or place is None:
        if isinstance(region.mask, str) and place is not None:
            raise InputError("a predicted mask needs one class, as in class=2,mask=predicted")
        masks = _masks(region, axes, count)
        if isinstance(region.mask, str) and outputs is not None:
            masks = masks & _foreground(outputs.reshape(count, -1))
        return _means(masks), np.arange(count) % len(masks), [], region.mark(axes)
    classes, others = axes[place].length, axes[:place] + axes[place + 1 :]
    masks, scores = _masks(region, others, count), np.zeros((count, classes, 1))
    if outputs is not None:
        scores = np.moveaxis(outputs.reshape(count, *shape_of(axes)), 1 + place, 1)
        scores = (abs(scores) if np.iscomplexobj(scores) else scores).reshape(count, classes, -1)
    top = scores.sum(2, where=masks[:, None, : scores.shape[2]]).argmax(1)
    chosen = [top if isinstance(term, str) else _indices(term, count, classes) for term in terms]
    if isinstance(region.mask, str) and outputs is not None:
        masks = masks & (scores.argmax(1) == chosen[0][:, None])
    keys, rows = np.unique([*chosen, np.arange(count) % len(masks)], axis=1, return_inverse=True)
    weights, means = np.zeros((keys.shape[1], classes, masks.shape[1])), _means(masks)
    for sign, own in zip((1, -1), keys[:-1], strict=False):
        weights[np.arange(len(own)), own] += sign * means[keys[-1]]
    weights = np.moveaxis(weights.reshape(len(weights), classes, *shape_of(others)), 1, 1 + place)
    return weights.reshape(len(weights), -1), rows.ravel(), chosen, region.mark(others)


def _foreground(scores: Array) -> Array:
    """Where a map of one class says yes: probabilities above a half, or logits above zero."""
    if np.iscomplexobj(scores):
        raise InputError("a predicted mask needs classes, or one map of real scores")
    are_probabilities = ((scores >= 0) & (scores <= 1)).all(1, keepdims=True)
    return np.asarray(scores > 0.5 * are_probabilities)


def _means(masks: Array) -> Array:
    for empty in np.flatnonzero(~masks.any(1))[:1]:
        raise InputError(f"the target's mask is empty for sample {empty}")
    return np.asarray(masks / masks.sum(1, keepdims=True))


def aim(regions: Sequence[Region], legend: Legend, outputs: Array | None, count: int) -> Aim:
    """Single outputs become indices."""
    columns = [_column(region, legend, outputs, count) for region in regions]
    starts = np.cumsum([0, *[len(weights) for weights, *_ in columns]])
    weights = np.concatenate([column[0] for column in columns])
    rows = np.stack([column[1] for column in columns], 1) + starts[:-1]
    first, second = (
        np.stack([own[i] for _, _, own, _ in columns], 1)
        if all(len(own) > i for _, _, own, _ in columns)
        else None
        for i in (0, 1)
    )
    if len({len(column[2]) for column in columns}) > 1:
        raise InputError("the targets of one call must all have a class, or all a difference")
    is_boxed = all(region.mask is None for region in regions)
    if second is None and is_boxed and (np.count_nonzero(weights, 1) == 1).all():
        targets = Targets(weights.argmax(1)[rows])
    else:
        is_shared = len(weights) == len(columns)
        indices = first if legend.has_classes and first is not None else np.full(rows.shape, -1)
        targets = Targets(indices, weights, None if is_shared else rows)
    if legend.has_classes:
        return Aim(targets, (), None, second)
    return Aim(targets, tuple(column[3] for column in columns), first, second)
