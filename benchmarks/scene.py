"""A scene of 750×1024 through `explain_scene`, beside the same patches in memory."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.process import restart_peak, status_bytes
from benchmarks.terminal import new_parser, positive, print_table
from onnxcshap import Explainer, explain_scene
from onnxcshap.inputs.formats.readers import read_data

POLSAR = Path(__file__).parents[1] / "models" / "polsar"
SIZE, IN_MEMORY = (750, 1024), 8192


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--spacing", type=positive, default=1)
    parser.add_argument("--references", type=positive, default=4)
    arguments = parser.parse_args()
    model, background = POLSAR / "model.onnx", np.load(POLSAR / "background.npy")
    background = background[: arguments.references]
    with tempfile.TemporaryDirectory() as folder:
        tile = read_data(POLSAR / "T3")[0]
        np.save(scene := Path(folder, "scene.npy"), np.tile(tile, (7, 7, 1))[: SIZE[0], : SIZE[1]])
        explainer = Explainer(model, background, device="cpu")
        patches = explainer.intake.samples(f"{scene}:spacing=1,only=0-{IN_MEMORY - 1}").arrays
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            explainer(patches)
            seconds.append(time.perf_counter() - start)
        del explainer, patches
        before, start = restart_peak(), time.perf_counter()
        options = {"spacing": arguments.spacing, "device": "cpu"}
        count = explain_scene(
            model, scene, Path(folder, "s.zarr"), background, **options
        ).classes.size
        rate, peak = count / (time.perf_counter() - start), status_bytes("VmHWM") - before
    alone = IN_MEMORY / np.median(seconds[3:])
    row = [f"{count:,}", f"{rate:,.0f}", f"{alone:,.0f}", f"{rate / alone:.0%}", peak >> 20]
    print_table(["patches", "a second", "in memory", "share", "more MiB"], [row])


if __name__ == "__main__":
    main()
