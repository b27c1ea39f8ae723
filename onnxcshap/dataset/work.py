"""The unit of work, a chunk of samples, as one process does it: the only one, or a Ray worker."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from onnxcshap.dataset.by_channel import by_channel, joined
from onnxcshap.dataset.inputs import (
    SAMPLE_FAULTS,
    Inputs,
    anchored,
    digest_of_rows,
    is_path,
    isolating,
    open_rows,
)
from onnxcshap.dataset.origin import described, digest_of_model
from onnxcshap.dataset.schema import DONE, sample_arrays
from onnxcshap.dataset.store import Outcome, StoreWriter
from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError
from onnxcshap.explainer import Explainer
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import ModelSource
from onnxcshap.inputs import tables
from onnxcshap.inputs.aiming import check_labels, with_labels
from onnxcshap.inputs.backgrounds import Background, Paired, named_background
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.question import Question
from onnxcshap.inputs.target_text import of_samples, read_targets
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.plugins import load_plugin_file, plugin_files
from onnxcshap.plumbing.spans import even_slices
from onnxcshap.regions import Region
from onnxcshap.targets import PerSample, TargetsLike, explicit_targets

Report = Callable[[int, int], None] | None

_SAMPLES_TRIED = 64
_CHUNK_SAMPLES, _CHUNK_BYTES, _CHUNK_OPERATIONS = 1024, 2**25, 5e11
_FEWEST_CHUNKS, _SMALL_CHUNK = 8, 16
_CHUNK_PATCHES, _PIXELS_AT_ONCE = 2**15, 2**17  # of a scene, whose results are small once summed
_FIRST_SAMPLE = re.compile(r"(?<=at index \()0(?=[,)])|(?<=\bsample )0\b")


@dataclass(frozen=True)
class Task:
    """A run's arguments, from which any process can set up the same work."""

    model: ModelSource
    inputs: Any
    background: Any
    targets: TargetsLike
    options: Mapping[str, Any]  # of the Explainer
    plugins: tuple[str, ...] = field(default_factory=lambda: tuple(plugin_files))


def _own_targets(targets: TargetsLike, count: int) -> Array | None:
    """(samples, targets), if each sample has its own."""
    try:
        indices = np.asarray(targets.indices if isinstance(targets, PerSample) else targets)
    except ValueError:
        return None  # the explainer says what is wrong with them
    if isinstance(targets, PerSample):
        indices = indices.reshape(-1, 1)
    if indices.ndim != 2 or indices.dtype.kind not in "iu":
        return None
    if len(indices) != count:
        raise InputError(f"there are {count} samples, but targets for {len(indices)}")
    return indices


def _cause(error: Exception, name: str) -> str:
    """The explainer was given this sample alone, and so calls it sample 0."""
    text = _FIRST_SAMPLE.sub(lambda _: name, str(error), 1)
    return text.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode


class Work:
    def __init__(self, task: Task) -> None:
        self.task = task
        for path in task.plugins:  # which a worker has yet to load
            load_plugin_file(path)
        given_as = {n: task.options[n] for n in ("output", "fixed", "stream") if n in task.options}
        intake = Intake(task.model, **given_as)
        model, wanted = intake.model, intake.wanted()
        given = (tables.by_input(model, each) for each in (task.inputs, task.background))
        self.given, background = tables.by_position(*given)
        self.background = named_background(background)
        self._paired = None
        if isinstance(self.background, Paired):
            self.background = Paired(anchored(self.background.references))
            self._paired = Inputs(self.background.references, wanted)
            self._background_origin: Any = {"Paired": digest_of_rows(self._paired.rows)}
        elif self.background is not None and not isinstance(self.background, Background):
            opened = open_rows(self.background, wanted, "background")
            self.background = {name: rows.read() for name, rows in opened.items()}
            self._background_origin = digest_of_rows(opened)
        else:
            self._background_origin = described(self.background) or "zeros"
        # A file is given as it was named, so that the results name it too.
        shared = background if is_path(background) else self.background
        self.explainer = Explainer(model, None if self._paired else shared, **task.options)
        self.inputs = Inputs(self.given, wanted)
        if self._paired and self._paired.count != self.inputs.count:
            counts = self.inputs.count, self._paired.count
            raise InputError("there are {} samples, but paired references for {}".format(*counts))
        targets = read_targets(task.targets, task.options.get("class_names"))
        self._labels = np.zeros((0, self.inputs.count), int)  # of each patch, from maps
        if (grid := self.inputs.grid) and isinstance(targets, Region):
            targets = with_labels(targets, grid)
            own = [each for each in targets.classes if np.shape(each) == (self.inputs.count,)]
            self._labels = np.array(own) if own else self._labels
        self._targets = explicit_targets(targets, self.inputs.count)
        self._own_targets = _own_targets(self._targets, self.inputs.count)

    def origin(self, digests: Mapping[str, str], progress: Report = None) -> dict[str, Any]:
        """The data is read only if `digests` has no digest for the stamp of its files."""
        rows = {name: each.source or each for name, each in self.inputs.rows.items()}
        data = digests.get(self.inputs.stamp() or "") or digest_of_rows(rows, progress)
        grid = self.inputs.grid
        targets = self._targets if self._own_targets is None else self._own_targets
        return {
            "version": version("onnxcshap"),
            "model": digest_of_model(self.task.model),
            "data": data,
            "sample_count": self.inputs.count,
            **({"scene": json.loads(json.dumps(asdict(grid)))} if grid else {}),
            **(
                {"plugins": [plugin_files[p] for p in self.task.plugins]}
                if self.task.plugins
                else {}
            ),
            "background": self._background_origin,
            "targets": described([targets] if isinstance(targets, int | np.integer) else targets),
            **described(self.explainer.settings),
            # As asked for, since a run on Ray begins on the CPU, and any run may resume there.
            **({"tf32": True} if self.task.options.get("tf32") else {}),
        }

    def _targets_of(self, numbers: Array) -> TargetsLike:
        if self._own_targets is not None:
            return self._own_targets[numbers]
        own: TargetsLike = of_samples(self._targets, numbers, self.inputs.count)
        return own

    def _question(self, numbers: Array) -> Question:
        paired = self._paired and self._paired.read(numbers)
        return self.explainer.question(self.inputs.read(numbers), self._targets_of(numbers), paired)

    def _explain(self, numbers: Array) -> Explanation:
        if (grid := self.inputs.grid) is None:
            return self.explainer.answer(self._question(numbers))
        spans = even_slices(len(numbers), _PIXELS_AT_ONCE // (grid.height * grid.width))
        questions = (replace(self._question(numbers[span]), keeps_scores=True) for span in spans)
        return joined([by_channel(self.explainer.answer(each), grid) for each in questions])

    def example(self) -> tuple[Explanation, int]:
        """One sample's explanation, which gives the store its shapes, and a size for its chunks.

        If no sample will do, the fault is the run's and not theirs, and it is raised.
        """
        count, errors = self.inputs.count, []
        usable = np.flatnonzero((self._labels >= 0).all(0))
        if not usable.size:
            raise InputError("no patch has a label at its centre")
        tried = np.unique(np.linspace(0, len(usable) - 1, _SAMPLES_TRIED).astype(int))
        for number in usable[tried, None]:
            try:
                e = self._explain(number)
            except SAMPLE_FAULTS as error:
                errors.append(error)
                continue
            if e.legend and e.legend.has_classes:
                check_labels(self._labels, e.legend.output[0].length)
            self.inputs.check_counts(shared=lambda name: name not in e.parts)  # noqa: B023
            operations = self.explainer.operations(
                self.inputs.read(number), self._targets_of(number), e.targets.shape[1]
            )
            return e, _chunk_size(
                e, operations, count, _CHUNK_PATCHES if self.inputs.grid else _CHUNK_SAMPLES
            )
        failed = counted(len(errors), "sample")
        raise type(errors[0])(f"{errors[0]} (none could be explained, of {failed} tried)")

    def _skipped(self, numbers: Array) -> dict[int, str]:
        """A scene's patches that leave nothing to explain."""
        found = dict.fromkeys(numbers[(self._labels[:, numbers] < 0).any(0)].tolist(), "no label")
        for gaps in filter(None, (rows.gaps for rows in self.inputs.rows.values())):
            with suppress(InputError):  # those of a damaged strip fail, with that cause
                found |= dict.fromkeys(numbers[gaps(numbers)].tolist(), "no data")
        return found

    def explain_chunk(self, store: StoreWriter, chunk: int) -> Outcome:
        """Explains those of its samples that are not done."""

        def arrays_of(numbers: Array) -> dict[str, Array]:
            arrays = sample_arrays(self._explain(numbers), store.attributes)
            store.check_fits(arrays)
            return arrays

        span = store.span(chunk)
        left = span.start + np.flatnonzero(store.array("status", span) != DONE)
        skipped = self._skipped(left)
        left = left[~np.isin(left, list(skipped))]
        results, causes, names = [], {}, self.inputs.names(span)
        for numbers, found in isolating(arrays_of, left) if left.size else ():
            if isinstance(found, Exception):
                causes[int(numbers[0])] = _cause(found, names[numbers[0] - span.start])
            else:
                results.append((numbers, found))
        self.inputs.check_unchanged()
        return Outcome(chunk, results, causes, names, skipped)


def _chunk_size(example: Explanation, operations: float, count: int, limit: int) -> int:
    """Seconds of work and little memory. Nothing is timed, so that equal runs give equal stores."""
    size = sum(array.nbytes for array in sample_arrays(example, {}).values())
    most = min(
        limit,
        _CHUNK_BYTES / size,
        _CHUNK_OPERATIONS / max(operations, 1),
        max(count / _FEWEST_CHUNKS, _SMALL_CHUNK),
    )
    return 1 << int(math.log2(max(most, 1)))
