"""Lays the passes out as one ONNX graph. Each value is computed as far out as its axes allow:

main graph              what depends on the references alone, which a runtime folds on loading
  Scan over samples     the forward pass, and the seeds
    Scan over tiles     what depends on both, summed over a tile of references
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.exporting import loops
from onnxcshap.exporting.builder import Builder
from onnxcshap.exporting.passes import Passes
from onnxcshap.exporting.printer import FLOAT, Printer
from onnxcshap.exporting.signature import Signature, Slot
from onnxcshap.exporting.tracing import Traced, Tracer
from onnxcshap.graph.node import Axes, Node, ancestors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network

TOP_OUTPUT = -1  # as a target

_SAMPLES = "samples"
_TILE_ELEMENTS = 2**18  # in a typical tensor: ONNX Runtime gives a smaller one a single thread
_ARENA_SLACK = 4  # a runtime has its own order of nodes, and reuses only buffers of equal size


def _bytes(nodes: Sequence[Node]) -> int:
    return sum(node.size for node in nodes) * FLOAT.itemsize


def _peak_bytes(nodes: Sequence[Node]) -> int:
    """The most that these nodes hold at once, if each goes after its last reader."""
    place = {node: i for i, node in enumerate(nodes)}
    change = np.zeros(len(nodes) + 1, np.int64)
    last = {arg: place[node] for node in nodes for arg in node.args}
    for node in nodes:
        change[place[node]] += node.size
        change[last.get(node, place[node]) + 1] -= node.size
    return max(int(change.cumsum().max()), 1) * FLOAT.itemsize


class _Assembler:
    def __init__(
        self,
        builder: Builder,
        network: Network,
        passes: Passes,
        background: Sequence[Array],
        memory_limit: int,
    ) -> None:
        self.xp, self.network, self.passes = Tracer(builder), network, passes
        count = len(background[0])
        nodes = ancestors(passes.contributions)
        # Folding holds every intermediate value at once. If they do not fit, each tile redoes them.
        alone = [node for node in nodes if node.axes == Axes.REFERENCE]
        folded = set(alone if _bytes(alone) * count <= memory_limit // 2 else passes.references)
        tiled = [node for node in nodes if node.axes & Axes.REFERENCE and node not in folded]
        read = dict.fromkeys([*[a for node in tiled for a in node.args], *passes.contributions])
        self.per_sample = [node for node in read if node.axes == Axes.SAMPLE]

        typical = np.mean([node.size for node in tiled if node.size] or [1])
        most = min(_TILE_ELEMENTS / typical, memory_limit / 2 / (_ARENA_SLACK * _peak_bytes(tiled)))
        tiles = math.ceil(count / max(int(most), 1))
        tile = math.ceil(count / tiles)
        # The last tile is filled up with the first references, which get no weight there.
        order = np.arange(tiles * tile)
        self.weights = self.xp.asarray((order < count).reshape(tiles, 1, tile) / count, FLOAT)
        rows = [self.xp.asarray(values[order % count], FLOAT) for values in background]
        printer = Printer(self.xp, dict(zip(passes.references, rows, strict=True)))
        printer.print(kept := [node for node in read if node in folded])
        self.tiles = {node: printer.values[node].reshape(tiles, tile, -1) for node in kept}

    def _seeds(self, output: Traced, target: Traced) -> list[Traced]:
        xp, parts = self.xp, len(self.passes.seeds)
        size = self.passes.seeds[0].size // parts
        values = xp.broadcast_to(output, (1, parts * size)).reshape(parts, size)
        scores = values[0] if parts == 1 else values[0] * values[0] + values[1] * values[1]
        top = scores.then("ArgMax", shape=(), dtype=np.int64, axis=0, keepdims=0)
        # Gather is there to fail on a target out of range. It would let negative ones through.
        wanted = xp.where(target < 0, xp.where(target == TOP_OUTPUT, top, size), target)
        checked = xp.builder.variable()
        xp.builder.add("Gather", [xp.arange(size).tensor, wanted.tensor], [checked], "check target")
        index, slots = Traced(xp, checked, (), np.int64), xp.arange(parts * size)[None]
        return [(slots == index + part * size).astype(FLOAT) for part in range(parts)]

    def sample(self, target: Traced, *inputs: Traced) -> list[Traced]:
        """One sample's outputs, and then its contributions."""
        xp, passes = self.xp, self.passes
        nodes = {**self.network.explained, **self.network.fixed}
        flat = [x.astype(FLOAT).reshape(1, -1) for x in inputs]
        given = zip(self.network.examples, flat, strict=True)
        forward = Printer(xp, {nodes[name]: values for name, values in given})
        explained, *outputs = forward(
            [passes.explained, *[o.node for o in passes.outputs.values()]]
        )
        forward.values.update(zip(passes.seeds, self._seeds(explained, target), strict=True))
        forward.print(self.per_sample)
        # The Reshape changes nothing. Without it, ONNX Runtime logs a warning on loading wherever
        # the inner graph reads both a node's input and its output.
        held = {n: (x := forward.values[n]).then("Reshape", x.shape) for n in self.per_sample}
        sums = [xp.zeros((1, node.size), FLOAT) for node in passes.references] * len(passes.seeds)

        def add_tile(*params: Traced) -> list[Traced]:
            weights, *rows = params[len(sums) :]
            backward = Printer(xp, held | dict(zip(self.tiles, rows, strict=True)))
            return [
                total + xp.matmul(weights, xp.broadcast_to(x, (weights.shape[1], total.shape[1])))
                for total, x in zip(params, backward(passes.contributions), strict=False)
            ]

        return outputs + loops.scan(xp, add_tile, sums, [self.weights, *self.tiles.values()])


def _declared(slot: Slot, count: str = _SAMPLES) -> gs.Variable:
    return gs.Variable(slot.name, np.dtype(slot.dtype), (count, *slot.shape))


def assemble(
    network: Network,
    passes: Passes,
    signature: Signature,
    background: Sequence[Array],
    memory_limit: int,
) -> tuple[gs.Graph, Mapping[str, Array]]:
    """The graph, and the values of its constants by name."""
    results = [*signature.outputs, *signature.contributions]
    builder = Builder([slot.name for slot in (*signature.inputs, signature.target, *results)])
    assembler = _Assembler(builder, network, passes, background, memory_limit)
    xp, graph, target = assembler.xp, builder.graph, _declared(signature.target)
    sequences = []
    for slot in signature.inputs:
        is_fixed = slot.name in network.fixed
        graph.inputs.append(
            tensor := _declared(slot, f"{_SAMPLES}_or_1_of_{slot.name}" if is_fixed else _SAMPLES)
        )
        if is_fixed:
            ones = builder.constant(np.ones(len(slot.shape), np.int64))
            shape = builder.node("Concat", builder.node("Shape", target), ones, axis=0)
            tensor = builder.node("Expand", tensor, shape)
        sequences.append(tensor)
    graph.inputs.append(target)
    graph.outputs = [_declared(slot) for slot in results]

    def body(*params: Traced) -> list[Traced]:
        values = assembler.sample(*params)
        for example, given in zip(network.examples.values(), params[1:], strict=True):
            if example.value is not None:  # the file has only the branch of this value
                is_right = given.astype(FLOAT).reshape(1, 1) == np.float32(example.value)
                values = [xp.where(is_right, value, np.nan) for value in values]
        return [
            xp.broadcast_to(value, (1, math.prod(slot.shape)))
            .reshape(slot.shape)
            .astype(slot.dtype)
            for slot, value in zip(results, values, strict=True)
        ]

    rows = [Traced(xp, target, s.shape, s.dtype) for s in (signature.target, *signature.inputs)]
    turn, _ = loops.body_graph(xp, body, rows)
    builder.add(
        "Scan", [target, *sequences], graph.outputs, "samples", body=turn, num_scan_inputs=len(rows)
    )
    return graph, builder.arrays
