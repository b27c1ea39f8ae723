"""Runs CUDA C on the host. Where a kernel has barriers, each thread of a block is a fibre."""

import ctypes
import os
import shlex
import subprocess

from onnxcshap.runtime.cuda.layer_source import TENSOR_INSTRUCTIONS
from onnxcshap.runtime.cuda.source import NAME

HEADER = r"""
#include <math.h>
#include <ucontext.h>
#include <utility>
#define __global__
#define __device__ static
#define __forceinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __popcll __builtin_popcountll
#define __ffsll __builtin_ffsll
template <class T> static T min(T a, T b) { return b < a ? b : a; }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
typedef long long word;
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static struct { ucontext_t context; bool ended; char stack[1 << 16]; } fibres[256];
static ucontext_t scheduler;
static int (*running)(word*);
static word* given;

template <class... T, size_t... i>
static void spread(void (*kernel)(T...), word* words, std::index_sequence<i...>) {
    kernel((T)words[i]...);
}
template <class... T> static int call(void (*kernel)(T...), word* words) {
    if (words) spread(kernel, words, std::index_sequence_for<T...>());
    return sizeof...(T);
}

static void __syncthreads() { swapcontext(&fibres[threadIdx.x].context, &scheduler); }
static void run_thread() { running(given); }
static void run_fibre() { run_thread(); fibres[threadIdx.x].ended = true; }

// Threads run one at a time up to the next barrier, in the other order in every second block.
// So a missing barrier gives wrong numbers. False if only some threads reach a barrier.
static bool run_block() {
    for (unsigned i = 0; i < blockDim.x; ++i) {
        getcontext(&fibres[i].context);
        fibres[i].context.uc_stack = {fibres[i].stack, 0, sizeof fibres[i].stack};
        fibres[i].context.uc_link = &scheduler;
        fibres[i].ended = false;
        makecontext(&fibres[i].context, run_fibre, 0);
    }
    unsigned ended = 0;
    while (!ended)
        for (unsigned i = 0; i < blockDim.x; ++i) {
            threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - i : i;
            swapcontext(&scheduler, &fibres[threadIdx.x].context);
            ended += fibres[threadIdx.x].ended;
        }
    return ended == blockDim.x;
}

extern "C" int launch(int (*kernel)(word*), int blocks, int threads, int barriers, word* a) {
    running = kernel, given = a, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        if (!barriers) for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) run_thread();
        else if (!run_block()) return 1;
    return 0;
}

static float to_tf32(float value) {
    return __int_as_float((__builtin_bit_cast(int, value) + 0x1000) & ~0x1fff);
}

// mma.m16n8k8. Lane 4g + t holds A[g, g + 8][t, t + 4], B[t, t + 4][g] and C[g, g + 8][2t, 2t + 1].
static void warp_product(
    float& c0, float& c1, float& c2, float& c3,
    float a0, float a1, float a2, float a3, float b0, float b1
) {
    static struct { float a[16][8], b[8][8]; } warps[8][2];
    static bool odd[256];
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto& [a, b] = warps[threadIdx.x / 32][odd[threadIdx.x] ^= true];
    a[g][t] = a0, a[g + 8][t] = a1, a[g][t + 4] = a2, a[g + 8][t + 4] = a3;
    b[t][g] = b0, b[t + 4][g] = b1;
    __syncthreads();
    for (int k = 0; k < 8; ++k) {
        c0 += a[g][k] * b[k][2 * t], c1 += a[g][k] * b[k][2 * t + 1];
        c2 += a[g + 8][k] * b[k][2 * t], c3 += a[g + 8][k] * b[k][2 * t + 1];
    }
}
"""
# A misaligned vector is a fault on a GPU. CXXFLAGS may add, say, -fsanitize=address.
COMMAND = [
    *["g++", "-x", "c++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off"],
    *["-fsanitize=alignment", "-fno-sanitize-recover=all"],
    *shlex.split(os.environ.get("CXXFLAGS", "")),
]


class HostKernels:
    """Compiles all the kernels that are waiting in one run of the C++ compiler."""

    def __init__(self, folder):
        self.folder, self.names, self.libraries = folder, {}, {}

    def build(self, sources):
        new = sorted(sources - self.libraries.keys())
        waiting = {text: self.names.setdefault(text, f"kernel{len(self.names)}") for text in new}
        if not waiting:
            return
        units = [
            f"namespace in_{name} {{\n{text.replace(f' {NAME}(', f' own_{name}(')}\n}}\n"
            f'extern "C" int {name}(word* words) {{ return call(in_{name}::own_{name}, words); }}'
            for text, name in waiting.items()
        ]
        source = "\n".join([HEADER, *units]).replace(TENSOR_INSTRUCTIONS, "")
        path = self.folder / f"{len(self.libraries)}.so"
        subprocess.run([*COMMAND, "-o", path, "-"], input=source, text=True, check=True)
        # PyDLL keeps the interpreter's lock, so kernels run one at a time, as in a stream.
        self.libraries |= dict.fromkeys(waiting, ctypes.PyDLL(str(path)))

    def run(self, source, blocks, threads, words):
        library, arguments = self.libraries[source], (ctypes.c_int64 * len(words))(*words)
        kernel, has_barriers = library[self.names[source]], "__syncthreads" in source
        assert kernel(None) == len(words), "a launch has the wrong number of parameters"
        failed = library.launch(kernel, blocks, threads, has_barriers, arguments)
        assert not failed, "only some threads of a block reached a barrier"
