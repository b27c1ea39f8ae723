"""What a method is compiled for. It holds no data: samples and references come with each call."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from onnxcshap.frontend.model import Model
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.inputs.features import Features
from onnxcshap.multipliers.passes import merged
from onnxcshap.multipliers.registry import Settings
from onnxcshap.options import Options
from onnxcshap.runtime.machine import Machine
from onnxcshap.structure.network import Network


@dataclass(frozen=True)
class Job:
    model: Model
    network: Network
    machine: Machine
    references: int  # of a sample. Layer forms, the memory budget and sampling plans depend on it.
    options: Options = field(default_factory=Options)
    rules: str = "gradient"  # the set, as the registry names it
    outputs: Index | None = None  # the only ones that are needed, if not all

    @property
    def settings(self) -> Settings:
        epsilon = float(np.finfo(self.machine.dtype).eps)
        return Settings(self.rules, self.options.split, epsilon, self.options.rules)

    @property
    def output(self) -> Node:
        return merged(self.network, self.machine.dtype)

    @cached_property
    def features(self) -> Features:
        return Features(self.network, self.options.groups)
