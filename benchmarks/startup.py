"""Time the command line as whole processes, beside importing PyTorch and Captum.

The model is the trained digit classifier, unless --network names one with random weights.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.jobs import Bench, Cell, configure_torch
from benchmarks.networks import NETWORKS
from benchmarks.terminal import milliseconds, new_parser, positive, print_table
from benchmarks.timing import interleaved_medians

DIGITS = Path(__file__).parents[1] / "models" / "digits"


@dataclass(frozen=True)
class Command:
    """Runs in a folder that holds model.onnx, background.npz and input.npz."""

    line: str
    cold_cache: bool = False


BASELINE = "import torch, captum"
DATA = "--input input.npz --background background.npz"
EXPLAIN = f"onnxcshap explain model.onnx {DATA}"
COMMANDS = {
    BASELINE: Command(f'python -c "{BASELINE}"'),
    "explain, cold kernel cache": Command(EXPLAIN, cold_cache=True),
    "explain, warm kernel cache": Command(EXPLAIN),
    "--help": Command("onnxcshap --help"),
    "explain --plot": Command(f"{EXPLAIN} --plot plot.png"),
    "explain --report": Command(f"{EXPLAIN} --report report.html"),
    "inspect": Command("onnxcshap inspect model.onnx"),
    "validate": Command(f"onnxcshap validate model.onnx {DATA}"),
    "export": Command(f"onnxcshap export model.onnx {DATA} -o explainer.onnx"),
}


def run(command: Command, folder: Path) -> None:
    program, *arguments = shlex.split(command.line)
    cache = tempfile.mkdtemp(dir=folder) if command.cold_cache else str(folder / "kernels")
    subprocess.run(
        [Path(sysconfig.get_path("scripts"), program), *arguments],
        cwd=folder,
        env=os.environ | {"ONNXCSHAP_CACHE": cache},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def write_digits(folder: Path, samples: int) -> None:
    for name in ("model.onnx", "background.npz"):
        shutil.copy(DIGITS / name, folder)
    digits = np.load(DIGITS / "inputs.npz")["x"]
    np.savez(folder / "input.npz", x=digits[np.arange(samples) % len(digits)])


def write_network(folder: Path, network: str, samples: int) -> None:
    configure_torch(threads=1)
    spec = NETWORKS[network]
    job = Bench(folder, "cpu", 1).job(Cell(network, spec.default_references, samples))
    job.model.rename(folder / "model.onnx")
    np.savez(folder / "input.npz", x=job.samples)
    np.savez(folder / "background.npz", x=job.references)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each command")
    parser.add_argument("--network", choices=NETWORKS)
    parser.add_argument("--samples", type=positive, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if arguments.network:
            write_network(folder, arguments.network, arguments.samples)
        else:
            write_digits(folder, arguments.samples)
        calls = {name: partial(run, command, folder) for name, command in COMMANDS.items()}
        medians = interleaved_medians(calls, arguments.repeats)
    rows = [
        [name, milliseconds(median), f"{median / medians[BASELINE]:.2f}"]
        for name, median in medians.items()
    ]
    print_table(["command", "median", "÷ the import"], rows)


if __name__ == "__main__":
    main()
