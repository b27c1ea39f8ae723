"""Peak memory, throughput and Ray's scaling, on digits that are explained into a store.

    python -m benchmarks.dataset                  # the figures of docs/datasets.md
    python -m benchmarks.dataset --samples 10000  # a tenth of the work; fewer than 8,192
                                                  # samples get smaller chunks, and so less memory

Each figure comes from a fresh process. It needs Linux, and 3 GB of disk for 100,000 digits.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import onnxcshap
from benchmarks.process import afresh, status_bytes
from benchmarks.terminal import new_parser, positive, print_table

DIGITS = Path(__file__).resolve().parents[1] / "models" / "digits"
MODEL = DIGITS / "model.onnx"
RADAR_PATCHES, GPUS = 276_571, 8


def references(count: int) -> np.ndarray:
    return np.load(DIGITS / "background.npz")["x"][:count]


def digits_file(folder: Path, count: int) -> Path:
    """The shipped digits, drawn at random and shifted by a few pixels."""
    path, shipped, rng = folder / f"{count}.npy", references(100), np.random.default_rng(0)
    digits = np.lib.format.open_memmap(path, "w+", np.float32, (count, *shipped.shape[1:]))
    for start in range(0, count, 100):
        drawn = rng.choice(shipped, min(100, count - start))
        digits[start : start + 100] = np.roll(drawn, rng.integers(-2, 3, 2), (-3, -2))
    digits.flush()
    return path


def in_memory(inputs: Path, background: int, calls: int = 1) -> float:
    """Seconds, with the samples already loaded and nothing saved."""
    digits, build = np.load(inputs), onnxcshap.Explainer
    start = time.perf_counter()
    explainer = build(MODEL, references(background), device="cpu")
    for some in np.array_split(digits, calls):
        explainer(some)
    return time.perf_counter() - start


def streamed(inputs: Path, background: int, workers: int | None = None) -> tuple[float, float, int]:
    """Seconds in all, samples a second over the last three quarters, and peak bytes."""
    path, marks, explain = inputs.with_suffix(".zarr"), [], onnxcshap.explain_dataset
    start = time.perf_counter()
    store = explain(
        MODEL,
        inputs,
        path,
        references(background),
        device="cpu",
        progress=lambda done, _: marks.append((done, time.perf_counter())),
        **({"ray": "local", "workers": workers} if workers else {}),
    )
    seconds, peak = time.perf_counter() - start, status_bytes("VmHWM")
    assert store.counts()["done"] == len(store)
    shutil.rmtree(path)
    samples, taken = np.subtract(marks[-1], marks[len(marks) // 4])
    return seconds, samples / taken, peak


def stream_rows(folder: Path, count: int, backgrounds: list[int]) -> Iterator[list[object]]:
    few, many = digits_file(folder, count // 10), digits_file(folder, count)
    for background in backgrounds:
        afresh(in_memory, few, background)  # fills the cache of kernels
        *_, small_peak = afresh(streamed, few, background)
        seconds, _, peak = afresh(streamed, many, background)
        # One large call spends time on fresh memory, which would flatter the store.
        plain = min(afresh(in_memory, many, background, calls) for calls in (1, count // 1000))
        peaks = [f"{each / 2**20:.0f} MiB" for each in (small_peak, peak)]
        rates = [f"{count / each:,.0f}/s" for each in (plain, seconds)]
        yield [background, *peaks, f"{peak / small_peak:.2f}", *rates, f"{plain / seconds:.0%}"]


def print_ray(folder: Path, count: int) -> None:
    inputs = digits_file(folder, count)
    runs = {workers: afresh(streamed, inputs, 100, workers) for workers in (1, 2)}
    whole, running = runs[1][0] / runs[2][0], runs[2][1] / runs[1][1]
    print_table(
        ["one-core workers", f"{count:,} digits, 100 references", "once running"],
        [
            *([n, f"{seconds:.1f} s", f"{rate:,.0f}/s"] for n, (seconds, rate, _) in runs.items()),
            ["two over one", f"{whole:.2f}", f"{running:.2f}"],
        ],
    )
    efficiency = min(running / 2, 1)
    print(
        f"\nEstimate, not a measurement: {RADAR_PATCHES:,} patches on {GPUS} GPUs take "
        f"{RADAR_PATCHES / GPUS / efficiency / 60:,.0f} / R minutes, where one GPU explains R "
        f"patches a second, if each worker keeps {efficiency:.0%} of its speed as here."
    )


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--samples", type=positive, default=100_000, help="Ray gets a fifth as many")
    add("--references", type=positive, nargs="+", default=[1, 10], help="at most 100")
    add("--only", choices=("stream", "ray"))
    add("--folder", help="where the data and the stores are written")
    arguments = parser.parse_args()
    count = max(arguments.samples, 1000)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.only != "ray":
            peaks = [f"peak at {each:,}" for each in (count // 10, count)]
            header = ["references", *peaks, "ratio", "in memory", "into a store", "share"]
            print_table(header, stream_rows(Path(folder), count, arguments.references))
            print()
        if arguments.only != "stream":
            print_ray(Path(folder), count // 5)


if __name__ == "__main__":
    main()
