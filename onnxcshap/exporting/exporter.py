"""`onnxcshap.export`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.engine.batch import unreported
from onnxcshap.engine.diagnosis import not_finite_error, unstable_node
from onnxcshap.engine.forward import Forward
from onnxcshap.engine.job import Job
from onnxcshap.errors import InputError, UnstableError, choice
from onnxcshap.exporting.assembly import assemble
from onnxcshap.exporting.passes import join_passes
from onnxcshap.exporting.printer import FLOAT
from onnxcshap.exporting.report import Export, background_notice
from onnxcshap.exporting.saving import data_path, save
from onnxcshap.exporting.signature import signature_of
from onnxcshap.frontend.model import Model, ModelSource, load_model
from onnxcshap.frontend.number_types import computes_in_float64
from onnxcshap.frontend.switches import is_rate
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import ancestors
from onnxcshap.graph.primitives import inline_steps
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.shapes import declared_example
from onnxcshap.methods.table import METHODS
from onnxcshap.multipliers.passes import merged, output_alone, stabilised
from onnxcshap.multipliers.registry import GivenRules, Settings, own_rules
from onnxcshap.options import SPLITS, Options
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, check_not_source, check_writable
from onnxcshap.runtime.machine import Machine, open_device
from onnxcshap.structure.network import Network

_FEW_VALUES = 2**25  # of all nodes at all references: NumPy is done before kernels are compiled
_SEARCH_MEMORY = 2**29
_FLOAT32_ERROR = 1e-3
_PROBES = 4  # of the inputs, if they are given


def check_destination(path: StrPath, **sources: StrPath | None) -> None:
    """Raises what writing would, and refuses to overwrite the files of these roles."""
    check_writable(path)  # first, because a path with no name has no second file
    for each in (Path(path), data_path(Path(path))):
        check_writable(each)
        check_not_source(each, **sources)


def _check_sizes_known(model: Model, given: Collection[str]) -> None:
    for port in model.inputs:
        if port.name not in given and port.is_switch and not is_rate(port.name):
            raise InputError(
                f"the input {port.name!r} chooses the model's branch or sizes, which an export "
                "must fix; give a background or an input that has its value"
            )
        if port.name not in given and not declared_example(model, port, guess=False):
            raise InputError(
                f"the input {port.name!r} has a dynamic size, which an export must fix; "
                "give a background or an input that shows it"
            )


def _network(intake: Intake, inputs: Any) -> Network:
    examples, hints = dict(intake.sizes), intake.hints
    if inputs is not None:
        samples = intake.samples(inputs)
        examples, hints = examples | samples.examples, samples.hints
    _check_sizes_known(intake.model, examples)
    return intake.analysed(intake.examples({}) | examples, intake.layout, hints)


def _machine() -> Machine:
    return Machine(open_device("cpu", None), FLOAT, _SEARCH_MEMORY)


def _suspects(network: Network, references: Sequence[Array]) -> Iterable[int]:
    """The references to search. On a large job, a compiled pass first clears the finite ones."""
    nodes, count = ancestors([network.output]), len(references[0])
    if network.has_tokens or count * sum(node.size for node in nodes) <= _FEW_VALUES:
        return range(count)
    saved = output_alone(merged(network, FLOAT))
    outputs = Forward(list(network.explained.values()), saved, _machine()).outputs(references)
    return map(int, np.flatnonzero(~np.isfinite(outputs).all(1)))


def _check_references(network: Network, references: Sequence[Array]) -> None:
    """One reference at which the model is not finite would spoil every explanation."""
    (output,) = inline_steps([network.output])
    for number in _suspects(network, references):
        values = [rows[number].astype(np.float64)[None] for rows in references]
        point = dict(zip(network.explained.values(), values, strict=True))
        if error := not_finite_error(output, point, "reference", number):
            raise error


def _check_values(job: Job, background: Background, samples: Points) -> None:
    """The file has no guard, so it must not need one."""
    runner = METHODS["deepcshap"].compile(job)
    for span, found in runner.explain(samples, background, None, unreported):
        assert found.refined is not None
        for number in span.start + np.flatnonzero(found.refined):
            one = samples[number : number + 1]
            node = unstable_node(runner, one, Points(background.rows(job.network), one.fixed))
            raise UnstableError(
                f"against this background, the file's values would be far larger than the model's "
                f"response, from {node} on; give a background of realistic samples"
            )


def _check_float32(network: Network, tried: Sequence[Points]) -> None:
    """The file computes in float32, which a float64 model may not survive."""
    for points in tried:
        given = dict(zip(network.inputs.values(), points.rows, strict=True))
        narrow, wide = (
            evaluate([network.output], {n: a.astype(dtype) for n, a in given.items()}, dtype)[0]
            for dtype in (FLOAT, np.float64)
        )
        if (
            np.isfinite(wide).all()
            and not abs(narrow - wide).max() <= _FLOAT32_ERROR * abs(wide).max()
        ):
            raise InputError("the model needs its float64, and an exported explainer is float32")


def export(
    model: ModelSource,
    background: Any,
    path: StrPath,
    *,
    inputs: Any = None,
    split: str = "real-first",
    layout: str | None = None,
    output_layout: str | None = None,
    output: str | None = None,
    fixed: str | Sequence[str] = (),
    memory_limit: int = 2**31,
    rules: GivenRules | None = None,
) -> Export:
    """Writes a DeepCSHAP explainer as one standard ONNX model. See docs/export.md.

    The file contains the background samples.

    Args:
        model: a path, or an `onnx.ModelProto`.
        background: the references, as for `Explainer`. None is one reference of zeros.
        path: the file to write. Past 2 GB, its constants go to the same name with ".data" added.
        inputs: samples, to give the dynamic sizes that the background does not, and to test the
            background on. Without them it is tested on a seeded probe.
        split, layout, output_layout, output, fixed, rules: as for `Explainer`.
        memory_limit: bytes for activations when the file runs.
    """
    epsilon = float(np.finfo(FLOAT).eps)
    settings = Settings("deepcshap", choice("split", split, SPLITS), epsilon, own_rules(rules))
    if memory_limit < 1:
        raise InputError("the memory limit must be positive")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path to write must be a path, not {type(path).__name__}")
    check_destination(path, model=model if isinstance(model, str | os.PathLike) else None)

    intake = Intake(model, layout, output, fixed, output_layout)
    starts = intake.background(background)
    network = _network(intake, inputs)
    count, references = starts.count(network), starts.rows(network)
    whole = intake.model if output is None else load_model(model)
    passes = join_passes(whole, intake.model.outputs[0].name, stabilised(network), settings)
    if not network.fixed:  # or else the references' passes depend on the sample
        _check_references(network, references)
    given = {} if inputs is None else intake.samples(inputs).arrays
    probes = intake.samples(intake.probe(network.examples) | given).points(network)[:_PROBES]
    if computes_in_float64(intake.model):
        _check_float32(network, [probes, Points(references, probes[:1].fixed)[:_PROBES]])
    job = Job(intake.model, network, _machine(), count, Options(split, rules=settings.own))
    _check_values(job, starts, probes)
    signature = signature_of(whole, network, passes.outputs)
    graph, arrays = assemble(network, passes, signature, references, memory_limit)
    samples = count if intake.sizes else 0
    files = save(graph, arrays, f"A DeepCSHAP explainer. {background_notice(samples)}", Path(path))
    return Export(
        files,
        sum(file.stat().st_size for file in files),
        samples,
        [*signature.inputs, signature.target],
        [*signature.outputs, *signature.contributions],
        [port.name for port in whole.outputs if port.name not in passes.outputs],
    )
