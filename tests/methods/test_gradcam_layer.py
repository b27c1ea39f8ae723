"""Grad-CAM's default layer is the last convolution that has positions."""

import numpy as np
import pytest
from small_models import explained, model_of, normal

from onnxcshap.errors import InputError

SHAPE = (1, 6, 6)


def features(x):
    return x.op("Conv", abs(normal(4, 1, 3, 3)), pads=[1] * 4).op("Relu")


def pointwise(x, seed=0):
    return x.op("Conv", abs(normal(4, 4, 1, 1, seed=seed)))


def pooled(x):
    return x.op("GlobalAveragePool")


HEADS = {
    "after a global pool": lambda a: pointwise(pointwise(pooled(a)).op("Relu"), 1),
    "over the whole map": lambda a: a.op("Conv", abs(normal(4, 4, 6, 6))),
    "squeeze and excite": lambda a: pooled(a * pointwise(pooled(a)).op("Sigmoid")),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_with_one_position_is_passed_over(head):
    model = model_of(lambda x: HEADS[head](features(x)).op("Flatten"), SHAPE)
    sample = np.zeros((1, *SHAPE), np.float32)
    sample[0, 0, 1, 4] = 1
    heat = explained(model, sample, None, 0, method="gradcam").values[0, 0, ..., 0]
    named = explained(model, sample, None, 0, method="gradcam", layer="Conv0_0")
    np.testing.assert_allclose(heat, named.values[0, ..., 0].sum(0), rtol=1e-5)
    assert heat[1, 4] > 0 and not heat[3:].any()


def test_a_model_whose_convolutions_have_no_positions_is_refused():
    model = model_of(lambda x: x.op("Conv", normal(4, 1, 6, 6)).op("Flatten"), SHAPE)
    with pytest.raises(InputError, match="more than one position"):
        explained(model, method="gradcam")
