"""Counts finished work from any thread, and reports it on the caller's."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Progress:
    def __init__(self, total: int, report: Callable[[int, int], None] | None) -> None:
        self.total, self.report, self.done = total, report, 0.0
        self._caller, self._lock = threading.get_ident(), threading.Lock()

    def advance(self, amount: float) -> None:
        if self.report:
            with self._lock:
                self.done += amount
            if threading.get_ident() == self._caller:
                self.report(min(int(self.done), self.total), self.total)

    def finish(self) -> None:
        if self.report:
            self.report(self.total, self.total)
