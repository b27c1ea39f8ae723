"""Writes the graph as one file, or with its constants in a second file if one cannot hold them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnxcshap.frontend.model import quietly
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import atomic_write

OPSET, IR_VERSION = 18, 8

_PROTOBUF_LIMIT = 2**31 - 1
_TENSOR_OVERHEAD = 128  # bytes for a constant's name, shape and type
_SMALL = 1024  # bytes; shape inference needs the small constants in the graph itself
_ALIGNMENT = 4096  # lets a runtime map the file into memory


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _described(name: str, array: Array) -> onnx.TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.TensorProto(name=name, dims=array.shape, data_type=kind)


def _write_numbers(array: Array, file: BinaryIO) -> None:
    file.write(
        np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data
    )


def _external(name: str, array: Array, file: BinaryIO, location: str) -> onnx.TensorProto:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor = _described(name, array)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    _write_numbers(array, file)
    return tensor


def _field_start(number: int, length: int) -> bytes:
    """In protobuf's encoding, what comes before the `length` bytes of a field below 16."""
    encoded = [number << 3 | 2]
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _write_with_constants(
    model: onnx.ModelProto, arrays: Mapping[str, Array], file: BinaryIO
) -> None:
    """Straight from the arrays: through a message, each would be in memory three times more."""
    starts = []
    for name, array in arrays.items():
        start = _described(name, array).SerializeToString()
        start += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, array.nbytes)
        length = len(start) + array.nbytes
        starts.append(_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, length) + start)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    length = len(graph) + sum(map(len, starts)) + sum(array.nbytes for array in arrays.values())
    file.write(model.SerializeToString())
    file.write(_field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for start, array in zip(starts, arrays.values(), strict=True):
        file.write(start)
        _write_numbers(array, file)


def save(graph: gs.Graph, arrays: Mapping[str, Array], description: str, path: Path) -> list[Path]:
    """Returns the files that it wrote."""
    with quietly():
        model = gs.export_onnx(graph, ir_version=IR_VERSION, doc_string=description)
    model.producer_name = "onnxcshap"
    del model.opset_import[:]
    model.opset_import.add(domain="", version=OPSET)
    size = model.ByteSize() + sum(array.nbytes + _TENSOR_OVERHEAD for array in arrays.values())
    paths = [path, data_path(path)] if size > _PROTOBUF_LIMIT else [path]
    with ExitStack() as stack:  # both are written before either takes its place, the data first
        file, *data = [stack.enter_context(atomic_write(each)) for each in paths]
        inline = {name: a for name, a in arrays.items() if not data or a.nbytes <= _SMALL}
        model.graph.initializer.extend(
            _external(name, array, data[0], paths[1].name)
            for name, array in arrays.items()
            if name not in inline
        )
        _write_with_constants(model, inline, file)
        file.flush()
    return paths
