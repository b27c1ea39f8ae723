"""What `inspect` finds, as data, as JSON and as text."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxcshap.display.labels import counted, printable
from onnxcshap.frontend.walker import Refusal


@dataclass(frozen=True)
class TensorInfo:
    """An input or the output, for one example. A batch of fixed size keeps that size."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str | None  # as `layout=` takes it; None if an unsupported node hides it
    fixed: bool = False
    guessed: bool = False  # whether a dynamic size was made up, for want of data

    def describe(self, is_input: bool) -> str:
        kind, _, rest = (self.layout or "").partition(":")
        words = {
            "": "layout unknown",
            "real": "real",
            "axis": f"complex, parts along axis {rest}",
            "halves": f"complex, parts in the halves of axis {rest}",
            "interleaved": f"complex, parts interleaved along axis {rest}",
            "inputs": "real part" if rest.startswith(f"{self.name},") else "imaginary part",
        }[kind]
        text = f"{words} ({self.layout})" if rest and is_input else words
        return ("fixed" if self.fixed else text) + "; dynamic sizes guessed" * self.guessed


@dataclass(frozen=True)
class LayerInfo:
    """A layer as its author wrote it, however many nodes spell it."""

    name: str
    detail: str
    copies: int  # side by side, on the same sources
    sources: tuple[int | str, ...]  # the layers, counted from 1, and the inputs that it reads
    rules: tuple[str, ...]
    node: str

    def describe(self) -> str:
        return (
            self.name
            + f", {self.detail}" * bool(self.detail)
            + f" (×{self.copies})" * (self.copies > 1)
        )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:] or column)]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _tensors(title: str, tensors: Sequence[TensorInfo]) -> Iterator[str]:
    yield title
    yield from _table(
        [(t.name, f"{t.dtype} {list(t.shape)}", t.describe(title == "Inputs")) for t in tensors]
    )


@dataclass(frozen=True)
class Inspection:
    """With unsupported nodes, there are no outputs and no layers."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...] = ()  # two, if each holds one part
    layers: tuple[LayerInfo, ...] = ()
    unsupported: tuple[Refusal, ...] = ()
    state: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as `stream=True` pairs it
    state_doubt: str = ""  # why it would refuse to
    advice: tuple[str, ...] = ()  # what can be explained in spite of the unsupported nodes

    def __str__(self) -> str:
        return "\n".join(self.as_lines())

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def as_lines(self) -> Iterator[str]:
        yield from _tensors("Inputs", self.inputs)
        if self.state or self.state_doubt:
            yield "State, which --stream carries from frame to frame"
            yield from _table([(name, f"← {output}") for name, output in self.state.items()])
            yield from [f"  unpaired: {printable(self.state_doubt)}"] * bool(self.state_doubt)
        if self.unsupported:
            yield f"Unsupported: {counted(len(self.unsupported), 'node')}"
            yield from _table([(refusal.node, refusal.reason) for refusal in self.unsupported])
            yield from map(printable, self.advice)
            return
        yield from _tensors("Output", self.outputs)
        yield (
            "Layers"
            if self.layers
            else "No layers: the output only rearranges or scales the input."
        )
        rows = [("#", "layer", "reads", "rule", "begins at")]
        explained = tuple(tensor.name for tensor in self.inputs if not tensor.fixed)
        for number, layer in enumerate(self.layers, 1):
            in_line = layer.sources == ((number - 1,) if number > 1 else explained)
            reads = "" if in_line else ", ".join(map(str, layer.sources))
            rows.append((str(number), layer.describe(), reads, ", ".join(layer.rules), layer.node))
        if self.layers:
            yield from _table(rows)
