"""How the output answers a turn of the whole input's phase."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.precision import distances
from onnxcshap.validation.runners import Tensors
from onnxcshap.validation.subject import Subject

_TURN = np.exp(1j)  # one radian, which no symmetry of a quarter or half turn hides


def _turned(subject: Subject, sample: Tensors) -> Tensors:
    turned = dict(sample)
    for layout in subject.network.layouts:
        turned |= {name: sample[name].astype(np.float64) for name in layout.names}
        real, imaginary = layout.parts(turned)
        values = (real + 1j * imaginary) * _TURN
        real[...], imaginary[...] = values.real, values.imag
    return turned


def check_rotation(subject: Subject) -> Iterator[Finding]:
    if not subject.network.layouts:
        yield Finding(Status.INFO, "no input is known to be complex, so there is no phase to turn")
        return
    before = [subject.explained_output(each) for each in subject.outputs]
    turned = [subject.one_sample(subject.run(_turned(subject, s))) for s in subject.samples]
    after = [subject.explained_output(each) for each in turned]
    figures = {"change": max(distances(after, before))}
    if subject.network.output_layout:
        figures["change_beyond_the_turn"] = max(distances(after, [y * _TURN for y in before]))
    if figures["change"] <= subject.precision.output:
        answer = "leaves the output as it is"
    elif (beyond := figures.get("change_beyond_the_turn", np.inf)) <= subject.precision.output:
        answer = "turns the output with it"
    elif beyond < figures["change"]:
        answer = f"turns the output with it; turned back, it is within {beyond:.2g} of its size"
    else:
        answer = f"changes the output by up to {figures['change']:.2g} of its size"
    yield Finding(Status.INFO, f"turning the input's phase by 1 radian {answer}", figures=figures)
