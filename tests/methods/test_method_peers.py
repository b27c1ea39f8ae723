"""The methods against Captum, against zennit's rules, and against PyTorch's complex autograd."""

import copy
import itertools

import numpy as np
import pytest
from graphs import Graph
from measures import relative_error
from method_cases import FILTERS, HEAD, complex_cnn, complex_layer, complex_normal, explain
from test_captum import CLASSES, batch_norm, captum, mlp, nn, resnet, torch, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
TARGET = 1


def pooled():
    hidden = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 5, 2)]
    hidden += [nn.ReLU(), nn.AvgPool2d(2, 1), nn.Flatten(), nn.Linear(20, 6), nn.Tanh()]
    return (2, 8, 8), nn.Sequential(*hidden, nn.Linear(6, CLASSES))


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()


class Case:
    def __init__(self, recipe):
        torch.manual_seed(0)
        shape, network = recipe()
        self.x, self.r = torch.randn(3, *shape).double(), torch.randn(4, *shape).double()
        graph = Graph()
        self.model = graph.model(write(network, graph.input("x", shape)), [CLASSES])
        self.network = network.double().eval()

    def ours(self, method, references=1, **options):
        r = self.r[:references].numpy()
        return explain(self.model, self.x.numpy(), r, method, TARGET, **options)

    def check(self, expected, method, tolerance=1e-9, **options):
        found = self.ours(method, **options).values[..., 0]
        assert relative_error(found, expected.detach().numpy()) <= tolerance


@pytest.fixture(scope="module", params=[mlp, pooled, resnet])
def case(request):
    return Case(request.param)


@pytest.mark.parametrize(
    ("method", "peer", "theirs", "ours"),
    [
        ("gradient", "Saliency", {"abs": False}, {}),
        ("gradient", "Saliency", {}, {"reduce": "abs"}),
        ("gradient-x-input", "InputXGradient", {}, {}),
        ("guided-z", "GuidedBackprop", {}, {}),
        ("guided-c", "GuidedBackprop", {}, {}),
    ],
)
def test_gradients(case, method, peer, theirs, ours):
    expected = getattr(captum, peer)(case.network).attribute(case.x, target=TARGET, **theirs)
    case.check(expected, method, **ours)


@pytest.mark.parametrize(
    ("method", "peer", "references", "tolerance"),
    [
        ("integrated-gradients", "IntegratedGradients", 1, 1e-6),  # its weights are float32
        ("deeplift", "DeepLift", 1, 1e-9),
        ("expected-deeplift", "DeepLiftShap", 4, 1e-9),
        ("occlusion", "FeatureAblation", 1, 1e-6),
    ],
)
def test_methods_with_a_baseline(case, method, peer, references, tolerance):
    # Captum's DeepLift loses its own sum where a pool's hook and a ReLU's are on the same tensor.
    network = nn.Sequential(*[each for layer in case.network for each in (layer, Copy())])
    expected = getattr(captum, peer)(network).attribute(case.x, case.r[:references], TARGET)
    case.check(expected, method, tolerance, references=references)


def test_expected_gradients_and_gradient_shap_estimate_the_same():
    case, draws = Case(mlp), 20_000
    np.random.seed(0)  # noqa: NPY002  (Captum draws from it)
    expected = captum.GradientShap(case.network).attribute(case.x, case.r, draws, target=TARGET)
    case.check(expected, "expected-gradients", 0.03, references=4, samples=draws)


@pytest.mark.parametrize(("patch", "stride"), [(3, 3), (3, 2), (4, 1)])
def test_patch_occlusion(patch, stride):
    case = Case(pooled)
    expected = captum.Occlusion(case.network).attribute(
        case.x, (2, patch, patch), (2, stride, stride), case.r[:1], TARGET
    )
    case.check(expected, "occlusion-patch", 1e-6, patch=patch, stride=stride)


def test_coalition_methods():
    case, mask = Case(mlp), torch.arange(10) % 5
    case.x = case.x[:1]
    arguments = {"baselines": case.r[:1], "target": TARGET, "feature_mask": mask[None]}
    every = [torch.tensor([bits]) for bits in itertools.product((0, 1), repeat=5)]
    from captum._utils.models.linear_model import SkLearnLinearRegression

    def coalitions(*_, **__):
        yield from every

    def closeness(_, __, members, **___):
        return float(np.exp(-((1 - np.sqrt(members.sum().item() / 5)) ** 2) / (2 * 0.25**2)))

    lime = captum.Lime(case.network, SkLearnLinearRegression(), closeness, coalitions)
    torch.manual_seed(0)
    for method, expected, tolerance in (
        ("shapley", captum.ShapleyValues(case.network).attribute(case.x, **arguments), 1e-5),
        ("lime", lime.attribute(case.x, n_samples=32, **arguments), 1e-4),
        (
            "kernel-shap",  # Captum's samples
            captum.KernelShap(case.network).attribute(
                case.x, n_samples=4000, perturbations_per_eval=1000, **arguments
            ),
            0.02,
        ),
    ):
        found = case.ours(method, groups=mask.numpy()).group_values[..., 0]
        assert relative_error(found, expected[:, :5].numpy()) <= tolerance, method


def test_inner_layers():
    case = Case(pooled)
    conv, relu = case.network[3], case.network[4]
    cam = captum.LayerGradCam(case.network, conv).attribute(case.x, TARGET).detach().numpy()
    assert (
        relative_error(case.ours("gradcam", layer="Conv3_0").values.sum(1)[..., 0], cam[:, 0])
        < 1e-9
    )
    # Three cells lie over eight features; on a grid of 24 both are whole.
    stretched = np.kron(cam, np.ones((8, 8)) / 64).reshape(3, 1, 8, 3, 8, 3).sum((3, 5))
    assert relative_error(case.ours("gradcam").values.sum(1)[..., 0], stretched[:, 0]) < 1e-9
    for method, peer, tolerance in (
        ("deeplift", captum.LayerDeepLift, 1e-9),
        ("integrated-gradients", captum.LayerIntegratedGradients, 1e-6),
    ):
        expected = peer(case.network, conv if method == "deeplift" else relu).attribute(
            case.x, case.r[:1], TARGET
        )
        case.check(
            expected, method, tolerance, layer="Conv3_0" if method == "deeplift" else "Relu4_0"
        )


def shared_out(relevance, layer, pieces):
    """Each input's share, by its terms in the sum of these (input, weight, bias)."""
    inputs = [piece[0].detach().requires_grad_() for piece in pieces]
    z = sum(
        torch.func.functional_call(layer, {"weight": w, "bias": b}, (each,))
        for each, (_, w, b) in zip(inputs, pieces, strict=True)
    )
    return lambda scale: sum(
        each * g
        for each, g in zip(
            inputs, torch.autograd.grad(z, inputs, relevance * scale(z)), strict=True
        )
    )


def zennit_relevance(network, x, epsilon=0, alpha=None, bias=True):
    """zennit's Epsilon or AlphaBeta on layers, Pass on activations, and Norm on pools."""
    inputs = list(itertools.accumulate(network, lambda a, layer: layer(a), initial=x))
    relevance = inputs.pop() * (torch.arange(CLASSES) == TARGET)

    def inverse(z):
        return torch.where(z == 0, 0, 1 / (z + epsilon * z.sign()))

    for layer, a in zip(network[::-1], inputs[::-1], strict=True):
        if isinstance(layer, nn.ReLU | nn.Tanh):
            continue
        if not hasattr(layer, "weight"):
            z = layer(a := a.detach().requires_grad_())
            scale = inverse(z) if isinstance(layer, nn.AvgPool2d) else torch.where(z == 0, 0, 1 / z)
            relevance = a * torch.autograd.grad(z, a, relevance * scale)[0]
            continue
        w, b = layer.weight, layer.bias * bias
        up, down = ([a.clamp(*side), w.clamp(*side), b.clamp(*side)] for side in ((0,), (None, 0)))
        if alpha is None:
            relevance = shared_out(relevance, layer, [(a, w, b)])(inverse)
        else:
            positive = shared_out(relevance, layer, [up, (*down[:2], 0 * b)])
            negative = shared_out(relevance, layer, [(up[0], *down[1:]), (down[0], up[1], 0 * b)])
            relevance = alpha * positive(inverse) - (alpha - 1) * negative(inverse)
    return relevance


LRP = [
    ("lrp-epsilon", {}, {"epsilon": 1e-6}),
    ("lrp-epsilon", {"epsilon": 0.1}, {"epsilon": 0.1}),
    ("lrp-alpha-beta", {}, {"alpha": 2}),
    ("lrp-alpha-beta", {"beta": 0}, {"alpha": 1}),
    ("deep-taylor", {}, {"alpha": 1, "bias": False}),
]


@pytest.mark.parametrize("recipe", [mlp, pooled])
@pytest.mark.parametrize(("method", "ours", "theirs"), LRP)
def test_relevance_follows_zennits_rules(recipe, method, ours, theirs):
    case = Case(recipe)
    case.check(zennit_relevance(case.network, case.x, **theirs), method, **ours)


def test_relevance_folds_batch_norm_in():
    def normalised():
        layers = [nn.Conv2d(2, 3, 2), batch_norm(3), nn.ReLU(), nn.Flatten()]
        layers[1].weight.data[0] *= -1
        return (2, 3, 3), nn.Sequential(*layers, nn.Linear(12, CLASSES))

    case = Case(normalised)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*case.network[:2]), *case.network[2:])
    case.check(zennit_relevance(folded, case.x, alpha=2), "lrp-alpha-beta", 1e-6)


def test_relevance_equals_captums():
    case = Case(mlp)
    expected = captum.LRP(copy.deepcopy(case.network)).attribute(case.x, TARGET)
    case.check(expected, "lrp-epsilon", 1e-7, epsilon=1e-9)


def filtered(method, g):
    if method == "guided-z":
        return g * ((g.real > 0) & (g.imag > 0))
    return torch.complex(g.real.relu(), g.imag.relu()) if method == "guided-c" else g


def parts_of(e):
    return e.parts["re"][..., 0] + 1j * e.parts["im"][..., 0]


def cnn_gradient(z, method):
    """PyTorch gives 2·∂f/∂z̄, at the input and at the convolution's result."""
    z = torch.tensor(z, requires_grad=True)
    features = nn.functional.conv2d(z, torch.tensor(FILTERS))
    active = torch.complex(features.real.relu(), features.imag.relu())
    active.register_hook(lambda g: filtered(method, g))
    output = (active.flatten(1) @ torch.tensor(HEAD)).abs()[:, TARGET].sum()
    return *[
        g.numpy() for g in torch.autograd.grad(output, [z, features])
    ], features.detach().numpy()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("method", ["gradient", "gradient-x-input", "guided-z", "guided-c"])
def test_wirtinger_gradients(method, packed):
    model, _, z = complex_cnn(packed)
    g = cnn_gradient(z, method)[0]
    if method == "gradient-x-input":
        g = g.real * z.real + 1j * g.imag * z.imag
    for reduce, expected in (("sum", g.real + g.imag), ("abs", abs(g))):
        e = explain(model, z, None, method, TARGET, reduce=reduce)
        assert relative_error(parts_of(e), g) < 1e-10
        assert relative_error(e.values[..., 0], expected) < 1e-10


def test_complex_gradcam():
    model, _, z = complex_cnn()
    _, g, features = cnn_gradient(z, "gradient")
    cam = (g.mean((2, 3), keepdims=True).conj() * features).real.sum(1)
    stretched = np.kron(cam, np.ones((4, 4)) / 16).reshape(-1, 4, 3, 4, 3).sum((2, 4))
    found = explain(model, z, None, "gradcam", TARGET).values.sum(1)[..., 0]
    assert relative_error(found, stretched) < 1e-10


@pytest.mark.parametrize("method", ["gradient", "guided-z", "guided-c"])
def test_gradients_of_a_complex_output_through_a_complex_activation(method):
    weights, z, graph = complex_normal(6, 4, 4), complex_normal(7, 3, 4), Graph()
    re, im = complex_layer("MatMul", graph.input("re", [4]), graph.input("im", [4]), weights)
    gain = (re * re + im * im).op("Sqrt").op("Tanh")
    re, im = (
        p.op("Unsqueeze", [2]) for p in complex_layer("MatMul", re * gain, im * gain, weights)
    )
    e = explain(graph.model(re.op("Concat", im, axis=2), [4, 2]), z, None, method, TARGET)
    for part in ("real", "imag"):
        hidden = (x := torch.tensor(z, requires_grad=True)) @ torch.tensor(weights)
        (active := hidden * hidden.abs().tanh()).register_hook(lambda g: filtered(method, g))
        getattr((active @ torch.tensor(weights))[:, TARGET], part).sum().backward()
        found = getattr(e.parts["re"], part) + 1j * getattr(e.parts["im"], part)
        np.testing.assert_allclose(found[..., 0], x.grad.numpy(), atol=1e-10)
