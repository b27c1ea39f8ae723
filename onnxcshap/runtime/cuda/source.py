"""Prints a fused kernel as CUDA C, for any shape. A thread takes one element of one pair.

It is for those past the limits of `shaped.py`, with which it shares the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxcshap.runtime.planning.kernels import (
    HEADER,
    LEG_FIELDS,
    Code,
    Instruction,
    argument_position,
)
from onnxcshap.runtime.planning.loop_nest import LEVELS
from onnxcshap.runtime.planning.memory import SLOTS

# Contracted multiply-adds would round a pool's key differently from one kernel to the next.
OPTIONS = ("--fmad=false",)
NAME = "kernel"
FUSED_THREADS = 128
VECTOR_BYTES = 16
_COUNTERS = ("term", "plane", "row", "column")  # of the levels

_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "abs": "fabs({})",
    "max": "{0} < {1} ? {1} : {0}",
    "min": "{1} < {0} ? {1} : {0}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "and": "{} != 0 && {} != 0",
    "or": "{} != 0 || {} != 0",
    "not": "{} == 0",
    "where": "{} != 0 ? {} : {}",
}


def _number(value: float) -> str:
    if math.isfinite(value):
        return f"(real){value!r}"
    bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
    return f"{'-' * (value < 0)}(real)__int_as_float({bits})"


def real_type(dtype: np.dtype[Any]) -> str:
    return f"typedef {'float' if dtype.itemsize == 4 else 'double'} real;"


def unread(combine: str | None) -> str:
    """What padding counts as."""
    return _number(-math.inf if combine == "max" else 0)


def combined(combine: str, total: str, term: str) -> str:
    return _FORMS[combine].format(total, term)


def arithmetic(instruction: Instruction, suffix: str = "") -> str:
    """The value of an instruction that is no load or store."""
    operands = [f"v{i}{suffix}" for i in instruction.operands]
    if instruction.op == "literal":
        return _number(instruction.number)
    if instruction.op in _FORMS:
        return _FORMS[instruction.op].format(*operands)
    return f"{instruction.op}({', '.join(operands)})"


def _field(access: int, field: str) -> str:
    return f"arguments[{argument_position(access, field)}]"


def _position(code: Code, access: int) -> str:
    """Statements that set `at`, the element that an access uses, and `there`, if it is padded."""
    pattern, statements, terms, checks = code.patterns[access], [], [], []
    for number, leg in enumerate(pattern.legs):
        position = _COUNTERS[leg.levels[0]]
        for level in leg.levels[1:]:
            position = f"({position} * {LEVELS[level]} + {_COUNTERS[level]})"
        argument = _field(pattern.same_index, LEG_FIELDS[leg.levels[-1]])
        term = {
            "run": position,
            "same": "0",
            "stride": f"{position} * (int){argument}",
            "table": f"memory<int>({argument})[{position}]",
        }[leg.mode]
        statements.append(f"int leg{number} = {term};")
        terms.append(f"leg{number}")
        checks += terms[-1:] * leg.padded
    statements.append(f"int at = {' + '.join(terms)};")
    return " ".join([*statements, *[f"bool there = ({' | '.join(checks)}) >= 0;"] * bool(checks)])


def _memory(code: Code, instruction: Instruction, name: str, target: str) -> Iterator[str]:
    access = instruction.access
    pattern = code.patterns[access]
    counts = {
        "step": "turn",
        "by_sample": "sample",
        "by_reference": "reference",
        "by_target": target,
    }
    first = pattern.same_buffer  # the compiler then works out each address once
    offsets = " + ".join(f"{_field(first, field)} * {count}" for field, count in counts.items())
    start = f"slot({_field(first, 'slot')}) + {_field(access, 'offset')}"
    yield f"real* {name}p = memory<real>({start} + {offsets});"
    present = "if (there) " * pattern.padded
    if instruction.op == "store":
        value = f"v{instruction.operands[0]}"
        yield f"{{ {_position(code, access)} {present}{name}p[at] = {value}; }}"
        return
    yield f"real {name} = {unread(pattern.combine)};"
    if not pattern.combine:
        yield f"{{ {_position(code, access)} {present}{name} = {name}p[at]; }}"
        return
    yield f"for (int term = 0; term < {_field(access, 'terms')}; ++term) {{"
    yield _position(code, access)
    yield f"{present}{name} = {combined(pattern.combine, name, name + 'p[at]')}; }}"


def _statements(code: Code, numbers: range, target: str) -> Iterator[str]:
    # Stores come last: the compiler cannot start a load that follows one early.
    for number in sorted(numbers, key=lambda i: code.instructions[i].op == "store"):
        instruction, name = code.instructions[number], f"v{number}"
        if instruction.op in ("load", "store"):
            yield from _memory(code, instruction, name, target)
        else:
            yield f"const real {name} = {arithmetic(instruction)};"


def kernel_head(dtype: np.dtype[Any], bounds: str, declarations: Sequence[str] = ()) -> list[str]:
    """A kernel takes its arguments, the loop's turn or counter, its threads and the slots."""
    slots = range(1, SLOTS)
    return [
        real_type(dtype),
        f"#define slot(i) ({''.join(f'i == {i} ? slot{i} : ' for i in slots)}0)",
        # A plain cast: __cvta_global_to_generic sends CUDA 13.0's compiler into an endless loop.
        "template <class T> __device__ T* memory(long long address) { return (T*)address; }",
        *declarations,
        f'extern "C" __global__ void __launch_bounds__({bounds}) {NAME}(',
        "const long long* __restrict__ table, long long turn, const long long* counter,",
        "long long count,",
        ", ".join(f"long long slot{i}" for i in slots) + ") {",
        "const long long* arguments = (const long long*)__builtin_assume_aligned(table, 16);",
        "if (counter) turn = *counter;",
    ]


def cuda_source(code: Code, dtype: np.dtype[Any]) -> str:
    lines = [
        *kernel_head(dtype, str(FUSED_THREADS)),
        "const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
        "if (thread >= count) return;",
        *[f"const int {name} = (int)arguments[{i}];" for i, name in enumerate(HEADER)],
        "const int pair = (int)(thread / (planes * rows * length));",
        "const int element = (int)(thread - (long long)pair * (planes * rows * length));",
        "const int line = element / length, column = element % length;",
        f"const int plane = {'line / rows' if code.has_planes else 0}, row = line - plane * rows;",
        "const int sample = pair / references, reference = pair % references;",
        *_statements(code, range(code.shared), "0"),
        "for (int target = 0; target < targets; ++target) {",
        *_statements(code, range(code.shared, len(code.instructions)), "target"),
        "}}",
    ]
    return "\n".join(lines)
