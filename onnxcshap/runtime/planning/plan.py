"""The fusion plan: which values are stored, and which kernel computes each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.index_sets import covered
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import ZERO, Node, ancestors, consumers, variable
from onnxcshap.graph.primitives import results, scan_of
from onnxcshap.graph.routines import Routine, routine_of
from onnxcshap.runtime.planning.kernels import Access, Kernel
from onnxcshap.runtime.planning.memory import ABSOLUTE, Buffer, Place


@dataclass(eq=False)
class Call:
    """A layer or a routine, from stored values to a stored value."""

    function: Layer | Routine | None
    places: tuple[Place, ...]  # the arguments, any workspace, and the result
    sizes: tuple[int, ...]  # of the arguments and the result

    @property
    def buffers(self) -> list[Buffer]:
        return [place.buffer for place in self.places]

    def handed_over(self) -> Layer | Routine:
        """Gives the function away, so that the plan does not keep its weights alive."""
        function, self.function = self.function, None
        assert function is not None
        return function


@dataclass(frozen=True, eq=False)
class Loop:
    body: list[Operation]
    turns: range

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for operation in self.body for buffer in operation.buffers]


@dataclass(frozen=True, eq=False)
class Strips:
    """A chain that runs strip by strip. The call's layer has one position, and a strip's
    positions are its examples."""

    before: Kernel
    call: Call
    after: Kernel
    positions: int
    length: int  # of a strip

    @property
    def buffers(self) -> list[Buffer]:
        inner = self.call.buffers
        return [b for b in (*self.before.buffers, *self.after.buffers) if b not in inner]


Operation = Kernel | Call | Loop | Strips

_WHOLE = ("linear", "call", "scan")  # operations that read and write whole stored values


@dataclass(frozen=True)
class _Store:
    node: Node
    access: Access
    size: int


class _Planner:
    """Work is put in levels: all that can run once the levels before it are in memory."""

    def __init__(
        self, inputs: Mapping[Node, Place], outputs: Sequence[tuple[Node, Place, int]], lanes: int
    ) -> None:
        self.lanes = lanes
        self.places = dict(inputs)
        self.homes = {node: Access(place) for node, place in inputs.items()}  # filled so far
        self.stores: dict[int, list[_Store]] = defaultdict(list)
        self.whole: dict[int, list[Node]] = defaultdict(list)
        self.operations: list[Operation] = []
        nodes = ancestors(
            [node for node, _, _ in outputs], lambda node: not node.axes and not node.is_elementwise
        )
        self.users = consumers(node for node in nodes if node.axes or node.is_elementwise)
        for node, place, _ in outputs:
            if node.axes == place.buffer.axes and node.op != "result":
                self.places.setdefault(node, place)
        self.ready: dict[Node, int] = {}  # the level from which a kernel can compute it
        for node in nodes:
            self._schedule(node)
        for node, place, size in outputs:
            if self.places.get(node) != place:
                self.stores[self.ready[node]].append(_Store(node, Access(place), size))

    def place(self, node: Node) -> Place:
        if node not in self.places:
            data = None if node.axes else evaluate([node], {})[0].ravel()
            buffer = (
                Buffer(node.size, node.axes)
                if data is None
                else Buffer(node.size, 0, ABSOLUTE, data)
            )
            self.places[node] = Place(buffer)
        return self.places[node]

    def _in_memory_from(self, node: Node) -> int:
        computed = node.axes and (node.is_elementwise or node.op in ("take", "reduce"))
        return self.ready.get(node, 0) + bool(computed)

    def _schedule(self, node: Node) -> None:
        if not node.axes or node.op == "input":
            self.ready[node] = 0
        elif node.op in _WHOLE:
            level = max(map(self._in_memory_from, node.args))
            self.whole[level].append(node)
            self.ready[node] = level + 1
        elif node.op == "pack":
            self.ready[node] = self._schedule_pieces(node) + 1
        elif node.op == "result":
            self.ready[node] = self.ready[node.args[0]]
        else:
            level_of = self.ready.__getitem__ if node.is_elementwise else self._in_memory_from
            self.ready[node] = max(map(level_of, node.args))
            read_whole = any(not u.is_elementwise and u.op != "pack" for u in self.users[node])
            if read_whole or node in self.places:
                self.stores[self.ready[node]].append(
                    _Store(node, Access(self.place(node)), node.size)
                )

    def _schedule_pieces(self, node: Node) -> int:
        for piece, index in zip(node.args, node.places, strict=True):
            self.stores[self.ready[piece]].append(
                _Store(piece, Access(self.place(node), index), index.size)
            )
        level = max(self.ready[piece] for piece in node.args)
        is_full = sum(index.count for index in node.places) == node.size
        for rest in () if is_full else covered(node.places, node.size).absent():
            self.stores[level].append(_Store(ZERO, Access(self.place(node), rest), rest.size))
        return level

    def _is_loaded(self, node: Node) -> bool:
        return node in self.homes or not (node.is_elementwise or node.op == "literal")

    def _load(self, node: Node) -> Access:
        if node in self.homes:
            return self.homes[node]
        if node.op == "take":
            return Access(self.place(node.args[0]), node.index)
        if node.op == "reduce" and node.axes:
            return Access(
                self.place(node.args[0]),
                node.reduction.index,
                node.reduction.combine,
                node.reduction.rows,
            )
        return Access(self.place(node))

    def _groups(self, stores: Sequence[_Store]) -> Iterator[list[_Store]]:
        """Stores go in one kernel if they have one shape, and share a value or a buffer."""
        groups: dict[tuple[int, int], list[tuple[set[object], list[_Store]]]] = defaultdict(list)
        for store in stores:
            touched: set[object] = {n for n in ancestors([store.node], self._is_loaded) if n.axes}
            touched.add(store.access.place)
            members, kind = [store], (store.size, store.access.place.buffer.axes)
            apart = []
            for others_touched, others in groups[kind]:
                if touched.isdisjoint(others_touched):
                    apart.append((others_touched, others))
                else:
                    touched, members = touched | others_touched, others + members
            groups[kind] = [*apart, (touched, members)]
        return (members for found in groups.values() for _, members in found)

    def _fuse(self, group: Sequence[_Store]) -> None:
        stores = [(s.node, s.access) for s in group if self.homes.get(s.node) != s.access]
        if not stores:
            return
        axes = stores[0][1].place.buffer.axes
        formula = ancestors([node for node, _ in stores], self._is_loaded)
        loads = {node: self._load(node) for node in formula if self._is_loaded(node)}
        for node, access in stores:
            if node.axes == axes and not (access.index and access.index.padded):
                self.homes.setdefault(node, access)
        inside = set(formula)
        for node in formula:  # keep what a later kernel would otherwise compute again
            computed = node.is_elementwise or node.op == "reduce"
            if (
                computed
                and node.axes == axes
                and node not in self.homes
                and not inside.issuperset(self.users[node])
            ):
                self.homes[node] = Access(self.place(node))
                stores.append((node, self.homes[node]))
        self.operations.append(Kernel(formula, loads, stores, group[0].size, self.lanes))

    def _loop(self, node: Node) -> None:
        """Each carry gets a row for every turn, so that no turn overwrites what it reads."""
        scan = scan_of(node)
        inputs: dict[Node, Place] = {}
        targets: list[tuple[Place, int]] = []
        for arg, value in zip(node.args[: scan.carries], results(node), strict=False):
            size = value.size
            rows = Place(Buffer(size * (scan.length + 1), node.axes), 0, size)
            end = size * scan.length
            first, last = (end, 0) if scan.backwards else (0, end)
            self._fuse([_Store(arg, Access(Place(rows.buffer, first)), size)])
            self.places[value] = Place(rows.buffer, last)
            inputs[variable("carry", size, node.axes)] = replace(rows, offset=size * scan.backwards)
            targets.append((replace(rows, offset=size * (not scan.backwards)), size))
        for arg in node.args[scan.carries :]:
            size, place = arg.size // scan.length, self.place(arg)
            if place.step:  # it moves with an outer loop, and a kernel knows only one turn
                place = Place(Buffer(arg.size, arg.axes))
                self._fuse([_Store(arg, Access(place), arg.size)])
            inputs[variable("row", size, arg.axes or node.axes)] = replace(place, step=size)
        values = scan.body(*inputs)
        outputs = [(values[i], place, size) for i, (place, size) in enumerate(targets)]
        for i, (value, size) in enumerate(
            zip(results(node)[scan.carries :], scan.row_sizes, strict=True)
        ):
            if value in self.ready:
                outputs.append(
                    (values[scan.carries + i], replace(self.place(value), step=size), size)
                )
        self.operations.append(Loop(plan(inputs, outputs, self.lanes), scan.order))

    def _call(self, node: Node) -> None:
        values = (*node.args, node)
        places = list(map(self.place, values))
        if node.op == "call" and routine_of(node).workspace:
            places.insert(-1, Place(Buffer(routine_of(node).workspace, node.axes)))
        self.operations.append(
            Call(
                node.layer if node.op == "linear" else routine_of(node),
                tuple(places),
                tuple(v.size for v in values),
            )
        )

    def run(self) -> list[Operation]:
        for level in sorted({*self.stores, *self.whole}):
            for group in self._groups(self.stores[level]):
                self._fuse(group)
            for node in self.whole[level]:
                if node.op == "scan":
                    self._loop(node)
                else:
                    self._call(node)
        return self.operations


def plan(
    inputs: Mapping[Node, Place], outputs: Sequence[tuple[Node, Place, int]], lanes: int
) -> list[Operation]:
    """The operations that write each output, of the given size, to its place."""
    return _Planner(inputs, outputs, lanes).run()
