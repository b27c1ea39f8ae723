"""shap's own plots draw `Explanation.to_shap()`."""

import numpy as np
import pytest
import shap
from explanations import made_up
from matplotlib import pyplot

from onnxcshap import Explainer


@pytest.fixture(autouse=True)
def no_display():
    pyplot.close("all")  # shap draws into whatever figure an earlier test left open
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("reference", [0.0, 1.0], ids=["x differs from r", "x equals r"])
def test_a_waterfall_leads_from_the_base_value_to_the_output(linear_model, reference):
    e = Explainer(linear_model[0], np.full((1, 5), reference))(np.ones((2, 5)), [1, 3])
    one = e.to_shap(class_names="abcd")[0, :, 1]
    assert one.base_values + one.values.sum() == pytest.approx(e.outputs[0, 1], abs=1e-5)
    assert one.output_names == "target d"
    shap.plots.waterfall(one, show=False)
    assert "[4]" in "".join(label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())


@pytest.mark.parametrize("shape", [(8, 9), (1, 8, 9), (3, 8, 9), (8, 9, 2)])
@pytest.mark.parametrize("targets", [[[0, 1], [0, 1]], [[4], [7]], [[4], [4]]])
def test_images_have_their_channels_last(shape, targets):
    e = made_up(shape, 2, len(targets[0]))
    e.targets = np.array(targets)
    e.data = e.data / abs(e.data).max()
    shap.plots.image(e.to_shap(), show=False)
    last = [axes for axes in pyplot.gcf().axes if axes.images][-1]
    channels = {2: (), 3: 0 if shape[0] < 8 else 2}[len(shape)]
    np.testing.assert_allclose(last.images[-1].get_array(), e.values[1, ..., -1].sum(channels))


@pytest.mark.parametrize("targets", [[[0, 1], [0, 1]], [[4], [7]]])
def test_flat_features_draw_as_bars_and_waterfalls(targets):
    e = made_up((2, 3, 4), 2, len(targets[0]))
    e.targets = np.array(targets)
    flat = e.to_shap(flat=True)
    assert flat.feature_names[-1] == "[1,2,3]"
    shap.plots.waterfall(flat[1, :, 0], show=False)
    pyplot.close()
    shap.plots.bar(flat[:, :, 0], show=False)
    assert pyplot.gca().patches[0].get_width() == abs(e.values[..., 0]).mean(0).max()


def test_a_complex_output_keeps_both_parts_and_inputs_are_joined():
    e = made_up({"a": (3,), "b": (2, 2)}, targets=1, dtype=np.complex64)
    found = e.to_shap()
    assert list(found.output_names) == ["target 0, real part", "target 0, imaginary part"]
    np.testing.assert_array_equal(found.values[:, :3] @ [1, 1j], e.values["a"][..., 0])
    np.testing.assert_array_equal(found.base_values @ [1, 1j], e.base_values[:, 0])
    assert found.feature_names[3] == "b[0,0]"
