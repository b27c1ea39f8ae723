"""The CUDA C of a layer: a matrix product whose left matrix, the patches, is never stored.

A row is one output position of one example, and the sum runs over taps and then channels. Each
result is one chain of multiply-adds, in an order that no tile changes.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.runtime.cuda.source import kernel_head
from onnxcshap.runtime.cuda.tiles import DEPTH, QUAD, THIN, Tile

_REGISTERS = 2**16  # of a multiprocessor


class Arguments(NamedTuple):
    """As `Operand`, `RowOrder` and `Tables` describe them. A table is given by its address."""

    x_slot: int
    x_offset: int
    x_step: int
    x_stride: int
    y_slot: int
    y_offset: int
    y_step: int
    y_stride: int
    y_aligned: int
    examples: int
    bundle: int
    groups: int
    outputs: int
    taps: int
    fan_in: int
    fan_out: int
    depth: int
    width: int
    part_steps: int
    patterns: int
    weights: int
    bias: int
    reads: int
    writes: int
    pattern_of: int
    live_parts: int


TENSOR_INSTRUCTIONS = r"""
__device__ float to_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

__device__ void warp_product(
    float& c0, float& c1, float& c2, float& c3,
    float a0, float a1, float a2, float a3, float b0, float b1
) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
        : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)),
          "r"(__float_as_uint(a3)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
"""

_TYPES = r"""
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
struct alignas(16) Quad { real at[4]; };
struct alignas(RUN == 4 ? 16 : sizeof(real)) Run { real at[RUN]; };
"""
_TILE_TYPES = r"""
// One step of each matrix. The two spare quads spread its lines over the banks.
typedef Quad Patches[DEPTH][ROWS / 4 + 2];
typedef Quad Filters[DEPTH][COLUMNS / 4 + 2];
typedef Quad Sums[ROW_QUADS][4][COLUMN_QUADS];
"""

# Each gives the quads of rows and columns that a thread holds, and adds one step to its sums.
_STRICT = r"""
__device__ real rounded(real value) { return value; }

// Neighbours share a quad of one matrix or the other, which halves the cost of reading it.
constexpr int ACROSS = COLUMNS / 4 / COLUMN_QUADS, DOWN = THREADS / ACROSS;
__device__ int row_quad(int i) {
    return threadIdx.x % 2 + threadIdx.x / (2 * ACROSS) * 2 + i * DOWN;
}
__device__ int column_quad(int j) { return threadIdx.x / 2 % ACROSS + j * ACROSS; }

__device__ __forceinline__ void multiply(Sums& sums, Patches& patches, Filters& filters) {
    EACH(k, DEPTH) {
        Quad a[ROW_QUADS], b[COLUMN_QUADS];
        EACH(i, ROW_QUADS) a[i] = patches[k][row_quad(i)];
        EACH(j, COLUMN_QUADS) b[j] = filters[k][column_quad(j)];
        EACH(i, ROW_QUADS) EACH(r, 4) EACH(j, COLUMN_QUADS) EACH(c, 4)
            sums[i][r][j].at[c] = fma(a[i].at[r], b[j].at[c], sums[i][r][j].at[c]);
    }
}
"""
_TENSOR = r"""
__device__ real rounded(real value) { return to_tf32(value); }

// A warp has 16 quads of rows by 8 of columns. One instruction takes one number of each quad.
constexpr int ACROSS = COLUMNS / 32;
__device__ int warp_quad() { return threadIdx.x / 32 % ACROSS * 8; }
__device__ int row_quad(int i) {
    return threadIdx.x / 32 / ACROSS * 16 + i * 8 + threadIdx.x % 32 / 4;
}
__device__ int column_quad(int j) { return warp_quad() + threadIdx.x % 4 * 2 + j; }

__device__ __forceinline__ void multiply(Sums& sums, Patches& patches, Filters& filters) {
    EACH(half, DEPTH / 8) {
        Quad a[2][2], b[2];
        EACH(h, 2) {
            const int k = half * 8 + h * 4 + threadIdx.x % 4;
            EACH(i, 2) a[h][i] = patches[k][row_quad(i)];
            b[h] = filters[k][warp_quad() + threadIdx.x % 32 / 4];
        }
        EACH(r, 4) EACH(c, 4) warp_product(
            sums[0][r][0].at[c], sums[0][r][1].at[c], sums[1][r][0].at[c], sums[1][r][1].at[c],
            a[0][0].at[r], a[0][1].at[r], a[1][0].at[r], a[1][1].at[r], b[0].at[c], b[1].at[c]);
    }
}
"""

_BODY = r"""
__shared__ Patches patches[2];
__shared__ Filters filters[2];
// Of each row: the addresses of its example and its result, and its place in the order.
__shared__ long long sources[ROWS], targets[ROWS];
__shared__ int ranks[ROWS], stages[ROWS];

const int thread = threadIdx.x, outputs = given(outputs), patterns = given(patterns);
const int fan_in = given(fan_in), fan_out = given(fan_out), width = given(width);
const long long rows = given(examples) * outputs, bundle_rows = given(bundle) * outputs;
const unsigned row_blocks = (rows + ROWS - 1) / ROWS;
const unsigned column_blocks = (fan_out + COLUMNS - 1) / COLUMNS;
const int first_column = blockIdx.x % column_blocks * COLUMNS;
const long long first_row = (long long)(blockIdx.x / column_blocks % row_blocks) * ROWS;
const long long group = blockIdx.x / column_blocks / row_blocks;

for (int i = thread; i < ROWS; i += THREADS) {
    // Rows past the last repeat it, and are not stored.
    const long long row = min(first_row + i, rows - 1), bundle = row / bundle_rows;
    const long long first_example = bundle * given(bundle);
    const int size = min(given(bundle), given(examples) - first_example);
    const int within = row - bundle * bundle_rows, rank = within / size;
    const long long example = first_example + within % size;
    const long long read = example * given(x_stride) + group * fan_in;
    const long long written =
        example * given(y_stride) + memory<int>(given(writes))[rank] + group * fan_out;
    sources[i] = start(x) + read * sizeof(real);
    targets[i] = first_row + i < rows ? start(y) + written * sizeof(real) : 0;
    ranks[i] = rank;
    stages[i] = (bundle - first_row / bundle_rows) * patterns
        + memory<int>(given(pattern_of))[rank];
}
__syncthreads();

unsigned long long live = 0;  // the parts of the sum in which some row reads more than padding
for (int stage = stages[0]; stage <= min(stages[ROWS - 1], stages[0] + patterns - 1); ++stage)
    live |= memory<unsigned long long>(given(live_parts))[stage % patterns];
const int part_steps = given(part_steps), steps = __popcll(live) * part_steps, taps = given(taps);

// A thread fetches one quad of terms of A_QUADS rows, and one quad of columns of B_QUADS terms.
constexpr int A_QUADS = ROWS * 4 / THREADS, B_QUADS = COLUMNS * 4 / THREADS, RUNS = 4 / RUN;
const int own_quad = thread % (COLUMNS / 4), own_term = thread / (COLUMNS / 4);
const int* reads = memory<int>(given(reads));
const real* weights = memory<real>(given(weights)) + group * given(depth) * width
    + min(first_column + own_quad * 4, width - 4);
int step = 0, left_in_part = 0, channels[RUNS], places[A_QUADS][RUNS];
Run next_patches[A_QUADS][RUNS];
Quad next_filters[B_QUADS];
Sums sums = {};

// While step s is multiplied, s + 1 is on its way and s + 2 is looked up in the stencil.
#pragma unroll 1
for (int s = -2; s < steps; ++s) {
    const bool fetches = s >= -1 && s + 1 < steps;
    if (fetches) {
        EACH(i, A_QUADS) EACH(j, RUNS) {
            const real* x = memory<real>(sources[thread / 4 + i * (THREADS / 4)]);
            next_patches[i][j] = Run{};
            if (places[i][j] >= 0) next_patches[i][j] = *(Run*)(x + (places[i][j] + channels[j]));
        }
        EACH(i, B_QUADS) {
            const long long term = step * DEPTH + own_term + i * (DEPTH / B_QUADS);
            next_filters[i] = *(Quad*)(weights + term * width);
        }
    }
    if (s + 2 < steps) {
        ++step;
        if (left_in_part-- == 0) {
            step = (__ffsll(live) - 1) * part_steps;
            left_in_part = part_steps - 1;
            live &= live - 1;
        }
        EACH(j, RUNS) {
            const unsigned term = step * DEPTH + thread % 4 * 4 + j * RUN;
            const int tap = term / fan_in;
            channels[j] = term - tap * fan_in;
            EACH(i, A_QUADS) {
                const int rank = ranks[thread / 4 + i * (THREADS / 4)];
                places[i][j] = tap < taps ? reads[tap * outputs + rank] : -1;
            }
        }
    }
    if (s >= 0) multiply(sums, patches[s & 1], filters[s & 1]);
    if (fetches) {
        // Term 4q + k goes to line 4k + q, so that the threads of a warp write to all banks.
        EACH(i, A_QUADS) EACH(k, 4) {
            const int row = thread / 4 + i * (THREADS / 4);
            patches[~s & 1][k * 4 + thread % 4][row / 4].at[row % 4] =
                rounded(next_patches[i][k / RUN].at[k % RUN]);
        }
        EACH(i, B_QUADS) {
            const int term = own_term + i * (DEPTH / B_QUADS);
            EACH(c, 4) next_filters[i].at[c] = rounded(next_filters[i].at[c]);
            filters[~s & 1][term % 4 * 4 + term / 4][own_quad] = next_filters[i];
        }
    }
    __syncthreads();
}

const bool whole_quads = given(y_aligned);
EACH(j, COLUMN_QUADS) {
    const int column = first_column + column_quad(j) * 4;
    if (column >= fan_out) continue;
    const Quad bias = *(Quad*)(memory<real>(given(bias)) + group * width + column);
    EACH(i, ROW_QUADS) EACH(r, 4) {
        const long long target = targets[row_quad(i) * 4 + r];
        if (target == 0) continue;
        real* y = memory<real>(target) + column;
        Quad result;
        EACH(c, 4) result.at[c] = sums[i][r][j].at[c] + bias.at[c];
        if (whole_quads) *(Quad*)y = result;
        else EACH(c, 4) if (column + c < fan_out) y[c] = result.at[c];
    }
}
}
"""

# A thread for each result, which adds its terms in the order that `multiply` does.
_THIN_BODY = r"""
const unsigned fan_in = given(fan_in), fan_out = given(fan_out), outputs = given(outputs);
const unsigned groups = given(groups), width = given(width), taps = given(taps);
const unsigned thread = blockIdx.x * THREADS + threadIdx.x, column = thread % fan_out;
const unsigned group = thread / fan_out % groups, row = thread / fan_out / groups;
const unsigned example = row / outputs, rank = row % outputs;
if (example >= given(examples)) return;

const real* x = memory<real>(start(x)) + example * given(x_stride) + group * fan_in;
const real* weights = memory<real>(given(weights)) + group * given(depth) * width + column;
const int* reads = memory<int>(given(reads)) + rank;
real sum = 0;
#pragma unroll 2
for (unsigned first = 0; first < taps * fan_in; first += DEPTH) {
    Run terms[DEPTH / RUN] = {};
    real factors[DEPTH];
    EACH(k, DEPTH) factors[k] = weights[(long long)(first + k) * width];
    EACH(j, DEPTH / RUN) {
        const unsigned term = first + j * RUN, tap = term / fan_in;
        const int place = tap < taps ? reads[tap * outputs] : -1;
        if (place >= 0) terms[j] = *(Run*)(x + (place + term - tap * fan_in));
    }
    EACH(line, DEPTH) {
        const int k = line % 4 * 4 + line / 4;
        sum = fma(terms[k / RUN].at[k % RUN], factors[k], sum);
    }
}
real* y = memory<real>(start(y)) + example * given(y_stride) + memory<int>(given(writes))[rank];
y[group * fan_out + column] = sum + memory<real>(given(bias))[group * width + column];
}
"""


def _registers(tile: Tile, dtype: np.dtype[Any]) -> int:
    """The most for a thread: so few that other blocks multiply while one waits at its barrier."""
    if tile.tensor_cores or dtype.itemsize > 4:
        return 255
    return 128 if tile.threads > 128 else 168


@cache
def layer_source(tile: Tile, dtype: np.dtype[Any], aligned: bool) -> str:
    """If the input is `aligned`, each quad of terms lies in one tap and is loaded as a vector."""
    sizes = {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "ROW_QUADS": tile.row_quads,
        "COLUMN_QUADS": tile.column_quads,
        "THREADS": tile.threads,
        "DEPTH": DEPTH,
        "RUN": QUAD if aligned else 1,
    }
    declarations = [
        *[f"constexpr int {name} = {size};" for name, size in sizes.items()],
        f"enum {{ {', '.join(f'at_{name}' for name in Arguments._fields)} }};",
        "#define given(name) arguments[at_##name]",
        "#define start(v) (slot(given(v##_slot)) + given(v##_offset) + given(v##_step) * turn)",
        _TYPES,
    ]
    if tile == THIN:
        return "\n".join([*kernel_head(dtype, "THREADS", declarations), _THIN_BODY])
    declarations += [_TILE_TYPES, TENSOR_INSTRUCTIONS + _TENSOR if tile.tensor_cores else _STRICT]
    blocks = _REGISTERS // (_registers(tile, dtype) * tile.threads)
    return "\n".join([*kernel_head(dtype, f"THREADS, {blocks}", declarations), _BODY])
