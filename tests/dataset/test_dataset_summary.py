"""A store's streamed summary, against the same sums over all of it in memory."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from graphs import Graph
from small_models import model_of, normal
from stores import classifier, complex_samples, write_job

from onnxcshap import Difference, Weights, explain_dataset, summarize
from onnxcshap.cli.main import main
from onnxcshap.dataset import summary as summing
from onnxcshap.dataset.tables import as_document, as_lines


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(model, samples, background=None, **options):
    options = {"device": "cpu", "chunk_size": 7} | options
    return explain_dataset(model, samples, "s.zarr", background, **options)


@pytest.mark.parametrize("targets", [None, [2, 0]])
def test_the_stream_equals_the_sums_in_memory(targets):
    samples = complex_samples(30)
    samples[11] = np.nan
    store = stored(classifier(), samples, complex_samples(2, 1), targets=targets, polar=True)
    done = np.delete(np.arange(30), 11)
    e, s = store.read(done), summarize(store, top=4, kind="series")
    assert s.samples == {"done": 29, "failed": 1, "pending": 0}
    np.testing.assert_array_equal(s.classes, np.unique(e.targets))
    scores = np.zeros(e.targets.shape)
    for place, target in enumerate(s.classes):
        chosen = e.targets == target
        values, magnitude, phase = (
            np.moveaxis(each, -1, 1)[chosen].astype(float)
            for each in (e.values, e.magnitude, e.phase)
        )
        assert s.counts[place] == len(values)
        np.testing.assert_allclose(s.mean[place], values.mean(0))
        np.testing.assert_allclose(s.mean_absolute[place], abs(values).mean(0))
        np.testing.assert_allclose(s.by_channel[place], values.sum(2).mean(0))
        np.testing.assert_allclose(s.by_position[place, 0], values.sum(1).mean(0))
        np.testing.assert_allclose(s.magnitude[place], abs(magnitude).sum((1, 2)).mean())
        np.testing.assert_allclose(s.phase[place], abs(phase).sum((1, 2)).mean())
        distances = np.linalg.norm(values - values.mean(0), axis=(1, 2))
        scores[chosen] = distances / (np.sqrt((distances**2).mean()) or 1)
    for ranked, table in ((s.unusual, scores), (s.worst_residuals, abs(e.residual))):
        np.testing.assert_allclose([each.score for each in ranked], -np.sort(-table, None)[:4])
        for each in ranked:
            assert table[done == each.sample, each.column] == pytest.approx(each.score)


def test_a_planted_sample_is_the_most_unusual_and_equal_ones_are_not():
    samples = np.float32([[5, 1, 1]] * 20 + [[1, 5, 1]] * 10)
    samples[13] = 9, 1, 1
    s = summarize(stored(model_of(lambda x: x.op("Relu"), [3]), samples))
    assert (s.unusual[0].sample, s.unusual[0].target) == (13, 0)
    assert s.unusual[0].score == pytest.approx(np.sqrt(19))
    assert {each.target for each in s.unusual} == {0}


def test_the_rarest_of_too_many_classes_are_left_out(monkeypatch):
    monkeypatch.setattr(summing, "_MOST_MEANS", 6)
    s = summarize(stored(model_of(lambda x: x.op("Relu"), [3]), np.eye(3)[[0, 0, 1, 2, 2]]))
    assert (
        s.classes.tolist() == [0, 2] and "rarest classes, 1 of them" in list(as_lines(s, None))[1]
    )


@pytest.mark.parametrize(
    ("targets", "names"),
    [(Difference(2, 0), ["c minus a"]), (Weights(np.eye(3)[:2]), ["weights 0", "weights 1"])],
)
def test_other_targets_keep_their_meaning(targets, names):
    s = summarize(stored(classifier(), complex_samples(4), targets=targets))
    text = "\n".join(as_lines(s, ["a", "b", "c"]))
    assert s.counts.tolist() == [4] * len(names) and all(name in text for name in names)


def test_a_complex_output_of_several_inputs():
    graph = Graph()
    model = graph.model(graph.input("x", [30, 2]) * graph.input("gain", [1, 1]), [30, 2])
    samples = {"x": normal(6, 30) + 1j * normal(6, 30, seed=1), "gain": normal(6, 1, 1)}
    store = stored(model, samples, targets=3)
    s = summarize(store)
    for name, values in store.read().values.items():
        assert np.iscomplexobj(values)
        np.testing.assert_allclose(s.mean[name][0], values[..., 0].mean(0), atol=1e-6)
    assert set(json.loads(json.dumps(as_document(s)))["classes"][0]["mean_sum"]) == {"real", "imag"}
    assert "class 3: mean of 6\nx, imaginary part" in [axes.get_title() for axes in s.plot().axes]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_commands_draw_and_report_with_names_as_text(tmp_path, capsys):
    names = ["<script>alert(1)</script>", r"$\bad$", "c"]
    arguments = [*write_job(tmp_path, 20, bad=[3]), "--polar", "--target", "all", "-o", "s.zarr"]
    drawing = ["--class-names", ",".join(names), "--plot-kind", "series", "--channel-names", "H,V"]
    assert main([*arguments, *drawing, "--report", "r.html"]) == 1
    page = Page(Path("r.html").read_text())
    assert "img" in page.tags and "script" not in page.tags
    assert {*names, "V", "by phase", "the input has NaN at index (3, 1, 2)"} <= set(page.texts)
    capsys.readouterr()
    assert main(["summarize", "s.zarr", "--json", "--top", "2", "--plot", "p.png"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [each["explanations"] for each in document["classes"]] == [19] * 3
    assert len(document["unusual"]) == 2 and Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert main(["summarize", "x.npy"]) == 2
    assert "not an onnxcshap store" in capsys.readouterr().err
