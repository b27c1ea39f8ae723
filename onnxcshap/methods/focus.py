"""Explains targets in a small part of a large output by their receptive field alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxcshap.engine.batch import Attribution
from onnxcshap.engine.forward import work_of
from onnxcshap.engine.runner import Runner
from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import joined
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network
from onnxcshap.structure.receptive_field import in_receptive_field, slots_of
from onnxcshap.targets import Targets

WORTH_COMPILING = 2**34  # operations for one sample; less is done sooner than compiled again
_LARGEST_SHARE = 0.6  # of the work
_FEWEST_OUTPUTS = 64
NO_PREDICTION = -1


def needed_outputs(whole: Runner, targets: Targets) -> Index | None:
    """Those that the targets read, unless they are too many or the job is too small to matter."""
    count, options = math.prod(whole.network.output_shape), whole.job.options
    is_small = whole.passes(targets.indices.shape[1]) * whole.forward.work < WORTH_COMPILING
    if is_small or count < _FEWEST_OUTPUTS or options.layer or options.groups is not None:
        return None
    weights = targets.weights
    read = np.unique(targets.indices) if weights is None else np.flatnonzero(weights.any(0))
    return Index(read) if 0 < read.size <= _LARGEST_SHARE * count else None


def saves_work(network: Network, outputs: Index) -> bool:
    field = in_receptive_field(network, outputs)
    return work_of([field.output]) <= _LARGEST_SHARE * work_of([network.output])


@dataclass(frozen=True)
class Focus:
    """Translates between a method on the whole network and the same on a receptive field."""

    whole: Runner
    part: Runner

    @cached_property
    def _outputs(self) -> Array:
        assert self.part.job.outputs is not None
        return self.part.job.outputs.dense()

    @cached_property
    def slots(self) -> Array:
        """Of the part, among the whole's."""
        starts = np.cumsum([0, *[node.size for node in self.whole.explained]]).tolist()
        return joined(list(map(Index.shifted, slots_of(self.part.network), starts))).dense()

    def targets(self, given: Targets) -> Targets:
        if given.weights is not None:
            return replace(given, weights=given.weights[:, self._outputs])
        return Targets(np.searchsorted(self._outputs, given.indices))

    def by_slot(self, values: Array) -> Array:
        size = sum(node.size for node in self.whole.explained)
        spread = np.zeros((*values.shape[:-1], size), values.dtype)
        spread[..., self.slots] = values
        return spread

    def by_feature(self, errors: Array) -> Array:
        """Outside the field they are 0, wherever they are known at all."""
        whole, part = self.whole.job.features, self.part.job.features
        spread = np.repeat(errors[..., :1] * 0, whole.count, -1)
        spread[..., whole.of_slot[self.slots]] = errors[..., part.of_slot]
        return spread

    def restored(self, found: Attribution) -> Attribution:
        """The other outputs were never computed, so the top one is not known."""
        return replace(
            found,
            contributions=self.by_slot(found.contributions),
            targets=np.where(found.targets < 0, found.targets, self._outputs[found.targets]),
            predictions=np.full_like(found.predictions, NO_PREDICTION),
            errors=None if found.errors is None else self.by_feature(found.errors),
            magnitude=None if found.magnitude is None else self.by_slot(found.magnitude),
            data=None,
            all_outputs=None,
        )
