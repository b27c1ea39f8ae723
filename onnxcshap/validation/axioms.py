"""Local accuracy and missingness, as in Table 1 of the DeepCSHAP paper."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.errors import LocalAccuracyError, UnstableError
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.session import Tensors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.model_file import nodes_named_in
from onnxcshap.validation.precision import Limits, distances
from onnxcshap.validation.subject import Subject, stacked

_SHARE_MISSING = 0.25
_ADVICE = "do not trust this model's explanations; if the node has a rule of yours, correct it"


def _local_accuracy(subject: Subject, explanation: Explanation) -> Finding:
    """The explainer raises if a sum misses its own outputs, which must also be the model's."""
    error = float(abs(explanation.residual).mean())
    size = float(abs(explanation.outputs).mean())
    wanted = [subject.explained_output(each).ravel() for each in subject.outputs]
    found = [values.astype(np.result_type(values, explanation.outputs)) for values in wanted]
    for values, targets, outputs in zip(
        found, explanation.targets, explanation.outputs, strict=True
    ):
        values[targets] = outputs
    gaps = distances(found, wanted)
    figures = {"local_accuracy_error": error, "average_output": size}
    evidence = f"local accuracy error {error:.2g}, at an average |output| of {size:.4g}"
    if not Limits.of(subject.precision.inner, None).admit(gaps):
        evidence += f", but the output that is explained is {max(gaps):.2g} from the model's"
        nodes = subject.wiring.labels(subject.output_names[:1])
        return Finding(Status.FAIL, evidence, nodes, _ADVICE, figures)
    return Finding(Status.PASS, evidence, figures=figures)


def _at_missing(
    explanation: Explanation, samples: list[Tensors], references: list[Tensors]
) -> Array:
    """The contributions of the features that equal every reference's."""
    found = []
    x, r = stacked(samples), stacked(references)
    for name, parts in explanation.parts.items():
        missing = (x[name] == r[name][0]) & (r[name] == r[name][0]).all(0)
        found.append(parts.reshape(missing.shape)[missing])
    return np.concatenate(found)


def _missingness(subject: Subject, explanation: Explanation) -> Finding:
    values = _at_missing(explanation, subject.samples, subject.references)
    if not values.size:  # none is missing in the data, so some are taken out
        reference, masked = subject.references[0], dict(subject.samples[0])
        for name in explanation.parts:
            draws = np.random.default_rng(0).random(masked[name].shape)
            missing = draws <= np.quantile(draws, _SHARE_MISSING)
            masked[name] = np.where(missing, reference[name], masked[name])
        is_alone = len(subject.references) == 1
        explainer = subject.explainer if is_alone else subject.explainer_for([reference])
        values = _at_missing(explainer(stacked([masked])), [masked], [reference])
    share = np.count_nonzero(values) / values.size
    return Finding(
        Status.FAIL if share else Status.PASS,
        f"missingness error {share:.1%}, of {counted(values.size, 'missing value')}",
        advice=_ADVICE if share else "",
        figures={"missingness_error": share, "missing_values": values.size},
    )


def check_axioms(subject: Subject) -> Iterator[Finding]:
    try:
        try:
            explanation = subject.explainer(stacked(subject.samples))
        except (LocalAccuracyError, UnstableError) as error:
            if subject.background:
                raise
            subject.avoid_zeros()
            explanation = subject.explainer(stacked(subject.samples))
            evidence = f"the reference is a scaled sample, since with one of zeros {error}"
            advice = "explain this model with a background"
            yield Finding(Status.INFO, evidence, nodes_named_in(subject, str(error)), advice)
        yield _local_accuracy(subject, explanation)
        yield _missingness(subject, explanation)
        if explanation.refined is not None and (redone := int(explanation.refined.sum())):
            evidence = (
                f"the guard redid {counted(redone, 'sample')}, whose first values were absurd"
            )
            yield Finding(Status.INFO, evidence, advice="explain with a realistic background")
    except (LocalAccuracyError, UnstableError) as error:
        yield Finding(Status.FAIL, str(error), nodes_named_in(subject, str(error)), _ADVICE)
