"""How a file is named together with what to read from it: `FILE[:NAME,OPTION=VALUE,...]`."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxcshap.errors import InputError
from onnxcshap.plumbing.files import StrPath, split_source


@dataclass(frozen=True)
class Source:
    path: Path
    name: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None  # the folder that the user named, if this is one of its files

    @classmethod
    def parse(cls, text: StrPath) -> Source:
        path, rest = split_source(text)
        if not os.path.exists(path):
            file, _, options = path.partition(",")
            hint = f"; options follow a colon, as in {file}:{options}"
            is_meant = "=" in options and os.path.exists(file)
            raise InputError(f"cannot read {path}: {os.strerror(errno.ENOENT)}" + hint * is_meant)
        return cls.of(Path(path), rest)

    @classmethod
    def of(cls, path: Path, rest: str) -> Source:
        items = [item.partition("=") for item in rest.split(",") if item]
        name = ",".join(key for key, equals, _ in items if not equals)
        return cls(path, name or None, {k.strip(): v.strip() for k, equals, v in items if equals})

    def member(self, path: Path) -> Source:
        return replace(self, path=path, folder=self.path)

    def choice(self, option: str, choices: Sequence[str]) -> str | None:
        value = self.options.get(option)
        if value is not None and value not in choices:
            raise InputError(f"{option}= takes {', '.join(choices)}, not {value!r}")
        return value

    def number(self, option: str, least: int = 1) -> int | None:
        value = self.options.get(option)
        if value is None:
            return None
        if not (value.isdecimal() and len(value) < 19 and int(value) >= least):
            raise InputError(f"{option}= takes a whole number of {least} or more, not {value!r}")
        return int(value)

    def span(self, option: str, count: int) -> range:
        """`A` or `A-B`, with both ends. Without the option, all."""
        text = self.options.get(option, f"0-{count - 1}")
        ends = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
        if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) < count:
            raise InputError(
                f"{option}= takes an index or a range within 0-{count - 1}, not {text!r}"
            )
        return range(int(ends[1]), int(ends[2] or ends[1]) + 1)

    def check_options(self, allowed: Sequence[str]) -> None:
        if unknown := [option for option in self.options if option not in allowed]:
            raise InputError(f"it has no option {unknown[0]}=; it takes {', '.join(allowed)}")

    def needs(self, problem: str, choices: Mapping[str, str]) -> InputError:
        """An error that lists the options which would settle `problem`, and what each means."""
        listed = " or ".join(
            f"{item} ({meaning})" if meaning else item for item, meaning in choices.items()
        )
        given = [*filter(None, [self.name]), *map("=".join, self.options.items())]
        example = ",".join([*given, next(iter(choices))])
        return InputError(f"{problem}; add {listed}, as in {self.folder or self.path}:{example}")
