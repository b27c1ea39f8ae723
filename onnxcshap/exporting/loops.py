"""ONNX's Scan, as a function of traced arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from onnxcshap.exporting.tracing import Traced, Tracer


def body_graph(
    xp: Tracer, body: Callable[..., Sequence[Traced]], params: Sequence[Traced]
) -> tuple[gs.Graph, Sequence[Traced]]:
    """The subgraph of `body`, for arguments of the shapes and types of these, and its results."""
    builder = xp.builder
    with builder.subgraph() as graph:
        own = [Traced(xp, builder.variable(p.dtype, p.shape), p.shape, p.dtype) for p in params]
        graph.inputs = [param.tensor for param in own]
        results = body(*own)
        graph.outputs = [builder.variable(result.dtype, result.shape) for result in results]
        for result, output in zip(results, graph.outputs, strict=True):
            builder.add("Identity", [result.tensor], [output])
    return graph, results


def scan(
    xp: Tracer,
    body: Callable[..., Sequence[Traced]],
    carries: Sequence[Traced],
    sequences: Sequence[Traced],
    backwards: bool = False,
) -> list[Traced]:
    """Runs `body(*carries, *rows)` along axis 0. Gives the last carries, then the stacked rows."""
    rows = [Traced(xp, s.tensor, s.shape[1:], s.dtype) for s in sequences]
    graph, results = body_graph(xp, body, [*carries, *rows])
    shapes = [c.shape for c in carries]
    shapes += [(len(sequences[0]), *row.shape) for row in results[len(carries) :]]
    attributes = {"body": graph, "num_scan_inputs": len(sequences)}
    for side, count in (("input", len(sequences)), ("output", len(results) - len(carries))):
        if backwards and count:
            attributes[f"scan_{side}_directions"] = [1] * count
    outputs = [xp.builder.variable() for _ in results]
    xp.builder.add("Scan", [x.tensor for x in (*carries, *sequences)], outputs, **attributes)
    return [
        Traced(xp, output, shape, result.dtype)
        for output, shape, result in zip(outputs, shapes, results, strict=True)
    ]
