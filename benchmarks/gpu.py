"""Checks and times the CUDA back end in one run. See docs/gpu.md.

Each stage is a process, since a fault on a GPU spoils the process that it happens in. The stages
that time run first and alone, and the checks then run side by side.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.terminal import new_parser, positive, print_table
from onnxcshap.errors import DeviceError
from onnxcshap.runtime.cuda.device import open_cuda

# One result. It has failed if its "passed" is false, and is not printed if "detail" is true.
Row = dict[str, Any]

# The share of the time that each may take, beside the checks' 0.5.
TIMINGS = {"race": 0.4, "launches": 0.15, "signals": 0.15, "large": 0.2, "forms": 0.05}
MODULES = {"gpu_timing": ("race", "launches"), "gpu_uses": ("signals", "large", "forms")}
CHECKS = ("kernels", "methods", "models", "sanitizer", "suite")


def parse_arguments() -> argparse.Namespace:
    parser, stages = new_parser(__doc__), [*TIMINGS, *CHECKS]
    add = parser.add_argument
    add("--output", type=Path, required=True, help="the folder for results.json and the logs")
    add("--stages", nargs="+", choices=stages, default=stages)
    add("--models", type=Path, default=Path("models"), help="searched for model.onnx files")
    add("--shared", type=Path, default=Path("../shared"), help="with public/gtcrn, large/varnet320")
    add("--networks", nargs="+", choices=["cnn", "resnet18"], default=["cnn", "resnet18"])
    add("--samples", nargs="+", type=positive, default=[1, 256], help="of a call, in the race")
    add("--references", type=positive, default=100)
    add("--seconds", type=positive, default=570, help="for the whole run")
    add("--workers", type=positive, default=max(1, (os.cpu_count() or 1) // 4), help="of a check")
    # For a stage's own process.
    add("--stage", help=argparse.SUPPRESS)
    add("--exports", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_stage(arguments: argparse.Namespace) -> None:
    """Writes each row at once, so that a crash or the time limit loses only the rest."""
    module = next((name for name in MODULES if arguments.stage in MODULES[name]), "gpu_checks")
    stage = getattr(importlib.import_module(f"benchmarks.{module}"), arguments.stage)
    with (arguments.output / f"{arguments.stage}.jsonl").open("a", buffering=1) as file:
        for row in stage(arguments):
            print(json.dumps(row), file=file)


@dataclass
class Stage:
    name: str
    output: Path

    def start(self, exports: str) -> "Stage":
        self.rows, self.log = (self.output / f"{self.name}.{kind}" for kind in ("jsonl", "log"))
        self.rows.write_text("")
        command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--stage", self.name, "--exports", exports],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def results(self, deadline: float) -> list[Row]:
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
            last_line = ["", *self.log.read_text(errors="replace").splitlines()][-1]
            problem = status and f"exit status {status}: {last_line}"
        except subprocess.TimeoutExpired:
            problem = "out of time"
        self.stop()
        rows = [json.loads(line) for line in self.rows.read_text().splitlines()]
        self.rows.unlink()
        return [*rows, {"stage": self.name, "error": problem, "passed": False}] if problem else rows


def failures(rows: list[Row]) -> int:
    return sum(row.get("passed") is False for row in rows)


def print_stage(name: str, rows: list[Row]) -> None:
    print(f"\n## {name}: {len(rows)} results, {failures(rows)} failed")
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        cells = {key: value for key, value in row.items() if key != "detail"}
        if not row.get("detail") or failures([row]):
            texts = [f"{v:.4g}" if isinstance(v, float) else str(v)[:120] for v in cells.values()]
            tables.setdefault(tuple(cells), []).append(texts)
    for header, table in tables.items():
        print()
        print_table(header, table)


def describe_card() -> Row:
    try:
        cupy = open_cuda(0).xp
    except DeviceError as error:
        sys.exit(f"error: {error}")
    runtime = cupy.cuda.runtime
    name = runtime.getDeviceProperties(0)["name"].decode()
    return {"name": name, "driver": runtime.driverGetVersion(), "cupy": cupy.__version__}


def main() -> None:
    arguments, start = parse_arguments(), time.monotonic()
    if arguments.stage:
        run_stage(arguments)
        return
    card, results = describe_card(), dict[str, list[Row]]()
    arguments.output.mkdir(parents=True, exist_ok=True)
    timings = [name for name in TIMINGS if name in arguments.stages]
    checks = [name for name in CHECKS if name in arguments.stages]
    groups = [*[([name], TIMINGS[name]) for name in timings], *[(checks, 0.5)] * bool(checks)]
    with tempfile.TemporaryDirectory() as exports, contextlib.ExitStack() as running:
        os.environ["ONNXCSHAP_CACHE"] = exports  # so that this run times every form itself
        for i, (names, share) in enumerate(groups):
            left = start + arguments.seconds - time.monotonic()
            deadline = time.monotonic() + left * share / sum(each for _, each in groups[i:])
            stages = [Stage(name, arguments.output).start(exports) for name in names]
            for stage in stages:
                running.callback(stage.stop)
            for stage in stages:
                results[stage.name] = stage.results(deadline)
                everything = {"card": card, "command": sys.argv[1:], "stages": results}
                (arguments.output / "results.json").write_text(json.dumps(everything, indent=1))
                print_stage(stage.name, results[stage.name])
            running.pop_all()
    failed = [name for name, rows in results.items() if failures(rows)]
    print(f"\n{card['name']}, {time.monotonic() - start:.0f} s. Failed: {', '.join(failed) or '–'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
