"""The transform to a stream: one frame's network in a loop that carries its state.

The frame is analysed and compiled once, however long the stream is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.errors import ModelError
from onnxcshap.frontend.limits import MAX_TURNS, check_size
from onnxcshap.frontend.loops import in_chunks
from onnxcshap.frontend.tensor import Addressed, flat_node
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import Function, Scan, concatenate, sized, split, take
from onnxcshap.structure.example import Example
from onnxcshap.structure.network import Network


def _loop(
    frame: Network, inputs: Mapping[str, Node], length: int, rows: Sequence[Node]
) -> tuple[Scan, list[Node]]:
    params = frame.inputs
    carries = [sized(node, params[name].size) for name, node in frame.carries.items()]
    read = set(ancestors([*carries, *rows]))
    others = [name for name in params if name not in frame.carries and params[name] in read]
    body = Function(tuple(params[name] for name in (*frame.carries, *others)), (*carries, *rows))
    sequences = [  # an input that is the same for all frames is repeated
        take(inputs[name], Index.repeating(inputs[name].size, length * params[name].size))
        for name in others
    ]
    scan = Scan(body, len(carries), length, tuple(row.size for row in rows))
    return scan, [*(inputs[name] for name in frame.carries), *sequences]


def stacked(
    frame: Network, inputs: Mapping[str, Node], length: int, rows: Sequence[Node]
) -> list[Node]:
    """These values of each frame, one frame after another. No backward pass can go through them."""
    scan, args = _loop(frame, inputs, length, rows)
    return scan(*args)[scan.carries :]


def _shell(frame: Network, given: Mapping[str, Example], length: int) -> Network:
    """With the stream's inputs, and the frame's output."""
    if length > MAX_TURNS:
        raise ModelError(f"a stream of {length:,} frames is past the limit of {MAX_TURNS:,}")
    examples, nodes = dict(frame.examples), {}
    for name, node in frame.inputs.items():
        if given[name].frames:
            shape = check_size([length, *examples[name].shape])
            examples[name] = replace(examples[name], shape=shape)
        nodes[name] = variable(name, node.size * (length if given[name].frames else 1))
    explained = {name: nodes[name] for name in frame.explained if name not in frame.carries}
    return replace(
        frame,
        examples=examples,
        explained=explained,
        fixed={name: node for name, node in nodes.items() if name not in explained},
        layouts=[layout for layout in frame.layouts if layout.names[0] in explained],
        carries={},
    )


def with_axis_first(frame: Network, place: int) -> Network:
    """Of the output. `place` counts its axes that are longer than 1."""
    if not place:
        return frame
    long = [length for length in frame.output_shape if length > 1]
    parts = Addressed.of(frame.output, (1 + frame.is_complex, *long), np.float32)
    moved = parts.moveaxis(1 + place, 1)
    return replace(frame, output=flat_node(moved), output_shape=tuple(moved.shape[1:]))


def streamed(frame: Network, given: Mapping[str, Example], length: int) -> Network:
    """The first state is a fixed input, and the output is stacked over the frames."""
    shell, shape = _shell(frame, given, length), check_size([length, *frame.output_shape])
    count = 1 + frame.is_complex
    parts = [sized(part, frame.output.size // count) for part in split(frame.output, count)]
    scan, args = _loop(frame, shell.inputs, length, parts)
    with originating_in("one of the stream's frames"):
        output = concatenate(in_chunks(scan, args, with_histories=True)[scan.carries :])
    return replace(shell, output=output, output_shape=shape)


def last_state(frame: Network, given: Mapping[str, Example], length: int) -> Network:
    """The network whose output is the state after so many frames, its inputs end to end."""
    shell = _shell(frame, given, length)
    scan, args = _loop(frame, shell.inputs, length, ())
    output = concatenate(scan(*args))
    return replace(shell, output=output, output_shape=(output.size,), output_layout=None)
