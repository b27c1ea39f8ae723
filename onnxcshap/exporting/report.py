"""What an export tells its caller."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxcshap.display.labels import counted, printable
from onnxcshap.exporting.signature import Slot


def background_notice(samples: int) -> str:
    if not samples:
        return "The file holds no background samples: its one reference is all zeros."
    return (
        f"The file contains the background ({counted(samples, 'sample')}), "
        "which anyone who has the file can read."
    )


@dataclass(frozen=True)
class Export:
    files: Sequence[Path]  # the model, and its external data if it has any
    bytes: int
    background_samples: int
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    left_out: Sequence[str]  # outputs of the model that could not be exported

    def warnings(self) -> list[str]:
        missing = [f"The output {name!r} has no rule, and is left out." for name in self.left_out]
        return [*missing, background_notice(self.background_samples)]

    def as_lines(self) -> list[str]:
        size = f"{self.bytes / 1e6:,.1f} MB" if self.bytes >= 1e6 else f"{self.bytes / 1e3:.0f} kB"
        lines = [f"Wrote {' and '.join(map(str, self.files))} ({size})"]
        width = max(len(slot.name) for slot in (*self.inputs, *self.outputs))
        for title, slots in (("Inputs", self.inputs), ("Outputs", self.outputs)):
            lines.append(title)
            for slot in slots:
                shape = ", ".join(["samples", *map(str, slot.shape)])
                lines.append(f"  {slot.name:{width}}  {slot.dtype} [{shape}]")
        return lines + self.warnings()

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    def __str__(self) -> str:
        return "\n".join(map(printable, self.as_lines()))
