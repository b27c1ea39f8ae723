"""A block of a matrix product that stays in registers, and the IR that multiplies it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.processor import Registers

# Products are added in registers this many at a time, and those sums are then added in memory.
# That keeps a panel's weights in cache, and rounding errors from growing with the fan-in.
DEPTH = 128

Row = tuple[Sequence[str], str, str]  # its sums, a pointer to what they add to, and one to write at


@dataclass(frozen=True)
class Accumulators:
    """`rows` by `vectors` sums. A vector holds neighbouring output channels; or, in a `narrow`
    block, the shares that neighbouring input channels have in one output channel."""

    rows: int
    vectors: int
    lanes: int
    narrow: bool = False
    by_lane: bool = False  # it leaves a register for each row's inputs

    @classmethod
    def wide(cls, columns: int, registers: Registers) -> Accumulators:
        """As wide as the registers allow, with the least waste."""
        number, lanes, by_lane = registers
        needed = -(-columns // lanes)
        widths = (4, 3, 2) if number >= 32 else (2, 3)
        vectors = needed if needed <= max(widths) else min(widths, key=lambda v: -needed % v)
        spare = 2 if number >= 32 else 1
        rows = (number - spare) // (vectors + 1) if by_lane else (number - spare) // vectors - 1
        return cls(min(10, rows), vectors, lanes, by_lane=by_lane)

    @classmethod
    def for_few(cls, columns: int, registers: Registers) -> Accumulators:
        lanes = registers.lanes
        wide = cls.wide(columns * lanes, registers)
        return cls(min(8, wide.rows), min(wide.vectors, lanes), lanes, narrow=True)

    @property
    def width(self) -> int:
        """In output channels."""
        return self.vectors * (1 if self.narrow else self.lanes)

    @property
    def cleared(self) -> list[str]:
        return ["zeroinitializer"] * (self.rows * self.vectors)

    def accumulate(
        self,
        asm: Assembler,
        sums: list[str],
        line: str,
        inputs: Sequence[str],
        channel: str,
        mask: str | None = None,
    ) -> None:
        """Adds the products of a line of weights with each row's input at this channel."""
        factors = [asm.load(asm.offset(asm.vector, line, j)) for j in range(self.vectors)]
        for i, pointer in enumerate(inputs):
            value = (
                asm.load(asm.offset(asm.scalar, pointer, channel), mask)
                if self.narrow
                else asm.splat(asm.scalar, asm.read(asm.scalar, pointer, channel))
            )
            for j, factor in enumerate(factors, i * self.vectors):
                sums[j] = asm.multiply_add(value, factor, sums[j])

    def accumulate_by_lane(
        self, asm: Assembler, sums: list[str], lines: str, inputs: Sequence[str], channel: str
    ) -> None:
        """The same for a vector's worth of lines, with one load for each row's inputs."""
        values = [asm.load(asm.offset(asm.scalar, pointer, channel)) for pointer in inputs]
        for position in range(self.lanes * self.vectors):
            lane, j = divmod(position, self.vectors)
            factor = asm.load(asm.offset(asm.vector, lines, position))
            for i, value in enumerate(values):
                spread, k = asm.shuffle(value, value, [lane] * self.lanes), i * self.vectors + j
                sums[k] = asm.multiply_add(spread, factor, sums[k])

    def by_row(self, asm: Assembler, sums: Sequence[str]) -> list[Sequence[str]]:
        """Each row's vectors of output channels. All rows add their lanes in the same order."""
        lanes, vectors = self.lanes, self.vectors
        if not self.narrow:
            return [sums[i * vectors :][:vectors] for i in range(self.rows)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(sums[::2], [*sums[1::2], sums[0]], strict=False)
            halves = (asm.unzipped(a, b) for a, b in pairs)
            sums = [asm.let(f"fadd {asm.vector} {even}, {odd}") for even, odd in halves]
        firsts = [divmod(i * vectors, lanes) for i in range(self.rows)]
        return [
            [asm.shuffle(sums[k], sums[(k + 1) % len(sums)], range(lane, lane + lanes))]
            for k, lane in firsts
        ]

    def masks(self, asm: Assembler, left: str) -> list[str]:
        """The lanes in use of each vector in a row, with so many output channels left."""
        if self.narrow:
            return [asm.first_lanes(asm.smaller(left, self.width))]
        return [asm.first_lanes(asm.int("sub", left, j * self.lanes)) for j in range(self.vectors)]


def add_rows(asm: Assembler, block: Accumulators, rows: Sequence[Row], left: str | None) -> None:
    """Writes each row's sums. `left` counts the output channels, if they may not fill a block."""

    def add(j: int, mask: str | None) -> None:
        for values, so_far, row in rows:
            before = asm.load(asm.offset(asm.vector, so_far, j), mask)
            total = asm.let(f"fadd {asm.vector} {before}, {values[j]}")
            asm.store(total, asm.offset(asm.vector, row, j), mask)

    masks: Sequence[str | None] = [None] * block.vectors if left is None else block.masks(asm, left)
    for j, mask in enumerate(masks):
        if left is None or asm.has_masks or block.narrow:
            add(j, mask)
            continue
        with asm.only_if(asm.int("icmp sge", left, (j + 1) * block.lanes)):
            add(j, None)
        lanes = asm.int("sub", left, j * block.lanes + 1)
        with asm.only_if(asm.int("icmp ult", lanes, block.lanes - 1)):
            add(j, mask)
