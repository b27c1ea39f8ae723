"""Writes the graph as one file, or with its constants in a second file if one cannot hold them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from onnxcshap.files import atomic_write
from onnxcshap.frontend.model import quietly
from onnxcshap.graph.index import Array

OPSET, IR_VERSION = 18, 8

_PROTOBUF_LIMIT = 2**31 - 1
_TENSOR_OVERHEAD = 128  # bytes for a constant's name, shape and type
_SMALL = 1024  # bytes; shape inference needs the small constants in the graph itself
_ALIGNMENT = 4096  # lets a runtime map the file into memory


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _external(name: str, array: Array, file: BinaryIO, location: str) -> onnx.TensorProto:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor = onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return tensor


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
        for name, array in arrays.items():
            model.graph.initializer.append(
                _external(name, array, data[0], paths[1].name)
                if data and array.nbytes > _SMALL
                else numpy_helper.from_array(array, name)
            )
        file.write(model.SerializeToString())
        file.flush()
    return paths
