"""A store's streamed summary, against the same sums over all of it in memory."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from graphs import Graph
from matplotlib.text import Text
from small_models import model_of, normal
from stores import classifier, complex_samples, write_job

from onnxcshap import Difference, PerSample, Weights, explain_dataset, summarize
from onnxcshap.cli.main import main
from onnxcshap.dataset import summary as summing
from onnxcshap.dataset.tables import as_document, as_lines, crossings


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(model, samples, background=None, **options):
    options = {"device": "cpu", "chunk_size": 7} | options
    return explain_dataset(model, samples, "s.zarr", background, **options)


def left_out_scores(values, classes):
    """The documented score, by deleting each explanation in turn."""
    values = values.astype(float)
    sets = [values[classes == each] for each in np.unique(classes)]
    share = np.mean([v.var(0, ddof=1).sum() / (v**2).sum(1).mean() for v in sets if len(v) > 1])
    scores = []
    for at, own in enumerate(values):
        others = np.delete(values, at, 0)[np.delete(classes, at) == classes[at]]
        count, size = len(others), (others**2).sum(1).mean()
        usual = (count * others.var(0).sum() + 2 * share * size) / (count + 1) * (1 + 1 / count)
        scores.append(np.linalg.norm(own - others.mean(0)) / np.sqrt(usual))
    return np.array(scores)


def total(count, shape):
    """Its one output is the sum of its features, so its values are its input."""
    return model_of(
        lambda x: x.op("Flatten").op("MatMul", np.ones((np.prod(shape), count), "f")), shape
    )


@pytest.mark.parametrize("targets", [None, [2, 0]])
def test_the_stream_equals_the_sums_in_memory(targets):
    samples = complex_samples(30)
    samples[11] = np.nan
    store = stored(classifier(), samples, complex_samples(2, 1), targets=targets, polar=True)
    done = np.delete(np.arange(30), 11)
    e, s = store.read(done), summarize(store, top=4, kind="series")
    assert s.samples == {"done": 29, "failed": 1, "pending": 0}
    np.testing.assert_array_equal(s.classes, np.unique(e.targets))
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
    scores = left_out_scores(np.moveaxis(e.values, -1, 1).reshape(-1, 10), e.targets.ravel())
    scores = scores.reshape(e.targets.shape)
    for ranked, table in ((s.unusual, scores), (s.worst_residuals, abs(e.residual))):
        np.testing.assert_allclose([each.score for each in ranked], -np.sort(-table, None)[:4])
        for each in ranked:
            assert table[done == each.sample, each.column] == pytest.approx(each.score)


def test_a_planted_sample_is_the_most_unusual_and_equal_ones_are_not():
    samples = np.float32([[5, 1, 1]] * 20 + [[1, 5, 1]] * 10)
    samples[13] = 9, 1, 1
    s = summarize(stored(model_of(lambda x: x.op("Relu"), [3]), samples), class_names="abc")
    assert (s.unusual[0].sample, s.unusual[0].target) == (13, 0)
    assert s.unusual[0].score > 10 > 1 > s.unusual[1].score
    assert {each.target for each in s.unusual} == {0}


def test_the_rarest_of_too_many_classes_are_left_out(monkeypatch):
    monkeypatch.setattr(summing, "_MOST_MEANS", 6)
    s = summarize(
        stored(model_of(lambda x: x.op("Relu"), [3]), np.eye(3)[[0, 0, 1, 2, 2]]), class_names="abc"
    )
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
    e = store.read()
    along = (e.values["x"][..., 0] * abs(e.outputs) / e.outputs).real.mean(0)
    np.testing.assert_allclose(s.signed_mean["x"][0], along, atol=1e-6)
    assert "output [3]: mean of 6" in [axes.get_title() for axes in s.plot().axes]


def test_small_classes_are_neither_always_nor_never_unusual():
    """The classes differ a hundredfold in size of values; the lone samples are like the median."""
    random = np.random.default_rng(0)
    counts = [60, 60, *[1, 2, 3, 5] * 6]
    labels = np.repeat(range(len(counts)), counts)
    gains = np.where(np.array(counts) == 1, 1, np.resize([10, 0.1, 1], len(counts)))
    centres = random.normal(size=(len(counts), 200))
    samples = gains[labels, None] * (centres[labels] + 0.5 * random.normal(size=(len(labels), 200)))
    planted = [np.flatnonzero(labels == each)[0] for each in (2, 3, 4, 5)]
    model, options = total(len(counts), [200]), {"targets": PerSample(labels), "chunk_size": 100}
    ordinary = summarize(stored(model, samples.astype("f"), **options), top=len(labels)).unusual
    assert len(ordinary) == len(labels) and all(0.7 < each.score < 1.4 for each in ordinary)
    samples[planted] += 8 * gains[labels[planted], None] * random.normal(size=(4, 200))
    found = summarize(explain_dataset(model, samples.astype("f"), "t.zarr", **options))
    assert {each.sample for each in found.unusual[:4]} == set(planted)
    assert "alone in its class" in "\n".join(as_lines(found))


def test_the_first_table_is_classes_by_channels_and_stays_aligned():
    names, channels = ["水田", "dry\u00a0field"], ["e\u0301", "散乱", "HV"]
    samples = np.float32([[4000, -1000, 20], [2000, -1000, 40], [0.003, 0, -0.001]])
    store = stored(total(2, [3]), samples, targets=PerSample([0, 0, 1]), class_names=names)
    s = summarize(store, channel_names=channels)
    lines = list(as_lines(s))
    assert lines[lines.index("") + 1 :][:4] == [
        "Mean contribution by class and channel",
        "  class             e\u0301      散乱        HV",
        "  水田          +3000     -1000       +30",
        "  dry\u00a0field  +0.00300  +0.00000  -0.00100",
    ]
    shades = s.plot().axes[0].images[0].get_array()
    np.testing.assert_allclose(shades, [[1, -1 / 3, 0.01], [1, 0, -1 / 3]], rtol=1e-5)


def test_an_output_without_classes_is_never_called_one():
    store = stored(model_of(lambda x: x.op("Relu"), [40]), normal(9, 40), sample_rate=8000)
    s = summarize(store)
    assert len(set(store.read().targets.ravel())) > 1 and s.counts.tolist() == [9]
    figure = s.plot()
    text = "\n".join([*as_lines(s), *(each.get_text() for each in figure.findobj(Text))])
    assert "each sample's own output" in text and "time (ms)" in text
    assert "class" not in text and "prediction" not in text


def test_a_map_target_counts_under_its_class():
    samples = abs(normal(5, 3, 8, 8))
    samples[range(5), [2, 0, 2, 2, 0]] += 9
    model, names = model_of(lambda x: x.op("Relu"), [3, 8, 8]), ["sea", "town", "wood"]
    s = summarize(stored(model, samples, targets="row=2-4,column=1-3", class_names=names))
    assert (s.names(), s.counts.tolist()) == (["sea", "wood"], [2, 3])
    assert s.by_channel[0, 0] == pytest.approx(samples[[1, 4], 0, 2:5, 1:4].mean())


def test_each_sample_may_have_its_own_difference_and_groups_get_a_table():
    targets, groups = Difference([0, 0, 2], [1, 2, 1]), np.arange(10).reshape(2, 5) % 3
    store = stored(classifier(), complex_samples(3), targets=targets, groups=groups)
    s = summarize(store, class_names="abc")
    assert s.names() == ["a minus b", "a minus c", "c minus b"]
    *_, by_group = crossings(s, np.arange(3))
    np.testing.assert_allclose(by_group.values, store.read().group_values[..., 0], rtol=1e-4)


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
