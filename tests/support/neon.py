"""The matrix kernel as an ARM processor gets it, on any machine. As a script, it prints a table."""

import re
from collections import Counter

import llvmlite.binding as llvm
import numpy as np

from onnxcshap.runtime.cpu import layers
from onnxcshap.runtime.cpu.blocks import Accumulators
from onnxcshap.runtime.cpu.compiler import sparing_registers
from onnxcshap.runtime.cpu.processor import Processor

CORES = {
    "cortex-a57": "aarch64-unknown-linux-gnu",
    "cortex-a78ae": "aarch64-unknown-linux-gnu",
    "neoverse-n1": "aarch64-unknown-linux-gnu",
    "neoverse-v2": "aarch64-unknown-linux-gnu",
    "apple-m1": "arm64-apple-darwin",
    "generic": "aarch64-unknown-linux-gnu",
}


def processor(core):
    return Processor(CORES[core], core, {})


def assembly(source, core):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, module = processor(core).target_machine(2), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with sparing_registers(processor(core), is_formula=False):
        return machine.emit_assembly(module)


def inner_loop(text):
    """The instructions from the label before the first multiply-add to the branch back to it."""
    before, _, _ = text.partition("fmla")
    label = list(re.finditer(r"^(\S+):", before, re.M))[-1]
    loop = re.match(rf"(?s).*?\s{re.escape(label[1])}\n", text[label.end() :])[0]
    return re.findall(r"^\t(\w.*)", loop, re.M)


def counts(instructions):
    found = Counter(all=len(instructions))
    for each in instructions:
        found["multiply-adds"] += each.startswith("fmla")
        found["loads"] += each.startswith("ld")
        found["stack"] += bool(re.search(r"\[(sp|x29)\b", each))
    return found


def matrix_loop(core, dtype, columns, unroll=4):
    dtype = np.dtype(dtype)
    block = Accumulators.wide(columns, processor(core).registers(dtype))
    return block, inner_loop(assembly(layers._source(dtype, block, unroll, False), core))


if __name__ == "__main__":
    for core in CORES:
        for dtype, lanes in (("float32", 4), ("float64", 2)):
            for vectors in (4, 3, 2, 1):
                block, loop = matrix_loop(core, dtype, vectors * lanes)
                print(f"{core:13} {dtype} {block.rows:2} x {block.width:2}", dict(counts(loop)))
