"""Real exports and trained public models, with ONNX Runtime as the judge."""

import numpy as np
import pytest
from judge import assert_sums_match, first_output
from measures import relative_error

from onnxcshap import Explainer, Weights
from onnxcshap.errors import InputError


def trailing(outputs):
    return outputs[0][..., 0] + 1j * outputs[0][..., 1]


COMPLEX_OUTPUTS = {
    "cm_acts_dynamo_dyn": lambda outputs: outputs[0][..., ::2] + 1j * outputs[0][..., 1::2],
    "cm_unet_legacy_dyn": lambda outputs: outputs[0] + 1j * outputs[1],
    **dict.fromkeys(["cm_stft_gru_dynamo_dyn", "tc_unet_dynamo_dyn", "gtcrn", "ulunas"], trailing),
}
# The shape of one sample's features, which shows the layout that was found.
FEATURES = {
    "exports/cm_acts_dynamo_dyn": (8,),
    "exports/cm_attn_legacy_dyn_functions": (5, 8),
    "exports/cm_cnn_dynamo_dyn": (1, 16, 16),
    "exports/cm_cnn_legacy_b1": (1, 16, 16),
    "exports/cm_dccrn_legacy_dyn": (64,),
    "exports/cm_iq1d_legacy_b1": (64,),
    "exports/cm_resnet_legacy_dyn": (3, 8, 8),
    "exports/cm_stft_gru_dynamo_dyn": (64,),
    "exports/cm_unet_legacy_dyn": (1, 8, 8),
    "exports/cp_cnn_dynamo_dyn": (1, 16, 16),
    "exports/ct_cnn_dynamo_b1": (1, 16, 16),
    "exports/ct_lstm_dynamo_b1": (3, 3),
    "exports/ct_transformer_dynamo_dyn": (5, 8),
    "exports/gl_rf_rms_dynamo_dyn": (64,),
    "exports/kc_resnet_tf2onnx_dyn": (8, 8),
    "exports/keras_lstm_tf2onnx_dyn": (8, 1),
    "exports/keras_rfft_tf2onnx_dyn": (16,),
    "exports/pt_mri_dynamo_b1": (1, 8, 8),
    "exports/pt_rfft_dynamo_dyn": (32,),
    "exports/tc_acts_dynamo_b1": (8,),
    "exports/tc_cnn_batchleak_dynamo_dyn": (1, 16, 16),
    "exports/tc_resnet_dynamo_dyn": (3, 8, 8),
    "exports/tc_transformer_dynamo_b1": (5, 8),
    "exports/tc_unet_dynamo_dyn": (1, 8, 8),
    "public/airstack_avg_pow": (4096,),
    "public/gtcrn": (257, 1),
    "public/mnist_cntk": (1, 28, 28),
    "public/silero_vad": (576,),
    "public/ulunas": (257, 1),
}


def load(folder):
    inputs, background = (
        dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "background")
    )
    return folder / "model.onnx", inputs, background


@pytest.mark.parametrize("name", FEATURES)
def test_default_settings(shared, name):
    model, inputs, background = load(shared / name)
    explanation = Explainer(model, background)(inputs)
    pick = COMPLEX_OUTPUTS.get(model.parent.name, first_output)
    assert_sums_match(model, inputs, background, explanation, pick)
    values = explanation.values
    first = next(iter(values.values())) if isinstance(values, dict) else values
    assert first.shape[1:-1] == FEATURES[name]
    assert np.iscomplexobj(first) == (pick is not first_output)


@pytest.mark.parametrize(
    "name", ["public/gtcrn", "public/ulunas", "public/silero_vad", "exports/pt_mri_dynamo_b1"]
)
def test_with_the_state_fixed_and_a_band_as_the_target(shared, name):
    model, inputs, background = load(shared / name)
    fixed = list(inputs)[1:]
    size = {"gtcrn": 257, "ulunas": 257, "silero_vad": 1}.get(model.parent.name, 64)
    band = np.zeros(size)
    band[size // 16 : size // 4 + 1] = 1
    explanation = Explainer(model, background, fixed=fixed)(inputs, Weights(band))
    pick = COMPLEX_OUTPUTS.get(model.parent.name, first_output)
    assert_sums_match(model, inputs, background, explanation, pick, fixed, band)
    assert explanation.values.shape == (4, *FEATURES[name], 1)


def test_both_exporters_give_the_same_values(shared):
    model, inputs, background = load(shared / "exports/cm_cnn_dynamo_dyn")
    other = shared / "exports/cm_cnn_legacy_b1/model.onnx"
    values = [Explainer(each, background)(inputs, "all").values for each in (model, other)]
    assert relative_error(*values) <= 1e-4


def test_a_model_that_is_nan_at_zero_asks_for_a_background(shared):
    model, inputs, _ = load(shared / "exports/gl_rf_rms_dynamo_dyn")
    with pytest.raises(InputError, match=r"from Div '.+' on; give a background"):
        Explainer(model)(inputs)


def test_layer_norms_at_zero_give_modest_values_in_float32(shared):
    """At zero, each of its layer norms divides by almost nothing."""
    model, inputs, background = load(shared / "exports/ct_transformer_dynamo_dyn")
    zeros = {name: 0 * array[:1] for name, array in background.items()}
    explanation = Explainer(model)(inputs)
    assert explanation.values.dtype == np.float32 and not explanation.refined.any()
    assert_sums_match(model, inputs, zeros, explanation)
