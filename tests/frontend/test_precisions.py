"""Quantised and half-precision models."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from measures import relative_error
from onnx import TensorProto
from small_models import (
    MICROSOFT,
    assert_same_parts,
    assert_sums,
    explained,
    model_of,
    normal,
    samples_for,
)

from onnxcshap.errors import InputError

STEP, ZERO = np.float32(0.031), np.uint8(120)
IN, OUT = (STEP, ZERO), (np.float32(0.057), np.uint8(131))
WEIGHT_STEP = np.float32(0.0043)


def levels(*shape, dtype=np.uint8):
    bounds = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(0).integers(bounds.min, bounds.max, shape).astype(dtype)


def between_integers(op_type, *others, out=OUT, **attributes):
    """Quantises x, applies an operator on integers, and dequantises. "x" is x again."""

    def body(x):
        q = x.op("QuantizeLinear", *IN)
        operands = [q if isinstance(other, str) else other for other in others]
        return x.graph.op(op_type, *operands, **attributes).op("DequantizeLinear", *out)

    return body


def microsoft(op_type, *others, **attributes):
    return between_integers(op_type, *others, domain=MICROSOFT, **attributes)


def dynamic(op_type, weights):
    def body(x):
        q, scale, zero = x.op("DynamicQuantizeLinear", results=3)
        sums = q.op(op_type, weights, zero, ZERO).op("Cast", to=TensorProto.FLOAT)
        return sums * (scale * WEIGHT_STEP)

    return body


def round_trip(scale, zero, **attributes):
    return lambda x: x.op("QuantizeLinear", scale, zero, **attributes).op(
        "DequantizeLinear", scale, zero, **attributes
    )


def dynamic_lstm(x):
    steps = x.op("Transpose", perm=[1, 0, 2])
    quantisation = [WEIGHT_STEP[None], ZERO[None]] * 2
    operands = levels(1, 6, 12), levels(1, 3, 12), normal(1, 24), *[None] * 4, *quantisation
    return steps.op("DynamicQuantizeLSTM", *operands, hidden_size=3, domain=MICROSOFT)


FILTERS = (levels(3, 4, 2), WEIGHT_STEP, ZERO)
MATRIX = (levels(6, 5), WEIGHT_STEP, ZERO)
PROBABILITY = (np.float32(1 / 256), np.uint8(0))
QUANTISED = {
    "per axis": round_trip(abs(normal(4)) / 50, levels(4, dtype=np.int8)),
    "int16": round_trip(STEP, np.int16(-300)),
    "int4 blocks": round_trip(
        abs(normal(1, 4, 2)), levels(1, 4, 2, dtype=ml_dtypes.int4), axis=2, block_size=4
    ),
    "conv": between_integers("QLinearConv", "x", *IN, *FILTERS, *OUT, np.int32([9, -999, 0])),
    "matmul": between_integers("QLinearMatMul", "x", *IN, *MATRIX, *OUT),
    "add": microsoft("QLinearAdd", "x", *IN, levels(6), *IN, *OUT),
    "mul": microsoft("QLinearMul", "x", *IN, "x", *IN, *OUT),
    "leaky ReLU": microsoft("QLinearLeakyRelu", "x", *IN, *OUT, alpha=0.3),
    "mean": microsoft("QLinearGlobalAveragePool", "x", *IN, *OUT),
    "softmax": microsoft("QLinearSoftmax", "x", *IN, *PROBABILITY, out=PROBABILITY, opset=13),
    "concat": microsoft("QLinearConcat", *OUT, "x", *IN, "x", *OUT, axis=1),
    "where": microsoft("QLinearWhere", normal(6) > 0, "x", *IN, levels(6), *IN, *OUT),
    "gemm": lambda x: microsoft("QGemm", "x", *IN, *MATRIX, np.int32([999] * 5), *OUT, alpha=0.5)(
        x.op("Flatten", axis=2)
    ),
    "dynamic conv": dynamic("ConvInteger", FILTERS[0]),
    "dynamic matmul": dynamic("MatMulInteger", MATRIX[0]),
    "fused dynamic matmul": lambda x: x.op(
        "DynamicQuantizeMatMul", *MATRIX, normal(5), domain=MICROSOFT
    ),
    "attention": lambda x: x.op("QuantizeLinear", *IN).op(
        "QAttention",
        levels(6, 18),
        normal(18),
        STEP,
        WEIGHT_STEP,
        None,
        ZERO,
        ZERO,
        num_heads=2,
        domain=MICROSOFT,
    ),
    "channels-last pool": microsoft("NhwcMaxPool", "x", kernel_shape=[2]),
    "dynamic LSTM": dynamic_lstm,
    "4-bit weights": lambda x: x.op(
        "MatMulNBits", levels(5, 1, 8), normal(5), K=6, N=5, bits=4, block_size=16, domain=MICROSOFT
    ),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_sums(name):
    assert_sums(model_of(QUANTISED[name], [4, 6], 21))


def test_a_range_whose_ends_both_round_up():
    model = model_of(QUANTISED["dynamic matmul"], [4, 6])
    inputs, background = samples_for(model)
    assert_sums(model, np.clip(inputs * 200, -127.5, 127.5), background)


@pytest.mark.parametrize("size", [0, 1e-6, 1, 30])
def test_a_dynamic_scale_takes_only_rounding_errors(size):
    weights = (MATRIX[0].astype(np.float32) - ZERO) * WEIGHT_STEP
    model = model_of(QUANTISED["dynamic matmul"], [4, 6])
    inputs, background = samples_for(model)
    exact = explained(
        model_of(lambda x: x.op("MatMul", weights), [4, 6]), inputs, background * size
    )
    assert relative_error(assert_sums(model, inputs, background * size).parts, exact.parts) < 0.03


@pytest.mark.parametrize("mode", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_complex_network(shared, tmp_path, mode):
    quantization = pytest.importorskip("onnxruntime.quantization")
    folder, path = shared / "cases/crelu-trailing", tmp_path / "model.onnx"
    (inputs,), (background,) = (
        np.load(folder / f"{n}.npz").values() for n in ("inputs", "background")
    )
    model = onnx.load(folder / "model.onnx")
    name = model.graph.input[0].name

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: sample[None]} for sample in background])

        def get_next(self):
            return next(self.feeds, None)

    types = {"weight_type": quantization.QuantType.QUInt8}
    if mode == "dynamic":
        quantization.quantize_dynamic(model, path, **types)
    else:
        types["activation_type"] = types["weight_type"]
        quantization.quantize_static(model, path, Reader(), quantization.QuantFormat[mode], **types)
    e = assert_sums(onnx.load(path), inputs, background, [0, 2])
    assert np.iscomplexobj(e.data)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
class TestNarrowFloats:
    def test_a_model_is_its_wide_twin_on_rounded_data(self, dtype):
        def twin(stored):
            def weights(*shape):
                return (normal(*shape) * 9).astype(dtype).astype(stored)

            def body(x):
                y = x.op("Conv", weights(4, 4, 3), weights(4))
                y = y.op("BatchNormalization", *[abs(weights(4))] * 4)
                y = y.op("LayerNormalization", weights(4)).op("Gelu").op("MatMul", weights(4, 3))
                return y.op("AveragePool", kernel_shape=[3]).op("Einsum", equation="bij->bi")

            return model_of(body, [4, 6], dtype=stored)

        narrow, wide = twin(dtype), twin(np.float32)
        rounded = [array.astype(np.float32) for array in samples_for(narrow, dtype)]
        assert_same_parts(explained(narrow), explained(wide, *rounded))
        assert_same_parts(explained(narrow, *samples_for(narrow, dtype)), explained(narrow))

    def test_a_cast_rounds_as_the_type_does(self, dtype):
        info = ml_dtypes.finfo(dtype)
        powers = np.exp2(np.linspace(info.minexp + 1, info.maxexp - 2, 24).round())[:, None]
        near = 1 + float(info.eps) * np.array([0, 0.5, 1.5, 0.51, -0.25, -0.3, 37.3])
        tiny = np.finfo(np.float16).smallest_subnormal * np.array([0, 0.5, 0.6, 1.5, 99.4])
        numbers = np.float32([*(powers * near).ravel(), *-powers.ravel() * 1.3, *tiny])
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        e = explained(model_of(lambda x: x.op("Cast", to=to), numbers.shape), numbers[None])
        np.testing.assert_array_equal(e.outputs[0], numbers.astype(dtype).astype(np.float32))


def test_what_overflows_float16_is_refused():
    large = np.float32([[1, 65520]])
    with pytest.raises(InputError, match="too large for float16"):
        explained(model_of(lambda x: x.op("Relu"), [2], dtype=np.float16), large)
    with pytest.raises(InputError, match="not finite at sample 0, from Cast"):
        explained(model_of(lambda x: x.op("Cast", to=TensorProto.FLOAT16), [2]), large)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("end", "step", "kept"), [(1e9, 1, [2, 3, 4]), (-1e9, -1, [2, 1, 0])])
def test_a_slice_whose_end_overflows_float16_still_runs_to_the_end(end, step, kept):
    def body(x):
        half = x.graph.op("Cast", np.float32([end]), to=TensorProto.FLOAT16)
        return x.op("Slice", [2], half.op("Cast", to=TensorProto.INT64), [1], [step])

    inputs = normal(1, 5)
    np.testing.assert_array_equal(explained(model_of(body, [5]), inputs).outputs, inputs[:, kept])


def rounded_by_onnx(x):
    return x.op("QuantizeLinear", *IN).op("DequantizeLinear", *IN)


def rounded_by_qonnx(x):
    return x.op("Quant", STEP, 0.0, 8.0, signed=1, narrow=0, domain="qonnx.custom_op.general")


@pytest.mark.parametrize("quantiser", [rounded_by_onnx, rounded_by_qonnx])
def test_rounding_in_many_layers_does_not_drown_the_values(quantiser):
    """Rotations keep each feature's exact value. Secants across the levels would miss it widely."""
    turns = [np.linalg.qr(normal(24, 24, seed=seed))[0] for seed in range(12)]

    def body(x):
        for turn in turns:
            x = quantiser(x.op("MatMul", turn))
        return x

    x, r = normal(8, 24) / 2, normal(1, 24, seed=1) / 2
    e = explained(model_of(body, [24], 21), x, r, [0])
    exact = (x - r) * np.linalg.multi_dot(turns)[:, 0]
    errors = np.linalg.norm(e.values[..., 0] - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert errors.max() < 0.1 and abs(e.residual).max() < 1e-5
