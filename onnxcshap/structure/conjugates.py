"""Finds a product of the input with its own conjugate: a covariance, or a phase step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxcshap.graph.node import Node, downstream
from onnxcshap.graph.routines import routine_of
from onnxcshap.graph.transpose import LINEAR_MAPS, is_linear_in
from onnxcshap.structure.layout import Layout, Shapes
from onnxcshap.structure.sampling import Sampler, samples_of

Users = Mapping[Node, Sequence[Node]]

_TOLERANCE = 1e-9


def _quadratic(users: Users, inputs: Collection[Node]) -> list[Node]:
    """The nodes that are polynomials of degree 2 in these inputs, and read no other."""
    degrees = dict.fromkeys(inputs, 1)
    for node in downstream(inputs, users, degrees.__contains__):
        moving = [arg for arg in node.args if arg.axes]
        if not moving or any(degrees.get(arg, 3) > 2 for arg in moving):
            continue
        if node.op == "mul" or (node.op == "call" and routine_of(node).linear):
            degrees[node] = sum(degrees[arg] for arg in moving)
        elif node.op in LINEAR_MAPS or is_linear_in(node, degrees):
            degrees[node] = max(degrees[arg] for arg in moving)
    return [node for node, degree in degrees.items() if degree == 2]


def _is_cross_term(node: Node) -> bool:
    return node.op == "mul" and len({arg for arg in node.args if arg.axes}) == 2


def multiplies_by_conjugate(
    users: Users, layout: Layout, inputs: Mapping[str, Node], shapes: Shapes
) -> bool:
    """Whether the graph forms both parts of some z·conj(w), if the input has this layout.

    Neither part changes when the input's phase turns. Conjugating the input flips just the
    imaginary one, and that tells it from the energy of a real signal.
    """
    products = _quadratic(users, [inputs[name] for name in layout.names])
    # Squares alone, as in a norm's variance, make no imaginary part.
    if not any(node.op == "call" or _is_cross_term(node) for node in products):
        return False
    arrays = {name: np.zeros((3, *shapes[name])) for name in layout.names}
    real, imaginary = layout.parts(arrays)
    a, b = np.random.default_rng(2).standard_normal((2, *real.shape[1:]))
    z = a + 1j * b
    probes = np.stack([z, z * np.exp(1j), z.conj()])
    real[:], imaginary[:] = probes.real, probes.imag
    given = {inputs[name]: array.reshape(3, -1) for name, array in arrays.items()}
    signs = set()
    for values in Sampler(given, np.float64)([samples_of(node)[0] for node in products]):
        plain, turned, conjugated = np.where(np.isfinite(values), values, 0)  # masks may be −inf
        slack = _TOLERANCE * abs(plain)
        steady = (abs(turned - plain) < slack) & (abs(plain) > _TOLERANCE * abs(plain).max())
        signs |= {s for s in (1, -1) if (steady & (abs(conjugated - s * plain) < slack)).any()}
    return len(signs) == 2
