"""The explainer against the stored results of the reference cases."""

import numpy as np
import pytest
from measures import relative_error

from onnxcshap import Explainer


@pytest.mark.parametrize("layout", ["split", "trailing", "channels"])
@pytest.mark.parametrize("network", ["crelu", "modrelu", "zrelu", "cardioid", "pool2", "pool3"])
def test_case(shared, network, layout):
    folder = shared / "cases" / f"{network}-{layout}"
    inputs, background, expected = (
        dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "background", "expected")
    )
    explainer = Explainer(folder / "model.onnx", background, dtype="float32")
    assert relative_error(explainer(inputs, targets=[0, 2]).parts, expected) <= 1e-4
