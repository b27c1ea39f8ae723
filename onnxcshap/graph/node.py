"""The graph: immutable nodes, each a flat vector for one example."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from onnxcshap.graph.formula import MEANINGS, Formula, Op
from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.plumbing.arrays import Array


class Axes(IntEnum):
    """The bits of the batch axes that a value has once it runs. A constant has none."""

    SAMPLE = 1
    REFERENCE = 2
    TARGET = 4


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    axes: int


@dataclass(frozen=True)
class Numbers:
    data: bytes = field(repr=False)
    dtype: np.dtype[Any]

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype)


Combine = Literal["add", "max"]


@dataclass(frozen=True)
class Reduction:
    combine: Combine
    index: Index
    rows: int


T = TypeVar("T")

_origin: ContextVar[str] = ContextVar("origin", default="")
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


class originating_in:
    """Marks the nodes made inside as coming from this ONNX node. A class, for speed."""

    __slots__ = ("origin", "token")

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _origin.set(self.origin)

    def __exit__(self, *error: object) -> None:
        _origin.reset(self.token)


@dataclass
class _Attribute(Generic[T]):
    kind: type[T]

    def __get__(self, node: Node, owner: type) -> T:
        return node.attr_as(self.kind)


class Node(Formula):
    """One operation. Equal operations on the same arguments are the same object."""

    __slots__ = (
        "__weakref__",
        "args",
        "attr",
        "axes",
        "is_elementwise",
        "op",
        "origin",
        "serial",
        "size",
    )
    op: Op
    args: tuple[Node, ...]
    attr: Hashable  # of a type that depends on `op`; the names below give it as that type
    size: int
    axes: int
    is_elementwise: bool
    origin: str
    serial: int
    number = _Attribute(float)  # of a literal
    stored = _Attribute(Numbers)  # of a constant
    index = _Attribute(Index)  # of a take
    places = _Attribute[tuple[Index, ...]](tuple)  # of a pack: where each piece goes
    reduction = _Attribute(Reduction)  # of a reduce or a select
    layer = _Attribute(Layer)  # of a linear node
    position = _Attribute(int)  # of a result, among those of its step or scan

    def __new__(cls, op: Op, args: Sequence[Node], size: int, attr: Hashable = None) -> Node:
        key = (op, tuple([arg.serial for arg in args]), size, attr)
        node = _interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.size, node.attr = op, tuple(args), size, attr
            node.axes = int(attr.axes) if isinstance(attr, Variable) else 0
            for arg in args:
                node.axes |= arg.axes
            node.origin, node.serial = _origin.get(), next(_serials)
            node.is_elementwise = op in MEANINGS
            _interned[key] = node
        return node

    def __repr__(self) -> str:
        return f"<{self.op} of {self.size}>"

    def attr_as(self, kind: type[T]) -> T:
        assert isinstance(self.attr, kind)
        return self.attr

    def is_literal(self, value: float) -> bool:
        return self.op == "literal" and self.attr == value

    @classmethod
    def elementwise(cls, op: Op, operands: Sequence[Node | float]) -> Node:
        args = [a if isinstance(a, Node) else literal(a) for a in operands]
        size = max([arg.size for arg in args])
        if size == 0:
            with np.errstate(all="ignore"):
                return literal(MEANINGS[op](*[np.float64(arg.number) for arg in args]))
        return _simplified(op, args) or Node(op, args, size)


def _simplified(op: Op, args: Sequence[Node]) -> Node | None:
    """Drops products with a literal 0 or 1, with which exporters pack complex values."""
    first, last = args[0], args[-1]
    if op == "where":
        if first.op == "literal":
            return args[1] if first.attr else last
        return last if args[1] is last else None
    if op in ("and", "or") and first is last:
        return first
    if op == "neg" and first.op == "neg":
        return first.args[0]
    if op == "sub" and first.is_literal(0):
        return -last
    if op == "div" and first.is_literal(0):
        return first
    for value, other in ((last, first), (first, last))[: 2 if op in ("add", "mul") else 1]:
        if value.op != "literal":
            continue
        if (op, value.attr) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1), ("pow", 1)):
            return other
        if (op, value.attr) == ("mul", 0):
            return value
        if (op, value.attr) == ("pow", 2):
            return other * other
        if (op, value.attr) == ("pow", 3):
            return other * other * other
        if (op, value.attr) == ("pow", 0.5):
            return other.apply("sqrt")
    return None


def literal(value: float) -> Node:
    """A number, which stands for a vector of any size."""
    return Node("literal", (), 0, float(value))


ZERO = literal(0)


def variable(name: str, size: int, axes: int = Axes.SAMPLE) -> Node:
    """A new input."""
    return Node("input", (), size, Variable(name, axes))


def ancestors(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The outputs and all that they need, arguments first. Does not look behind `stop`."""
    seen = set(outputs)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for arg in node.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
    return sorted(seen, key=attrgetter("serial"))


def consumers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in dict.fromkeys(node.args):
            users[arg].append(node)
    return users


def dependents(nodes: Iterable[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of `nodes` (arguments first) that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


class NotConstant(Container[Node]):
    """As the set of varying nodes, where every input counts as varying."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and bool(node.axes)


def total(terms: Iterable[Node]) -> Node:
    return sum(terms, ZERO)


def downstream(
    sources: Iterable[Node], users: Mapping[Node, Sequence[Node]], passes: Callable[[Node], bool]
) -> Iterator[Node]:
    """What reads the sources, arguments first. It goes on past a node if that then `passes`."""
    seen = {user for source in sources for user in users.get(source, ())}
    pending = sorted((node.serial, node) for node in seen)
    while pending:
        yield (node := heapq.heappop(pending)[1])
        for user in users.get(node, ()) if passes(node) else ():
            if user not in seen:
                seen.add(user)
                heapq.heappush(pending, (user.serial, user))
