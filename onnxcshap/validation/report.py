"""The findings of one run: for people, as JSON, and as JUnit XML."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any
from xml.etree import ElementTree

from onnxcshap.display.labels import printable
from onnxcshap.validation.findings import Finding, Status

_NODES_SHOWN = 12


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _sweep_table(figures: Mapping[str, Any]) -> Iterator[str]:
    """A column for each step. The change with the step undone is shown where it is far less."""
    changes, rows = figures["changes"], {"step": figures["labels"]}
    pairs = zip(figures.get("changes_beyond", changes), changes, strict=True)
    beyond = [change if own is None else own for own, change in pairs]
    rows["change"] = [f"{change:.2g}" for change in changes]
    if any(own < change / 2 for own, change in zip(beyond, changes, strict=True)):
        rows["once undone"] = [f"{change:.2g}" for change in beyond]
    if any(shares := figures.get("decisions_changed", ())):
        rows["decisions"] = [
            f"{share:.0%}" if share >= 0.01 or not share else "<1%" for share in shares
        ]
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    for name, cells in rows.items():
        yield f"{name:<13}" + "  ".join(map(str.rjust, cells, widths))


def _details(finding: Finding) -> Iterator[str]:
    if "steps" in finding.figures:
        yield from _sweep_table(finding.figures)
    if nodes := list(finding.nodes):
        rest = f" and {len(nodes) - _NODES_SHOWN} more" * (len(nodes) > _NODES_SHOWN)
        yield f"nodes: {', '.join(nodes[:_NODES_SHOWN])}{rest}"
    if finding.advice:
        yield f"to do: {finding.advice}"


@dataclass(frozen=True)
class Validation:
    """`data` says in a sentence what the model was run on."""

    model: str
    data: str
    dry_run: bool
    findings: tuple[Finding, ...]
    seconds: float

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status is Status.FAIL]

    @property
    def status(self) -> Status:
        """A pass only if every check ran and none failed."""
        found = {finding.status for finding in self.findings}
        return next((s for s in (Status.FAIL, Status.NOT_RUN) if s in found), Status.PASS)

    @property
    def passed(self) -> bool:
        return self.status is Status.PASS

    def as_lines(self) -> list[str]:
        lines = [f"Validating {self.model}", self.data, ""]
        width = max(len(finding.check) for finding in self.findings)
        for finding in self.findings:
            is_calm = finding.status in (Status.PASS, Status.INFO)
            status = finding.status.value if is_calm else finding.status.upper()
            lines.append(f"{status:<8} {finding.check:<{width}}  {finding.evidence}")
            lines += [" " * (width + 11) + detail for detail in _details(finding)]
        counts = Counter(finding.status for finding in self.findings)
        verdict = {Status.PASS: "Passed", Status.FAIL: "Failed"}.get(self.status, "Incomplete")
        tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
        return [*lines, "", f"{verdict}: {tally}, in {self.seconds:.1f} s."]

    def __str__(self) -> str:
        return "\n".join(map(printable, self.as_lines()))

    def as_json(self) -> str:
        document = {"status": self.status, "passed": self.passed, **asdict(self)}
        return json.dumps(_finite(document), allow_nan=False)

    def as_junit(self) -> bytes:
        """A check that did not run is an error, because CI takes a skipped test for a good one."""
        counts = Counter(finding.status for finding in self.findings)
        totals = {
            "name": printable(self.model),
            "tests": str(len(self.findings)),
            "failures": str(counts[Status.FAIL]),
            "errors": str(counts[Status.NOT_RUN]),
            "time": f"{self.seconds:.3f}",
        }
        root = ElementTree.Element("testsuites", totals)
        suite = ElementTree.SubElement(root, "testsuite", totals)
        seen: Counter[str] = Counter()
        for finding in self.findings:
            seen[finding.check] += 1
            name = finding.check + f" {seen[finding.check]}" * (seen[finding.check] > 1)
            case = ElementTree.SubElement(suite, "testcase", name=name, classname=totals["name"])
            if tag := {Status.FAIL: "failure", Status.NOT_RUN: "error"}.get(finding.status):
                body = ElementTree.SubElement(case, tag, message=printable(finding.evidence))
            else:
                body = ElementTree.SubElement(case, "system-out")
            body.text = "\n".join(map(printable, [finding.evidence, *_details(finding)]))
        ElementTree.SubElement(suite, "system-out").text = printable(self.data)
        ElementTree.indent(root)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
