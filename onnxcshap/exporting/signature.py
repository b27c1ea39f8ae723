"""The names, shapes and types of an exported file's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxcshap.exporting.outputs import Output
from onnxcshap.frontend.model import Model, Port
from onnxcshap.structure.network import Network

# What every runtime can take and give. Anything else travels as float32.
_COMMON_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Slot:
    """An input or an output. `shape` is that of one sample: axis 0 comes before it."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Slot]
    target: Slot
    outputs: Sequence[Slot]
    contributions: Sequence[Slot]


def _type(port: Port | None) -> str:
    return port.dtype.name if port and port.dtype.name in _COMMON_TYPES else "float32"


def signature_of(model: Model, network: Network, outputs: Mapping[str, Output]) -> Signature:
    """A name that is taken gets underscores at its end. The model's own names come first."""
    taken = {port.name for port in model.inputs}

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    ports = {port.name: port for port in model.outputs}
    returned = [Slot(free(n), _type(ports.get(n)), output.shape) for n, output in outputs.items()]
    return Signature(
        [Slot(p.name, _type(p), network.examples[p.name].shape) for p in model.inputs],
        Slot(free("target"), "int64", ()),
        returned,
        [
            Slot(free(name + suffix), "float32", network.examples[name].shape)
            for suffix in ("_shap", "_shap_imag")[: 2 if network.output_layout else 1]
            for name in network.explained
        ],
    )
