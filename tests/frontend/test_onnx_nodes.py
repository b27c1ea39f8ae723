"""Every operator's forward pass, on the ONNX project's own node test cases."""

import numpy as np
import pytest
from node_cases import node_cases, run


def assert_matches(case, found):
    assert len(found) == len(case.outputs)
    for actual, expected in zip(found, case.outputs, strict=True):
        assert actual.shape == expected.shape
        with np.errstate(all="ignore"):
            # Narrow floats are computed in a wider type, and compared as the model stores them.
            stored = actual if expected.dtype.kind in "iub" else actual.astype(expected.dtype)
        np.testing.assert_allclose(
            stored.astype(np.float64),
            expected.astype(np.float64),
            case.source.rtol,
            case.source.atol,
        )


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # NaN to a type without it
@pytest.mark.parametrize(
    "case", [case for case in node_cases() if not case.exclusion], ids=lambda case: case.name
)
def test_node_case(case):
    data = case.data_names
    assert_matches(case, run(case, data, compiled=True))
    # Constant operands take other paths: weights become layers, and indices become views.
    if len(data) > 1:
        assert_matches(case, run(case, data[:1], compiled=True))
    if data:
        assert_matches(case, run(case, [], compiled=False))
