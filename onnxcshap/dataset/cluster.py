"""The chunks of a run as a Ray Data job. Only their numbers travel: workers read and write."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from onnxcshap.dataset.folder import Lease, known_digests
from onnxcshap.dataset.inputs import anchored, by_name, is_path
from onnxcshap.dataset.origin import check_same_origin
from onnxcshap.dataset.ray_session import LOCAL, connected, host_and_port
from onnxcshap.dataset.store import StoreWriter
from onnxcshap.dataset.work import Task, Work
from onnxcshap.display.labels import counted
from onnxcshap.errors import ClusterError, DeviceError, InputError, OnnxCShapError

RETRIES = 3
_MOST_BLOCKS = 4096


def check_request(address: str, device: str, inputs: Any) -> None:
    if not all(is_path(each) or isinstance(each, np.ndarray) for each in by_name(inputs).values()):
        raise InputError("with Ray, the inputs must be paths or NumPy arrays")
    if address != LOCAL:
        host_and_port(address)
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"Ray gives each worker its GPU: use auto, cpu or cuda, not {device!r}")
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise InputError("this needs Ray Data: pip install 'onnxcshap[ray]'")


class ChunkWorker:
    """One of Ray's actors, with one explainer. What a retry cannot cure comes back as text."""

    def __init__(self, task: Task, lease: Lease) -> None:
        self._task, self._lease = task, lease
        self._ready: tuple[Work, StoreWriter] | None = None

    def _set_up(self) -> tuple[Work, StoreWriter]:
        store, work = StoreWriter(self._lease), Work(self._task)
        # This machine may have other files under the same names, or another onnxcshap.
        origin = work.origin(known_digests(store.path))
        check_same_origin(store.path, store.attributes["origin"], origin)
        return work, store

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        fault = ""
        try:
            work, store = self._ready = self._ready or self._set_up()
            store.write(work.explain_chunk(store, int(batch["chunk"][0])))
        except (OnnxCShapError, OSError, MemoryError) as error:
            reason = error.strerror if isinstance(error, OSError) else str(error)
            fault = f"the Ray worker on {socket.gethostname()} stopped: {reason or repr(error)}"
        return {"chunk": batch["chunk"], "fault": [fault]}


def placement(
    resources: Mapping[str, float], workers: int | None, device: str, threads: int | None
) -> tuple[int, dict[str, int], dict[str, Any]]:
    """The number of workers, what each asks of Ray, and its explainer's options."""
    gpus, cores = 0 if device == "cpu" else int(resources.get("GPU", 0)), threads or 1
    if device == "cuda" and not gpus:
        raise DeviceError("the Ray cluster has no GPU")
    fitting = gpus or int(resources.get("CPU", 0)) // cores
    if not fitting:
        raise ClusterError(f"the Ray cluster has no room for a worker of {counted(cores, 'core')}")
    # A worker that holds a GPU must not quietly fall back on one core.
    options = {"device": "cuda" if gpus else "cpu", "threads": cores}
    needs = {"num_cpus": 0, "num_gpus": 1} if gpus else {"num_cpus": cores}
    return min(workers or fitting, fitting), needs, options


def _gpu_fault(task: Task) -> str:
    """Runs where Ray has set a GPU aside. Why that cannot explain a sample, or else ""."""
    try:
        Work(replace(task, options={**task.options, "device": "cuda"})).example()
    except DeviceError as error:
        return str(error)
    except (OnnxCShapError, OSError, MemoryError):
        pass  # no fault of the GPU's; the workers meet it too, and report it
    return ""


def _with_working_device(ray: Any, task: Task) -> Task:
    """Ray counts every card that the driver shows, so "auto" tries one before it relies on them."""
    if task.options.get("device", "auto") != "auto" or not ray.cluster_resources().get("GPU"):
        return task
    trial = ray.remote(num_cpus=0, num_gpus=1, max_calls=1, max_retries=0)(_gpu_fault)
    if fault := ray.get(trial.remote(task)):
        warnings.warn(f"Ray's workers take the CPUs, and not its GPUs: {fault}", stacklevel=1)
        return replace(task, options={**task.options, "device": "cpu"})
    return task


def _attempt(
    ray: Any, workers: int | None, task: Task, lease: Lease, chunks: list[int]
) -> Iterator[int]:
    """Yields each chunk once it is written."""
    task = _with_working_device(ray, task)
    device, threads = task.options.get("device", "auto"), task.options.get("threads")
    size, needs, options = placement(ray.cluster_resources(), workers, device, threads)
    items = ray.data.from_items(
        [{"chunk": chunk} for chunk in chunks], override_num_blocks=min(len(chunks), _MOST_BLOCKS)
    )
    items.context.enable_progress_bars = items.context.print_on_execution_start = False
    items.context.execution_no_progress_timeout_s = -1  # a chunk takes as long as it takes
    own = replace(task, options={**task.options, **options})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        job = items.map_batches(
            ChunkWorker,
            fn_constructor_args=(own, lease),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(size, len(chunks))),
            # Ray would hold a dead worker's chunks for its restart: for ever, if its node is gone.
            max_restarts=0,
            **needs,
        )
    for batch in job.iter_batches(batch_size=None, prefetch_batches=0):
        for chunk, fault in zip(batch["chunk"], batch["fault"], strict=True):
            if fault:
                raise ClusterError(str(fault))
            yield int(chunk)


def explain_chunks(
    address: str, workers: int | None, task: Task, lease: Lease, chunks: list[int]
) -> Generator[int, None, None]:
    """Yields each chunk once it is written. When a worker dies, the rest is submitted again."""
    task = replace(task, model=anchored(task.model), inputs=anchored(task.inputs))
    left = set(chunks)
    with connected(address) as ray:
        for retries_left in range(RETRIES, -1, -1):
            try:
                for chunk in _attempt(ray, workers, task, lease, sorted(left)) if left else ():
                    left.remove(chunk)
                    yield chunk
                return
            except ray.exceptions.RayError as error:
                if not retries_left:
                    reason = str(error).strip().splitlines()[-1]
                    raise ClusterError(
                        f"Ray's workers failed {RETRIES + 1} times, the last with: {reason} "
                        "What is done is kept, and the same command resumes"
                    ) from error
