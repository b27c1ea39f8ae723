"""The stages of `benchmarks.gpu` that time whole uses, and the one that counts the forms' wins."""

import json
import subprocess
import sys
import timeit
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import varnet
from benchmarks.gpu import Row
from benchmarks.gpu_checks import DIGITS, TOLERANCE, distance
from onnxcshap import Explainer
from onnxcshap.runtime.cuda.choices import choices_folder
from onnxcshap.runtime.cuda.device import open_cuda

FRAMES, COILS, CASCADES = 64, 8, 4


def beside_cpu(
    name: str, model: Path, background: Any, inputs: Any, target: Any, **options: Any
) -> Row:
    """With the inputs and the values on the GPU. A first call compiles, and times the forms."""
    cupy, found, times, redone = open_cuda(0).xp, {}, {}, {}
    on_gpu = {key: cupy.asarray(array) for key, array in inputs.items()}
    for device, given, calls in (("cuda", on_gpu, 5), ("cpu", inputs, 2)):
        explainer = Explainer(model, background, device=device, eager=False, **options)
        found[device], times[device] = [], []
        for _ in range(calls):
            start = timeit.default_timer()
            e = explainer(given, target)
            cupy.cuda.get_current_stream().record().synchronize()
            times[device].append(timeit.default_timer() - start)
            found[device].append(e.to_numpy())
        redone[device] = explainer.redone_in_float64 // calls
    first, *again = found["cuda"]
    difference = distance(first, found["cpu"][0])
    repeats = all(distance(other, first) == 0 for other in again)
    return {
        "use": name,
        "first call, s": times["cuda"][0],
        "later, ms": 1e3 * min(times["cuda"][2:]),
        "CPU, ms": 1e3 * times["cpu"][-1],
        "difference": difference,
        "repeats": repeats,
        "redone in float64": f"{redone['cuda']}, CPU {redone['cpu']}",
        "passed": difference <= TOLERANCE and repeats and redone["cuda"] <= redone["cpu"],
    }


def arrays(folder: Path, name: str, count: int | None = None) -> dict[str, Any]:
    return {key: array[:count] for key, array in np.load(folder / f"{name}.npz").items()}


def signals(arguments: Namespace) -> Iterator[Row]:
    # On a flat ground, the transform's rounding would decide the pools' ties, on any device.
    noise = np.random.default_rng(0).normal(0, 0.01, (5, 1, 28, 28, 2)).astype(np.float32)
    background = arrays(DIGITS, "background", 4)["x"] + noise[1:]
    digits = (
        DIGITS / "model.onnx",
        background,
        {"x": arrays(DIGITS, "inputs", 1)["x"] + noise[0]},
        0,
    )
    yield beside_cpu("digits in k-space", *digits, domain="kspace")
    yield beside_cpu("digits, refine=256", *digits, refine=256)
    if not (folder := arguments.shared / "public" / "gtcrn").is_dir():
        yield {"skipped": f"the stream needs {folder}"}
        return
    frames = arrays(folder, "inputs")["mix"]
    frames = np.resize(frames, (1, FRAMES, *frames.shape[-3:]))
    stream = folder / "model.onnx", {"mix": 0.1 * frames[:, ::-1]}, {"mix": frames}, "energy"
    yield beside_cpu(f"GTCRN, {FRAMES} frames", *stream, stream=True)


def large(arguments: Namespace) -> Iterator[Row]:
    """Without the shared VarNet, it takes `benchmarks.varnet`'s of the same size."""
    folder, data = arguments.shared / "large" / "varnet320", arguments.exports / "varnet"
    data.mkdir()
    if folder.is_dir():
        subprocess.run([sys.executable, folder / "make_data.py", data], check=True)
    else:
        varnet.write_job(COILS, CASCADES, folder := data)
    inputs, background = arrays(data, "inputs"), arrays(data, "background")
    name = "benchmarks.varnet" if folder == data else "varnet320"
    job = folder / "model.onnx", background, inputs, np.load(data / "region.npy")
    yield beside_cpu(name, *job, fixed=[key for key in inputs if key not in background])


def forms(arguments: Namespace) -> Iterator[Row]:
    """Of all the stages before. A form's gain is the time of the next best way over its own."""
    folder, offered, gains = choices_folder(), Counter[str](), defaultdict(list)
    for path in sorted(folder.glob("*.json")) if folder else ():
        record = json.loads(path.read_text())
        times, chosen = record["seconds"], record["chosen"]
        offered.update(map(kind_of, times))
        others = [seconds for name, seconds in times.items() if name != chosen]
        gains[kind_of(chosen)].append(min(others) / times[chosen])
        yield record | {"detail": True}
    for kind, count in sorted(offered.items()):
        best = max(gains[kind], default=None)
        yield {"form": kind, "timed": count, "wins": len(gains[kind]), "greatest gain": best}


def kind_of(form: str) -> str:
    return "slices" if form.startswith("slices") else form
