"""TopK, inverses and sampling at varying coordinates, from end to end."""

import numpy as np
import pytest
import varying_reads
from exported import assert_matches_explainer
from graphs import Graph
from judge import assert_sums_match, run_one_at_a_time
from measures import relative_error
from varying_reads import dense, finished, inverted

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError

X, R = np.split(np.random.default_rng(1).normal(size=(5, 8)).astype(np.float32), [2])


def model_of(build):
    return finished(build(Graph().input("x", [8], batch=1), np.random.default_rng(0)))


def grid_sample(mode, padding, corners, *spatial):
    def build(x, rng):
        grid = dense(x, rng, *[2] * len(spatial), len(spatial)) * 1.2
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        return dense(x, rng, 2, *spatial).op("GridSample", grid, **options)

    return build


def roi_align(varies, **options):
    def build(x, rng):
        boxes = np.array([[-1.5, 0.3, 4.2, 6.1], [2.2, 1.4, 2.9, 7.7], [3.0, 1.0, 4.1, 2.0]])
        boxes = (
            dense(x, rng, 12).op("Tanh").op("Reshape", [3, 4]) * 0.4 + boxes if varies else boxes
        )
        images = dense(x, rng, 2, 2, 6, 5).op("Squeeze", [0])
        return images.op("RoiAlign", boxes, [1, 0, 1], output_height=2, output_width=3, **options)

    return build


def two_rounds(x, rng):
    """As YOLOv10's head: the best boxes, then the best of their classes, and the box of each."""
    scores = dense(x, rng, 12, 3)
    _, boxes = scores.op("ReduceMax", [2], keepdims=0).op("TopK", [4], results=2)
    kept = scores.op("GatherND", boxes.op("Unsqueeze", [2]), batch_dims=1)
    best, places = kept.op("Flatten").op("TopK", [4], results=2)
    chosen = boxes.op("GatherElements", places / 3, axis=1)
    anchors = x.graph.op("Gather", rng.normal(size=12), chosen)
    where = dense(x, rng, 12).op("GatherElements", chosen, axis=1) + anchors
    return where.op("Concat", best, places.op("Mod", 3).op("Cast", to=1), axis=1)


def grouped_experts(x, rng):
    """Only the best two of four groups stay open. The others' scores become −∞."""
    scores = dense(x, rng, 4, 3).op("Sigmoid")
    _, groups = scores.op("ReduceSum", [2], keepdims=0).op("TopK", [2], results=2)
    is_open = x.graph.op("ScatterElements", np.zeros((1, 4)), groups, np.ones((1, 2)), axis=1)
    masked = is_open.op("Cast", to=9).op("Unsqueeze", [2]).op("Where", scores, -np.inf)
    gates, places = masked.op("Flatten").op("TopK", [3], results=2)
    return gates * dense(x, rng, 12).op("GatherElements", places, axis=1)


def smallest(x, rng):
    return dense(x, rng, 5, 2).op("Relu").op("TopK", [5], results=2, axis=1, largest=0)[0]


def everything(x, rng):
    builds = (varying_reads.detector, varying_reads.wiener, varying_reads.unpooling)
    parts = [build(x, rng) for build in (*builds, grid_sample("bilinear", "zeros", 0, 4, 3))]
    return x.graph.op("Sum", *[part.op("ReduceSum", keepdims=0) for part in parts])


MODELS = {
    "two rounds": two_rounds,
    "smallest, with ties": smallest,
    "grouped experts": grouped_experts,
    "a long row": lambda x, rng: dense(x, rng, 200).op("TopK", [4], results=2)[0],
    "a sort": lambda x, rng: dense(x, rng, 1100).op("TopK", [1100], results=2)[0],
    "MVDR": varying_reads.mvdr(6, 1e-2),
    "linear, zeros": grid_sample("bilinear", "zeros", 0, 4, 3),
    "linear, reflection": grid_sample("bilinear", "reflection", 1, 4, 3),
    "cubic, border": grid_sample("bicubic", "border", 1, 4, 3),
    "nearest, reflection": grid_sample("nearest", "reflection", 0, 4, 3),
    "constant boxes": roi_align(False),
    "constant boxes, max": roi_align(False, mode="max", spatial_scale=0.5, sampling_ratio=2),
    "boxes": roi_align(True),
    "boxes, old mode": roi_align(
        True, coordinate_transformation_mode="output_half_pixel", sampling_ratio=2
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_sums_match_onnx_runtime(name):
    model = model_of(MODELS[name])
    explanation = Explainer(model, R, guard=False, dtype="float64")(X, "all")
    assert_sums_match(model, {"x": X}, {"x": R}, explanation)
    assert abs(explanation.values).max() < 10 * abs(explanation.outputs).max()


@pytest.mark.parametrize("name", ["top 3 of 8 inputs", "top 3 of 8 inputs, near ties"])
def test_top_values_get_their_shapley_values(name):
    assert max(varying_reads.distances(name, 3)) < 1e-4


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("a 3×3 inverse", 0.3),
        ("MVDR weights, nearly singular", 2),
        ("Wiener filter, against zeros", 2),
        ("2 of 6 experts", 1),
        ("unpooling, near ties", 1.2),
    ],
)
def test_the_rules_alone_stay_near_the_shapley_values(name, most):
    assert np.median(varying_reads.distances(name, 5)) < most


def test_the_gradient_matches_finite_differences():
    model, step = model_of(everything), 2e-3
    ahead, behind = (
        run_one_at_a_time(model, {"x": X[0] + sign * step * np.eye(8, dtype=np.float32)})[0]
        for sign in (1, -1)
    )
    found = Explainer(model, method="gradient")(X[:1], [0]).values.ravel()
    assert relative_error(found, (ahead - behind).ravel() / (2 * step)) < 5e-3


def test_relevance_is_conserved_through_a_ranking_an_inverse_and_a_grid():
    def build(x, rng):
        ranked = dense(x, rng, 12).op("TopK", [9], results=2)[0].op("Reshape", [1, 1, 3, 3])
        image = inverted(ranked + 1e-12 * np.eye(3))  # finite at zero, with next to no bias
        return dense(image.op("GridSample", dense(x, rng, 1, 2, 2) * 0.3), rng, 1, inputs=2)

    assert Explainer(model_of(two_rounds), method="lrp-epsilon")(X, [0]).values.any()
    explanation = Explainer(model_of(build), method="lrp-epsilon", epsilon=0, dtype="float64")(
        X, [0]
    )
    np.testing.assert_allclose(explanation.values.sum(1), explanation.outputs, 1e-6)


def test_the_exported_explainer_agrees(tmp_path):
    assert_matches_explainer(model_of(everything), {"x": X}, R, tmp_path / "explainer.onnx", [0, 0])


def test_the_cuda_source_agrees(cuda):
    model = model_of(everything)
    found, wanted = (Explainer(model, R, device=d)(X, [0]).values for d in ("cuda", "cpu"))
    assert relative_error(found, wanted) < 1e-4


def test_inspect_names_the_steps():
    names = {layer.name for layer in onnxcshap.inspect(model_of(everything)).layers}
    assert names >= {"top 3 of 12", "gather", "matrix inverse 3×3", "grid sample"}


@pytest.mark.parametrize("adjoint", [0, 1])
def test_a_complex_matrix_is_inverted(adjoint):
    def build(x, rng):
        parts = x.op("Reshape", [1, 2, 2, 2])
        z = parts.op("Gather", 0, axis=3).op("Complex", parts.op("Gather", 1, axis=3))
        y = z.op("MatrixInverse", adjoint=adjoint)
        return y.op("Real").op("Concat", y.op("Imag"), axis=1)

    z = X.view(np.complex64).reshape(-1, 2, 2)
    y = np.linalg.inv(z.conj().swapaxes(1, 2) if adjoint else z)
    found = Explainer(model_of(build), R, layout="real", output_layout="real")(X, "all").outputs
    np.testing.assert_allclose(found, np.hstack([y.real, y.imag]).reshape(2, -1), 1e-4, 1e-5)


def test_a_singular_reference_is_named():
    model = model_of(lambda x, rng: inverted(dense(x, rng, 3, 3)))
    with pytest.raises(InputError, match="not finite at reference 0, from com.microsoft.Inverse"):
        Explainer(model)(X, [0])


def test_ends_whose_mean_is_singular_keep_their_sum():
    model = model_of(lambda x, rng: inverted(dense(x, rng, 3, 3)))
    explanation = Explainer(model, -X[:1], guard=False)(X[:1], "all")
    assert_sums_match(model, {"x": X[:1]}, {"x": -X[:1]}, explanation)
