"""Writes a kernel's LLVM IR as text."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class LoopState:
    """The counter, and the values that a loop carries. The body sets `values` to the next ones."""

    counter: str
    values: list[str]


class Assembler:
    """The body of `void kernel(arguments, slots, turn, begin, end)`, on vectors of `lanes`."""

    def __init__(self, dtype: np.dtype[Any], lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.scalar = "float" if dtype.itemsize == 4 else "double"
        self.vector, self.mask, self.integers = (
            f"<{lanes} x {t}>" for t in (self.scalar, "i1", "i32")
        )
        self.suffix = f"v{lanes}f{8 * dtype.itemsize}"
        self.lane_numbers = f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>"
        self.has_masks = lanes * dtype.itemsize == 64  # without AVX-512 they are slow, or branches
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self.block = "entry"
        self._stack: dict[str | None, str] = {}
        self._names = itertools.count()
        self._known: dict[str, str] = {}

    def name(self) -> str:
        return f"v{next(self._names)}"

    def let(self, instruction: str) -> str:
        name = f"%{self.name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str) -> str:
        """An instruction without effects, which is not repeated while its value is in scope."""
        if instruction not in self._known:
            self._known[instruction] = self.let(instruction)
        return self._known[instruction]

    def int(self, op: str, a: object, b: object) -> str:
        return self.once(f"{op} i64 {a}, {b}")

    def digits(self, number: str, counts: Sequence[str]) -> list[str]:
        """A flat position as one along each axis. `counts` are the lengths of all but the first."""
        place = [number]
        for count in reversed(counts):
            place[:1] = [self.int(op, place[0], count) for op in ("udiv", "urem")]
        return place

    def select(self, condition: str, kind: str, a: object, b: object) -> str:
        test = self.mask if kind.startswith("<") else "i1"
        return self.once(f"select {test} {condition}, {kind} {a}, {kind} {b}")

    def smaller(self, a: object, b: object) -> str:
        return self.select(self.int("icmp slt", a, b), "i64", a, b)

    def offset(self, kind: str, pointer: str, count: object) -> str:
        return self.once(f"getelementptr {kind}, ptr {pointer}, i64 {count}")

    def advanced(self, pointer: str, *steps: tuple[object, object]) -> str:
        """The pointer, moved on by each count times its stride in elements."""
        for count, stride in steps:
            pointer = self.offset(self.scalar, pointer, self.int("mul", count, stride))
        return pointer

    def read(self, kind: str, pointer: str, position: object) -> str:
        return self.once(f"load {kind}, ptr {self.offset(kind, pointer, position)}")

    def argument(self, position: object, kind: str = "i64") -> str:
        return self.read(kind, "%arguments", position)

    def operand(self, position: object, with_offset: bool = True) -> str:
        """The pointer that three arguments give: a slot, an offset, and a step for each turn."""
        slot, offset, step = (self.argument(self.int("add", position, i)) for i in range(3))
        base = self.int("add", self.read("i64", "%slots", slot), offset if with_offset else 0)
        return self.let(
            f"inttoptr i64 {self.int('add', base, self.int('mul', step, '%turn'))} to ptr"
        )

    def call(self, result: str, function: str, *args: tuple[str, object]) -> str:
        self.globals[f"declare {result} @{function}({', '.join(kind for kind, _ in args)})"] = None
        text = f"call {result} @{function}({', '.join(f'{kind} {value}' for kind, value in args)})"
        if result != "void":
            return self.let(text)
        self.lines.append(text)
        return ""

    def multiply_add(self, *vectors: str) -> str:
        args = [(self.vector, each) for each in vectors]
        return self.call(self.vector, f"llvm.fmuladd.{self.suffix}", *args)

    def number(self, value: float) -> str:
        with np.errstate(over="ignore"):
            bits = struct.pack(">d", self.dtype.type(value)).hex()
        return f"splat ({self.scalar} 0x{bits})"

    def splat(self, kind: str, value: str) -> str:
        vector = f"<{self.lanes} x {kind}>"
        first = self.once(f"insertelement {vector} poison, {kind} {value}, i32 0")
        return self.once(
            f"shufflevector {vector} {first}, {vector} poison, {self.integers} zeroinitializer"
        )

    def shuffle(self, a: str, b: str, lanes: Sequence[object]) -> str:
        """These lanes of two vectors laid end to end."""
        chosen = ", ".join(f"i32 {lane}" for lane in lanes)
        both = f"{self.vector} {a}, {self.vector} {b}"
        return self.let(f"shufflevector {both}, {self.integers} <{chosen}>")

    def unzipped(self, a: str, b: str) -> tuple[str, str]:
        """The even lanes of two vectors, and the odd ones."""
        even, odd = (self.shuffle(a, b, range(first, 2 * self.lanes, 2)) for first in (0, 1))
        return even, odd

    def first_lanes(self, count: str) -> str:
        """The mask of the lanes below a count."""
        limit = self.splat("i32", self.let(f"trunc i64 {self.smaller(count, self.lanes)} to i32"))
        return self.let(f"icmp slt {self.integers} {self.lane_numbers}, {limit}")

    def load(self, pointer: str, mask: str | None = None, fill: str = "zeroinitializer") -> str:
        if mask is None:
            return self.let(f"load {self.vector}, ptr {pointer}, align 4")
        args = ("ptr", pointer), ("i32", 4), (self.mask, mask), (self.vector, fill)
        return self.call(self.vector, f"llvm.masked.load.{self.suffix}.p0", *args)

    def store(self, value: str, pointer: str, mask: str | None = None) -> None:
        if mask is None:
            self.lines.append(f"store {self.vector} {value}, ptr {pointer}, align 4")
        else:
            args = (self.vector, value), ("ptr", pointer), ("i32", 4), (self.mask, mask)
            self.call("void", f"llvm.masked.store.{self.suffix}.p0", *args)

    def gather(self, pointers: str, mask: str, fill: str = "zeroinitializer") -> str:
        args = (f"<{self.lanes} x ptr>", pointers), ("i32", 4), (self.mask, mask)
        function = f"llvm.masked.gather.{self.suffix}.v{self.lanes}p0"
        return self.call(self.vector, function, *args, (self.vector, fill))

    def scatter(self, value: str, pointers: str, mask: str) -> None:
        args = (f"<{self.lanes} x ptr>", pointers), ("i32", 4), (self.mask, mask)
        function = f"llvm.masked.scatter.{self.suffix}.v{self.lanes}p0"
        self.call("void", function, (self.vector, value), *args)

    def on_stack(self, fill: str | None = None) -> str:
        """A pointer to a vector of this constant, or else to one that may be overwritten."""
        if fill not in self._stack:
            name = self._stack[fill] = f"%{self.name()}"
            self.lines[0] += f"\n{name} = alloca {self.vector}, align 64"
            self.lines[0] += f"\nstore {self.vector} {fill}, ptr {name}" if fill else ""
        return self._stack[fill]

    def or_spare(self, pointers: str, mask: str) -> str:
        """The pointers, with one to spare memory in the lanes that are off."""
        spare = self.splat("ptr", self.on_stack())
        return self.select(mask, f"<{self.lanes} x ptr>", pointers, spare)

    def prefetch(self, pointer: str) -> None:
        """Brings a line into the second-level cache, for reading."""
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 2), ("i32", 1))

    def _enter(self, block: str) -> None:
        self.lines += [f"br label %{block}", f"{block}:"]
        self.block = block

    @contextmanager
    def loop(
        self, start: object, end: object, step: object = 1, carried: Sequence[str] = ()
    ) -> Iterator[LoopState]:
        """A loop that runs at least once. The carried values are vectors."""
        before, head, after = self.block, self.name(), self.name()
        self._enter(head)
        first_line = len(self.lines)
        names = [self.let("") for _ in range(1 + len(carried))]
        state = LoopState(names[0], names[1:])
        outer = dict(self._known)
        yield state
        following = self.int("add", names[0], step)
        kinds = ["i64"] + [self.vector] * len(carried)
        phis = zip(kinds, [start, *carried], [following, *state.values], strict=True)
        for line, (kind, first, later) in enumerate(phis, first_line):
            self.lines[line] += f"phi {kind} [{first}, %{before}], [{later}, %{self.block}]"
        self.lines += [
            f"br i1 {self.int('icmp slt', following, end)}, label %{head}, label %{after}",
            f"{after}:",
        ]
        self.block, self._known = after, outer

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """For a body that only has effects."""
        body, after, outer = self.name(), self.name(), dict(self._known)
        self.lines += [f"br i1 {condition}, label %{body}, label %{after}", f"{body}:"]
        self.block = body
        yield
        self._enter(after)
        self._known = outer

    def any_lane(self, mask: str) -> str:
        return self.call("i1", f"llvm.vector.reduce.or.v{self.lanes}i1", (self.mask, mask))

    def source(self) -> str:
        head = (
            "define void @kernel(ptr %arguments, ptr %slots, i64 %turn, i64 %begin, i64 %end) #0 {"
        )
        bits = 8 * self.dtype.itemsize * self.lanes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        # Without an aligned stack, each spilled vector straddles two cache lines.
        attributes = f"attributes #0 = {{ nounwind alignstack=64 {widths} }}"
        return "\n".join([*self.globals, head, "entry:", *self.lines, "ret void", "}", attributes])
