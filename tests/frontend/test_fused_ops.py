"""Norms, attention and ONNX Runtime's fused operators, against their spelled-out forms."""

import numpy as np
import onnx
import pytest
from small_models import (
    MICROSOFT,
    assert_same_parts,
    assert_sums,
    explained,
    model_of,
    normal,
    samples_for,
)

from onnxcshap.errors import UnsupportedError

GAIN, SHIFT, BIAS = (normal(6, seed=seed) for seed in range(3))
FILTERS, MATRIX = normal(4, 4, 3), normal(6, 6)
FUTURE = np.triu(np.ones((4, 4), bool), 1)


def fused(op_type, x, *others, **attributes):
    return x.op(op_type, *others, domain=MICROSOFT, **attributes)


def unit_size(x, axes=(-1,), epsilon=1e-5):
    return x / (x.op("Pow", 2.0).op("ReduceMean", axes) + epsilon).op("Sqrt")


def standardised(x, axes=(-1,), epsilon=1e-5):
    return unit_size(x - x.op("ReduceMean", axes), axes, epsilon)


def gelu(x):
    return x * ((x / 2**0.5).op("Erf") + 1.0) * 0.5


def attended(q, k, v, bias=0.0):
    def heads(x, order):
        return x.op("Reshape", [1, 4, 2, 3]).op("Transpose", perm=order)

    scores = heads(q, [0, 2, 1, 3]).op("MatMul", heads(k, [0, 2, 3, 1])) / 3**0.5
    y = (scores + bias).op("Softmax").op("MatMul", heads(v, [0, 2, 1, 3]))
    return y.op("Transpose", perm=[0, 2, 1, 3]).op("Reshape", [1, 4, 6])


def masked(filler, hidden=FUTURE):
    return np.where(hidden, filler, 0).astype(np.float32)


def attention(x, *mask, **attributes):
    return x.op("Attention", x * GAIN, x, *mask, q_num_heads=2, kv_num_heads=2, **attributes)


def rotated(x):
    return x.op("RotaryEmbedding", *normal(2, 1, 4, 3), num_heads=1)


PAIRS = {
    "layer norm": (
        lambda x: x.op("LayerNormalization", GAIN, SHIFT),
        lambda x: standardised(x) * GAIN + SHIFT,
    ),
    "RMS norm": (lambda x: x.op("RMSNormalization", GAIN), lambda x: unit_size(x) * GAIN),
    "instance norm": (
        lambda x: x.op("InstanceNormalization", GAIN[:4], SHIFT[:4]),
        lambda x: standardised(x) * GAIN[:4, None] + SHIFT[:4, None],
    ),
    "group norm": (
        lambda x: x.op("GroupNormalization", GAIN[:4], np.zeros(4, np.float32), num_groups=2),
        lambda x: (
            standardised(x.op("Reshape", [1, 2, 12])).op("Reshape", [1, 4, 6]) * GAIN[:4, None]
        ),
    ),
    "L2 norm": (lambda x: x.op("LpNormalization"), lambda x: x / x.op("ReduceL2", [-1])),
    "skip layer norm": (
        lambda x: fused("SkipLayerNormalization", x, x * x, GAIN, SHIFT, BIAS, epsilon=1e-5),
        lambda x: standardised(x + BIAS + x * x) * GAIN + SHIFT,
    ),
    "skip RMS norm": (
        lambda x: fused("SkipSimplifiedLayerNormalization", x, x * x, GAIN, epsilon=1e-5),
        lambda x: unit_size(x + x * x) * GAIN,
    ),
    "bias GELU": (lambda x: fused("BiasGelu", x, BIAS), lambda x: gelu(x + BIAS)),
    "fast GELU": (lambda x: fused("FastGelu", x), lambda x: x.op("Gelu", approximate="tanh")),
    "quick GELU": (lambda x: fused("QuickGelu", x), lambda x: x * (x * 1.702).op("Sigmoid")),
    "conv": (
        lambda x: fused("FusedConv", x, FILTERS, activation="Clip", activation_params=[-1.0, 2.0]),
        lambda x: x.op("Conv", FILTERS).op("Clip", -1.0, 2.0),
    ),
    "gemm": (
        lambda x: fused(
            "FusedGemm", x.op("Flatten", axis=2), MATRIX, activation="Elu", activation_alpha=0.3
        ),
        lambda x: x.op("MatMul", MATRIX).op("Elu", alpha=0.3),
    ),
    "matmul": (
        lambda x: fused("FusedMatMul", x, x, transA=1, alpha=0.5),
        lambda x: x.op("Transpose", perm=[0, 2, 1]).op("MatMul", x) * 0.5,
    ),
    "causal attention": (
        lambda x: attention(x, is_causal=1),
        lambda x: attended(x, x * GAIN, x, masked(-np.inf)),
    ),
    "masked attention": (
        lambda x: attention(x, ~FUTURE),
        lambda x: attended(x, x * GAIN, x, masked(-1e9)),
    ),
    "multi-head attention": (
        lambda x: fused(
            "MultiHeadAttention", x, x, x, np.tile(BIAS, 3), np.int32([3]), num_heads=2
        ),
        lambda x: attended(x + BIAS, x + BIAS, x + BIAS, masked(-1e4, np.arange(4) >= 3)),
    ),
    "projected attention": (
        lambda x: fused(
            "Attention", x, np.tile(MATRIX, 3), np.tile(BIAS, 3), num_heads=2, unidirectional=1
        ),
        lambda x: attended(*[x.op("MatMul", MATRIX) + BIAS] * 3, masked(-np.inf)),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_fused_has_the_values_of_spelled_out(name):
    whole, spelled = (model_of(body, [4, 6]) for body in PAIRS[name])
    assert_same_parts(assert_sums(whole), explained(spelled))


@pytest.mark.parametrize(
    ("body", "shape", "opset"),
    [
        (lambda x: x.op("LRN", size=3, alpha=0.5), [5, 2, 3], 13),
        (lambda x: x.op("MeanVarianceNormalization"), [3, 2, 3], 13),
        (lambda x: x.op("LpNormalization", p=1, axis=1), [3, 4], 13),
        (lambda x: x.op("BatchNormalization", *[abs(MATRIX)] * 4, spatial=0), [6, 6], 7),
        (lambda x: (rotated(x) * x).op("ReduceSum", [1, 2]), [4, 6], 23),
        (lambda x: attention(x, softcap=2.0), [4, 6], 23),
        (lambda x: (x * 300.0).op("Softmax"), [4, 6], 13),
        (lambda x: (x * 30.0 + masked(-np.inf)).op("Softmax"), [4, 4], 13),
        (lambda x: (x * 30.0 + masked(-1e9)).op("Softmax"), [4, 4], 13),
        (lambda x: x.graph.op("Where", FUTURE, -np.inf, x).op("Softmax"), [4, 4], 13),
    ],
)
def test_sums(body, shape, opset):
    assert_sums(model_of(body, shape, opset))


def test_embeddings_fused_with_their_layer_norm():
    def whole(tokens):
        operands = None, normal(9, 6), normal(4, 6), None, GAIN, SHIFT
        return fused("EmbedLayerNormalization", tokens, *operands, epsilon=1e-5, results=2)[0]

    def spelled(tokens):
        rows = tokens.graph.op("Gather", normal(9, 6), tokens)
        return standardised(rows + normal(4, 6)) * GAIN + SHIFT

    data = np.int32([[3, 1, 8, 1]]), np.int32([[0, 0, 0, 0], [2, 5, 8, 7]])
    models = [model_of(body, [4], dtype=np.int32) for body in (whole, spelled)]
    assert_same_parts(assert_sums(models[0], *data), explained(models[1], *data))


@pytest.mark.parametrize("mask", [~FUTURE, masked(-1e9), masked(-np.inf)])
def test_a_mask_that_is_an_input(mask):
    def body(x):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(mask.dtype)
        return attention(x, x.graph.input("mask", [1, 4, 4], 1, element_type))

    causal = model_of(lambda x: attention(x, is_causal=1), [4, 6])
    inputs, background = samples_for(causal)
    given = {"x": inputs, "mask": mask[None, None]}
    e = explained(model_of(body, [4, 6]), given, {"x": background}, fixed="mask")
    assert_same_parts(e, explained(causal))


def test_a_query_that_sees_no_key_gets_nothing():
    e = explained(model_of(lambda x: attention(x, FUTURE), [4, 6]))
    assert not e.parts["x"][..., -6:].any()
    assert e.parts["x"][..., :-6].any((0, 1, 2)).all()


def optimised(model, level, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(path)


@pytest.mark.parametrize(
    ("folder", "level"),
    [
        ("cases/pool2-channels", "ORT_ENABLE_ALL"),
        ("cases/cardioid-split", "ORT_ENABLE_ALL"),
        ("exports/cm_attn_legacy_dyn_functions", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_optimising_keeps_the_values(shared, tmp_path, folder, level):
    model = onnx.load(shared / folder / "model.onnx")
    data = [dict(np.load(shared / folder / f"{name}.npz")) for name in ("inputs", "background")]
    faster = optimised(model, level, tmp_path / "model.onnx")
    assert_same_parts(explained(faster, *data, [0]), explained(model, *data, [0]))


def test_channel_blocks_with_pools_and_depthwise_filters(tmp_path):
    def body(x):
        y = x.op("Conv", normal(20, 3, 3, 3), normal(20), pads=[1] * 4).op("Relu")
        y = y.op("Conv", normal(20, 1, 3, 3), group=20, pads=[1] * 4) + y
        y = y.op("Resize", None, np.float32([1, 1, 2, 2]), **upsampling)
        y = y.op("AveragePool", kernel_shape=[3, 3]).op("MaxPool", kernel_shape=[2, 2])
        return y.op("Conv", normal(3, 20, 1, 1)).op("GlobalAveragePool")

    upsampling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    model = model_of(body, [3, 4, 4], 17)
    faster = optimised(model, "ORT_ENABLE_ALL", tmp_path / "model.onnx")
    assert_same_parts(explained(faster), explained(model))


def test_an_unknown_block_size_is_refused_with_advice():
    model = model_of(
        lambda x: x.op("Conv", normal(16, 16, 1, 1), domain="com.microsoft.nchwc"), [16, 2, 2]
    )
    with pytest.raises(UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        explained(model, *samples_for(model))
