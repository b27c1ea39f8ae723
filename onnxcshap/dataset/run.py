"""A run over a data set: begin or resume its store, and do the chunks that are left."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from onnxcshap.dataset import cluster
from onnxcshap.dataset.folder import check_destination, is_store, known_digests, leased
from onnxcshap.dataset.origin import check_same_origin
from onnxcshap.dataset.schema import empty_store, new_attributes
from onnxcshap.dataset.store import Outcome, Store, StoreWriter
from onnxcshap.dataset.work import Report, Task, Work
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import ModelSource
from onnxcshap.plumbing.files import StrPath
from onnxcshap.targets import TargetsLike


def explain_dataset(
    model: ModelSource,
    inputs: Any,
    path: StrPath,
    background: Any = None,
    *,
    targets: TargetsLike = None,
    chunk_size: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: Report = None,
    reading_progress: Report = None,
    **options: Any,
) -> Store:
    """Explain every sample into the Zarr store at `path`, or resume doing so.

    A bad sample raises nothing: see the result's `failures()`.

    Args:
        inputs: a path, an array that may be on disk, or a dict of those by input name.
        chunk_size: the samples in a unit of work. A store keeps the size that it began with.
        ray: the address of a Ray cluster, or "local" to start one on loopback.
        workers: how many Ray workers; by default one for each GPU, or else for each core.
        progress: called with the samples done and the total, of those that were left to do.
        reading_progress: the same, while the data is read for its digest.
        options: those of `Explainer`, such as `method` and `device`.
    """
    for name, number in (("chunk size", chunk_size), ("number of workers", workers)):
        if number is not None and not (isinstance(number, Integral) and number > 0):
            raise InputError(f"the {name} must be a whole number of 1 or more, not {number!r}")
    if ray is None and workers is not None:
        raise InputError("workers are Ray's: also give its address, or local (--ray)")
    if ray is not None:
        cluster.check_request(ray, options.get("device", "auto"), inputs)
    path = Path(path).absolute()
    check_destination(path)

    task = Task(model, inputs, background, targets, options)
    # With Ray, this process explains only the example, and leaves every GPU to the workers.
    work = Work(task if ray is None else replace(task, options=options | {"device": "cpu"}))
    example, usual_size = work.example()
    origin = work.origin(known_digests(path), reading_progress)
    with leased(path) as lease:
        count, is_new = work.inputs.count, not is_store(path)
        if is_new:
            size = min(int(chunk_size or usual_size), count)
            lease.lay_out(empty_store(example, count, size, new_attributes(origin)))
        store = StoreWriter(lease)
        check_same_origin(path, store.attributes.get("origin", {}), origin)
        if not is_new:
            lease.restore(empty_store(example, count, store.chunk_size, store.attributes))
            store.reopen_lost_chunks()
        if stamp := work.inputs.stamp():
            lease.remember({stamp: origin["data"]})
        left = store.unfinished_chunks()
        if ray is None or not left:
            finished = _explain_here(work, store, list(left))
        else:
            task = replace(task, inputs=work.given, background=work.background)
            finished = cluster.explain_chunks(ray, workers, task, lease, list(left))
        done, total = 0, sum(left.values())
        with closing(finished):
            for samples in itertools.chain([0], map(left.__getitem__, finished)):
                done += samples
                if progress:
                    progress(done, total)
    return Store(path)


def _explain_here(work: Work, store: StoreWriter, chunks: list[int]) -> Generator[int, None, None]:
    """Yields each chunk once it is written, which happens while the next is explained."""

    def write(outcome: Outcome) -> int:
        store.write(outcome)
        return outcome.chunk

    with ThreadPoolExecutor(1) as writer:
        writing: list[Future[int]] = []
        for chunk in chunks:
            outcome = work.explain_chunk(store, chunk)
            yield from map(Future.result, writing)
            writing = [writer.submit(write, outcome)]
        yield from map(Future.result, writing)
