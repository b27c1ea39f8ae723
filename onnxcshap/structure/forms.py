"""Recognises the elementwise formulas that mark two real values as one complex value."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence

from onnxcshap.graph.formula import TRUTH_VALUED
from onnxcshap.graph.node import Node, NotConstant, ancestors
from onnxcshap.graph.transpose import is_linear_in


def moving_args(node: Node, varying: Container[Node]) -> list[Node]:
    return [arg for arg in dict.fromkeys(node.args) if arg in varying]


def _squared(node: Node, varying: Container[Node]) -> Node | None:
    """u, if the node is u² up to a scale and a shift."""
    while node.is_elementwise and len(moving := moving_args(node, varying)) == 1:
        if not is_linear_in(node, varying):
            return moving[0] if node.op == "mul" else None
        node = moving[0]
    return None


def magnitude_parts(node: Node, varying: Container[Node]) -> tuple[Node, Node] | None:
    """(a, b), if the node is a² + b²."""
    if node.op != "add":
        return None
    a, b = (_squared(arg, varying) for arg in node.args)
    return None if a is None or b is None or a is b else (a, b)


def magnitude_behind(key: Node) -> tuple[Node, Node] | None:
    """(a, b), if the key is a chain of functions of a² + b²."""
    moving = NotConstant()
    while key.is_elementwise and len(args := moving_args(key, moving)) == 1:
        key = args[0]
    return magnitude_parts(key, moving)


def is_function_of(node: Node, parts: Collection[Node]) -> bool:
    """Whether the node is an elementwise formula of these nodes and of plain numbers."""
    formula = ancestors([node], lambda n: n in parts or not n.is_elementwise)
    return all(n in parts or n.is_elementwise or n.op == "literal" for n in formula)


class Meeting:
    """All the elementwise nodes that depend on two values, and on nothing else that varies."""

    def __init__(
        self, a: Node, b: Node, users: Mapping[Node, Sequence[Node]], varying: Container[Node]
    ) -> None:
        self.varying, self.users = varying, users
        self.sides = {a: frozenset([a]), b: frozenset([b])}
        pending = [a, b]
        while pending:
            for user in users.get(pending.pop(), ()):
                moving = moving_args(user, varying)
                if (
                    user.is_elementwise
                    and user not in self.sides
                    and set(moving) <= self.sides.keys()
                ):
                    self.sides[user] = frozenset().union(*[self.sides[arg] for arg in moving])
                    pending.append(user)
        self.joint = [node for node, sides in self.sides.items() if len(sides) == 2]

    def _is_one_sided(self, node: Node) -> bool:
        return len(self.sides.get(node, ())) == 1

    def real_part_of_angle(self) -> Node | None:
        """a, if some node is atan(b / a)."""
        for node in self.joint:
            ratio = node.args[0]
            if node.op == "atan" and ratio.op == "div" and all(map(self._is_one_sided, ratio.args)):
                return next(iter(self.sides[ratio.args[1]]))
        return None

    def first_of_magnitude(self) -> Node | None:
        """a, if some node is a² + b²."""
        for node in self.joint:
            parts = magnitude_parts(node, self.varying)
            if parts and all(map(self._is_one_sided, parts)):
                return next(iter(self.sides[parts[0]]))
        return None

    def _gatings(self) -> list[Node]:
        """The products of one side with the other, if the two have several results.

        A real gate, such as a · σ(b), meets once and has one result.
        """
        leaving = [
            node
            for node in self.joint
            if not self.users.get(node) or any(user not in self.sides for user in self.users[node])
        ]
        return [
            node
            for node in (self.joint if len(leaving) > 1 else [])
            if not is_linear_in(node, self.varying) and any(map(self._is_one_sided, node.args))
        ]

    def may_be_complex(self) -> bool:
        """Whether they gate each other twice, as in exp z, but also in real cross-gating."""
        return len(self._gatings()) > 1

    def makes_covariance(self) -> bool:
        """Whether a², b² and a·b are all formed, as for a whitening."""
        products = {
            frozenset(self.sides[arg] for arg in node.args)
            for node in self.sides
            if node.op == "mul" and all(map(self._is_one_sided, node.args))
        }
        return len(products) == 3

    def is_complex(self) -> bool:
        """Whether they make a magnitude or an angle, or pass a gate of both or of their signs."""
        if self.first_of_magnitude() is not None or self.real_part_of_angle() is not None:
            return True
        gated = [
            node
            for node in self._gatings()
            if any(arg.op in TRUTH_VALUED or len(self.sides.get(arg, ())) == 2 for arg in node.args)
        ]
        return len(gated) > 1
