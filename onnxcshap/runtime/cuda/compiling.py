"""Compiles sources with NVRTC. CuPy keeps each module in its own cache on disk."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from onnxcshap.runtime.cuda.source import NAME, OPTIONS

_SHORT, _IN_A_MODULE = 2**13, 16  # characters, and so many such sources


def in_modules(sources: Iterable[str]) -> list[list[str]]:
    """Starting NVRTC takes longer than a short kernel does, so those share a module.

    Long ones and layers (which have macros) stay alone, and other programs find them in the cache.
    """
    ordered = sorted(set(sources), key=lambda source: (-len(source), source))
    short = [source for source in ordered if len(source) < _SHORT and "#define" not in source]
    alone = [[source] for source in ordered if source not in short]
    return alone + [short[i : i + _IN_A_MODULE] for i in range(0, len(short), _IN_A_MODULE)]


def module_source(sources: Sequence[str]) -> str:
    return "\n".join(
        f"namespace part{i} {{\n{source.replace(f' {NAME}(', f' {NAME}{i}(')}\n}}  // part{i}"
        for i, source in enumerate(sources)
    )


class Kernels:
    """The compiled kernel of each source."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.cupy, self.number, self._compiled = cupy, number, dict[str, Any]()

    def _load(self, sources: Sequence[str]) -> None:
        self.cupy.cuda.runtime.setDevice(self.number)  # a new thread has no context
        module = self.cupy.RawModule(code=module_source(sources), options=OPTIONS)
        for i, source in enumerate(sources):
            self._compiled.setdefault(source, module.get_function(f"{NAME}{i}"))

    def compile(self, sources: Iterable[str]) -> None:
        """On all cores. A module does not depend on what came before, or the cache would miss."""
        if (wanted := set(sources)) <= self._compiled.keys():
            return
        modules = [each for each in in_modules(wanted) if not self._compiled.keys() >= set(each)]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(self._load, modules))

    def __getitem__(self, source: str) -> Any:
        return self._compiled[source]
