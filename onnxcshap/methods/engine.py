"""Runs a network's forward pass and multiplier graph over samples, references and targets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Axes, Node
from onnxcshap.methods.multipliers import multiplier_graph
from onnxcshap.methods.registry import Settings
from onnxcshap.network import Network
from onnxcshap.runtime.device import Device
from onnxcshap.runtime.memory import FIRST_OPEN, Buffer, Counts, Place, aligned
from onnxcshap.runtime.program import Program, Scratch
from onnxcshap.runtime.tiling import Tiler, even_slices
from onnxcshap.structure.merging import merge_layers
from onnxcshap.targets import Targets

_SAMPLES_IN_A_BLOCK = 4096


@dataclass(frozen=True)
class Attribution:
    """A row for each sample. Complex where the output is."""

    contributions: Array  # (samples, targets, the explained inputs end to end)
    targets: Array
    outputs: Array
    base_values: Array
    scale: Array  # how large the terms of each target are, at the sample and the references
    largest: Array  # (samples, 1): the greatest magnitude among all outputs
    predictions: Array


@dataclass
class _References:
    """The references' forward passes, for one setting of the fixed inputs."""

    fixed: bytes
    kept: Any  # the records of the first ones, as many as fit
    sums: Array = field(default_factory=lambda: np.zeros(()))
    magnitudes: Array = field(default_factory=lambda: np.zeros(()))


def _length(span: slice) -> int:
    return int(span.stop - span.start)


class Engine:
    """The forward pass leaves a record for each example: its inputs, output and saved values.

    Half the memory limit keeps the references' records between calls. An eighth each holds the
    records of a block of samples and of the references that were not kept. The rest is for tiles.
    """

    def __init__(
        self,
        network: Network,
        background: Sequence[Array],
        settings: Settings,
        device: Device,
        dtype: np.dtype[Any],
        memory_limit: int,
    ) -> None:
        self.network, self.background = network, background
        self.device, self.dtype, self.scratch = device, dtype, Scratch(device, dtype)
        self.is_complex = network.output_layout is not None
        explained = list(network.explained.values())
        (output,) = merge_layers([network.output], dtype)
        self.graph = graph = multiplier_graph(output, explained, settings)
        self.inputs = [*explained, *network.fixed.values()]
        stored = list(dict.fromkeys([*self.inputs, *graph.saved]))
        ends = list(itertools.accumulate((aligned(node.size) for node in stored), initial=0))
        self.offsets, self.record_size = dict(zip(stored, ends, strict=False)), ends[-1]
        self.output_span = slice(self.offsets[output], self.offsets[output] + output.size)
        self.forward, self.backward = self._forward_program(), self._backward_program()

        width = dtype.itemsize
        self.features = sum(node.size for node in explained)
        self.records_that_fit = memory_limit // (self.record_size * width)
        self.tilers = {
            program: Tiler(
                device,
                (program.arena_size(Counts()) + extra) * width,
                program.weight_bytes,
                memory_limit // 4,
            )
            for program, extra in (
                (self.forward, 1),
                (self.backward, 3 * self.features + output.size),
            )
        }
        self._references: _References | None = None

    def _places(self, nodes: dict[Node, Node], axes: Axes, slot: int) -> dict[Node, Place]:
        record = Buffer(self.record_size, axes, FIRST_OPEN + slot)
        return {stand_in: Place(record, self.offsets[node]) for node, stand_in in nodes.items()}

    def _forward_program(self) -> Program:
        places = self._places({node: node for node in self.offsets}, Axes.SAMPLE, 0)
        outputs = [(value, places[node], node.size) for node, value in self.graph.saved.items()]
        return Program({node: places[node] for node in self.inputs}, outputs, self.scratch)

    def _backward_program(self) -> Program:
        graph = self.graph
        inputs = self._places(dict(graph.at_x), Axes.SAMPLE, 0) | self._places(
            dict(graph.at_r), Axes.REFERENCE, 1
        )
        inputs[graph.seed] = Place(Buffer(graph.seed.size, graph.seed.axes, FIRST_OPEN + 2))
        ends = list(itertools.accumulate((node.size for node in graph.contributions), initial=0))
        result = Buffer(ends[-1], Axes.SAMPLE | Axes.REFERENCE | Axes.TARGET, FIRST_OPEN + 3)
        outputs = [
            (n, Place(result, start), n.size)
            for n, start in zip(graph.contributions, ends, strict=False)
        ]
        return Program(inputs, outputs, self.scratch, min(len(self.background[0]), 32))

    def _each(self, threads: int, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self.device.map(work, items) if threads > 1 else [work(item) for item in items]

    def _record(self, rows: Sequence[Array], records: Any) -> Array:
        """Runs the forward pass on these inputs, into the records. Returns the outputs."""
        for node, values in zip(self.inputs, rows, strict=True):
            with np.errstate(over="ignore"):
                given = self.device.xp.asarray(values.astype(self.dtype, copy=False))
            records[:, self.offsets[node] :][:, : node.size] = given
        tiling = self.tilers[self.forward].tiling(Counts(len(records)))

        def run(tile: slice) -> None:
            self.forward.run(
                Counts(_length(tile)), [records[tile].reshape(-1)], tiling.threads == 1
            )

        self._each(tiling.threads, run, tiling.samples)
        outputs = self.device.to_host(records[:, self.output_span]).astype(np.float64)
        return _as_complex(outputs) if self.is_complex else outputs

    def _record_references(self, span: slice, fixed: Sequence[Array], records: Any) -> Array:
        return self._record([*[rows[span] for rows in self.background], *fixed], records)

    def _blocks(self, count: int, first: int = 0) -> Iterator[tuple[slice, Any]]:
        """Spans of examples, each with room for its records."""
        most = min(self.records_that_fit // 8, _SAMPLES_IN_A_BLOCK)
        for span in even_slices(count - first, most) if count > first else ():
            with self.scratch.lend(_length(span) * self.record_size) as room:
                yield slice(first + span.start, first + span.stop), room.reshape(_length(span), -1)

    def references(self, fixed: Sequence[Array]) -> _References:
        """The references' forward passes, kept until the fixed inputs change."""
        key, known = b"".join(row.tobytes() for row in fixed), self._references
        if known is not None and known.fixed == key:
            return known
        known = self._references = None
        count = len(self.background[0])
        keep = min(count, self.records_that_fit // 2)
        found = _References(
            key,
            self.device.empty(keep * self.record_size, self.dtype).reshape(keep, self.record_size),
        )
        for span, records in itertools.chain(
            [(slice(0, keep), found.kept)] * bool(keep), self._blocks(count, keep)
        ):
            outputs = self._record_references(span, fixed, records)
            found.sums, found.magnitudes = (
                found.sums + outputs.sum(0),
                found.magnitudes + abs(outputs).sum(0),
            )
        self._references = found
        return found

    def _seeds(self, targets: Targets, columns: slice) -> Any:
        """A complex target is two real ones: its real part, and its imaginary part."""
        weights = targets.dense(columns, self.graph.seed.size // (1 + self.is_complex))
        if self.is_complex:
            parts = [np.concatenate([w.real, -w.imag], -1) for w in (weights, -1j * weights)]
            weights = np.stack(parts, 2)
        return self.device.xp.asarray(np.ascontiguousarray(weights, self.dtype).reshape(-1))

    def _add_contributions(
        self, totals: Array, x: Any, r: Any, targets: Targets, advance: Callable[[float], None]
    ) -> None:
        """Adds those of these sample and reference records, summed over the references."""
        parts = 1 + self.is_complex
        tiling = self.tilers[self.backward].tiling(Counts(len(x), len(r), targets.indices.shape[1]))
        cells = list(itertools.product(tiling.samples, tiling.targets))
        # With few cells the threads split the references. The sums keep a fixed order either way.
        shares = even_slices(
            len(tiling.references), len(r), tiling.threads if len(cells) < 8 * tiling.threads else 1
        )

        def run(item: tuple[tuple[slice, slice], slice]) -> Array:
            (samples, columns), share = item
            seeds, total = self._seeds(targets.of_samples(samples), columns), 0
            for references in tiling.references[share]:
                counts = Counts(_length(samples), _length(references), parts * _length(columns))
                with self.scratch.lend(counts.total * self.features) as result:
                    arrays = [x[samples].reshape(-1), r[references].reshape(-1), seeds, result]
                    self.backward.run(counts, arrays, tiling.threads == 1)
                    with np.errstate(all="ignore"):
                        total += result.reshape(*counts[:2], -1).sum(1, np.float64)
                advance(counts.total / parts / targets.indices.shape[1])
            summed = self.device.to_host(total).reshape(_length(samples), _length(columns), -1)
            return _as_complex(summed) if self.is_complex else summed

        items = list(itertools.product(cells, shares))
        for (cell, _), total in zip(items, self._each(tiling.threads, run, items), strict=True):
            totals[cell] += total

    def _explain_block(
        self,
        rows: Sequence[Array],
        x: Any,
        targets: Targets | None,
        advance: Callable[[float], None],
    ) -> Attribution:
        fixed = [values[:1] for values in rows[len(self.background) :]]
        references, count = self.references(fixed), len(self.background[0])
        outputs = self._record(rows, x)
        predictions = (abs(outputs) if self.is_complex else outputs).argmax(1)
        targets = targets or Targets(predictions[:, None])
        totals = np.zeros((*targets.indices.shape, self.features), outputs.dtype)
        if len(references.kept):
            self._add_contributions(totals, x, references.kept, targets, advance)
        for span, r in self._blocks(count, len(references.kept)):
            self._record_references(span, fixed, r)
            self._add_contributions(totals, x, r, targets, advance)
        magnitudes = np.maximum(abs(outputs), references.magnitudes / count)
        return Attribution(
            (totals / count).astype(
                np.result_type(self.dtype, np.complex64) if self.is_complex else self.dtype
            ),
            targets.indices,
            targets.pick(outputs),
            targets.pick(references.sums / count),
            targets.bound(magnitudes),
            magnitudes.max(1, keepdims=True),
            predictions,
        )

    def explain(
        self, rows: Sequence[Array], targets: Targets | None, advance: Callable[[float], None]
    ) -> Iterator[tuple[slice, Attribution]]:
        """Explains samples block by block. `rows` has the explained inputs, then the fixed ones."""
        changes = np.zeros(len(rows[0]) - 1, bool)
        for values in rows[len(self.background) :]:
            changes |= (values[1:] != values[:-1]).any(1)
        with self.device.active():
            for first, end in itertools.pairwise([0, *np.flatnonzero(changes) + 1, len(rows[0])]):
                for span, x in self._blocks(int(end), int(first)):
                    block = [values[span] for values in rows]
                    with np.errstate(all="ignore"):  # what is not finite fails the caller's check
                        found = self._explain_block(
                            block, x, targets and targets.of_samples(span), advance
                        )
                    yield span, found


def _as_complex(halves: Array) -> Array:
    real, imaginary = np.split(halves, 2, axis=-1)
    return np.asarray(real + 1j * imaginary)
