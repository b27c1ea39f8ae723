"""Small networks that rank, invert or sample, with few enough inputs to enumerate coalitions.

`python tests/support/varying_reads.py` prints the distances that docs/method.md reports.
"""

import numpy as np
from graphs import Graph
from shapley import distance, exact_values

from onnxcshap import Explainer

INPUTS = 8


def finished(y):
    """The model whose output is this tensor, flattened."""
    return y.graph.model(y.op("Reshape", [1, -1]), [None])


def dense(x, rng, *shape, inputs=INPUTS):
    weights = rng.normal(size=(inputs, np.prod(shape))) / np.sqrt(inputs)
    return x.op("Reshape", [1, -1]).op("MatMul", weights).op("Reshape", [1, *shape])


def inverted(matrices):
    return matrices.op("Inverse", domain="com.microsoft")


def top_values(x, rng):
    return dense(x.op("TopK", [3], results=2)[0], rng, 1, inputs=3)


def detector(x, rng):
    """Twelve boxes with two coordinates, of which the best three are kept."""
    scores, places = dense(x, rng, 12).op("Sigmoid").op("TopK", [3], results=2)
    places = places.op("Unsqueeze", [2]).op("Expand", [1, 3, 2])
    boxes = dense(x, rng, 12, 2).op("GatherElements", places, axis=1)
    return dense(boxes.op("Concat", scores.op("Unsqueeze", [2]), axis=2), rng, 1, inputs=9)


def experts(x, rng):
    """Two of six, with their gates scattered back."""
    logits = dense(x, rng, 6)
    best, places = logits.op("TopK", [2], results=2)
    gates = x.graph.op("ScatterElements", np.zeros((1, 6)), places, best.op("Softmax"), axis=1)
    return (gates * dense(x, rng, 6).op("Tanh")).op("ReduceSum", [1])


def unpooling(x, rng):
    window = {"kernel_shape": [4], "strides": [4]}
    pooled, places = x.op("Reshape", [1, 1, INPUTS]).op("MaxPool", results=2, **window)
    return dense(pooled.op("Tanh").op("MaxUnpool", places, **window), rng, 1)


def warp(x, rng):
    grid = dense(x, rng, 2, 2, 2).op("Tanh") * 0.5
    return dense(dense(x, rng, 1, 3, 3).op("GridSample", grid), rng, 1, inputs=4)


def covariance(snapshots, loading):
    return snapshots.op("MatMul", snapshots.op("Transpose", perm=[0, 2, 1])) + loading * np.eye(3)


def inverse(x, rng):
    return dense(inverted(dense(x, rng, 3, 3) * 0.5 + 2 * np.eye(3)), rng, 1, inputs=9)


def mvdr(snapshots, loading):
    """The weights R⁻¹a / (aᵀR⁻¹a) of three sensors. Below three snapshots, R is singular but for
    its loading."""

    def build(x, rng):
        steering = rng.normal(size=(3, 1))
        solved = inverted(covariance(dense(x, rng, 3, snapshots), loading)).op("MatMul", steering)
        return dense(solved / (solved * steering).op("ReduceSum", [1]), rng, 1, inputs=3)

    return build


def wiener(x, rng):
    """R⁻¹p, where both depend on the input."""
    snapshots = dense(x, rng, 3, 6)
    cross = snapshots.op("MatMul", dense(x, rng, 6, 1))
    return dense(inverted(covariance(snapshots, 1e-3)).op("MatMul", cross), rng, 1, inputs=3)


def apart(rng):
    return rng.normal(size=(2, INPUTS))


def zeros(rng):
    return rng.normal(size=INPUTS), np.zeros(INPUTS)


def near_ties(rng):
    """All inputs rise by 1, and their order changes by margins of 1e-5."""
    return 1e-5 * rng.normal(size=(2, INPUTS)) + [[1], [0]]


CASES = {
    "top 3 of 8 inputs": (top_values, apart),
    "top 3 of 8 inputs, near ties": (top_values, near_ties),
    "3 of 12 boxes, gathered": (detector, apart),
    "2 of 6 experts": (experts, apart),
    "2 of 6 experts, against zeros": (experts, zeros),
    "unpooling": (unpooling, apart),
    "unpooling, near ties": (unpooling, near_ties),
    "a grid that depends on the input": (warp, apart),
    "a 3×3 inverse": (inverse, apart),
    "MVDR weights": (mvdr(6, 1e-3), apart),
    "MVDR weights, against zeros": (mvdr(6, 1e-3), zeros),
    "MVDR weights, nearly singular": (mvdr(2, 1e-3), apart),
    "Wiener filter": (wiener, apart),
    "Wiener filter, against zeros": (wiener, zeros),
}


def distances(name, pairs, references=1, seed=0):
    """Of the rules alone, without the guard, from the enumerated Shapley values."""
    (build, draw), rng = CASES[name], np.random.default_rng(seed)
    model = finished(build(Graph().input("x", [INPUTS], batch=1), rng))
    r = np.float32([draw(rng)[1] for _ in range(references)])
    x = np.float32([draw(rng)[0] for _ in range(pairs)])
    values = Explainer(model, r, guard=False, layout="real")(x, [0]).values
    return [distance(v, exact_values(model, each, r)) for v, each in zip(values, x, strict=True)]


if __name__ == "__main__":
    for case in CASES:
        one, many = ([distances(case, 5, n, seed) for seed in range(6)] for n in (1, 8))
        print(f"| {case} | {np.median(one):.2f} | {np.max(one):.2f} | {np.median(many):.2f} |")
