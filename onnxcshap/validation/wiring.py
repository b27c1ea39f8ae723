"""Which ONNX node makes each tensor, and from what."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from onnxcshap.frontend.model import Model
from onnxcshap.frontend.walker import label, needed_nodes, tensors_read


class Wiring:
    """The nodes behind the outputs, and the tensors that depend on an input, in running order."""

    def __init__(self, model: Model) -> None:
        self.nodes = needed_nodes(model.graph, model.graph.outputs)
        self.makers: dict[str, gs.Node] = {}
        self.sources: dict[str, list[str]] = {port.name: [] for port in model.inputs}
        used = {t.name for node in self.nodes for t in tensors_read(node)}
        used |= {port.name for port in model.outputs}
        for node in self.nodes:
            read = [t.name for t in tensors_read(node) if t.name in self.sources]
            for tensor in node.outputs:
                if read and tensor.name in used and node.op not in ("Shape", "Size"):
                    self.makers[tensor.name], self.sources[tensor.name] = node, read

    def labels(self, tensors: Iterable[str]) -> list[str]:
        """The nodes that make these tensors."""
        return list(dict.fromkeys(label(self.makers[t]) for t in tensors if t in self.makers))

    def readers(self, tensors: Iterable[str]) -> list[str]:
        wanted = set(tensors)
        return self.labels(t for t, read in self.sources.items() if not wanted.isdisjoint(read))

    def behind(self, tensors: Iterable[str], goes_on: Callable[[str], bool]) -> list[str]:
        """These tensors and those behind them, in running order, as far as `goes_on` holds."""
        wanted, found = set(tensors), []
        for tensor in reversed(self.sources):
            if tensor in wanted and goes_on(tensor):
                found.append(tensor)
                wanted.update(self.sources[tensor])
        return found[::-1]
