"""Exports public and library models, and explains each from the command line.

    python -m benchmarks.zoo FOLDER [MODEL ...]

It needs torch, torchvision, torchaudio, timm, transformers and skl2onnx, and downloads about 2 GB.
Models that are already in the folder are not exported again. docs/tested-models.md has the results.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.process import afresh
from benchmarks.terminal import new_parser, print_table

SHAPLEY = "--method shapley"
# The options of each run. A refusal is followed by the ways on that it names.
RUNS = {
    "mobilenet_v3": ["", "--groups patch:56"],
    "mobilenet_v3_float16": [""],
    "resnet18_int8": [""],
    "convnext": [""],
    "swin": ["", "--groups patch:56"],
    "lraspp": ["--output-tensor scores"],
    "raft": [""],
    "detr": ["", "--output-tensor logits"],
    "ssdlite": [
        "",
        "--output-tensor /network/Softmax_output_0",
        f"{SHAPLEY} --groups patch:160 --output-tensor scores",
    ],
    "faster_rcnn": [
        "",
        "--output-tensor /network/rpn/Sigmoid_output_0",
        f"{SHAPLEY} --groups patch:80",
    ],
    "whisper": ["--fixed tokens"],
    "distilgpt2": [""],
    "distilgpt2_cache": [""],
    "minilm": [""],
    "t5": [""],
    "mixtral": [""],
    "piper": ["", "--output-tensor /Transpose_2_output_0"],
    "conv_tasnet": [""],
    "conformer": [""],
    "masked_encoder": [""],
    "wav2vec2": [""],
    "mvdr": [""],
    "sklearn_mlp": [""],
    "sklearn_imputer": [""],
    "sklearn_knn": [""],
    "sklearn_svm": ["", SHAPLEY],
    "sklearn_forest": ["", SHAPLEY],
    "sklearn_boosting": ["", SHAPLEY],
    "sklearn_columns": [SHAPLEY],
}
_EXPORT = (
    "import pathlib, sys, torch, benchmarks.zoo_models as zoo; torch.manual_seed(0); "
    "zoo.MODELS[sys.argv[1]](pathlib.Path(sys.argv[2]))"
)


def exported(name: str, folder: Path) -> Path:
    """In a process of its own, whose memory would otherwise count towards each run's peak."""
    if not (folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-c", _EXPORT, name, folder], check=True, stdout=sys.stderr)
    return folder


def off_runtime(folder: Path, options: Sequence[str], target: int, output: Any) -> float:
    """The distance of the first sample's output from ONNX Runtime's, over its largest output."""
    import numpy as np
    import onnx
    import onnxruntime

    model = onnx.load(folder / "model.onnx")
    name = dict(itertools.pairwise(options)).get("--output-tensor")
    if name and all(name != each.name for each in model.graph.output):
        model.graph.output.add(name=name)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    found = session.run(name and [name], dict(np.load(folder / "inputs.npz")))
    last = found[-1]  # of a classifier: a map from labels to probabilities for each sample
    wanted = np.ravel(list(last[0].values()) if isinstance(last, list) else found[0])
    if isinstance(output, dict):  # complex, with the parts on the last axis
        output, wanted = complex(**output), wanted.view(np.complex64)
    return float(abs(output - wanted[target]) / abs(wanted).max())


def explained(folder: Path, options: Sequence[str]) -> tuple[str, str, str]:
    """The outcome, the CPU time and the peak memory."""
    command = [sys.executable, "-m", "onnxcshap", "explain", folder / "model.onnx", *options]
    command += ["--input", folder / "inputs.npz", "--json", "--threads", "1"]
    if (background := folder / "background.npz").exists():
        command += ["--background", background]
    if "--method" not in options:
        command.append("--check")
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err).pid, 0)
        out.seek(0), err.seek(0)
        if status:
            lines = err.read().splitlines()
            outcome = f"exit {os.waitstatus_to_exitcode(status)}: {' '.join(lines[:2])}"
        else:
            first = (found := json.load(out))["samples"][0]
            target, output, distance = map(
                first["targets"][0].get, ("target", "output", "distance")
            )
            gap = afresh(off_runtime, folder, options, target, output)
            outcome = f"off ONNX Runtime {gap:.0e}, residual {found['largest_residual']:.0e}"
            outcome += f", distance {distance:.2f}" if distance is not None else ""
            outcome += ", redone by the guard" * first["refined"]
    return outcome, f"{usage.ru_utime + usage.ru_stime:.0f} s", f"{usage.ru_maxrss / 2**20:.1f} GB"


def rows(folder: Path, names: Sequence[str]) -> Iterator[Sequence[str]]:
    for name in names:
        for options in RUNS[name]:
            yield name, options, *explained(exported(name, folder / name), options.split())


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(RUNS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - RUNS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    header = ["model", "options", "outcome", "CPU", "memory"]
    print_table(header, rows(arguments.folder, arguments.models or list(RUNS)))
