"""DeepCSHAP explanations for complex-valued networks in ONNX files."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxcshap.dataset.run import explain_dataset
    from onnxcshap.dataset.scene import explain_scene, scene_maps
    from onnxcshap.dataset.store import Store
    from onnxcshap.dataset.summary import summarize
    from onnxcshap.display.plots.figure import compare
    from onnxcshap.errors import OnnxCShapError
    from onnxcshap.evaluation.run import evaluate
    from onnxcshap.explainer import Explainer
    from onnxcshap.explanation import Explanation
    from onnxcshap.exporting.exporter import export
    from onnxcshap.inputs.backgrounds import Noise, Paired, PhaseScrambled
    from onnxcshap.inspection.survey import inspect
    from onnxcshap.targets import Difference, Mask, PerSample, Weights
    from onnxcshap.taylor.expansion import interactions
    from onnxcshap.validation.run import validate

__all__ = [
    "Difference",
    "Explainer",
    "Explanation",
    "Mask",
    "Noise",
    "OnnxCShapError",
    "Paired",
    "PerSample",
    "PhaseScrambled",
    "Store",
    "Weights",
    "compare",
    "evaluate",
    "explain_dataset",
    "explain_scene",
    "export",
    "inspect",
    "interactions",
    "scene_maps",
    "summarize",
    "validate",
]

_MODULES = {
    "Explainer": "explainer",
    "Explanation": "explanation",
    "Noise": "inputs.backgrounds",
    "OnnxCShapError": "errors",
    "Paired": "inputs.backgrounds",
    "PhaseScrambled": "inputs.backgrounds",
    "Store": "dataset.store",
    "compare": "display.plots.figure",
    "explain_dataset": "dataset.run",
    "explain_scene": "dataset.scene",
    "scene_maps": "dataset.scene",
    "evaluate": "evaluation.run",
    "export": "exporting.exporter",
    "inspect": "inspection.survey",
    "interactions": "taylor.expansion",
    "summarize": "dataset.summary",
    "validate": "validation.run",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `onnxcshap --help` does not wait for NumPy and ONNX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'targets')}"), name)
