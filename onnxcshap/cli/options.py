"""The options that set up an Explainer, for every command that needs one."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcshap.methods.options import OPTIONS

if TYPE_CHECKING:
    from onnxcshap.explainer import Explainer

DATA_HELP = (
    "Data is NumPy, MATLAB, HDF5, SigMF, raw IQ, WAV, PNG, JPEG or ONNX .pb, or a folder of one. "
    "Write FILE:NAME for one of several arrays, and FILE:OPTION=VALUE,... for options, as in "
    "train.h5:iq,take=100 for a seeded subsample. See docs/formats.md."
)
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DATA_HELP
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    add = parser.add_argument_group("what is explained").add_argument
    add(
        "--layout",
        help="where the input keeps real and imaginary parts: real, inputs, inputs:RE,IM, axis:K, "
        "halves:K or interleaved:K, with K an axis (default: found from the graph)",
    )
    add("--output-tensor", metavar="NAME", help="the tensor to explain (default: the first output)")
    add(
        "--fixed",
        action="append",
        default=[],
        metavar="NAME",
        help="hold this input at the sample's value; repeat for several",
    )


def add_background_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--background",
        type=Path,
        metavar="B",
        help="references: zeros (the default), data as for --input, or phase-scrambled[:copies=N]",
    )


def add_split_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--split",
        choices=("real-first", "symmetric"),
        default="real-first",
        help="how an activation divides its change between the parts (default: %(default)s)",
    )


def add_memory_option(group: argparse._ArgumentGroup, default: str | None = None) -> None:
    group.add_argument(
        "--memory-limit",
        type=byte_size,
        default=default,
        metavar="SIZE",
        help="working memory, such as 512M or 4G "
        f"(default: {default or '2G on a CPU, and up to half of what is free on a GPU'})",
    )


def add_running_options(
    parser: argparse.ArgumentParser, dtype: str = "float32"
) -> argparse._ArgumentGroup:
    add = (group := parser.add_argument_group("how it runs")).add_argument
    add("--device", default="auto", metavar="D", help="auto (the default), cpu, cuda or cuda:N")
    add("--dtype", choices=("float32", "float64"), default=dtype, help="default: %(default)s")
    add_memory_option(group)
    add(
        "--time-limit",
        type=float,
        default=24.0,
        metavar="HOURS",
        help="refuse a job that would take longer (default: 24)",
    )
    add("--threads", type=positive_integer, metavar="N", help="CPU threads (default: all cores)")
    return group


def add_group_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--groups",
        metavar="G",
        help="group the features: channel, band:WIDTH, patch:SIZE, or a .npy or .npz mask",
    )


def add_method_option(group: argparse._ArgumentGroup, name: str) -> None:
    option, flag = OPTIONS[name], f"--{name.replace('_', '-')}"
    if option.parse is None:
        group.add_argument(flag, action="store_true", default=None, help=option.purpose)
    else:
        group.add_argument(flag, type=option.parse, metavar=name[0].upper(), help=option.purpose)


def add_explainer_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add = (group := parser.add_argument_group("how it is explained")).add_argument
    add_background_option(group)
    add(
        "--method",
        default="deepcshap",
        metavar="M",
        help="one of those that `onnxcshap methods` lists (default: %(default)s)",
    )
    add_split_option(group)
    add_group_options(group)
    add(
        "--layer",
        action="append",
        default=[],
        metavar="NAME",
        help="attribute to this inner tensor; give it twice for a real and an imaginary part",
    )
    group = parser.add_argument_group("options that only some methods take")
    for name in OPTIONS:
        add_method_option(group, name)
    add_running_options(parser).add_argument(
        "--tf32", action="store_true", help="let a GPU use its tensor cores, to about three digits"
    )


def read_groups(text: str | None) -> object:
    from onnxcshap.data.readers import read_data

    return read_data(text) if text and text.lower().endswith((".npy", ".npz")) else text


def build_explainer(arguments: argparse.Namespace) -> Explainer:
    from onnxcshap.explainer import Explainer

    return Explainer(arguments.model, arguments.background, **explainer_options(arguments))


def explainer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return dict(
        method=arguments.method,
        device=arguments.device,
        dtype=arguments.dtype,
        split=arguments.split,
        layout=arguments.layout,
        output=arguments.output_tensor,
        fixed=arguments.fixed,
        memory_limit=arguments.memory_limit,
        time_limit=arguments.time_limit,
        threads=arguments.threads,
        tf32=arguments.tf32,
        groups=read_groups(arguments.groups),
        layer=arguments.layer,
        **{name: given for name in OPTIONS if (given := getattr(arguments, name)) is not None},
    )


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
