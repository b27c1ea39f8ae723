"""The compiled forward pass, which every method runs."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.graph.node import Axes, Node, ancestors
from onnxcshap.graph.primitives import scan_of
from onnxcshap.graph.routines import routine_of
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.runtime.budget import Budget
from onnxcshap.runtime.machine import Machine
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place, aligned
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.scratch import Scratch
from onnxcshap.runtime.tiling import Tiler

_EXAMPLES_IN_A_BLOCK = 4096
_SECONDS_TO_TIME = 0.05


def as_complex(halves: Array) -> Array:
    half = halves.shape[-1] // 2
    joined: Array = halves[..., :half] + 1j * halves[..., half:]
    return joined


def work_of(outputs: Sequence[Node]) -> int:
    """Roughly, the arithmetic operations of one example."""
    return sum(
        scan_of(node).length * work_of(scan_of(node).body.outputs)
        if node.op == "scan"
        else node.layer.products
        if node.op == "linear"
        else routine_of(node).work
        if node.op == "call"
        else node.size
        for node in ancestors(outputs)
    )


class Forward:
    """Leaves a record for each example: its inputs, and the saved values, the output first."""

    def __init__(
        self,
        inputs: Sequence[Node],
        saved: Mapping[Node, Node],
        machine: Machine,
        spare: Sequence[Node] = (),
    ) -> None:
        """The records have room for the `spare` values too, which the caller fills in."""
        self.inputs, self.machine, self.work = inputs, machine, work_of(list(saved.values()))
        self.device, self.dtype = machine.device, machine.dtype
        self.programs: list[Program] = []  # that share its budget
        self.quickest = math.inf  # seconds, that an example has taken
        self.scratches = [Scratch(self.device, self.dtype) for _ in range(3)]
        self.arenas, self.records, self.results = self.scratches
        stored = list(dict.fromkeys([*inputs, *saved, *spare]))
        ends = list(itertools.accumulate((aligned(node.size) for node in stored), initial=0))
        self.offsets, self.record_size = dict(zip(stored, ends, strict=False)), ends[-1]
        output = next(iter(saved))
        self.output_span = slice(self.offsets[output], self.offsets[output] + output.size)
        self.budget = Budget(machine.memory_limit, self.record_size * self.dtype.itemsize)
        places = self.places({node: node for node in stored}, Axes.SAMPLE, 0)
        outputs = [(value, places[node], node.size) for node, value in saved.items()]
        self.program = Program({node: places[node] for node in inputs}, outputs, self.arenas)
        self._tiler = self.tiler(self.program, 1)

    def places(self, nodes: Mapping[Node, Node], axes: Axes, slot: int) -> dict[Node, Place]:
        """Where another program finds these saved values, by their stand-ins in its graph."""
        record = Buffer(self.record_size, axes, FIRST_OPEN + slot)
        return {stand_in: Place(record, self.offsets[node]) for node, stand_in in nodes.items()}

    def forget_saved(self) -> None:
        """Frees the graph and its weights. Call it once `places` is no longer needed."""
        self.offsets = {node: at for node, at in self.offsets.items() if node.op == "input"}

    def tiler(self, program: Program, extra: int) -> Tiler:
        """Counts the program in the budget. Each example needs `extra` numbers of its own."""
        size = (program.arena_size(Counts()) + extra) * self.dtype.itemsize
        self.programs.append(program)
        self.budget.held += program.held_bytes
        self.budget.example = max(self.budget.example, size)
        return Tiler(self.device, size, program.weight_bytes, program.reuse, self.budget)

    def shrink(self) -> bool:
        """After memory has run out: says whether less will now be needed."""
        if self.budget.shrink():
            return True
        self.budget.limit = self.machine.memory_limit  # this job is too large, but not the next
        return False

    def each(self, threads: int, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self.device.map(work, items) if threads > 1 else [work(item) for item in items]

    def blocks(self, count: int, first: int = 0, share: int = 1) -> Iterator[tuple[slice, Any]]:
        """Spans of examples, each with room for its records in 1/`share` of a full block."""
        most = min(self.budget.block // share, _EXAMPLES_IN_A_BLOCK)
        for span in even_slices(count - first, most) if count > first else ():
            with self.records.lend(length(span) * self.record_size) as room:
                yield slice(first + span.start, first + span.stop), room.reshape(length(span), -1)

    def view(self, records: Any, node: Node) -> Any:
        return records[:, self.offsets[node] :][:, : node.size]

    def fill(self, records: Any, nodes: Sequence[Node], rows: Sequence[Array]) -> None:
        for node, values in zip(nodes, rows, strict=True):
            if values.dtype != self.dtype:
                with np.errstate(over="ignore"):
                    values = values.astype(self.dtype)
            self.view(records, node)[...] = self.device.xp.asarray(values)

    def run(self, records: Any) -> Array:
        """Runs on the inputs in these records. Returns the outputs, in float64."""
        tiling = self._tiler.tiling(Counts(len(records)))

        def run_tile(tile: slice) -> None:
            self.program.run(Counts(length(tile)), [records[tile].reshape(-1)], tiling.threads == 1)

        start = time.perf_counter()
        self.each(tiling.threads, run_tile, tiling.samples)
        self.quickest = min(self.quickest, (time.perf_counter() - start) / len(records))
        return on_host(records[:, self.output_span]).astype(np.float64)

    def record(self, rows: Sequence[Array], records: Any) -> Array:
        self.fill(records, self.inputs, rows)
        return self.run(records)

    def outputs(self, rows: Sequence[Array]) -> Array:
        """The output for any number of examples. One row of an input serves all."""
        with self.device.active():
            return np.concatenate(
                [
                    self.record([each[span] if len(each) > 1 else each for each in rows], records)
                    for span, records in self.blocks(max(map(len, rows)))
                ]
            )

    @cached_property
    def seconds(self) -> float:
        """The measured time of one example among many."""
        for count in (4**power for power in range(1, 8)):
            rows = [np.broadcast_to(np.float32(1), (count, node.size)) for node in self.inputs]
            self.outputs(rows)  # binds the program to these counts
            start = time.perf_counter()
            self.outputs(rows)
            if (taken := time.perf_counter() - start) > _SECONDS_TO_TIME:
                break
        return float(taken / count)
