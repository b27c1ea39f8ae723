"""The examples of docs/extending.md, run as they are printed."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Graph
from onnx import helper

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError, LocalAccuracyError, ModelError, RuleError, UnsupportedError
from onnxcshap.extend import elementwise_step, maximum, op, rule, sigmoid, stack, tanh, where
from onnxcshap.frontend.registry import LOWERINGS
from onnxcshap.multipliers.registry import RULES

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))
BIAS = np.linspace(-1, -0.2, 6)


@pytest.fixture(autouse=True)
def private_registries():
    before = [(table, dict(table)) for table in (LOWERINGS, RULES)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)


def finished(graph, output, shape):
    model = graph.model(output, shape)
    model.opset_import.append(helper.make_opsetid("com.acme", 1))
    return model


def parts(z):
    return z.op("Gather", 0, axis=-1), z.op("Gather", 1, axis=-1)


def complex_dense(real, imaginary, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 6, 6))
    return (
        real.op("MatMul", a) - imaginary.op("MatMul", b),
        real.op("MatMul", b) + imaginary.op("MatMul", a),
    )


def complex_network(activation):
    """Dense, the activation of a tensor with a pair axis, and dense."""
    graph = Graph()

    def packed(pair):
        return graph.op("Concat", *[part.op("Unsqueeze", [-1]) for part in pair], axis=-1)

    hidden = activation(packed(complex_dense(*parts(graph.input("x", [6, 2])), 0)))
    return finished(graph, packed(complex_dense(*parts(hidden), 1)), [6, 2])


def fused_mod_relu(z):
    return z.op("ModRelu", BIAS, domain="com.acme")


def spelled_mod_relu(z):
    magnitude = z.op("ReduceL2", [-1])
    return z * ((magnitude + BIAS[:, None]).op("Relu") / (magnitude + 1e-6))


def gate_model():
    graph = Graph()
    gated = graph.input("v", [3]).op("Gate", graph.input("g", [3]), domain="com.acme")
    return finished(graph, gated.op("Tanh"), [3])


def gate_data(seed):
    return dict(zip("vg", np.random.default_rng(seed).normal(size=(2, 1, 3)), strict=True))


def expected_gate_parts(x, r):
    """For target 0, from the definitions."""
    (v, g), (v0, g0) = ([side[name][0, 0] for name in "vg"] for side in (x, r))
    opened, opened0 = 1 / (1 + np.exp(-g)), 1 / (1 + np.exp(-g0))
    slope = (np.tanh(v * opened) - np.tanh(v0 * opened0)) / (v * opened - v0 * opened0)
    return [slope * opened * (v - v0), slope * v0 * (opened - opened0)]


def complex_data():
    return np.random.default_rng(2).normal(size=(2, 3, 6, 2))


def test_a_lowering_is_explained_as_the_same_formula_in_onnx_nodes():
    model, (x, r) = complex_network(fused_mod_relu), complex_data()
    with pytest.raises(UnsupportedError, match="com.acme.ModRelu"):
        Explainer(model, r)
    exec(EXAMPLES["acme_ops.py"], {})
    fused, spelled = (
        Explainer(each, r, dtype="float64")(x, targets="all").parts["x"]
        for each in (model, complex_network(spelled_mod_relu))
    )
    np.testing.assert_allclose(fused, spelled, atol=1e-9)
    assert onnxcshap.inspect(model).layers[1].name == "modReLU"


def test_a_rule_gives_the_multipliers_of_its_step():
    exec(EXAMPLES["acme_rules.py"], {})
    x, r = gate_data(0), gate_data(1)
    found = Explainer(gate_model(), r, dtype="float64")(x, targets=0).parts
    np.testing.assert_allclose([found[n][0, 0, 0] for n in "vg"], expected_gate_parts(x, r), 1e-12)
    assert onnxcshap.inspect(gate_model()).layers[0].rules == ("gate-first",)


def test_a_step_with_a_fixed_argument_and_broadcasting():
    exec(EXAMPLES["acme_rules.py"], {})
    graph = Graph()
    values = graph.input("v", [2, 3]).op("Transpose", perm=[0, 2, 1])
    model = finished(graph, values.op("Gate", graph.input("g", [3, 1]), domain="com.acme"), [3, 2])
    rng = np.random.default_rng(0)
    x = {"v": rng.normal(size=(1, 2, 3)), "g": rng.normal(size=(1, 3, 1))}
    found = Explainer(model, fixed="g", dtype="float64")(x, targets="all").values.sum(-1)
    np.testing.assert_allclose(found, x["v"] / (1 + np.exp(-x["g"].swapaxes(1, 2))), 1e-12)


@pytest.mark.parametrize("order", [1, -1], ids=["real first", "imaginary first"])
def test_the_output_stays_complex_behind_a_step_on_both_parts(order):
    @op("SplitTanh", domain="com.acme")
    def split_tanh(node, z):
        pair = [z[..., 0], z[..., 1]][::order]
        return stack(elementwise_step("tanh2", lambda a, b: [tanh(a), tanh(b)], *pair)[::order], -1)

    @rule("tanh2")
    def rescale(site):
        terms = zip(site.fx, site.fr, site.x, site.r, site.dx, strict=True)
        return [(fx - fr) / (x - r) * dx for fx, fr, x, r, dx in terms]

    def network(activation):
        graph = Graph()
        real, imaginary = complex_dense(*parts(graph.input("x", [6, 2])), 0)
        z = graph.op("Concat", *[p.op("Unsqueeze", [-1]) for p in (real, imaginary)], axis=-1)
        # The magnitude marks the parts as a pair, which must not reorder the step's arguments.
        hidden = activation(z) + z.op("ReduceL2", [-1]) * 1e-3
        return finished(graph, hidden.op("Reshape", [-1, 12]), [12])

    x, r = complex_data()
    ours, theirs = (
        Explainer(network(activation), r, dtype="float64")(x, targets="all").values
        for activation in (
            lambda z: z.op("SplitTanh", domain="com.acme"),
            lambda z: z.op("Tanh").op("MatMul", np.eye(2)),
        )
    )
    assert np.iscomplexobj(ours)
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


def explain_gate_with(function):
    exec(EXAMPLES["acme_rules.py"], {})
    rule("gate-first")(function)
    return Explainer(gate_model(), gate_data(1))(gate_data(0))


def test_a_rule_that_loses_the_sum_is_named_by_its_node():
    with pytest.raises(LocalAccuracyError, match="first lost at com.acme.Gate 'Gate0'"):
        explain_gate_with(lambda site: [sigmoid(site.x[1]) * site.dx[0]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda site: [site.dx[0] * site.dx[1]], "not linear in site.dx: it applies 'mul'"),
        (lambda site: [maximum(site.dx[0], 0)], "not linear in site.dx: it applies 'max'"),
        (lambda site: [site.fx[0] - site.fr[0]], "a result that has no difference"),
        (lambda site: [site.dx[0] + site.x[0]], "a term that has no difference"),
        (lambda site: [where(site.x[0] > 0, site.dx[0], 1)], "a term that has no difference"),
        (lambda site: site.dx[0], "must return a list of 1"),
        (lambda site: list(site.dx), "must return a list of 1"),
    ],
)
def test_a_rule_that_is_no_linear_map_is_refused(function, message):
    with pytest.raises(RuleError, match=f"'Gate0': the rule 'gate-first' .*{message}"):
        explain_gate_with(function)


def test_a_step_without_its_rule_is_refused():
    exec(EXAMPLES["acme_rules.py"], {})
    del RULES["deepcshap", "gate-first"]
    with pytest.raises(UnsupportedError, match="'Gate0'.*no rule 'gate-first'"):
        Explainer(gate_model())
    (refusal,) = onnxcshap.inspect(gate_model()).unsupported
    assert (refusal.node, refusal.reason) == ("com.acme.Gate 'Gate0'", "no rule 'gate-first'")


def python(folder, *arguments):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def package(tmp_path):
    """The page's modules and entry points, laid out as an installer leaves them."""
    for name, source in EXAMPLES.items():
        (tmp_path / name).write_text(source)
    project = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])["project"]
    ((group, entries),) = project["entry-points"].items()
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    lines = [f"[{group}]", *[f"{name} = {module}" for name, module in entries.items()]]
    (info / "entry_points.txt").write_text("\n".join(lines))
    onnx.save(gate_model(), tmp_path / "gate.onnx")
    return tmp_path


def test_the_command_line_finds_both_examples_through_their_entry_points(package):
    x, r = gate_data(0), gate_data(1)
    np.savez(package / "x.npz", **x)
    np.savez(package / "r.npz", **r)
    options = "explain gate.onnx --input x.npz --background r.npz --target 0 --dtype float64"
    done = python(package, "-m", "onnxcshap", *options.split(), "-o", "out.npz")
    assert done.returncode == 0, done.stderr
    found = onnxcshap.Explanation.load(package / "out.npz").parts
    np.testing.assert_allclose([found[n][0, 0, 0] for n in "vg"], expected_gate_parts(x, r), 1e-12)

    onnx.save(complex_network(fused_mod_relu), package / "fused.onnx")
    done = python(package, "-m", "onnxcshap", "inspect", "fused.onnx", "--json")
    assert json.loads(done.stdout)["layers"][1]["name"] == "modReLU"


def test_a_plug_in_that_does_not_load_is_named(package):
    (package / "acme_ops.py").write_text("raise RuntimeError('no licence')")
    done = python(package, "-m", "onnxcshap", "inspect", "gate.onnx")
    assert done.returncode == 2
    assert "'acme_ops' does not load: no licence" in done.stderr


def test_a_decorator_replaces_a_built_in_rule_in_a_fresh_process(tmp_path):
    script = (
        "from onnxcshap.extend import rule\n"
        "from onnxcshap.multipliers.registry import RULES\n"
        "from onnxcshap.plumbing.plugins import load_plugins\n"
        "rule('relu')(print)\n"
        "load_plugins()\n"
        "print(RULES['deepcshap', 'relu'].__name__)"
    )
    assert python(tmp_path, "-c", script).stdout == "print\n"


def test_a_rule_that_takes_a_view_of_a_view_is_linear():
    graph = Graph()
    rows = graph.input("x", [4, 3]).op("Transpose", perm=[0, 2, 1]).op("Neg")
    model = graph.model(rows.op("Softmax").op("MaxPool", kernel_shape=[2]).op("Neg"), [3, 3])
    direct = Graph()
    cropped = direct.input("x", [4, 3]).op("Slice", [1], [4], [1]).op("MaxPool", kernel_shape=[2])
    x = np.random.default_rng(0).normal(size=(1, 4, 3))
    for each in (model, direct.model(cropped, [3, 2])):
        assert abs(Explainer(each, dtype="float64")(x, targets="all").residual).max() < 1e-12


def test_an_explainer_has_rules_of_its_own(tmp_path):
    names = {}
    exec(EXAMPLES["acme_rules.py"], names)
    del RULES["deepcshap", "gate-first"]
    own, (x, r) = {"gate-first": names["gate_first"]}, (gate_data(0), gate_data(1))
    explainer = Explainer(gate_model(), r, dtype="float64", rules=own)
    found = explainer(x, targets=0).parts
    np.testing.assert_allclose([found[n][0, 0, 0] for n in "vg"], expected_gate_parts(x, r), 1e-12)
    assert explainer.settings["rules"] == {"deepcshap:gate-first": "gate_first"}
    assert not onnxcshap.inspect(gate_model(), rules=own).unsupported
    assert onnxcshap.export(gate_model(), r, tmp_path / "e.onnx", rules=own).files
    with pytest.raises(UnsupportedError, match="no rule 'gate-first'"):
        Explainer(gate_model())


def test_an_own_rule_comes_before_the_built_in_one():
    graph = Graph()
    model = graph.model(graph.input("x", [2]).op("Relu"), [2])
    leaky = {("gradient", "relu"): lambda site: [where(site.x[0] > 0, 1, 0.25) * site.dx[0]]}
    for rules, slope in ((leaky, 0.25), (None, 0)):
        e = Explainer(model, method="gradient", rules=rules)(np.array([-1.0, 2]), 0)
        assert e.values[0, 0, 0] == slope
    for bad in ([print], {"relu": 1}, {("gradients", "relu"): print}, {"rellu": print}):
        with pytest.raises(InputError, match="rule"):
            Explainer(model, rules=bad)


def test_a_fault_in_a_lowering_is_not_blamed_on_the_model():
    op("Gate", domain="com.acme")(lambda node, value, gate: value.no_such_method())
    with pytest.raises(AttributeError, match="no_such_method"):
        Explainer(gate_model())
    graph = Graph()
    model = graph.model(graph.input("x", [3]).op("Gemm", np.eye(3)), [3])
    next(node for node in model.graph.node if node.op_type == "Gemm").input[0] = ""
    with pytest.raises(ModelError, match="cannot run: an input or attribute is missing"):
        Explainer(model)


@pytest.mark.parametrize(
    ("lowering", "cause"),
    [
        (lambda node, v, g: v if g > 0 else -v, "cannot see the data"),
        (lambda node, v, g: max(v, g), "cannot see the data"),
        (lambda node, v, g: None, "returns NoneType"),
        (lambda node, v, g: np.ones(3), "returns ndarray"),
    ],
)
def test_a_lowering_that_is_not_a_formula_is_refused(lowering, cause):
    op("Gate", domain="com.acme")(lowering)
    with pytest.raises(ModelError, match=cause):
        Explainer(gate_model())


def test_a_plug_in_may_be_one_file(package):
    (package / "acme-1.0.dist-info" / "entry_points.txt").unlink()
    onnx.save(complex_network(fused_mod_relu), package / "fused.onnx")
    command = "-m", "onnxcshap", "explain", "fused.onnx", "-o", "s.zarr", "--plugin", "acme_ops.py"
    assert python(package, *command).returncode == 0
    (package / "acme_ops.py").write_text(EXAMPLES["acme_ops.py"].replace("+ bias", "- bias"))
    assert "differs from this one in: plugins" in python(package, *command).stderr
    (package / "acme_ops.py").write_text("\n1 / 0")
    (line,) = python(package, *command).stderr.splitlines()
    assert line.endswith(
        "acme_ops.py does not load: ZeroDivisionError: division by zero, in line 2"
    )
    (package / "acme_ops.py").write_text(EXAMPLES["acme_ops.py"].replace("= sqrt(", "= root("))
    (line,) = python(package, *command).stderr.splitlines()
    assert line.endswith("acme_ops.py fails: NameError: name 'root' is not defined, in line 7")
