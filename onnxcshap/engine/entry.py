"""Takes users' samples and references to the inputs of a transformed network."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.engine.forward import Forward
from onnxcshap.graph.primitives import concatenate, sized
from onnxcshap.inputs.points import Points
from onnxcshap.multipliers.passes import output_alone
from onnxcshap.runtime.machine import Machine
from onnxcshap.structure.merging import merge_layers
from onnxcshap.structure.network import Entry, Network


class Entrance:
    """The compiled `Entry` of a network."""

    def __init__(self, network: Network, entry: Entry, machine: Machine) -> None:
        self.network, self.source = network, entry.source
        self._sizes = {name: math.prod(network.examples[name].shape) for name in entry.values}
        sizes = list(self._sizes.values())
        joined = sized(concatenate(list(entry.values.values()), sizes), sum(sizes))
        saved = output_alone(merge_layers([joined], machine.dtype)[0])
        self.forward = Forward(list(entry.source.inputs.values()), saved, machine)

    def __call__(self, points: Points) -> Points:
        ends = np.cumsum(list(self._sizes.values()))[:-1]
        made = np.split(self.forward.outputs(points.rows), ends, 1)
        rows = dict(zip([*self.source.inputs, *self._sizes], [*points.rows, *made], strict=True))
        explained, fixed = self.network.explained, self.network.fixed
        return Points([rows[name] for name in explained], [rows[name] for name in fixed])
