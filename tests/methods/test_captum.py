"""A real network without pools gets ordinary DeepSHAP, which Captum also computes."""

import numpy as np
import pytest
from graphs import Graph
from measures import relative_error

from onnxcshap import Explainer

torch = pytest.importorskip("torch")
captum = pytest.importorskip("captum.attr")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
CLASSES = 3


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def batch_norm(channels):
    # ONNX stores epsilon in float32, so it has to be exact there.
    layer = nn.BatchNorm2d(channels, eps=2.0**-10)
    for tensor in (layer.weight, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    for tensor in (layer.bias, layer.running_mean):
        nn.init.normal_(tensor, std=0.2)
    return layer


def mlp():
    hidden = [nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU()]
    return (10,), nn.Sequential(*hidden, nn.Linear(8, CLASSES))


def cnn():
    hidden = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 6, 3, stride=2), nn.ReLU()]
    return (2, 7, 7), nn.Sequential(*hidden, nn.Flatten(), nn.Linear(54, CLASSES))


def resnet():
    def normalised(inputs):
        return [nn.Conv2d(inputs, 4, 3, padding=1), batch_norm(4)]

    block = Residual(*normalised(4), nn.ReLU(), *normalised(4))
    hidden = [*normalised(3), nn.ReLU(), block, nn.ReLU()]
    return (3, 5, 5), nn.Sequential(*hidden, nn.Flatten(), nn.Linear(100, CLASSES))


def write(module, x):
    """Add the module's nodes to the graph of x."""
    weights = [w.numpy() for w in module.state_dict().values() if w.is_floating_point()]
    match module:
        case nn.Sequential():
            y = x
            for layer in module:
                y = write(layer, y)
            return x + y if isinstance(module, Residual) else y
        case nn.Linear():
            return x.op("Gemm", *weights, transB=1)
        case nn.Conv2d():
            return x.op("Conv", *weights, strides=module.stride, pads=module.padding * 2)
        case nn.BatchNorm2d():
            return x.op("BatchNormalization", *weights, epsilon=module.eps)
        case nn.ReLU():
            return x.op("Relu")
        case nn.Tanh():
            return x.op("Tanh")
        case nn.MaxPool2d() | nn.AvgPool2d():
            kind = "MaxPool" if isinstance(module, nn.MaxPool2d) else "AveragePool"
            return x.op(kind, kernel_shape=[module.kernel_size] * 2, strides=[module.stride] * 2)
        case nn.Flatten():
            return x.op("Flatten")
    raise TypeError(module)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
@pytest.mark.parametrize("recipe", [mlp, cnn, resnet])
def test_values_equal_deep_lift_shap(recipe, dtype, tolerance):
    torch.manual_seed(0)
    shape, network = recipe()
    samples, references = torch.randn(3, *shape), torch.randn(5, *shape)
    graph = Graph()
    model = graph.model(write(network, graph.input("x", shape)), [CLASSES])

    peer = captum.DeepLiftShap(network.double().eval())
    by_target = [
        peer.attribute(samples.double(), references.double(), target).detach().numpy()
        for target in range(CLASSES)
    ]
    explanation = Explainer(model, references.numpy(), dtype=dtype)(samples.numpy(), targets="all")
    assert relative_error(explanation.values, np.stack(by_target, -1)) <= tolerance
