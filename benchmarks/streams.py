"""GTCRN as a stream, with one reference: beside ONNX Runtime's own run, and as the sound grows."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.process import afresh, status_bytes
from benchmarks.terminal import new_parser, print_table
from onnxcshap import Explainer

FRAMES_A_SECOND = 62.5


def runtime_seconds(model: Path, frames: np.ndarray, state: dict[str, str]) -> float:
    session = onnxruntime.InferenceSession(model)
    feeds = {port.name: np.zeros(port.shape, np.float32) for port in session.get_inputs()}
    name, wanted = next(iter(feeds)), [session.get_outputs()[0].name, *state.values()]
    start = time.perf_counter()
    for frame in frames:
        _, *after = session.run(wanted, feeds | {name: frame[None]})
        feeds = dict(zip(state, after, strict=True))
    return time.perf_counter() - start


def row(model: Path, count: int) -> list[object]:
    """No frames stands for one frame that is no stream."""
    x, r = np.random.default_rng(0).standard_normal((2, 1, count or 1, 257, 1, 2), np.float32)
    with tempfile.TemporaryDirectory() as os.environ["ONNXCSHAP_CACHE"]:
        start, ends = time.perf_counter(), []
        explainer = Explainer(model, r if count else None, stream=bool(count), device="cpu")
        data = x if count else explainer.probe()
        for _ in range(5):
            explainer(data, 257 * max(count - 1, 0))
            ends.append(time.perf_counter())
    call, peak = min(np.diff(ends)), status_bytes("VmHWM") >> 20
    first = ends[0] - start
    if not count:
        return ["one frame, without `stream`", f"{first - call:.2f} s", "", "", peak]
    seconds = first - call, call, runtime_seconds(model, x[0], explainer.settings["stream"])
    return [f"{count / FRAMES_A_SECOND:g} s", *(f"{each:.2f} s" for each in seconds), peak]


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", type=Path, help="GTCRN's streaming export")
    model = parser.parse_args().model
    header = ["sound", "compiling", "a call", "ONNX Runtime", "peak MiB"]
    print_table(header, (afresh(row, model, count) for count in (0, 625, 3750)))
