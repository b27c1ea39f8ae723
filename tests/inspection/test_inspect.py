"""`onnxcshap inspect`: a line for each layer, however the model spells it."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Graph

import onnxcshap
from onnxcshap.cli.main import main
from onnxcshap.engine.backward import Engine
from onnxcshap.errors import InputError

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "models" / "digits" / "model.onnx"

CNN = ["CReLU", "magnitude pool 2×2"] * 3 + ["CReLU", "magnitude"]
LEAKY_POOL = ["complex activation", "CReLU", "pool 2×2"]  # its key is not what it selects
LSTM_TURN = ["split sigmoid", "split tanh", "split tanh"]
ACTIVATIONS_AND_POOLS = {
    "cm_acts_dynamo_dyn": [
        "modReLU",
        "cardioid",
        "split PReLU",
        "split GELU",
        "tanh of the magnitude",
        "zReLU",
    ],
    "cm_attn_legacy_dyn_functions": ["magnitude", "magnitude"],
    "cm_cnn_dynamo_dyn": CNN,
    "cm_cnn_legacy_b1": CNN,
    "cm_dccrn_legacy_dyn": ["split PReLU", "tanh of the magnitude"],
    "cm_iq1d_legacy_b1": ["modReLU", "magnitude pool 2", "log magnitude and angle"],
    "cm_resnet_legacy_dyn": ["CReLU"] * 4 + ["global average pool", "magnitude"],
    "cm_stft_gru_dynamo_dyn": ["split PReLU", "tanh of the magnitude"],
    "cm_unet_legacy_dyn": ["modReLU", "magnitude pool 2×2", "split ELU", "split leaky ReLU"],
    "cp_cnn_dynamo_dyn": CNN,
    "ct_cnn_dynamo_b1": CNN,
    "ct_lstm_dynamo_b1": LSTM_TURN * 3 + ["magnitude"],
    "ct_transformer_dynamo_dyn": ["split GELU", "magnitude"],
    "gl_rf_rms_dynamo_dyn": ["hard swish", "hard swish", "sigmoid"],
    "kc_resnet_tf2onnx_dyn": [
        "CReLU",
        "CReLU",
        "average pool 2×2",
        "CReLU",
        "global average pool",
        "magnitude",
    ],
    "keras_lstm_tf2onnx_dyn": ["modReLU"],
    "keras_rfft_tf2onnx_dyn": ["log magnitude"],
    "pt_mri_dynamo_b1": ["CReLU", "magnitude"],
    "pt_rfft_dynamo_dyn": ["log magnitude and angle", "ReLU"],
    "tc_acts_dynamo_b1": ["modReLU", "cardioid", "split PReLU", "split GELU", "zReLU", "magnitude"],
    "tc_cnn_batchleak_dynamo_dyn": LEAKY_POOL * 3 + ["CReLU", "magnitude"],
    "tc_resnet_dynamo_dyn": ["CReLU"] * 4 + ["average pool 2×2", "magnitude"],
    "tc_transformer_dynamo_b1": ["CReLU", "magnitude"],
    "tc_unet_dynamo_dyn": ["CReLU", "average pool 2×2", "cardioid", "split leaky ReLU"],
}


def inspect_export(shared, name, **options):
    folder = shared / "exports" / name
    return onnxcshap.inspect(folder / "model.onnx", dict(np.load(folder / "inputs.npz")), **options)


def names(found):
    return [layer.name for layer in found.layers]


@pytest.mark.parametrize("name", ACTIVATIONS_AND_POOLS)
def test_each_activation_and_pool_of_an_export_is_one_line(shared, name):
    layers = inspect_export(shared, name).layers
    shown = [
        layer.name
        for layer in layers
        if "pool" in layer.name or layer.rules in (("activation",), ("relu",))
    ]
    assert shown == ACTIVATIONS_AND_POOLS[name]
    for number, layer in enumerate(layers, 1):
        assert all(isinstance(source, str) or source < number for source in layer.sources)


def test_every_export_is_covered(shared):
    assert {folder.name for folder in (shared / "exports").iterdir()} == set(ACTIVATIONS_AND_POOLS)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS_AND_POOLS if "_cnn_" in name])
def test_each_spelling_of_a_complex_layer_has_the_same_name(shared, name):
    layers = [layer for layer in inspect_export(shared, name).layers if layer.rules == ("linear",)]
    assert [(layer.name, layer.copies) for layer in layers] == [
        (f"complex {text}", 1)
        for text in ("conv 1→4", "conv 4→6", "conv 6→8", "dense 32→16", "dense 16→5")
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kc_resnet_tf2onnx_dyn", ["complex conv 3→3", "batch norm", "residual add"]),
        ("cm_dccrn_legacy_dyn", ["complex LSTM, 7 steps", "complex dense 6→9"]),
        ("cm_stft_gru_dynamo_dyn", ["tanh of the magnitude", "complex product"]),
        ("cm_unet_legacy_dyn", ["complex transposed conv 4→4", "residual add"]),
        ("ct_transformer_dynamo_dyn", ["residual add", "normalisation", "complex dense 8→12"]),
        ("cm_attn_legacy_dyn_functions", ["complex matrix product", "magnitude", "softmax"]),
        ("keras_rfft_tf2onnx_dyn", ["DFT", "log magnitude", "dense 9→3"]),
        ("pt_mri_dynamo_b1", ["inverse DFT", "complex conv 1→4"]),
    ],
)
def test_other_layers(shared, name, expected):
    assert "|".join(["", *expected, ""]) in "|".join(["", *names(inspect_export(shared, name)), ""])


def test_a_fixed_mask_makes_its_product_linear(shared):
    found = inspect_export(shared, "pt_mri_dynamo_b1", fixed="mask")
    assert [(t.layout, t.fixed) for t in found.inputs] == [("axis:-1", False), ("real", True)]
    assert (names(found)[0], found.layers[0].rules) == ("product with a fixed input", ("linear",))


def test_recurrent_layers_that_read_one_cache_stay_apart_and_in_order(shared):
    layers = onnxcshap.inspect(shared / "public" / "gtcrn" / "model.onnx").layers
    assert sum("tra_cache" in layer.sources for layer in layers) == 6
    for number, layer in enumerate(layers, 1):
        assert all(isinstance(source, str) or source < number for source in layer.sources)


def test_the_digits_print_as_documented_and_compile_nothing(capsys, monkeypatch):
    monkeypatch.delattr(Engine, "__init__")
    assert main(["inspect", str(DIGITS)]) == 0
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert (
        capsys.readouterr().out == re.search(r"\$ onnxcshap inspect .*?\n(.*?)```", page, re.S)[1]
    )


def test_json(capsys):
    assert main(["inspect", str(DIGITS), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [layer["name"] for layer in document["layers"]] == [
        *["complex conv 1→16", "CReLU", "magnitude pool 2×2"],
        *["complex conv 16→32", "CReLU", "magnitude pool 2×2"],
        *["complex conv 32→64", "CReLU", "magnitude pool 2×2"],
        *["complex dense 576→128", "CReLU", "complex dense 128→10", "magnitude"],
    ]
    assert (document["inputs"][0]["layout"], document["outputs"][0]["shape"]) == (
        "axis:-1",
        [1, 10],
    )
    assert (document["layers"][2]["rules"], document["unsupported"]) == (["selection"], [])


def test_a_real_network_is_not_called_complex():
    rng, graph = np.random.default_rng(0), Graph()
    hidden = graph.input("x", [8]).op("MatMul", rng.normal(size=(8, 6))).op("Relu")
    found = onnxcshap.inspect(graph.model(hidden.op("MatMul", rng.normal(size=(6, 2))), [2]))
    assert names(found) == ["dense 8→6", "ReLU", "dense 6→2"]
    assert [tensor.layout for tensor in (*found.inputs, *found.outputs)] == ["real", "real"]


def test_an_activation_without_a_name():
    graph = Graph()
    z = graph.input("z", [4, 2])
    found = onnxcshap.inspect(graph.model(z * z.op("ReduceL2", [-1]).op("Sin"), [4, 2]))
    assert names(found) == ["complex activation"]


def test_options_and_dynamic_sizes(tmp_path, capsys):
    graph = Graph()
    hidden = graph.input("x", ["length", 2]).op("Relu")
    onnx.save(graph.model(hidden.op("Tanh"), [None, 2]), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones((3, 5), complex))
    command = ["inspect", str(tmp_path / "model.onnx"), "--output-tensor", hidden.name]
    assert main(command) == 0
    assert "[1, 64, 2]  real; dynamic sizes guessed" in capsys.readouterr().out
    assert main([*command, "--layout", "axis:-1", "--input", str(tmp_path / "x.npy")]) == 0
    text = capsys.readouterr().out
    assert "[1, 5, 2]  complex" in text and "CReLU" in text and "guessed" not in text


def test_unsupported_nodes_are_all_listed_with_names_kept_as_text(tmp_path, capsys):
    graph = Graph()
    model = graph.model(graph.input("x\x1b[2J", [4]).op("Foo").op("Bar"), [4])
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["inspect", str(tmp_path / "model.onnx")]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "Inputs",
        r"  x\x1b[2J  float32 [1, 4]  layout unknown",
        "Unsupported: 2 nodes",
        "  Foo 'Foo0'  no rule for this operator",
        "  Bar 'Bar1'  no rule for this operator",
        "A few lines of Python can add an operator: --plugin FILE.py (docs/extending.md)",
    ]
    assert main(["inspect", str(tmp_path / "model.onnx"), "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["unsupported"]) == 2


def test_an_unknown_fixed_input_is_an_error():
    with pytest.raises(InputError, match="unknown input to fix 'mask'; the choices are x"):
        onnxcshap.inspect(DIGITS, fixed="mask")


def test_a_cast_to_float16_is_named_as_rounding():
    graph = Graph()
    y = graph.input("x", [4], 1).op("Cast", to=onnx.TensorProto.FLOAT16).op("Cast", to=1)
    assert [layer.name for layer in onnxcshap.inspect(graph.model(y, [4])).layers] == ["rounding"]
