"""What a check reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INFO = "info"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Finding:
    """`nodes` are named as in error messages: the operator, then the node's name in quotes."""

    status: Status
    evidence: str
    nodes: Sequence[str] = ()
    advice: str = ""
    figures: Mapping[str, Any] = field(default_factory=dict)
    check: str = ""
