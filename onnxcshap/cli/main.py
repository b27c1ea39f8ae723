"""The `onnxcshap` command: parse, run one command, and turn any failure into one message.

A command is a module of its name, with `PURPOSE`, `add_arguments(parser)` and `run(arguments)`. It
imports NumPy and the engine only when it runs, so that `--help` is instant.
"""

import argparse
import gc
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from onnxcshap.cli import (
    evaluate,
    explain,
    export,
    inspect,
    interactions,
    methods,
    scene,
    summarize,
    validate,
)
from onnxcshap.cli.terminal import show
from onnxcshap.errors import (
    InputError,
    LocalAccuracyError,
    MismatchError,
    OnnxCShapError,
    UnstableError,
    UnsupportedError,
)

COMMANDS = (explain, scene, summarize, inspect, validate, evaluate, export, interactions, methods)
CHECK_FAILED = 1
BAD_INPUT = 2
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # imports and graphs make many objects, and few cycles


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        arguments = _parser().parse_args(argv)
        _load_plugins(getattr(arguments, "plugin", ()))
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    except (LocalAccuracyError, MismatchError, UnstableError) as error:
        return _fail(CHECK_FAILED, str(error))
    except UnsupportedError as error:  # the one message that lists, a node to a line
        return _fail(BAD_INPUT, *str(error).split("\n"))
    except OnnxCShapError as error:
        return _fail(BAD_INPUT, str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(BAD_INPUT, f"{place}{error.strerror or error}")
    except MemoryError:
        return _fail(BAD_INPUT, "out of memory; lower --memory-limit, or the samples or targets")
    except KeyboardInterrupt:
        return _fail(BAD_INPUT, "interrupted")
    except Exception as error:
        from onnxcshap.plumbing.plugins import plugin_fault

        if fault := plugin_fault(error):
            return _fail(BAD_INPUT, fault)
        raise
    finally:
        gc.set_threshold(*thresholds)
    return status


def _show_warning(message: Warning | str, *source: object, **_: object) -> None:
    """In one line, without the place in the code."""
    show([f"onnxcshap: {message}"], sys.stderr)


def _load_plugins(paths: Sequence[str]) -> None:
    for path in paths:
        from onnxcshap.plumbing.plugins import load_plugin_file  # slow to import

        load_plugin_file(path)


def program() -> int:
    """`main`, as a process of its own."""
    status = main()
    gc.freeze()  # the system frees the graphs much sooner than a last collection would
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def print_help(self, file: Any = None) -> None:
        show(self.format_help().splitlines(), file or sys.stdout)


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # takes longer than all the rest of --help

        show([f"onnxcshap {version('onnxcshap')}"], sys.stdout)
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnxcshap", description="Explain complex-valued ONNX networks with DeepCSHAP."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name, purpose = command.__name__.rpartition(".")[2], command.PURPOSE
        own = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    for each in (parser, *commands.choices.values()):
        each.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    return parser


def _fail(status: int, message: str, *details: str) -> int:
    with suppress(OSError):  # standard error may be the closed pipe
        show([f"onnxcshap: error: {message}", *details], sys.stderr)
    return status
