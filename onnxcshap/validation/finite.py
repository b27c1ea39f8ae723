"""Nothing is NaN or infinite on the data; and what happens at zero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.display.labels import counted
from onnxcshap.frontend.session import Tensors
from onnxcshap.frontend.walker import label
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.subject import Subject, is_finite


def _cause(subject: Subject, sample: Tensors) -> list[str]:
    """Follows the outputs back, since a NaN or infinity that is masked out does no harm."""
    tensors = subject.run_inner(sample)
    broken = subject.wiring.behind(
        subject.output_names, lambda name: name in tensors and not np.isfinite(tensors[name]).all()
    )
    return subject.wiring.labels(broken[:1] or subject.output_names[:1])


def _broken_weights(subject: Subject) -> Iterator[Finding]:
    """A runtime's ReLU or pool may swallow a NaN, so the outputs need not show one."""
    for node in subject.wiring.nodes:
        for tensor in node.inputs if node.op not in ("Where", "Pad") else ():
            is_weights = isinstance(tensor, gs.Constant) and tensor.values.dtype.kind == "f"
            if is_weights and np.isnan(tensor.values).any():
                advice = "export a checkpoint from before the training diverged"
                yield Finding(Status.FAIL, f"{tensor.name!r} holds NaN", [label(node)], advice)


def check_finite(subject: Subject) -> Iterator[Finding]:
    if findings := list(_broken_weights(subject)):
        yield from findings
        return
    at_references = [subject.run(reference) for reference in subject.background]
    for role, samples, outputs in (
        ("sample", subject.samples, subject.outputs),
        ("reference", subject.background, at_references),
    ):
        if broken := [number for number, each in enumerate(outputs) if not is_finite(each)]:
            evidence = (
                f"the output is NaN or infinite at {len(broken)} of "
                f"{counted(len(samples), role)}, first at {role} {broken[0]}"
            )
            advice = "add an epsilon to a divisor, root or logarithm; avoid float16 overflow"
            findings.append(
                Finding(Status.FAIL, evidence, _cause(subject, samples[broken[0]]), advice)
            )
            break
    count = len(subject.samples) + len(subject.background)
    yield from findings or [
        Finding(Status.PASS, f"every output is finite at {counted(count, 'input')}")
    ]


def check_zero(subject: Subject) -> Iterator[Finding]:
    zeros = subject.scaled(subject.samples[0], 0)
    if is_finite(subject.run(zeros)):
        yield Finding(Status.INFO, "the output is finite at an input of zeros")
    else:
        advice = (
            "add an epsilon if silence or padding can reach the model (torch.onnx.export drops "
            "one of 1e-8 or less); explain it with a background"
        )
        evidence = "the output is NaN or infinite at an input of zeros"
        yield Finding(Status.INFO, evidence, _cause(subject, zeros), advice)
