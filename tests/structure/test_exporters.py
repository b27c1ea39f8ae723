"""One network gives the same values from either torch exporter, in any layout, optimised or not."""

import warnings
from functools import cache

import numpy as np
import pytest
from definitions import EPSILON, MODRELU_THRESHOLD, MagnitudePool, deepcshap, per_channel
from measures import relative_error
from networks import feed
from specimens import MODRELU, Draw

from onnxcshap import Explainer

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

DRAW = Draw(0)
CONV, NORM = DRAW.conv(2, 4), DRAW.batch_norm(4)
DENSE, MAGNITUDE = DRAW.logits(36)
SAMPLES, REFERENCES = DRAW.complex(2, 2, 2, 8, 8)

# How each layout is taken apart and put together.
LAYOUTS = {
    "two-inputs": (lambda re, im: (re, im), lambda re, im: (re, im)),
    "trailing": (lambda x: x.unbind(-1), lambda *parts: [torch.stack(parts, -1)]),
    "halves": (lambda x: x.chunk(2, 1), lambda *parts: [torch.cat(parts, 1)]),
    "interleaved": (
        lambda x: (x[:, 0::2], x[:, 1::2]),
        lambda *parts: [torch.stack(parts, 2).flatten(1, 2)],
    ),
}


def tensor(array):
    return torch.tensor(np.array(array), dtype=torch.float32)


def product(operation, layer):
    """A complex layer from four real ones."""
    a, b = tensor(layer.weight.real), tensor(layer.weight.imag)
    c, d = tensor(layer.bias.real), tensor(layer.bias.imag)
    return lambda re, im: (
        operation(re, a, c) - operation(im, b),
        operation(im, a, d) + operation(re, b),
    )


def batch_norm(layer):
    def channels(values):
        return tensor(per_channel(values, SAMPLES))

    (a, b), (c, d) = ([channels(entry) for entry in row] for row in layer.matrix)
    mean, shift = ([channels(z.real), channels(z.imag)] for z in (layer.mean, layer.shift))

    def normalise(re, im):
        re, im = re - mean[0], im - mean[1]
        return a * re + b * im + shift[0], c * re + d * im + shift[1]

    return normalise


def modrelu(re, im):
    size = torch.sqrt(re**2 + im**2 + EPSILON)
    gain = torch.relu(size - MODRELU_THRESHOLD) / size
    return re * gain, im * gain


def flat_magnitude_pool(re, im):
    _, winners = torch.nn.functional.max_pool2d(re**2 + im**2, 2, return_indices=True)
    return [part.flatten(2).gather(2, winners.flatten(2)).flatten(1) for part in (re, im)]


class Network(torch.nn.Module):
    """Values go from layer to layer in the input's layout."""

    def __init__(self, layout):
        super().__init__()
        self.unpack, self.pack = LAYOUTS[layout]
        self.layers = [
            product(torch.nn.functional.conv2d, CONV),
            batch_norm(NORM),
            modrelu,
            flat_magnitude_pool,
            product(torch.nn.functional.linear, DENSE),
        ]

    def forward(self, *packed):
        for layer in self.layers:
            packed = self.pack(*layer(*self.unpack(*packed)))
        re, im = self.unpack(*packed)
        return torch.sqrt(re**2 + im**2)


@cache
def expected_values():
    layers = [CONV, NORM, MODRELU, MagnitudePool((2, 2), 2), DENSE, MAGNITUDE]
    return deepcshap(layers, SAMPLES, REFERENCES).sum(0).real


def export(path, layout, exporter):
    """The legacy export has a dynamic batch, and the dynamo one a fixed batch of 2."""
    inputs = feed(SAMPLES, layout)
    dynamic = {name: {0: "batch"} for name in inputs} if exporter == "legacy" else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations
        torch.onnx.export(
            Network(layout).eval(),
            tuple(map(tensor, inputs.values())),
            path,
            input_names=list(inputs),
            dynamo=exporter == "dynamo",
            dynamic_axes=dynamic,
            verbose=False,
        )


def optimise(source, path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(str(source), options, ["CPUExecutionProvider"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_every_export_gives_the_defined_values(tmp_path, exporter, layout):
    paths = {
        level: tmp_path / f"{level}.onnx" for level in ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
    }
    export(plain := tmp_path / "plain.onnx", layout, exporter)
    for level, path in paths.items():
        optimise(plain, path, level)
    for path in (plain, *paths.values()):
        values = Explainer(path, REFERENCES)(SAMPLES, targets="all").values
        assert relative_error(values, expected_values()) <= 1e-4, path.name
