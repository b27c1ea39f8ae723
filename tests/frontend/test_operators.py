"""Small models of each operator, explained from end to end and judged by ONNX Runtime."""

import numpy as np
import pytest
from graphs import Graph
from judge import assert_sums_match, run_one_at_a_time
from measures import relative_error
from onnx import TensorProto

from onnxcshap import Explainer
from onnxcshap.errors import InputError, ModelError, UnsupportedError

IMAGE = (4, 4, 6)
EMPTY = np.zeros(0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def node(op_type, *operands, shape=IMAGE, opset=20, **attributes):
    """A model of one node, whose first input is the data."""
    return lambda x: x.op(op_type, *operands, **attributes), shape, opset


def model_of(build, shape, opset=20):
    graph = Graph()
    y = build(graph.input("x", shape, batch=1))
    return graph.model(y.op("Reshape", [1, -1]), [None], opset)


def resize(mode, transformation, scales=(1.7, 0.6), **attributes):
    attributes |= {"mode": mode, "coordinate_transformation_mode": transformation}
    return node("Resize", [0, 0, 0.1, -0.2, 1, 1, 0.8, 0.9], [1.0, 1, *scales], **attributes)


def scatter(reduction):
    indices = [[[0, 2, 2, 0], [1, 1, 1, 3]]]
    return lambda x: x.op("ScatterElements", indices, x * 0.7, axis=2, reduction=reduction)


def unpool(kernel):
    def build(x):
        window = {"kernel_shape": [kernel] * 2, "strides": [2, 2]}
        pooled, indices = x.op("MaxPool", results=2, **window)
        return pooled.op("Tanh").op("MaxUnpool", indices, **window)

    return build


def shuffled_sequence(x):
    pieces = x.op("SplitToSequence", axis=1, keepdims=0)
    moved = pieces.op("SequenceErase", 0).op("SequenceInsert", pieces.op("SequenceAt", 0), -1)
    return moved.op("ConcatFromSequence", axis=2, new_axis=1)


def codebook(x):
    return x.graph.op("Gather", normal(0, 6, 3), x.op("ArgMax", axis=-1))


TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]
GRID, FILTERS = normal(0, 1, 3, 5, 2), normal(0, 4, 3, 3, 2)
LINEAR = {
    "ConvTranspose 1d": node("ConvTranspose", normal(0, 2, 3, 4), shape=(2, 5), strides=[3]),
    "ConvTranspose 3d": node("ConvTranspose", normal(0, 2, 1, 2, 3, 2), shape=(2, 2, 3, 2)),
    "ConvTranspose grouped": node(
        "ConvTranspose", FILTERS, normal(1, 6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1]
    ),
    **{
        f"ConvTranspose {attributes}": node("ConvTranspose", FILTERS, strides=[2, 3], **attributes)
        for attributes in (
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER"},
            {"output_padding": [1, 2]},
            {"output_shape": [8, 14]},
        )
    },
    **{
        f"Resize {mode} {transformation}": resize(mode, transformation)
        for mode in ("nearest", "linear", "cubic")
        for transformation in (*TRANSFORMATIONS, "align_corners", "tf_crop_and_resize")
    },
    "Resize antialias": resize("cubic", "half_pixel", (0.8, 0.4), antialias=1),
    "Resize 10": node("Resize", [1, 1, 1.5, 0.6], opset=10),
    "Upsample 7": node("Upsample", scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    "Upsample 9": node("Upsample", [1, 1, 2, 1.5], opset=9),
    **{
        f"GridSample {mode} {padding} {corners}": node(
            "GridSample", GRID, mode=mode, padding_mode=padding, align_corners=corners
        )
        for mode in ("nearest", "linear", "cubic")
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    },
    "AffineGrid": node("AffineGrid", [1, 1, 3, 4], shape=(2, 3)),
    "DepthToSpace": node("DepthToSpace", blocksize=2, mode="CRD"),
    "SpaceToDepth": node("SpaceToDepth", blocksize=2),
    "Trilu": node("Trilu", 1, upper=0),
    "ReverseSequence": node("ReverseSequence", [3], batch_axis=0, time_axis=1),
    "CenterCropPad": node("CenterCropPad", [7, 3], axes=[2, 3]),
    "Col2Im": node("Col2Im", [3, 4], [2, 2], shape=(8, 6)),
    **{
        f"Pad {mode}": node("Pad", [0, 0, 2, -1, 0, 0, 1, 2], mode=mode)
        for mode in ("constant", "reflect", "edge")
    },
    "Pad 7": node("Pad", pads=[0, 0, 2, 0, 0, 0, 1, 2], value=3.0, opset=7),
    "CumSum": node("CumSum", 2, exclusive=1, reverse=1),
    "scatter add": (scatter("add"), (2, 4), 20),
    "sequence": (shuffled_sequence, IMAGE, 20),
}
NOT_LINEAR = {
    **{name: node(name) for name in ("Selu", "Celu", "Mish", "Softsign", "ThresholdedRelu")},
    "Shrink": node("Shrink", bias=0.2),
    "Gelu": node("Gelu", approximate="tanh"),
    "Hardmax": node("Hardmax", axis=2),
    "Hardmax 11": node("Hardmax", axis=2, opset=11),
    "ReduceProd": node("ReduceProd", [2], shape=(3, 5)),
    "ReduceLogSumExp": node("ReduceLogSumExp", [1, 3]),
    "ReduceLogSumExp saturated": (lambda x: (x * 300.0).op("ReduceLogSumExp", [3]), IMAGE, 20),
    "LpPool": node("LpPool", kernel_shape=[2, 3], p=3),
    "GlobalLpPool": node("GlobalLpPool"),
    **{f"scatter {name}": (scatter(name), (2, 4), 20) for name in ("mul", "max", "min")},
    "MaxUnpool": (unpool(2), IMAGE, 20),
    "MaxUnpool overlapping": (unpool(3), (2, 5, 7), 20),
    "OneHot": (lambda x: x.op("ArgMax", axis=2).op("OneHot", 4, [0.5, 2]), IMAGE, 20),
    "codebook": (codebook, IMAGE, 20),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_operators_give_their_exact_contributions(name):
    model, shape = model_of(*LINEAR[name]), LINEAR[name][1]
    x, references = normal(1, 1, *shape), normal(2, 3, *shape)
    probes = np.eye(x.size + 1, x.size, dtype=np.float32).reshape(-1, *shape)  # the last is 0
    responses = run_one_at_a_time(model, {"x": probes})[0][:, 0]
    expected = (responses[:-1] - responses[-1]) * (x - references.mean(0)).reshape(-1, 1)
    explanation = Explainer(model, references)(x, targets="all")
    assert relative_error(explanation.parts["x"].reshape(expected.shape), expected) <= 1e-5
    assert_sums_match(model, {"x": x}, {"x": references}, explanation)


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_contributions_sum_to_the_change_in_the_output(name):
    model, shape = model_of(*NOT_LINEAR[name]), NOT_LINEAR[name][1]
    x, references = normal(1, 2, *shape), normal(2, 3, *shape)
    explanation = Explainer(model, references)(x, targets="all")
    assert_sums_match(model, {"x": x}, {"x": references}, explanation)


def test_a_resized_complex_image_keeps_its_activation_whole():
    def mod_relu_after(linear):
        def build(x):
            z = linear(x)
            magnitude = z.op("ReduceL2", [1])
            return z * (magnitude - 0.5).op("Relu") / magnitude

        model = model_of(build, (2, 3, 4))
        explainer = Explainer(model, normal(2, 3, 2, 3, 4), layout="axis:1")
        return explainer(normal(1, 1, 2, 3, 4), targets="all").parts

    def stretch(x):
        return x.op("Resize", EMPTY, [1.0, 1, 1, 2], mode="linear")

    rows = np.eye(4, dtype=np.float32).reshape(4, 1, 1, 4)
    matrix = run_one_at_a_time(model_of(stretch, (1, 1, 4)), {"x": rows})[0][:, 0]
    expected = mod_relu_after(lambda x: x.op("MatMul", matrix))
    assert relative_error(mod_relu_after(stretch), expected) <= 1e-5


def embedding_model():
    graph = Graph()
    tokens = graph.input("tokens", [4], element_type=TensorProto.INT64)
    hidden = graph.op("Gather", normal(0, 9, 5), tokens).op("LeakyRelu").op("Flatten")
    return graph.model(hidden.op("Gemm", normal(1, 20, 3)).op("Tanh"), [3])


def test_tokens_share_the_change_and_an_unchanged_one_gets_nothing():
    model = embedding_model()
    tokens, references = np.int64([[4, 1, -1, 3], [0, 1, 8, 8]]), np.int64([[0, 1, 2, 3], [5] * 4])
    references[:, 1] = 1
    explanation = Explainer(model, references)(tokens, targets="all")
    assert_sums_match(model, {"tokens": tokens}, {"tokens": references}, explanation)
    assert not explanation.values[:, 1].any()


@pytest.mark.parametrize(
    ("token", "reference", "message"),
    [(9, 0, "sample 0, Gather 'Gather0' reads token 9"), (0, -10, "reference 0, .* token -10")],
)
def test_a_token_outside_the_table_is_named(token, reference, message):
    with pytest.raises(InputError, match=f"{message} from a table of 9 rows"):
        Explainer(embedding_model(), np.int64([[reference, 1, 2, 3]]))(np.int64([[token, 2, 2, 2]]))


def last_frame_model():
    graph = Graph()
    frames = graph.input("x", [5, 3], batch=1).op("Tanh")
    length = graph.input("length", [], batch=1, element_type=TensorProto.INT64)
    return graph.model(frames.op("Gather", length - 1, axis=1).op("Flatten"), [3])


def test_a_length_input_picks_the_frame_that_is_explained():
    x, r = normal(1, 2, 5, 3), normal(2, 1, 5, 3)
    explainer = Explainer(last_frame_model(), {"x": r, "length": np.int64([5])})
    found = explainer({"x": x, "length": np.int64([2, 4])}, targets=[1]).parts["x"][..., 0]
    expected = np.zeros_like(x)
    expected[[0, 1], [1, 3], 1] = (np.tanh(x) - np.tanh(r))[[0, 1], [1, 3], 1]
    assert relative_error(found, expected) <= 1e-5


def test_a_length_beyond_the_frames_is_an_error():
    with pytest.raises(InputError, match="sample 0, from Gather"):
        Explainer(last_frame_model())({"x": normal(1, 1, 5, 3), "length": np.int64([6])})


def explain(build, opset=20):
    return Explainer(model_of(build, (2, 2), opset))(normal(1, 1, 2, 2), targets="all")


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        *[(name, [], {"shape": [2]}) for name in ("RandomNormal", "RandomUniform")],
        *[
            (name, [[[0.5, 0.5]]], {})
            for name in ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
        ],
    ],
)
def test_random_operators_are_refused_even_on_constants(op_type, operands, attributes):
    with pytest.raises(UnsupportedError, match=f"{op_type} .*random"):
        explain(lambda x: x + x.graph.op(op_type, *operands, **attributes))


@pytest.mark.parametrize("op_type", ["NonZero", "Unique", "NonMaxSuppression", "Compress"])
def test_shapes_that_depend_on_the_data_are_refused(op_type):
    with pytest.raises(UnsupportedError, match=f"{op_type} .*shape of its result depends"):
        explain(lambda x: x.op(op_type, *[x] * (op_type not in ("NonZero", "Unique"))))


def test_a_shape_that_depends_on_constants_is_folded():
    explanation = explain(lambda x: x.op("Gather", x.graph.op("NonZero", [0, 3]), axis=2))
    np.testing.assert_array_equal(explanation.outputs, normal(1, 1, 2, 2)[..., 1])


HUGE = 2**40
TOO_LARGE = {
    "window": lambda x: x.graph.op("HannWindow", HUGE),
    "mel": lambda x: x.graph.op("MelWeightMatrix", 2**20, 2**20, 8000, 0.0, 4000.0),
    "OneHot": lambda x: x.graph.op("OneHot", [1], HUGE, [0.0, 1.0]),
    "Resize": lambda x: x.op("Resize", EMPTY, [1, 1, 1e12], mode="linear"),
    "ConvTranspose": lambda x: x.op("ConvTranspose", normal(0, 2, 1, 2), strides=[HUGE]),
    "Col2Im": lambda x: x.op("Col2Im", [HUGE], [2]),
    "MaxUnpool": lambda x: x.op("MaxUnpool", [[[0, 1], [2, 3]]], [1, 2, HUGE], kernel_shape=[2]),
    "CenterCropPad": lambda x: x.op("CenterCropPad", [1, 2, HUGE]),
    "AffineGrid": lambda x: x.op("AffineGrid", [1, 1, HUGE, 2]),
    "folded": lambda x: x.graph.op(
        "RoiAlign", normal(0, 1, 1, 2, 2), [[0.0, 0, 1, 1]], [0], output_height=HUGE
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_past_the_limit_is_refused_before_it_is_allocated(name):
    with pytest.raises(ModelError, match="past the limit"):
        explain(TOO_LARGE[name])
