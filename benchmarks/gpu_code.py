"""Compiles a call's CUDA kernels for an H100, with no GPU, and counts what is in them.

It gives NVRTC's time, each fused kernel's instructions, and each layer's blocks. It needs the
packages nvidia-cuda-nvrtc-cu12 and nvidia-cuda-nvdisasm. Nothing runs, so nothing can be timed:
each layer takes the last form that it is offered, short of cuBLAS. The others are compiled too.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.jobs import GTCRN, GTCRN_FOLDER, Cell, bench_parser, open_bench
from benchmarks.terminal import positive, print_table
from onnxcshap import Explainer
from onnxcshap.runtime.cuda import choices, fused
from onnxcshap.runtime.cuda.compiling import Kernels
from onnxcshap.runtime.cuda.launching import CompiledKernel, Launcher
from onnxcshap.runtime.cuda.layer_source import Arguments
from onnxcshap.runtime.cuda.shaped import Shaped, unrolling
from onnxcshap.runtime.cuda.source import cuda_source
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.memory import Counts
from onnxcshap.runtime.planning.plan import Loop

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from host_cuda import HostCupy, stand_in  # noqa: E402
from nvrtc import compiled  # noqa: E402

SINGLE, FRAMES = np.dtype(np.float32), 64


def instructions(source: str) -> int:
    """Up to the kernel's last exit. Only padding and the rare paths of division lie behind it."""
    found = next(f for f in files("nvidia-cuda-nvdisasm") or () if f.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled(source).cubin)
        command = [str(found.locate()), "-c", file.name]
        text = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z0-9_]+)", text)
    return len(names) - names[::-1].index("EXIT")


def useful(kernel: Kernel, is_shaped: bool) -> int:
    """The loads, stores and operations that the formula has for one element.

    A reduction's terms count as often as they stand in the code.
    """
    terms = [access.terms for access in kernel.accesses if access.combine]
    copies = [unrolling(count) + count % unrolling(count) if is_shaped else 1 for count in terms]
    plain = sum(each.op != "literal" for each in kernel.code.instructions) - len(terms)
    return plain + 2 * sum(copies)


def kernels_of(operations: Any) -> Iterator[Kernel]:
    for operation in operations:
        if isinstance(operation, Loop):
            yield from kernels_of(operation.body)
        elif isinstance(operation, Kernel):
            yield operation


def launchers(stretches: Any) -> Iterator[Launcher]:
    for stretch in stretches:
        if isinstance(stretch, Launcher):
            yield stretch
        else:
            yield from launchers(getattr(stretch, "stretches", ()))


class Call:
    """The programs of one sample, and the sources that it waits for."""

    def __init__(self, model: Path, background: Any, sample: Any, **options: Any) -> None:
        cupy, references = HostCupy(None), 1 if background is None else len(background)
        stand_in(cupy, lambda *place: mock.patch.object(*place).start())
        timed = choices.Choices._timed

        def last_wins(*arguments: Any) -> dict[str, float]:
            return {n: 2 if n == "cuBLAS" else 0.5**i for i, n in enumerate(timed(*arguments))}

        with mock.patch.object(choices.Choices, "_timed", last_wins):
            explainer = Explainer(model, background, device="cuda", eager=False, **options)
            runner: Any = explainer._runner(explainer.question(sample).network)
            forward, backward = runner.forward.program, runner.backward
            runs = {"forward": (forward, Counts()), "backward": (backward, Counts(1, references))}
            self.launchers = {n: list(launchers(p._bound(c)[0])) for n, (p, c) in runs.items()}
            others = launchers(forward._bound(Counts(references))[0])
        self.kernels = {name: list(kernels_of(run[0].operations)) for name, run in runs.items()}
        used = [*self.launchers["forward"], *self.launchers["backward"], *others]
        self.timed, cupy.modules = cupy.modules, []
        kernels = Kernels(cupy, 0)
        for launcher in used:
            kernels.compile(launcher.sources)
        self.used = cupy.modules

    def compiling(self) -> list[str]:
        """The processor's time, so that a busy machine changes it little."""
        cells = []
        for sources in (self.used, set(self.timed) - set(self.used)):
            start = time.process_time()
            for source in sources:
                compiled.__wrapped__(source)
            cells.append(f"{len(sources)} in {time.process_time() - start:.1f} s")
        return cells

    def counted(self) -> Iterator[list[Any]]:
        seen = set()
        for name, kernels in self.kernels.items():
            for kernel in kernels:
                general = cuda_source(kernel.code, SINGLE)
                shaped = Shaped(kernel, SINGLE) if fused.can_be_shaped(kernel) else None
                if (source := shaped.source if shaped else general) in seen:
                    continue
                seen.add(source)
                before = instructions(general), useful(kernel, False)
                lanes = shaped.lanes if shaped else 1
                after = instructions(source), lanes * useful(kernel, bool(shaped))
                yield [name, kernel.size, lanes if shaped else "general", *before, *after]

    def blocks(self) -> Iterator[list[Any]]:
        for name, found in self.launchers.items():
            for launch, _ in (each for launcher in found for each in launcher.launches):
                if type(launch.function) is CompiledKernel and launch.tables:
                    given = Arguments(*launch.arguments.get().tolist())
                    sizes = f"{len(launch.tables[0])} × {given.fan_in}→{given.fan_out}"
                    yield [name, given.examples * given.outputs, sizes, given.taps, launch.units]


def main() -> None:
    parser = bench_parser(__doc__)
    add = parser.add_argument
    add("networks", nargs="+", choices=["cnn", "resnet18", GTCRN])
    add("--references", type=positive, default=100)
    add("--general", action="store_true", help="compile no kernel for its shape")
    add("--tables", nargs="+", default=["time", "instructions", "blocks"])
    arguments = parser.parse_args()
    if arguments.general:
        mock.patch.object(fused, "can_be_shaped", lambda kernel: False).start()
    with open_bench(arguments) as bench:
        for network in arguments.networks:
            if network == GTCRN:
                frames = np.zeros((1, FRAMES, 257, 1, 2), np.float32)
                call = Call(GTCRN_FOLDER / "model.onnx", None, frames, stream=True)
            else:
                job = bench.job(Cell(network, arguments.references))
                call = Call(job.model, job.references, job.samples)
            print(f"\n## {network}\n")
            if "time" in arguments.tables:
                print_table(["modules of a call", "more for timing the forms"], [call.compiling()])
            if "instructions" in arguments.tables:
                rows = list(call.counted())
                rows.append(["all", "", "", *np.sum([row[3:] for row in rows], 0).tolist()])
                header = ["pass", "elements", "lanes", "general: instructions / useful", "as used"]
                print()
                print_table(header, ([*r[:3], ratio(*r[3:5]), ratio(*r[5:])] for r in rows))
            if "blocks" in arguments.tables:
                print()
                print_table(["pass", "rows", "channels", "taps", "blocks"], call.blocks())


def ratio(count: int, needed: int) -> str:
    return f"{count} / {needed} = {count / needed:.1f}"


if __name__ == "__main__":
    main()
