"""The Python API."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from onnxcshap.bound_model import SHAPES_KEPT, BoundModel, choice
from onnxcshap.complex_data import by_feature
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import ModelSource
from onnxcshap.graph.index import Array
from onnxcshap.graph.printing import format_graph
from onnxcshap.methods.accuracy import diagnose, misses, residual
from onnxcshap.methods.engine import Attribution, Engine
from onnxcshap.methods.registry import METHODS, SPLITS, Settings
from onnxcshap.network import Network
from onnxcshap.progress import Progress
from onnxcshap.runtime.device import open_device
from onnxcshap.samples import Example, Samples, declared_examples, probe
from onnxcshap.structure.layout import Layout
from onnxcshap.targets import Targets, TargetsLike, resolve_targets

_FLOAT64 = np.dtype(np.float64)


class Explainer:
    """Explains one ONNX model against one background. See docs/api.md.

    Args:
        model: a path, or an `onnx.ModelProto`.
        background: the references, as `inputs` are given. None is one reference of zeros.
        method: "deepcshap".
        device: "auto" (CUDA if it works), "cpu", "cuda" or "cuda:N".
        dtype: "float32" or "float64".
        split: "real-first", or "symmetric" for the mean over both orders of the parts.
        layout: how the parts lie in the input, where the graph does not show it.
        output: the tensor to explain, if not the first output.
        fixed: the inputs to hold at each sample's own value.
        memory_limit: bytes for activations, apart from the weights and the results.
        threads: CPU threads; by default, all.
    """

    def __init__(
        self,
        model: ModelSource,
        background: Any = None,
        method: str = "deepcshap",
        device: str = "auto",
        dtype: Any = "float32",
        *,
        split: str = "real-first",
        layout: str | None = None,
        output: str | None = None,
        fixed: str | Sequence[str] = (),
        memory_limit: int = 2**31,
        threads: int | None = None,
    ) -> None:
        self.method = METHODS[choice("method", method, list(METHODS))]
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        self.dtype = np.dtype(choice("dtype", name, ["float32", "float64"]))
        self._split = choice("split", split, SPLITS)
        if memory_limit < 1 or (threads is not None and threads < 1):
            raise InputError("the memory limit and the number of threads must be positive")
        self._memory_limit, self._device = int(memory_limit), open_device(device, threads)
        self._bound = bound = BoundModel(model, background, layout, output, fixed)
        self._lock = threading.RLock()
        self._engines: Callable[..., dict[np.dtype[Any], Engine]]
        self._engines = lru_cache(SHAPES_KEPT)(lambda examples, known: {})
        if bound.background or declared_examples(bound.model, guess=False):
            self._engine(bound.examples(bound.background), bound.known, self.dtype)

    @property
    def device(self) -> str:
        """The device that was taken, such as "cpu" or "cuda:0"."""
        return self._device.name

    @property
    def input_names(self) -> list[str]:
        return list(self._bound.input_names)

    def _settings(self, dtype: np.dtype[Any]) -> Settings:
        return Settings(self.method, self._split, float(np.finfo(dtype).eps))

    def _engine(
        self, examples: Mapping[str, Example], known: tuple[Layout, ...], dtype: np.dtype[Any]
    ) -> Engine:
        with self._lock, self._device.active():
            engines = self._engines(tuple(examples.items()), known)
            if dtype not in engines:
                network = self._bound.network(examples, known)
                references, settings = self._bound.references(network), self._settings(dtype)
                engines[dtype] = Engine(
                    network, references, settings, self._device, dtype, self._memory_limit
                )
            return engines[dtype]

    def probe(self) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        return probe(self._bound.model, self._bound.examples(self._bound.background))

    def multiplier_graph(self) -> str:
        """The backward graph, a line for each node."""
        bound = self._bound
        engine = self._engine(bound.examples(bound.background), bound.known, self.dtype)
        return format_graph(
            dict(zip(engine.network.explained, engine.graph.contributions, strict=True))
        )

    def __call__(
        self,
        inputs: Any,
        targets: TargetsLike = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Explanation:
        """Explains each sample. `progress(done, total)` counts sample-reference pairs."""
        samples, known = self._bound.samples(inputs, "input")
        samples.rows(self.input_names, self.input_names, "input")
        engine = self._engine(samples.examples, known, self.dtype)
        network = engine.network
        rows = samples.rows([*network.explained, *network.fixed], list(network.fixed), "input")
        count = len(rows[0])
        chosen = resolve_targets(targets, count, network.output_shape, engine.is_complex)
        counter = Progress(count * len(engine.background[0]), progress)
        blocks = []
        for span, found in engine.explain(rows, chosen, counter.advance):
            if (missed := np.flatnonzero(misses(found, self.dtype))).size:
                exact = self._engine(samples.examples, known, _FLOAT64)
                found = self._redone(exact, found, missed, span.start, rows, chosen)
            blocks.append(found)
        counter.finish()
        columns = zip(*[vars(block).values() for block in blocks], strict=True)
        return self._explanation(network, samples, Attribution(*map(np.concatenate, columns)))

    def _redone(
        self,
        exact: Engine,
        found: Attribution,
        missed: Array,
        first: int,
        rows: Sequence[Array],
        targets: Targets | None,
    ) -> Attribution:
        """The block, with the samples that missed their sums done again in float64."""
        numbers, arrays = first + missed, {name: a.copy() for name, a in vars(found).items()}
        again = [values[numbers] for values in rows]
        for span, better in exact.explain(
            again, targets and targets.of_samples(numbers), lambda _: None
        ):
            for number in numbers[span][misses(better, self.dtype)]:
                sample = [values[number] for values in rows]
                raise diagnose(
                    exact.network, number, sample, exact.background, self._settings(_FLOAT64)
                )
            for name, values in vars(better).items():
                arrays[name][missed[span]] = values
        return dataclasses.replace(found, **arrays)

    def _explanation(self, network: Network, samples: Samples, found: Attribution) -> Explanation:
        ends = itertools.accumulate(node.size for node in network.explained.values())
        parts = {
            name: found.contributions[..., end - node.size : end].reshape(
                *found.targets.shape, *network.examples[name].shape
            )
            for (name, node), end in zip(network.explained.items(), ends, strict=True)
        }
        data = {name: samples.arrays[name].astype(self.dtype) for name in network.explained}
        return Explanation(
            values=_targets_last(by_feature(parts, network.layouts, operator.add)),
            parts=_targets_last(parts),
            outputs=found.outputs,
            base_values=found.base_values,
            targets=found.targets,
            residual=residual(found),
            data=by_feature(data, network.layouts, lambda real, imaginary: real + 1j * imaginary),
            predictions=found.predictions,
            method=self.method,
            device=self.device,
        )


def _targets_last(arrays: Any) -> Any:
    if isinstance(arrays, dict):
        return {name: _targets_last(array) for name, array in arrays.items()}
    return np.moveaxis(arrays, 1, -1).copy()
