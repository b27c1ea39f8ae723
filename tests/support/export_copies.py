"""Honest copies of a model, made by the tools that teams use."""

import onnx
import pytest


def float16_copy(model, feeds=None, folder=None):
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    return converter.convert_float_to_float16(copy, keep_io_types=True)


def optimised_copy(model, feeds, folder):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "copy.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "copy.onnx")


def int8_copy(mode):
    """`mode` is "dynamic", "QDQ" or "QOperator". `feeds` calibrate the last two."""

    def copy(model, feeds, folder):
        quantization = pytest.importorskip("onnxruntime.quantization")
        source, path = folder / "source.onnx", folder / "copy.onnx"
        onnx.save(model, source)

        class Reader(quantization.CalibrationDataReader):
            remaining = iter(feeds)

            def get_next(self):
                return next(self.remaining, None)

        unsigned = quantization.QuantType.QUInt8
        if mode == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=unsigned)
        elif mode == "QDQ":
            quantization.quantize_static(source, path, Reader())
        else:
            form = quantization.QuantFormat.QOperator
            types = {"weight_type": unsigned, "activation_type": unsigned}
            quantization.quantize_static(source, path, Reader(), form, **types)
        return onnx.load(path)

    return copy


COPIES = {
    "float16": float16_copy,
    "optimised": optimised_copy,
    **{f"int8-{mode}": int8_copy(mode) for mode in ("dynamic", "QDQ", "QOperator")},
}
