"""Time the command line as whole processes, beside importing PyTorch and Captum."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.terminal import milliseconds, new_parser, positive, print_table
from benchmarks.timing import interleaved_medians

DIGITS = Path(__file__).parents[1] / "models" / "digits"


@dataclass(frozen=True)
class Command:
    """Runs in a folder that holds model.onnx, background.npz and digit.npz."""

    line: str
    cold_cache: bool = False


BASELINE = "import torch, captum"
EXPLAIN = "onnxcshap explain model.onnx --input digit.npz --background background.npz"
COMMANDS = {
    BASELINE: Command(f'python -c "{BASELINE}"'),
    "explain, cold kernel cache": Command(EXPLAIN, cold_cache=True),
    "explain, warm kernel cache": Command(EXPLAIN),
    "--help": Command("onnxcshap --help"),
    "inspect": Command("onnxcshap inspect model.onnx"),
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


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each command")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in ("model.onnx", "background.npz"):
            (folder / name).write_bytes((DIGITS / name).read_bytes())
        np.savez(folder / "digit.npz", x=np.load(DIGITS / "inputs.npz")["x"][:1])
        calls = {name: partial(run, command, folder) for name, command in COMMANDS.items()}
        medians = interleaved_medians(calls, repeats)
    rows = [
        [name, milliseconds(median), f"{median / medians[BASELINE]:.2f}"]
        for name, median in medians.items()
    ]
    print_table(["command", "median", "÷ the import"], rows)


if __name__ == "__main__":
    main()
