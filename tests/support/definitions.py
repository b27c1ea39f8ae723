"""DeepCSHAP straight from its definitions, in complex128, sharing nothing with onnxcshap.

A network is a list of layers on arrays of (batch, channels, *positions). Contributions travel
forwards, one row per real input slot, so nothing is transposed; pools enumerate every coalition.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

EPSILON = 2.0**-40
MODRELU_THRESHOLD = 0.375


def relu(values):
    return np.maximum(values, 0)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def squared_magnitude(z):
    return z.real**2 + z.imag**2


def guarded_magnitude(z):
    return np.sqrt(squared_magnitude(z) + EPSILON)


ACTIVATIONS = {
    "crelu": lambda z: relu(z.real) + 1j * relu(z.imag),
    "modrelu": lambda z: z * relu(guarded_magnitude(z) - MODRELU_THRESHOLD) / guarded_magnitude(z),
    "zrelu": lambda z: z * ((z.real > 0) & (z.imag > 0)),
    "cardioid": lambda z: z * (1 + z.real / guarded_magnitude(z)) / 2,
    "tilted-swish": lambda z: z * sigmoid(z.real + 0.5 * z.imag),
    "exp": np.exp,
    "square": lambda z: z * z,
    "real-gate": lambda z: sigmoid(abs(z) - 1) + 0j,
    "magnitude": lambda z: abs(z) + 0j,
}


def per_channel(values, z):
    return values.reshape(-1, *[1] * (z.ndim - 2))


def windows(z, kernel, stride, padding, dilation=1, fill=0):
    """The sliding windows of z, as (batch, channels, *positions, places in the window)."""
    padded = np.pad(z, [(0, 0)] * 2 + [(padding, padding)] * len(kernel), constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size in kernel]
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, z.ndim)))
    steps = [stride] * len(kernel) + [dilation] * len(kernel)
    view = view[..., *(slice(None, None, step) for step in steps)]
    return view.reshape(*view.shape[: z.ndim], -1)


class Linear:
    """A layer that is affine over the reals."""


@dataclass
class Conv(Linear):
    weight: np.ndarray
    bias: np.ndarray
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    def ungrouped_weight(self):
        outputs, inputs, *kernel = self.weight.shape
        blocks = self.weight.reshape(self.groups, -1, inputs, *kernel)
        spread = np.einsum("gh,goi...->gohi...", np.eye(self.groups), blocks)
        return spread.reshape(outputs, -1, *kernel)

    def __call__(self, z):
        weight = self.ungrouped_weight()
        patches = windows(z, weight.shape[2:], self.stride, self.padding, self.dilation)
        sums = np.tensordot(patches, weight.reshape(*weight.shape[:2], -1), ([1, -1], [1, 2]))
        return np.moveaxis(sums + self.bias, -1, 1)


@dataclass
class Dense(Linear):
    """Flattens its input. `gauss` only changes how the ONNX model spells it."""

    weight: np.ndarray
    bias: np.ndarray
    gauss: bool = False

    def __call__(self, z):
        return z.reshape(len(z), -1) @ self.weight.T + self.bias


class RealHead(Dense):
    """A real dense layer that reads both parts."""

    def __call__(self, z):
        return super().__call__(z).real + 0j


@dataclass
class BatchNorm(Linear):
    """`matrix` is (2, 2, channels): the whitening and the learned scale together."""

    mean: np.ndarray
    matrix: np.ndarray
    shift: np.ndarray

    def __call__(self, z):
        centred = z - per_channel(self.mean, z)
        from_real, from_imag = (per_channel(v, z) for v in self.matrix[0] + 1j * self.matrix[1])
        return from_real * centred.real + from_imag * centred.imag + per_channel(self.shift, z)


@dataclass
class AveragePool(Linear):
    kernel: tuple
    stride: int

    def __call__(self, z):
        return windows(z, self.kernel, self.stride, 0).mean(-1)


@dataclass
class Activation:
    name: str

    def __call__(self, z):
        return ACTIVATIONS[self.name](z)


@dataclass
class MagnitudePool:
    kernel: tuple
    stride: int
    padding: int = 0

    def windows(self, z, fill=np.nan):
        return windows(z, self.kernel, self.stride, self.padding, fill=fill)

    def __call__(self, z):
        candidates = self.windows(z)
        return pick(candidates, pool_keys(candidates).argmax(-1))


@dataclass
class Residual:
    branch: list
    shortcut: list

    def __call__(self, z):
        return forward(self.branch, z) + forward(self.shortcut, z)


@dataclass
class Product:
    left: list
    right: list

    def __call__(self, z):
        return forward(self.left, z) * forward(self.right, z)


def forward(layers, z):
    for layer in layers:
        z = layer(z)
    return z


def pool_keys(candidates):
    """Padding is NaN and never wins. Among equal keys `argmax` takes the first, as ONNX does."""
    return np.where(np.isnan(candidates), -1, squared_magnitude(candidates))


def pick(candidates, places):
    return np.take_along_axis(candidates, places[..., None], -1)[..., 0]


def steps(layers):
    """The layers, with each elementwise run that begins at an activation joined into a list."""
    joined = []
    for layer in layers:
        if isinstance(layer, Activation | BatchNorm) and joined and isinstance(joined[-1], list):
            joined[-1].append(layer)
        else:
            joined.append([layer] if isinstance(layer, Activation) else layer)
    return joined


def part_multipliers(function, derivative, x, r, split):
    """The complex change in `function` per unit of Re(x - r), and per unit of Im(x - r)."""

    def slope(start, end, direction):
        distance = ((end - start) / direction).real
        still = distance == 0
        secant = (function(end) - function(start)) / np.where(still, 1, distance)
        return np.where(still, derivative(start, direction), secant) if still.any() else secant

    mixed = x.real + 1j * r.imag
    real_first = np.array([slope(r, mixed, 1), slope(mixed, x, 1j)])
    if split == "real-first":
        return real_first
    mixed = r.real + 1j * x.imag
    return (real_first + np.array([slope(mixed, x, 1), slope(r, mixed, 1j)])) / 2


def activation_multipliers(run, x, r, split):
    def function(z):
        return forward(run, z)

    def derivative(z, direction):
        # A five-point stencil of this width is good to about 1e-12.
        width = 1e-4 * np.where(z == 0, 1, abs(z))
        near, far = (
            function(z + k * width * direction) - function(z - k * width * direction)
            for k in (1, 2)
        )
        return (8 * near - far) / (12 * width)

    return part_multipliers(function, derivative, x, r, split)


def player_multipliers(player, x_windows, r_windows, split):
    """The multipliers of one place in the window, from its exact Shapley value."""
    players = x_windows.shape[-1]
    others = np.array(list(product([False, True], repeat=players - 1)))
    by_size = np.array([1 / (players * math.comb(players - 1, size)) for size in range(players)])
    weights = by_size[others.sum(1)]
    holds_x = np.insert(others, player, False, axis=1).reshape(
        -1, *[1] * (x_windows.ndim - 1), players
    )
    candidates = np.where(holds_x, x_windows, r_windows)
    keys = np.where(holds_x, pool_keys(x_windows), pool_keys(r_windows))

    def winners(value):
        keys[..., player] = pool_keys(value)
        return keys.argmax(-1)

    def mean_output(value):
        candidates[..., player] = value
        return np.tensordot(weights, pick(candidates, winners(value)), 1)

    def derivative(value, direction):
        return direction * np.tensordot(weights, winners(value) == player, 1)

    x, r = x_windows[..., player], r_windows[..., player]
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(x), 0, part_multipliers(mean_output, derivative, x, r, split))


def through(multipliers, contributions):
    return multipliers[0] * contributions.real + multipliers[1] * contributions.imag


def propagate(layers, x, r, contributions, split):
    """Each input slot's contribution to the layers' output, given those to their input."""
    for step in steps(layers):
        contributions = propagate_step(step, x, r, contributions, split)
        run = step if isinstance(step, list) else [step]
        x, r = forward(run, x), forward(run, r)
    return contributions


def propagate_step(step, x, r, contributions, split):
    def along(branch):
        return propagate(branch, x, r, contributions, split)

    def midpoint(branch):
        return (forward(branch, x) + forward(branch, r)) / 2

    match step:
        case Linear():
            return step(contributions) - step(np.zeros_like(x))
        case list():
            return through(activation_multipliers(step, x, r, split), contributions)
        case MagnitudePool():
            x_windows, r_windows = step.windows(x), step.windows(r)
            by_player = np.moveaxis(step.windows(contributions, fill=0), -1, 0)
            return sum(
                through(player_multipliers(player, x_windows, r_windows, split), incoming)
                for player, incoming in enumerate(by_player)
            )
        case Residual(branch, shortcut):
            return along(branch) + along(shortcut)
        case Product(left, right):
            return along(left) * midpoint(right) + along(right) * midpoint(left)
    raise TypeError(step)


def deepcshap(layers, samples, references, split="real-first"):
    """The real parts' and the imaginary parts' contributions: (2, samples, *features, outputs)."""

    def explain(x, r):
        change = (x - r).ravel()
        slots = np.concatenate([np.diag(change.real), 1j * np.diag(change.imag)])
        result = propagate(layers, x[None], r[None], slots.reshape(-1, *x.shape), split)
        return result.reshape(2, *x.shape, -1)

    return np.stack([np.mean([explain(x, r) for r in references], 0) for x in samples], 1)
