"""The options that set up an Explainer, for every command that needs one."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError
from onnxcshap.options import OPTIONS, SPLITS
from onnxcshap.quantities import read_hertz

if TYPE_CHECKING:
    from onnxcshap.explainer import Explainer
    from onnxcshap.frontend.model import Model
    from onnxcshap.plumbing.arrays import Arrays

DATA_HELP = (
    "Data is NumPy, MATLAB, HDF5, SigMF, raw IQ, WAV, PNG, JPEG or ONNX .pb, or a folder of one. "
    "Write FILE:NAME for one of several arrays, and FILE:OPTION=VALUE,... for options, as in "
    "train.h5:iq,take=100 for a seeded subsample. See docs/formats.md."
)
DRY_RUN = "Dry run on a seeded random probe, not on real data. Give --input to explain yours."
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def read_groups(text: str | None) -> object:
    from onnxcshap.inputs.formats.readers import read_data

    return read_data(text) if text and text.lower().endswith((".npy", ".npz")) else text


def default_inputs(
    model: Path, names: Sequence[str], probe: Callable[[], Arrays]
) -> tuple[Arrays, str]:
    """Return what to explain without --input, and a sentence that says what it is."""
    from onnxcshap.inputs.formats.model_zoo import find_test_sets, read_test_sets

    if folders := find_test_sets(model):
        note = f"Inputs from {counted(len(folders), 'test_data_set_* folder')} beside the model."
        return read_test_sets(folders, names), note
    return probe(), DRY_RUN


def build_explainer(arguments: argparse.Namespace, model: Model | None = None) -> Explainer:
    from onnxcshap.explainer import Explainer

    options = explainer_options(arguments)
    return Explainer(model or arguments.model, background_of(arguments), eager=False, **options)


def byte_size(text: str) -> int:
    """Read 512M, 1.5G or 4GiB as bytes. Units are powers of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.upper())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 4G, not {text!r}")
    return size


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    name, equals, output = text.partition("=")
    if not (name and equals and output):
        raise argparse.ArgumentTypeError(f"expected INPUT=OUTPUT, not {text!r}")
    return name, output


def _hertz(text: str) -> float:
    if not (rate := read_hertz(text)) or rate < 0:
        raise argparse.ArgumentTypeError(f"expected hertz, such as 16000 or 2.4MHz, not {text!r}")
    return rate


def _option(text: str, metavar: str | None = None, **details: Any) -> dict[str, Any]:
    """With no `metavar` and no choices, a switch."""
    kind = {"metavar": metavar} if metavar or "choices" in details else {"action": "store_true"}
    return {"help": text, **kind, **details}


_INPUT = "samples, as a file or a folder"
_ZOO = "(default: the test_data_set_* folders beside the model, else a dry run)"
_TARGET = (
    "3, or 3,8, or all, or 8-3 for a difference, or a .npy file of one integer for each sample "
    "or of float weights over the output; or at:3,20, or 1.3s, or [energy:|gain:]2.4-2.6s,0-4kHz, "
    "or class=2,row=10-20,column=30-40, or class=2,mask=FILE|predicted, or predicted-LABELS.npy; "
    "repeat for several regions (default: each sample's top output)"
)
_LAYOUT = (
    "where the input keeps real and imaginary parts: real, inputs, inputs:RE,IM, axis:K, "
    "halves:K or interleaved:K, with K an axis (default: found from the graph)"
)
_STREAM = "the model takes one frame and its state: run it over all the frames of each sample"
_STATE = "a stream's state input, and the output that feeds it; repeat for all (default: found)"
_HISTORY = "explain a stream from so long before the target on, such as 1s, or 60 frames as 60"
_DOMAIN = "explain by the input's coefficients: fft, stft:LENGTH,HOP[,WINDOW], image or kspace"
_PLUGIN = "run this Python file first, for its custom operators and rules; repeat for several"
_FIXED = "hold this input at the sample's value; repeat for several"
_BACKGROUND = (
    "references: zeros (the default), data as for --input, paired:DATA for each sample's own, "
    "noise[:level=-20dB], or phase-scrambled[:copies=N]"
)
_SPLIT = "how an activation divides its change between the parts (default: %(default)s)"
_GROUPS = (
    "group the features: channel, band:WIDTH, patch:SIZE, band:500Hz, span:100ms, annotations, "
    "or a .npy or .npz mask"
)
_MEMORY = "working memory, such as 512M or 4G (default: 2G; on a GPU, up to half of what is free)"
_TIME = "refuse a job that would take longer (default: 24)"
_SHARED = {  # by several commands
    "input": _option(f"{_INPUT} {_ZOO}", "X", type=Path),
    "target": _option(_TARGET, "T", action="append"),
    "layout": _option(_LAYOUT, "LAYOUT"),
    "output-layout": _option("the same, of the output", "LAYOUT"),
    "output-tensor": _option("the tensor to explain (default: the first output)", "NAME"),
    "stream": _option(_STREAM),
    "state": _option(_STATE, "IN=OUT", action="append", default=[], type=_pair),
    "history": _option(_HISTORY, "TIME"),
    "domain": _option(_DOMAIN, "D"),
    "sample-rate": _option("in hertz, for data that does not state it", "HZ", type=_hertz),
    "hop": _option("samples between frames, for arrays of them", "N", type=positive_integer),
    "plugin": _option(_PLUGIN, "FILE.py", action="append", default=[], type=Path),
    "fixed": _option(_FIXED, "NAME", action="append", default=[]),
    "background": _option(_BACKGROUND, "B", type=Path),
    "split": _option(_SPLIT, choices=SPLITS, default=SPLITS[0]),
    "groups": _option(_GROUPS, "G"),
    "device": _option("auto (the default), cpu, cuda or cuda:N", "D", default="auto"),
    "dtype": _option("default: float32, or the model's float64", choices=("float32", "float64")),
    "memory-limit": _option(_MEMORY, "SIZE", type=byte_size),
    "time-limit": _option(_TIME, "HOURS", type=float, default=24.0),
    "threads": _option("CPU threads (default: all cores)", "N", type=positive_integer),
    "plot": _option("draw it, as .png, .jpg, .pdf or .svg", "P.png", type=Path),
    "json": _option("print one JSON document"),
    "quiet": _option("no progress bar and no summary for people"),
} | {
    name.replace("_", "-"): _option(own.purpose, name[0].upper(), type=own.parse)
    if own.parse
    else _option(own.purpose, default=None)
    for name, own in OPTIONS.items()
}
_SHARED["refine"] |= {"metavar": "N", "nargs": "?", "const": 256}
for _name in ("guard", "check"):
    _SHARED[_name]["action"] = argparse.BooleanOptionalAction
RUNNING = ("device", "dtype", "memory-limit", "time-limit", "threads")
FOR_SIZES = f"{_INPUT}, to give the dynamic sizes"
PLAIN_BACKGROUND = "references (default: zeros)"


def add_options(to: argparse._ActionsContainer, *names: str, **changed: Any) -> None:
    """Adds shared options. `changed` replaces what `add_argument` is given."""
    for name in names:
        to.add_argument(*["-q"] * (name == "quiet"), f"--{name}", **_SHARED[name] | changed)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DATA_HELP
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    group = parser.add_argument_group("what is explained")
    add_options(group, "layout", "output-layout", "output-tensor", "fixed", "plugin")


def add_explainer_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    group = parser.add_argument_group("sound and radio", "See docs/streams.md.")
    add_options(group, "stream", "state", "history", "domain", "sample-rate", "hop")
    add = (group := parser.add_argument_group("how it is explained")).add_argument
    methods = "one of those that `onnxcshap methods` lists (default: %(default)s)"
    add("--method", default="deepcshap", metavar="M", help=methods)
    add_options(group, "background", "split", "groups")
    layer = "attribute to this inner tensor; give it twice for a real and an imaginary part"
    add("--layer", action="append", default=[], metavar="NAME", help=layer)
    group = parser.add_argument_group("options that only some methods take")
    add_options(group, *[name.replace("_", "-") for name in OPTIONS])
    add_options(group := parser.add_argument_group("how it runs"), *RUNNING)
    group.add_argument("--tf32", **_option("let a GPU use its tensor cores, to about three digits"))


def passed_on(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The model's options and these others, as keyword arguments of the Python API."""
    keys = [name.replace("-", "_") for name in ("layout", "output-layout", "fixed", *names)]
    return {"output": arguments.output_tensor, **{key: getattr(arguments, key) for key in keys}}


def explainer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = [name for name in OPTIONS if getattr(arguments, name) is not None]
    options = passed_on(arguments, "method", "split", "layer", "tf32", *RUNNING, *given)
    options |= {
        name: getattr(arguments, name)
        for name in ("history", "domain", "sample_rate", "hop", "class_names")
    }
    return options | {"groups": read_groups(arguments.groups), "stream": stream_of(arguments)}


def stream_of(arguments: argparse.Namespace) -> bool | dict[str, str]:
    return dict(arguments.state) or bool(arguments.stream)


def background_of(arguments: argparse.Namespace) -> Path | str | None:
    """A recording is cut into frames as the input is, unless it has options of its own for that."""
    from onnxcshap.inputs.formats.readers import cut_like

    if not (arguments.background and arguments.input):
        return arguments.background or None
    text = str(arguments.background)
    prefix = "paired:" * (text.startswith("paired:") and not arguments.background.exists())
    with contextlib.suppress(InputError):  # it names no file, which reading it will say
        return prefix + cut_like(text.removeprefix(prefix), arguments.input)
    return text
