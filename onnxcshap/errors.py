"""The errors that a user can cause. Each message names the cause and, where it can, the cure."""

from collections.abc import Sequence


class OnnxCShapError(Exception):
    """Base of every error that onnxcshap raises on purpose."""


class OnnxCShapWarning(UserWarning):
    """The work goes on in another way than usual."""


class InputError(OnnxCShapError, ValueError):
    """Data, a target, an option or a path is wrong."""


class ModelError(OnnxCShapError, ValueError):
    """The model cannot be read, is malformed, or is past a limit."""


class UnsupportedError(ModelError):
    """The model has nodes that no rule covers."""


class RuleError(OnnxCShapError, TypeError):
    """A rule does not give a linear map of the differences."""


class DeviceError(OnnxCShapError, RuntimeError):
    """The requested device cannot be used."""


class ClusterError(OnnxCShapError, RuntimeError):
    """Ray cannot be used, or its workers cannot go on."""


class LocalAccuracyError(OnnxCShapError, ArithmeticError):
    """The contributions do not sum to the change in the output, even in float64."""


class MismatchError(OnnxCShapError, ArithmeticError):
    """Our output is not ONNX Runtime's, so the explanation would be of another function."""


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; the choices are {', '.join(choices)}")
    return str(value)


class UnstableError(OnnxCShapError, ArithmeticError):
    """The values overstate the model's response many times over, and refining does not help."""
