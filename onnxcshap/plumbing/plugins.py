"""Loads the built-in operators and rules, and those that other packages offer."""

from __future__ import annotations

import hashlib
import importlib
import os
import pkgutil
import sys
import traceback
import types
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from onnxcshap.errors import InputError, OnnxCShapError
from onnxcshap.plumbing.files import StrPath

ENTRY_POINT_GROUP = "onnxcshap.rules"

plugin_files: dict[str, str] = {}  # the digest of each that has been loaded, by its path


@cache
def load_builtins() -> None:
    """Importing a module registers what it defines."""
    for name in ("onnxcshap.frontend.ops", "onnxcshap.rules"):
        for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
            importlib.import_module(f"{name}.{module.name}")


def _cause(error: Exception, path: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    return f"{type(error).__name__}: {error}" + "".join(f", in line {n}" for n in lines[-1:])


def plugin_fault(error: Exception) -> str | None:
    """In a line, if the error came by way of a plug-in's file."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    path = next((file for file in reversed(files) if file in plugin_files), None)
    return path and f"the plug-in {os.path.basename(path)} fails: {_cause(error, path)}"


def load_plugin_file(path: StrPath) -> None:
    """Runs a user's Python file, after all the others and only once."""
    load_plugins()
    if (full := os.path.abspath(path)) not in plugin_files:
        try:
            module = types.ModuleType(f"onnxcshap_plugin_{len(plugin_files)}")
            module.__file__, source = full, Path(path).read_bytes()
            sys.modules[module.__name__] = module
            exec(compile(source, full, "exec"), vars(module))
        except Exception as error:
            cause = _cause(error, full)
            raise InputError(f"the plug-in {path} does not load: {cause}") from error
        plugin_files[full] = f"sha256:{hashlib.sha256(source).hexdigest()}"


@cache
def load_plugins() -> None:
    """Other packages come last, so they win."""
    load_builtins()
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise OnnxCShapError(f"the plug-in {entry.value!r} does not load: {error}") from error
