"""The kernel that runs a loop's kernels for each of its turns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.device import Launch

_HEADER = 4  # arguments; then each kernel has its function, its arguments and its units


@cache
def _source() -> str:
    asm = Assembler(np.dtype(np.float32), 4)
    first, step, turns, end = map(asm.argument, range(_HEADER))
    with asm.loop(0, turns) as count, asm.loop(_HEADER, end, 3) as kernel:
        turn = asm.int("add", first, asm.int("mul", count.counter, step))
        function, arguments, units = (
            asm.argument(asm.int("add", kernel.counter, i), kind)
            for i, kind in enumerate(["ptr", "ptr", "i64"])
        )
        given = f"ptr {arguments}, ptr %slots, i64 {turn}, i64 0, i64 {units}"
        asm.lines.append(f"call void {function}({given})")
    return asm.source()


def loop_launch(body: Sequence[Launch], turns: range, compiler: Compiler) -> Launch:
    arguments = [turns.start, turns.step, len(turns), _HEADER + 3 * len(body)]
    for launch in body:
        arguments += [launch.function, launch.arguments.ctypes.data, launch.units]
    work = len(turns) * sum(launch.work for launch in body)
    function = compiler.address(_source())
    return Launch(function, np.array(arguments, np.int64), 1, 1, work, tuple(body))
