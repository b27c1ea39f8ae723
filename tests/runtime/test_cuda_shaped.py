"""Kernels that are compiled for their shape give the bits of those for any shape."""

import numpy as np
import pytest
from networks import build_model, feed
from specimens import specimen

from onnxcshap import Explainer
from onnxcshap.runtime.cuda import fused
from onnxcshap.runtime.cuda.shaped import count_words
from onnxcshap.runtime.planning.memory import Counts


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_same_bits(cuda, monkeypatch, dtype):
    case = specimen("resnet")
    model = build_model(case.layers, case.shape, "trailing")
    references, samples = (feed(each, "trailing") for each in (case.references, case.samples))
    others = {name: array[::-1] for name, array in samples.items()}

    def explain():
        explainer = Explainer(model, references, device="cuda", dtype=dtype)
        found = [explainer(samples, [0, 2], paired=paired).values for paired in (None, others)]
        assert not explainer.redone_in_float64
        return found

    shaped = explain()
    monkeypatch.setattr(fused, "MOST_THREADS", 0)
    assert np.array_equal(explain(), shaped)


def test_a_product_and_a_shift_divide_exactly():
    for references in (1, 2, 3, 7, 100, 641, 2**16, 2**16 + 1, 2**31 - 1):
        _, inverse, shift, *_ = count_words(1, Counts(1, references), False)
        last = (2**31 - 1) // references * references
        assert inverse < 2**32
        for pair in (0, references - 1, references, last - 1, last, 2**31 - 1):
            assert pair * inverse >> shift == pair // references
