"""Time an exported explainer in plain ONNX Runtime, beside Captum's DeepLiftShap and Explainer.

From the repository root:

    python -m benchmarks.exported
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import onnxcshap
from benchmarks.contenders import Array, Explain, Job, with_captum, with_onnxcshap
from benchmarks.jobs import Cell, bench_parser, open_bench
from benchmarks.networks import NETWORKS
from benchmarks.process import keep_freed_memory
from benchmarks.terminal import positive
from benchmarks.timing import interleaved_medians

EXPORTED, CAPTUM, EXPLAINER = "exported", "Captum", "Explainer"


def parse_arguments() -> argparse.Namespace:
    parser = bench_parser(__doc__)
    add = parser.add_argument
    add("--network", nargs="+", choices=NETWORKS, default=["cnn"])
    add("--references", type=positive, help="default: 16 or 100, by the network")
    add("--samples", type=positive, default=1)
    add("--repeats", type=positive, default=15, help="timed calls of each tool")
    return parser.parse_args()


def with_exported(job: Job, path: Path) -> Explain:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {"x": job.samples, "target": np.full(len(job.samples), job.first_target, np.int64)}

    def explain() -> Array:
        return np.asarray(session.run(["x_shap"], feed)[0])

    return explain


def compare(job: Job, path: Path, repeats: int) -> None:
    start = time.perf_counter()
    written = onnxcshap.export(job.model, job.references, path)
    exported = time.perf_counter()
    tools = {EXPORTED: with_exported(job, path)}
    loaded = time.perf_counter()
    tools |= {CAPTUM: with_captum(job), EXPLAINER: with_onnxcshap(job)}
    # These networks keep the parts on a last axis, and a feature's value is their sum.
    found, expected = tools[EXPORTED]().sum(-1), tools[EXPLAINER]()[..., 0]
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)

    medians = interleaved_medians(tools, repeats)
    for name, median in medians.items():
        print(f"  {name:12}{median * 1e3:9.1f} ms")
    print(f"  {medians[CAPTUM] / medians[EXPORTED]:.2f}x as fast as Captum")
    print(f"  differs from Explainer by {error:.1e}")
    print(
        f"  {written.bytes / 1e6:.1f} MB, exported in {exported - start:.1f} s "
        f"and loaded in {loaded - exported:.1f} s"
    )


def main() -> None:
    arguments = parse_arguments()
    keep_freed_memory()
    with open_bench(arguments) as bench, tempfile.TemporaryDirectory() as folder:
        for name in arguments.network:
            references = arguments.references or NETWORKS[name].default_references
            job = bench.job(Cell(name, references, arguments.samples))
            print(
                f"{name}: samples {arguments.samples}, references {references}, "
                f"threads {job.threads}",
                flush=True,
            )
            compare(job, Path(folder, f"{name}.onnx"), arguments.repeats)


if __name__ == "__main__":
    main()
