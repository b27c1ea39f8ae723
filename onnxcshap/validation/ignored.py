"""No input, and no part of a complex input, is ignored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxcshap.frontend.session import Tensors
from onnxcshap.frontend.walker import label
from onnxcshap.graph.node import ancestors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.layout import Layout, possible_layouts
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.subject import Subject, is_finite

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SOUND = Finding(Status.PASS, "each input, and each part, changes an output")
_SAMPLES = 3
_NOISE_LEVELS = (1, 100)  # the second gets past a threshold, or a unit that is dead on the data


def _matters(subject: Subject, name: str, where: Array) -> bool:
    """Whether noise on these elements of an input changes any output, by however little."""
    rng = np.random.default_rng(0)
    for level in _NOISE_LEVELS:
        for sample, outputs in zip(subject.samples[:_SAMPLES], subject.outputs, strict=False):
            values = sample[name]
            noise = rng.standard_normal(values.shape) * level * (values.std() or 1)
            changed = subject.one_sample(subject.run(sample | {name: values + noise * where}))
            if not is_finite(changed) or any(
                not np.array_equal(changed[output], outputs[output]) for output in changed
            ):
                return True
    return False


def _ignored_parts(subject: Subject, layout: Layout) -> Iterator[str]:
    (name,) = layout.names
    for which, part in enumerate(("real", "imaginary")):
        masks: Tensors = {name: np.zeros(subject.samples[0][name].shape, bool)}
        layout.parts(masks)[which][...] = True
        if not _matters(subject, name, masks[name]):
            yield part


def _packings(subject: Subject, name: str, is_complex: bool) -> Sequence[Layout]:
    """A part that is dropped hides the layout, so then all that could be are tried."""
    if own := [layout for layout in subject.network.layouts if name in layout.names]:
        return [layout for layout in own if layout.kind != "inputs"]
    if subject.reading.layout or subject.network.layouts:
        return []
    possible = possible_layouts({name: subject.examples[name].shape})
    return [layout for layout in possible if layout.is_explicit or is_complex]


def _starved_layers(subject: Subject) -> Iterator[Finding]:
    """Layers that are wired to an input, and yet get nothing from it."""
    live = {node.origin for node in ancestors(subject.lowered.outputs) if node.axes}
    wiring = subject.wiring
    idle = [
        t for t, node in wiring.makers.items() if node.op in _LAYERS and label(node) not in live
    ]
    if not idle:
        return
    lowered = subject.inner_lowered
    constant = {
        name for name, node in zip(lowered.shapes, lowered.outputs, strict=True) if not node.axes
    }
    if starved := [name for name in idle if name in constant]:
        sources = wiring.behind(starved, constant.__contains__)[:1]
        evidence = "these layers read a value that is always the same, as a part that was zeroed is"
        advice = "look for a cast to a real type, or a product with 0, just before them"
        yield Finding(Status.FAIL, evidence, wiring.labels([*sources, *starved]), advice)


def check_ignored(subject: Subject, has_complex_layers: bool) -> Iterator[Finding]:
    read = set(ancestors(subject.lowered.outputs))
    findings = []
    for name, node in subject.lowered.inputs.items():
        if subject.examples[name].value is not None:  # it has chosen the branch that was lowered
            continue
        readers = subject.wiring.readers([name]) or [f"input {name!r}"]
        if node not in read or (
            subject.varies(name) and not _matters(subject, name, np.array(True))
        ):
            advice = "connect it, or take it out of the export; tracing may have frozen its value"
            findings.append(Finding(Status.FAIL, f"no output depends on {name!r}", readers, advice))
            continue
        for layout in _packings(subject, name, has_complex_layers) if subject.varies(name) else ():
            for part in _ignored_parts(subject, layout):
                evidence = f"no output depends on the {part} part of {name!r} (layout {layout})"
                advice = "look for a cast to a real type, or for one part that is read twice"
                findings.append(Finding(Status.FAIL, evidence, readers, advice))
    yield from findings or list(_starved_layers(subject)) or [_SOUND]
