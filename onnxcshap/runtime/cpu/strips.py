"""The kernel that runs a chain's three kernels strip by strip, in its thread's own memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.memory import aligned_zeros
from onnxcshap.runtime.device import Launch, StripSizes
from onnxcshap.runtime.planning.memory import STRIP, STRIP_INPUT, STRIP_OUTPUT

STRIP_BYTES = 3 * 2**18  # of a core's second-level cache


class _ThreadMemory(threading.local):
    def __init__(self) -> None:
        self.array = aligned_zeros([STRIP_BYTES], np.uint8)
        self.address = self.array.ctypes.data


own_memory = _ThreadMemory()


@cache
def _source() -> str:
    """A unit of work is one strip of one example. The last strip overlaps the one before."""
    asm = Assembler(np.dtype(np.float32), 4)
    positions, length, input_bytes, output_bytes, strips = (asm.argument(9 + i) for i in range(5))

    def run(link: int, begin: object, end: object) -> None:
        function, arguments = (asm.argument(3 * link + i, "ptr") for i in range(2))
        begin, end = (asm.int("mul", n, asm.argument(3 * link + 2)) for n in (begin, end))
        given = f"ptr {arguments}, ptr %slots, i64 0, i64 {begin}, i64 {end}"
        asm.lines.append(f"call void {function}({given})")

    with asm.loop("%begin", "%end") as unit:
        example, strip = asm.digits(unit.counter, [strips])
        first = asm.smaller(asm.int("mul", strip, length), asm.int("sub", positions, length))
        start = asm.read("i64", "%slots", STRIP)
        for slot, size in ((STRIP_INPUT, input_bytes), (STRIP_OUTPUT, output_bytes)):
            origin = asm.int("sub", start, asm.int("mul", first, size))
            asm.lines.append(f"store i64 {origin}, ptr {asm.offset('i64', '%slots', slot)}")
            start = asm.int("add", start, asm.int("mul", length, size))
        begin = asm.int("add", asm.int("mul", example, positions), first)
        run(0, begin, asm.int("add", begin, length))
        run(1, 0, 1)
        run(2, begin, asm.int("add", begin, length))
    return asm.source()


def strip_launch(links: Sequence[Launch], sizes: StripSizes, compiler: Compiler) -> Launch:
    before, layer, after = links
    positions, strips = sizes.examples * sizes.positions, -(-sizes.positions // sizes.length)
    units = before.units // positions, layer.units, after.units // positions
    arguments = []
    for link, count in zip(links, units, strict=True):
        arguments += [link.function, link.arguments.ctypes.data, count]
    arguments += [sizes.positions, sizes.length, sizes.input_bytes, sizes.output_bytes, strips]
    work = before.work + layer.work * sizes.examples * strips + after.work
    function, table = compiler.address(_source()), np.array(arguments, np.int64)
    return Launch(function, table, sizes.examples * strips, 1, work, tuple(links))
