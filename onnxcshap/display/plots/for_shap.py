"""An explanation as a `shap.Explanation`, so that shap's own plots can draw it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.display.plots.view import Names, index_label, real_parts, views_of
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array


def to_shap(e: Explanation, flat: bool, class_names: Sequence[str] | None) -> Any:
    try:
        import shap
    except ImportError as error:
        raise InputError("to_shap needs shap: pip install 'onnxcshap[shap]'") from error

    # shap takes only real numbers: a complex input is shown by its magnitude.
    data = {n: abs(a) if np.iscomplexobj(a) else a for n, a in by_input(e.data).items()}
    values = {name: _side_by_side(array) for name, array in by_input(e.values).items()}
    names = Names(class_names)
    # shap mistakes names by sample for further output axes, so each column gets one name.
    columns = [
        names.of_target(e, 0, i) if (column == column[0]).all() else "each sample's target"
        for i, column in enumerate(e.targets.T)
    ]
    count, (view, *others) = len(e.targets), views_of(e, None, None)
    if view.kind in ("image", "spectrogram") and not (flat or others):

        def pictures(array: Array) -> Array:
            planes = np.moveaxis(np.stack([view.planes(each) for each in array]), 1, -1)
            # shap's image plot fails on two channels, so they get a third of zeros.
            return np.pad(planes, [(0, 0)] * 3 + [(0, int(planes.shape[-1] == 2))])

        maps = np.moveaxis(values[view.name], -1, 0)
        features = {
            "values": np.stack([pictures(each) for each in maps], -1),
            "data": pictures(data[view.name]),
        }
    else:
        labels = [n + index_label(i) for n, a in data.items() for i in np.ndindex(a.shape[1:])]
        features = {
            "values": np.concatenate(
                [a.reshape(count, -1, a.shape[-1]) for a in values.values()], 1
            ),
            "data": np.concatenate([array.reshape(count, -1) for array in data.values()], 1),
            "feature_names": np.array(e.feature_names or labels),
        }
    return shap.Explanation(
        base_values=_side_by_side(e.base_values),
        output_names=[name + part for part in real_parts(e.outputs) for name in columns],
        **features,
    )


def _side_by_side(array: Array) -> Array:
    """The real parts of a complex output's targets, and then the imaginary ones."""
    return np.concatenate(list(real_parts(array).values()), -1)
