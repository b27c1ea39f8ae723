"""How far apart two honest runs of a model may be, by the coarsest numbers that it computes in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxcshap.frontend.model import Model
from onnxcshap.inspection.origins import Origins
from onnxcshap.plumbing.arrays import Array

CONDITIONING = 10  # two float32 runs may differ by so many times the error of one
_WORST_TO_MEDIAN = 4
_SAMPLES_LISTED = 8


@dataclass(frozen=True, order=True)
class Precision:
    """Tolerances, in the measures of docs/validation.md."""

    output: float
    attribution: float
    inner: float
    name: str
    unit: float  # the relative step between its numbers


FLOAT32 = Precision(1e-4, 1e-2, 1e-3, "float32", 2**-23)
FLOAT16 = Precision(2e-2, 2e-1, 3e-2, "float16", 2**-10)
INT8 = Precision(1.5e-1, 5e-1, 3e-1, "int8", 2**-7)


@dataclass(frozen=True)
class Limits:
    """On the median sample and on the worst. Rounding can change a pool's winner in a few."""

    median_limit: float
    worst_limit: float

    @classmethod
    def of(cls, default: float, given: float | None) -> Limits:
        """A user's limit holds for every sample."""
        return cls(default, _WORST_TO_MEDIAN * default) if given is None else cls(given, given)

    def admit(self, gaps: list[float]) -> bool:
        return bool(np.median(gaps) <= self.median_limit and max(gaps) <= self.worst_limit)

    def at_fault(self, gaps: list[float]) -> list[int]:
        """The samples whose gaps would have to be smaller for all to be admitted."""
        is_typical = np.median(gaps) > self.median_limit
        return [i for i, gap in enumerate(gaps) if is_typical or gap > self.worst_limit]

    def describe(self, gaps: list[float]) -> str:
        listed = " ".join(f"{gap:.2g}" for gap in gaps[:_SAMPLES_LISTED])
        return (
            f"median {np.median(gaps):.2g} (limit {self.median_limit:g}), "
            f"worst {max(gaps):.2g} (limit {self.worst_limit:g}); "
            f"by sample {listed}{' …' * (len(gaps) > _SAMPLES_LISTED)}"
        )


def _of_type(dtype: object) -> Precision:
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype) if dtype else np.float32
    name = str(getattr(dtype, "name", ""))
    if name.startswith(("bfloat", "float8", "float4")):
        return INT8  # they have 8 significant bits or fewer
    return FLOAT16 if name == "float16" else FLOAT32


def _of_node(node: gs.Node) -> Precision:
    if node.op.startswith("Q") and node.op != "QuickGelu":
        return INT8
    if any(word in node.op.lower() for word in ("quant", "integer", "nbits")):
        return INT8
    types = [tensor.dtype for tensor in node.inputs]
    return max(map(_of_type, [*types, node.attrs.get("to")]))


def precision_of(model: Model) -> Precision:
    return max(map(_of_node, Origins(model.graph).nodes.values()), default=FLOAT32)


def distance(found: Array, wanted: Array, floor: float = 0) -> float:
    """The L2 norm of the difference over that of `wanted`, or over `floor` if that is more.

    Where both hold the same NaN or infinity they agree.
    """
    found, wanted = (np.ravel(a).astype(np.result_type(a, np.float64)) for a in (found, wanted))
    if found.size != wanted.size:
        return np.inf
    with np.errstate(all="ignore"):
        same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        gap = np.linalg.norm(np.where(same, 0, found - wanted))
        scale = max(float(np.linalg.norm(wanted[np.isfinite(wanted)])), floor)
        return float(np.nan_to_num(gap / scale, nan=np.inf, posinf=np.inf)) if gap else 0.0


def typical_norm(samples: list[Array]) -> float:
    norms = [np.linalg.norm(a[np.isfinite(a)].astype(np.complex128)) for a in samples]
    return float(np.median(norms)) if norms else 0.0


def distances(found: list[Array], wanted: list[Array]) -> list[float]:
    """For each sample. One whose values are all small is judged by the typical sample's norm."""
    typical = typical_norm(wanted)
    return [distance(a, b, typical) for a, b in zip(found, wanted, strict=True)]
