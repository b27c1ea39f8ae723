"""The recipes of docs/exporting-networks.md, against the libraries whose layers they replace."""

import copy
import re

import numpy as np
import onnxruntime
import pytest
from test_docs import CHECKOUT, examples, folder, run_examples  # noqa: F401

from onnxcshap import inspect
from onnxcshap.cli.main import main

torch = pytest.importorskip("torch")
cvnn = pytest.importorskip("torchcvnn.nn")
cpt = pytest.importorskip("complexPyTorch.complexLayers")
functions = pytest.importorskip("complexPyTorch.complexFunctions")

PAGE = (CHECKOUT / "docs" / "exporting-networks.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def make_exportable():
    names = {"torch": torch}
    exec(next(code for _, _, code in examples(PAGE) if "def make_exportable" in code), names)
    return names["make_exportable"]


def signal(*shape):
    """Off centre, and with correlated parts, so that a batch norm has something to undo."""
    return torch.complex(real := torch.randn(shape), real + torch.randn(shape)) + (1 - 2j)


def trained(layer, z):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter -= 0.5 * torch.rand_like(parameter)
        for _ in range(10):
            layer(z)
    return layer.eval()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: cvnn.BatchNorm1d(3), (8, 3)),
        (lambda: cvnn.BatchNorm1d(3), (8, 3, 3)),
        (lambda: cvnn.BatchNorm2d(3), (8, 3, 3, 5)),
        (lambda: cpt.ComplexBatchNorm1d(3), (8, 3)),
        (lambda: cpt.ComplexBatchNorm2d(3), (8, 3, 3, 5)),
        (cvnn.modReLU, (8, 3)),
        (cvnn.CPReLU, (8, 3)),
        (lambda: torch.nn.Linear(3, 2, dtype=torch.complex64), (8, 3)),
        (lambda: torch.nn.Linear(3, 2, bias=False, dtype=torch.complex64), (8, 3)),
        (lambda: cvnn.MaxPool2d(3, 2, 1), (1, 1, 7, 6)),  # the library's is right on one plane
    ],
)
def test_a_recipe_gives_what_the_layer_did(make_exportable, make, shape):
    layer, z = trained(make(), signal(*shape)), signal(*shape)
    expected = layer(z)
    make_exportable(layer)
    assert "forward" in vars(layer)
    torch.testing.assert_close(layer(z), expected)


def test_the_libraries_pools_are_as_faulty_as_the_page_says():
    z = signal(2, 3, 4, 4)
    assert torch.isin(cvnn.MaxPool2d(2)(z).real, z[0, 0].real).all()
    with pytest.raises(TypeError):
        cpt.ComplexAvgPool2d(2)(z)


def test_the_pools_and_flat_batch_norms_export_and_are_explained(make_exportable):
    class Network(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(torch.view_as_complex(x)).abs()

    rest = [torch.nn.Flatten(), cvnn.BatchNorm1d(8), cvnn.Cardioid()]
    rest += [cpt.ComplexLinear(8, 3), cpt.ComplexBatchNorm1d(3)]
    head = trained(torch.nn.Sequential(*rest), signal(16, 2, 2, 2))
    z = signal(4, 2, 8, 8)
    pooled = functions.complex_avg_pool2d(functions.complex_max_pool2d(z, 2), 2)
    np.save("expected.npy", head(pooled).abs().detach().numpy())
    np.save("z.npy", z.numpy())

    network = Network(cvnn.MaxPool2d(2), cpt.ComplexAvgPool2d(2), copy.deepcopy(head))
    make_exportable(network)
    torch.onnx.export(network, (torch.view_as_real(z),), "m.onnx", dynamic_shapes=({0: "batch"},))
    assert main(["validate", "m.onnx", "--input", "z.npy", "--expected", "expected.npy"]) == 0
    pools = [layer.name for layer in inspect("m.onnx").layers[:2]]
    assert pools == ["magnitude pool 2×2", "average pool 2×2"]


def test_the_recipes_for_fastmri(monkeypatch):
    models = pytest.importorskip("fastmri.models", reason="needs: pip install --no-deps fastmri")
    monkeypatch.setattr(models.Unet, "forward", models.Unet.forward)  # the page replaces it
    unet, odd = models.Unet(2, 2, 4, 2).eval(), torch.randn(2, 2, 18, 21)
    expected = unet(odd).detach().numpy()

    section = PAGE.partition("### fastMRI")[2].partition("\n## ")[0]
    run_examples(re.sub(r"# not run in the tests: .*\n", "", section), "fastMRI")

    torch.onnx.export(unet, (odd,), "unet.onnx", input_names=["x"])
    exported = onnxruntime.InferenceSession("unet.onnx").run(None, {"x": odd.numpy()})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-5)
