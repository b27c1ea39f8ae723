"""Time onnxcshap beside Captum's DeepLiftShap and shap's DeepExplainer, in float32.

From the repository root:

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m benchmarks.compare

Those variables, where set, can hold NumPy's BLAS to slower kernels than the processor has.
"""

import argparse
import ctypes
import logging
import os
import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import PEERS, Array, Explain, Job, forward_floor, with_onnxcshap
from benchmarks.networks import CLASSES, NETWORKS
from models.layers import export_onnx

OURS, FLOOR = "onnxcshap", "forward floor"
# One tool's idle threads keep spinning for a while, and would slow the next.
PAUSE_SECONDS = 0.1
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--network", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--references", type=positive, help="default: 100 for cnn, 16 for resnet18")
    add("--samples", type=positive, default=1)
    add("--targets", type=int, choices=range(1, CLASSES + 1), default=1, help="how many outputs")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--repeats", type=positive, default=9, help="timed calls of each tool")
    add("--no-peers", action="store_true", help="leave out Captum and shap")
    add("--default-allocator", action="store_true", help="let malloc give freed memory back")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of PyTorch that can use it")
    return arguments


def keep_freed_memory() -> None:
    """The peers free their activations after each call, and by default fault them in again.

    In a virtual machine that can take longer than their arithmetic, and would flatter us.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MMAP_MAX, 0)


def make_job(name: str, arguments: argparse.Namespace, folder: Path) -> Job:
    torch.manual_seed(0)
    spec = NETWORKS[name]
    network, model = spec.build().eval(), folder / f"{name}.onnx"
    export_onnx(network, spec.sample_shape, model)
    samples, references = (
        torch.randn(count, *spec.sample_shape).numpy()
        for count in (arguments.samples, arguments.references or spec.default_references)
    )
    # Frozen weights spare the peers from saving activations for weight gradients.
    network.requires_grad_(False).to(arguments.device)
    return Job(
        network, model, samples, references, arguments.targets, arguments.device, arguments.threads
    )


def seconds(call: Callable[[], object]) -> float:
    """Every call ends with its result in host memory, which waits for the GPU."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved_medians(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Taking turns spreads any drift in the machine's speed over all the tools."""
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(1 + repeats)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in calls}


def local_accuracy_error(job: Job, values: Array) -> float:
    """The mean error of the values' sum, relative to the mean output, with PyTorch as the judge."""
    outputs, of_references = (
        job.network(job.tensor(data))[:, : job.targets].double().cpu().numpy()
        for data in (job.samples, job.references)
    )
    sums = values.reshape(len(job.samples), -1, job.targets).sum(1, dtype=np.float64)
    return float(np.abs(sums - outputs + of_references.mean(0)).mean() / np.abs(outputs).mean())


def compare(job: Job, repeats: int, with_peers: bool) -> None:
    start = time.perf_counter()
    tools: dict[str, Explain] = {OURS: with_onnxcshap(job)}
    tools[OURS]()
    cold_start = time.perf_counter() - start
    if with_peers:
        tools |= {name: set_up(job) for name, set_up in PEERS.items()}
    errors = {name: local_accuracy_error(job, explain()) for name, explain in tools.items()}
    medians = interleaved_medians({**tools, FLOOR: forward_floor(job)}, repeats)

    print(f"  {'':14}{'median':>12}  local accuracy error")
    for name, median in medians.items():
        error = f"  {errors[name]:.1e}" if name in errors else ""
        print(f"  {name:14}{median * 1e3:9.1f} ms{error}")
    if with_peers:
        faster = min(PEERS, key=medians.__getitem__)
        print(f"  {medians[faster] / medians[OURS]:.1f}x as fast as the faster peer, {faster}")
    print(f"  {medians[OURS] / medians[FLOOR]:.2f}x the time of ONNX Runtime's forward pass")
    print(f"  cold start (import, compile, references, first call): {cold_start:.2f} s")


def main() -> None:
    arguments = parse_arguments()
    if not arguments.default_allocator:
        keep_freed_memory()
    torch.set_num_threads(arguments.threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # The peers warn on every call, about their hooks and about layers they have no rule for.
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for name in arguments.network:
        with tempfile.TemporaryDirectory() as folder:
            # An empty kernel cache, so that the cold start compiles everything.
            os.environ["ONNXCSHAP_CACHE"] = str(Path(folder, "kernels"))
            job = make_job(name, arguments, Path(folder))
            print(
                f"{name}: samples {len(job.samples)}, references {len(job.references)}, "
                f"targets {job.targets}, {job.device}, threads {job.threads}",
                flush=True,
            )
            compare(job, arguments.repeats, with_peers=not arguments.no_peers)


if __name__ == "__main__":
    main()
