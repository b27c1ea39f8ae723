"""What users hand over: complex arrays, tables, masked arrays, and data that lacks an input."""

import numpy as np
import pytest
from graphs import Graph
from small_models import normal

from onnxcshap import Explainer
from onnxcshap.errors import InputError
from onnxcshap.inputs import intake
from onnxcshap.inputs.intake import Intake

WEIGHTS = np.array([[1.0], [10], [100]])


def weighted_sum():
    graph = Graph()
    return graph.model(graph.input("x", [3]).op("MatMul", WEIGHTS), [1])


def polar(names, ending):
    graph = Graph()
    size, angle = (graph.input(name, [4]) for name in names)
    re, im = size * angle.op("Cos"), size * angle.op("Sin")
    a, b = normal(4, 3), normal(4, 3, seed=1)
    u, v = re.op("MatMul", a) - im.op("MatMul", b), re.op("MatMul", b) + im.op("MatMul", a)
    results = {
        "magnitude": lambda: (u * u + v * v).op("Sqrt"),
        "relu": lambda: u.op("Relu") + v.op("Relu"),
        "dense": lambda: (size.op("MatMul", a) + angle.op("MatMul", b)).op("Tanh"),
    }
    return graph.model(results[ending](), [3])


@pytest.mark.parametrize("names", [("magnitude", "phase"), ("a", "b")])
@pytest.mark.parametrize("ending", ["magnitude", "relu", "dense"])
def test_two_inputs_are_not_taken_for_parts(names, ending):
    z = normal(2, 4) + 1j * normal(2, 4, seed=1)
    for data in (z, {names[0]: z}):
        with pytest.raises(
            InputError, match=f"neither .* {names[0]!r} and {names[1]!r} are a real"
        ):
            Explainer(polar(names, ending))(data)


def test_names_or_the_users_word_make_a_pair():
    z = normal(2, 4) + 1j * normal(2, 4, seed=1)
    named = Explainer(polar(("re", "im"), "dense"))(z)
    told = Explainer(polar(("a", "b"), "dense"), layout="inputs")(z)
    np.testing.assert_array_equal(named.values, told.values)


def correlation():
    """Re Σ k·conj(s)."""
    graph = Graph()
    product = graph.input("k", [3, 2]) * graph.input("s", [3, 2])
    return graph.model(product.op("ReduceSum", [1, 2], keepdims=0), [])


@pytest.mark.parametrize("layout", [None, "axis:-1"])
def test_a_fixed_input_may_be_complex(layout):
    data = {"k": np.array([1, 2, 3], complex), "s": np.ones(3, complex)}
    for background in (None, np.zeros(3, complex), {"k": np.zeros(3, complex), "s": data["s"]}):
        found = Explainer(correlation(), background, fixed=["s"], layout=layout)(data)
        np.testing.assert_allclose(found.values.ravel(), [1, 2, 3])


def test_a_bare_background_is_for_the_only_free_input():
    data, r = {"k": normal(2, 3, 2), "s": normal(2, 3, 2, seed=1)}, normal(4, 3, 2)
    for free, fixed in ("ks", "sk"):
        bare, named = (Explainer(correlation(), b, fixed=fixed)(data) for b in (r, {free: r}))
        np.testing.assert_array_equal(bare.values, named.values)


def test_masked_values_are_refused():
    values = np.ma.array([[1.0, 2, 3]], mask=False)
    assert Explainer(weighted_sum())(values).outputs.item() == 321
    values[0, 1] = np.ma.masked
    for data in (values, [values[0]]):
        with pytest.raises(InputError, match=r"input is masked at index \(0, 1\)"):
            Explainer(weighted_sum())(data)
    with pytest.raises(InputError, match="background is masked"):
        Explainer(weighted_sum(), values)


def test_columns_go_by_name():
    pandas = pytest.importorskip("pandas")
    background = pandas.DataFrame({"a": [0.0], "b": [False], "c": [0]})
    table = pandas.DataFrame(
        {
            "c": pandas.array([3, 4], "Int64"),
            "a": pandas.array([1.5, 2], "Float64"),
            "b": pandas.array([True, False], "boolean"),
        }
    )
    explainer = Explainer(weighted_sum(), background)
    np.testing.assert_allclose(explainer(table).values[..., 0], [[1.5, 10, 300], [2, 0, 400]])
    np.testing.assert_allclose(explainer(table.iloc[0]).values.ravel(), [1.5, 10, 300])
    np.testing.assert_allclose(explainer(pandas.DataFrame([[1, 2, 3]])).outputs, [[321]])
    assert Intake(weighted_sum()).samples(table).columns == {"x": ("c", "a", "b")}
    assert Intake(weighted_sum()).samples(pandas.DataFrame([[1, 2, 3]])).columns == {}
    for wrong, words in [
        (table.rename(columns={"a": "d"}), "has the columns .* but the background has"),
        (table.assign(c=pandas.array([1, None], "Int64")), "row 1 of the column 'c'"),
        (table.assign(a=["x", "y"]), "column 'a' of the input must hold numbers"),
    ]:
        with pytest.raises(InputError, match=words):
            explainer(wrong)


def test_columns_may_be_the_models_inputs():
    pandas = pytest.importorskip("pandas")
    graph = Graph()
    model = graph.model(graph.input("a", [1]) - graph.input("b", [1]) * 10.0, [1])
    found = Explainer(model)(pandas.DataFrame({"b": [1.0, 2], "a": [5, 6]}))
    np.testing.assert_allclose(found.outputs.ravel(), [-5, -14])


class OnAnotherGpu:
    """As PyTorch's tensors on cuda:1 behave while cuda:0 is current."""

    def __init__(self, values):
        self.values = values

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **options):
        raise BufferError("Can't export tensors on a different CUDA device index")

    def cpu(self):
        return self.values


def test_a_background_on_another_gpu():
    found = Explainer(weighted_sum(), OnAnotherGpu(np.ones((2, 3))))(np.zeros(3))
    assert found.base_values.item() == 111


def with_state():
    graph = Graph()
    frame, state = graph.input("frame", [8], 1), graph.input("state", [1, 4], 2)
    return graph.model(frame + state.op("ReduceSum"), [8])


@pytest.mark.parametrize("kind", ["array", "complex", "dict", "npy", "npz", "wav", "ragged wav"])
def test_a_missing_input_is_named_before_any_analysis(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "analyse", None)
    reader, words = Intake(with_state()), r"lacks the model's input 'state'.*--input.*state=NAME"
    frames, path = normal(2, 8), tmp_path / f"sound.{kind[-3:]}"
    arrays = {"array": frames, "complex": frames[:, :4] * 1j, "dict": {"frame": frames}}
    if "wav" in kind:
        pytest.importorskip("soundfile").write(path, np.zeros(16 + (kind != "wav")), 8000)
    elif kind not in arrays:
        np.save(path, frames) if kind == "npy" else np.savez(path, frame=frames)
    if kind != "ragged wav":
        with pytest.raises(InputError, match=words):
            reader.points(arrays.get(kind, path))
    if kind not in arrays:
        with pytest.raises(InputError, match=words):
            reader.check_file(path)


def test_a_complete_file_is_let_through(tmp_path):
    np.savez(tmp_path / "all.npz", frame=normal(2, 8), state=normal(2, 1, 4))
    np.save(tmp_path / "z.npy", normal(2, 4) * 1j)
    Intake(with_state()).check_file(tmp_path / "all.npz")
    Intake(polar(("re", "im"), "dense")).check_file(tmp_path / "z.npy")
