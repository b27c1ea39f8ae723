"""The file is valid ONNX, and every node has a rule."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

import onnx

from onnxcshap.display.labels import counted
from onnxcshap.frontend.session import CannotRun
from onnxcshap.frontend.walker import UnsupportedNodes
from onnxcshap.inspection.origins import Origins
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.subject import Subject

# What exporters and converters do leave, and no runtime minds.
_HARMLESS = (
    "topologically sorted",
    "Field 'shape' of 'type' is required",
    "in initializer but not in graph input",
)


def nodes_named_in(subject: Subject, message: str) -> list[str]:
    """The nodes whose names stand in another program's message."""
    forms = "'{}'", "({})", "Name: {} ", "name: {} ", "name: {})"
    return [
        label
        for label, node in Origins(subject.model.graph).nodes.items()
        if label in message or (node.name and any(f.format(node.name) in message for f in forms))
    ]


def check_format(subject: Subject) -> Iterator[Finding]:
    source = subject.source
    try:
        # Not the full check: its shape inference rejects exports that run correctly.
        onnx.checker.check_model(
            source if isinstance(source, onnx.ModelProto) else os.fspath(source)
        )
    except (onnx.checker.ValidationError, ValueError) as error:
        message = " ".join(str(error).split())
        unknown = [f"No Op registered for {name} " for name in subject.foreign]
        harmless = any(text in message for text in (*_HARMLESS, *unknown)) and not subject.refusal
        yield Finding(
            Status.INFO if harmless else Status.FAIL,
            f"ONNX's checker says: {message}",
            nodes_named_in(subject, message),
            "" if harmless else "export again, with standard operators of the declared opset",
        )
    else:
        yield Finding(Status.PASS, f"valid ONNX, opset {subject.model.opsets.get('', 'none')}")


def check_rules(subject: Subject) -> Iterator[Finding]:
    refusal = subject.refusal
    if refusal is None:
        yield Finding(
            Status.PASS, f"{counted(len(subject.wiring.nodes), 'node')}, each with a rule"
        )
    elif isinstance(refusal, UnsupportedNodes):
        nodes = defaultdict(list)
        for each in refusal.refusals:
            nodes[each.reason].append(each.node)
        for reason, refused in nodes.items():
            advice = "export without these nodes, or register a rule (docs/extending.md)"
            if "mode" in reason:
                advice = "call model.eval(), or pass training=False, before the export"
            yield Finding(Status.FAIL, reason, refused, advice)
    elif subject.sizes_are_guessed:
        reason = f"the model does not run at a guess of its dynamic sizes: {refusal}"
        raise CannotRun(reason, "give inputs of a real size")
    else:
        nodes_named = nodes_named_in(subject, str(refusal))
        advice = "check the export's shapes, and that the data has the size that it expects"
        yield Finding(Status.FAIL, str(refusal), nodes_named, advice)
    if subject.intake.layout_doubt:
        yield Finding(
            Status.INFO, f"the input is read as real, since {subject.intake.layout_doubt}"
        )
