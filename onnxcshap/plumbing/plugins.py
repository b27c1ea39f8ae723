"""Loads the built-in operators and rules, and those that other packages offer."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points

from onnxcshap.errors import OnnxCShapError

ENTRY_POINT_GROUP = "onnxcshap.rules"


@cache
def load_builtins() -> None:
    """Importing a module registers what it defines."""
    for name in ("onnxcshap.frontend.ops", "onnxcshap.rules"):
        for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
            importlib.import_module(f"{name}.{module.name}")


@cache
def load_plugins() -> None:
    """Other packages come last, so they win."""
    load_builtins()
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise OnnxCShapError(f"the plug-in {entry.value!r} does not load: {error}") from error
