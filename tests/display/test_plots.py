"""What the pictures show."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from explanations import counting, made_up
from figures import bar_lengths, cells, heights, panel, panels, texts

from onnxcshap import compare
from onnxcshap.cli.main import main
from onnxcshap.display.plots.view import views_of
from onnxcshap.errors import InputError
from onnxcshap.legend import Legend, plain_axes


@pytest.mark.parametrize(
    ("shape", "kind", "planes"),
    [
        ((), "bars", (1, 1, 1)),
        ((1, 5), "bars", (1, 1, 5)),
        ((128,), "iq", (1, 1, 128)),
        ((100, 1, 2), "iq", (2, 1, 100)),
        ((257, 1), "spectrum", (1, 1, 257)),
        ((1, 8, 9), "image", (1, 8, 9)),
        ((8, 9, 3), "image", (3, 8, 9)),
        ((8, 8, 16), "image", (16, 8, 8)),
        ((2, 5, 8, 9), "image", (10, 8, 9)),
        ((65, 65), "image", (1, 65, 65)),
        ((30, 161), "spectrogram", (1, 161, 30)),
    ],
)
def test_the_kind_follows_the_data(shape, kind, planes):
    (view,) = views_of(made_up(shape), None, None)
    assert (view.kind, view.planes_shape) == (kind, planes)


@pytest.mark.parametrize("axis", [0, 2])
def test_few_channels_get_their_sum_a_map_each_and_their_totals(axis):
    e = made_up((3, 8, 9) if axis == 0 else (8, 9, 3), samples=1, targets=1)
    figure = e.plot(channel_names=["left", "middle", "right"], class_names=["ship"])
    planes = np.moveaxis(e.values[0, ..., 0], axis, 0)
    assert "sample 0: prediction ship" in texts(figure)
    norms = np.linalg.norm(e.data[0], axis=axis)
    np.testing.assert_allclose(cells(panel(figure, "norm of 3")), norms, rtol=1e-6)
    np.testing.assert_array_equal(cells(panel(figure, "target ship")), planes.sum(0))
    np.testing.assert_array_equal(cells(panel(figure, "middle: sum")), planes[1])
    assert bar_lengths(panel(figure, "by channel")) == planes.sum((1, 2)).tolist()


def test_many_channels_are_summed_unless_chosen():
    e = made_up((16, 8, 8), samples=1, targets=1)
    np.testing.assert_allclose(cells(panel(e.plot(), "target 0")), e.values[0, ..., 0].sum(0))
    chosen = e.plot(channels=[9])
    np.testing.assert_array_equal(cells(panel(chosen, "target 0")), e.values[0, 9, ..., 0])
    np.testing.assert_allclose(cells(panel(chosen, "input, channel 9")), abs(e.data[0, 9]), 1e-6)


def test_a_samples_targets_have_one_labelled_scale_centred_on_zero():
    e = made_up((6, 7), samples=1)
    maps = panels(e.plot(), "contributions to target")
    limit = np.abs(e.values).max()
    assert [axes.images[-1].get_clim() for axes in maps] == [(-limit, limit)] * 2
    assert maps[-1].child_axes[0].get_ylabel() == "contribution"


def test_a_few_outliers_do_not_wash_out_the_rest():
    values = np.random.default_rng(0).normal(size=(1, 40, 40, 1))
    values[0, [3, 20, 31], [5, 9, 30]] = 1000
    axes = panel(made_up((40, 40), 1, 1, values=values).plot(), "target 0")
    assert 2 < axes.images[-1].get_clim()[1] < 4


@pytest.mark.parametrize("shape", [(8, 9), (100,), (257,), (30, 65), (3,)])
def test_all_zeros_draw_a_blank(shape, tmp_path):
    zeros = np.zeros((1, *shape))
    e = made_up(shape, 1, 1, values=zeros[..., None], data=zeros + 0j)
    axes = panel(e.plot(tmp_path / "p.png"), "target 0")
    if axes.images:
        assert axes.images[-1].to_rgba(cells(axes))[..., 3].max() == 0
    else:
        low, high = axes.get_xlim() if shape == (3,) else axes.get_ylim()
        assert -low == high > 0


@pytest.mark.parametrize("form", [np.asarray, abs])
def test_a_spectrogram_is_in_decibels_with_frequency_upwards(form):
    e = made_up((30, 65), samples=1, targets=1)
    figure = replace(e, data=form(e.data)).plot()
    assert cells(panel(figure, "input")).max() == pytest.approx(20 * np.log10(abs(e.data).max()))
    values = panel(figure, "target 0")
    np.testing.assert_array_equal(cells(values), e.values[0, ..., 0].T)
    assert values.get_ylim() == (-0.5, 64.5)


def test_iq_has_its_parts_its_contributions_and_its_constellation():
    e = made_up((100,), samples=1, targets=1)
    figure = e.plot()
    in_phase, quadrature = (line.get_ydata() for line in panel(figure, "input").lines)
    np.testing.assert_array_equal(in_phase + 1j * quadrature, e.data[0])
    np.testing.assert_array_equal(heights(panel(figure, "target 0")), e.values[0, :, 0])
    strongest = panel(figure, "constellation").collections[0].get_offsets()[-1]
    assert complex(*strongest) == e.data[0, abs(e.values).argmax()]


@pytest.mark.parametrize("shape", [(600, 500), (300_000,)])
def test_patches_and_spans_keep_the_sum(shape):
    values = np.random.default_rng(0).normal(size=(1, *shape, 1))
    axes = panel(made_up(shape, 1, 1, values=values).plot(), "target 0")
    sums = cells(axes) if axes.images else heights(axes)
    assert max(sums.shape) < 300
    assert sums.sum() == pytest.approx(values.sum())
    if axes.images:
        assert sums[1, 2] == pytest.approx(values[0, 16:32, 32:48].sum())
        assert "16×16" in axes.figure.axes[-2].child_axes[0].get_ylabel()


def test_bars_show_few_features_or_the_largest_of_many():
    e = made_up((5,), samples=1, targets=1)
    assert bar_lengths(e.plot().axes[0]) == e.values.ravel().tolist()
    many = made_up((8, 9), samples=1, targets=1)
    (axes,) = many.plot(kind="bars").axes
    assert bar_lengths(axes) == many.values.ravel()[:-25:-1].tolist()
    assert "largest 24 of 72" in axes.get_xlabel()


def test_groups_are_bars_with_names_and_errors():
    sums = counting((1, 3, 1))
    e = made_up((8, 9), 1, 1, group_values=sums, standard_errors=abs(sums) / 10)
    (axes,) = e.plot(channel_names=["low", "mid", "high"]).axes
    assert bar_lengths(axes) == sums.ravel().tolist()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["low", "mid", "high"]
    widths = np.ptp(np.array(axes.collections[0].get_segments())[..., 0], axis=1)
    np.testing.assert_allclose(widths, 2 * e.standard_errors.ravel(), rtol=1e-6)


def test_magnitude_and_phase_are_maps_or_are_set_against_each_other():
    values = counting((1, 8, 9, 1))
    e = made_up((8, 9), 1, 1, magnitude=values / 4, phase=3 * values / 4)
    np.testing.assert_array_equal(cells(panel(e.plot(), "target 0, by phase")), e.phase[0, ..., 0])
    (axes,) = e.plot(kind="magnitude-phase").axes
    assert axes.collections[0].get_offsets()[-1].tolist() == [e.magnitude.max(), e.phase.max()]


def test_methods_lie_side_by_side_on_their_own_scales():
    e = made_up((8, 9), 1, 1)
    figure = compare([e, made_up((8, 9), 1, 1, values=100 * e.values, method="gradient")])
    ours, theirs = (panel(figure, method).images[-1] for method in ("deepcshap", "gradient"))
    assert theirs.get_clim()[1] == 100 * ours.get_clim()[1]
    with pytest.raises(InputError, match="different targets"):
        compare([e, made_up((8, 9), 1, 2)])
    with pytest.raises(InputError, match="different samples"):
        compare([e, made_up((8, 9), 1, 1, data=-e.data)])


def test_compared_backgrounds_are_each_named():
    legend = Legend({"": plain_axes((3,))}, plain_axes((2,)), has_classes=True)
    pair = {name: made_up(legend=replace(legend, background=f"{name}.npy")) for name in "ab"}
    assert "Background: a.npy for a; b.npy for b." in texts(compare(pair))


def test_a_complex_target_is_shown_along_its_own_direction_or_in_parts():
    e = made_up((8, 9), 1, 1, np.complex64, outputs=np.array([[-2j]], np.complex64))
    along = panel(e.plot(), "target 0")
    np.testing.assert_allclose(cells(along), -e.values[0, ..., 0].imag, atol=1e-5)
    assert "output 2," in along.get_title()
    figure = e.plot(parts=True)
    real, imaginary = (cells(panel(figure, part)) for part in ("real part", "imaginary part"))
    np.testing.assert_array_equal(real + 1j * imaginary, e.values[0, ..., 0])


def test_each_input_has_its_total_and_names_are_not_mathtext(tmp_path):
    e = made_up({r"$\bad{$": (8, 9), "bell\a": (2,)}, samples=1, targets=1)
    options = {"target_name": "$^$", "note": "$_$", "channel_names": ["$^$", "$_$"]}
    figure = e.plot(tmp_path / "p.png", **options)
    assert bar_lengths(panel(figure, "by input")) == [each.sum() for each in e.values.values()]
    assert len(panels(figure, "contributions to $^$")) == 2
    assert panel(figure, r"sum −1.25 from bell\x07")
    assert panel(figure, r"sum +585 from $\bad{$")


def test_a_cut_is_stated():
    e = made_up((3,), samples=9, targets=10)
    assert "4 of 9 samples, 4 of 10 targets" in texts(e.plot())
    assert "sample 7" in texts(e.plot(samples=[7]))
    assert "Showing" not in texts(made_up().plot())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": "pie"}, "spectrogram"),
        ({"kind": "image"}, "too few axes"),
        ({"kind": "timeline"}, "frames that were cut from one recording"),
        ({"kind": "groups"}, "--groups"),
        ({"kind": "magnitude-phase"}, "--polar"),
        ({"samples": [2]}, "0 to 1"),
        ({"class_names": ["a"]}, "1 class name"),
        ({"channel_names": ["a", "b"]}, "2 channel names for 3"),
        ({"path": "p.doc"}, r"\.png"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        made_up().plot(**options)


@pytest.mark.parametrize(
    ("name", "start"),
    [("p.PNG", b"\x89PNG"), ("p.jpg", b"\xff\xd8"), ("p.pdf", b"%PDF"), ("p.svg", b"<?xml")],
)
def test_the_suffix_picks_the_format(tmp_path, name, start):
    made_up(samples=1, targets=1).plot(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_command_compares_methods_under_the_users_names(linear_model, monkeypatch, capsys):
    monkeypatch.chdir(linear_model[0].parent)
    Path("names.txt").write_bytes("\ufeffAM\r\nFM\r\nπ/4 QPSK\r\nOOK\r\n\r\n".encode())
    command = "explain model.onnx --target 2 --plot p.svg --report r.html --compare gradient"
    assert main([*command.split(), "--class-names", "names.txt"]) == 0
    assert "target π/4 QPSK: output" in capsys.readouterr().out
    assert all(word in Path("p.svg").read_text("utf-8") for word in ("gradient", "π/4 QPSK"))
    assert "QPSK" in Path("r.html").read_text("utf-8")
    for options, words in (
        ("--class-names name,a,b,c,d", "5 names, starting with 'name', and the model has 4"),
        ("--report r.txt", "must end in .html"),
        ("--report absent/r.html", "cannot write"),
        ("--compare gradient", "needs --plot"),
    ):
        assert main(["explain", "model.onnx", "-o", "e.npz", *options.split()]) == 2
        assert words in capsys.readouterr().err
    assert not Path("e.npz").exists()


def test_pyplot_is_never_imported():
    code = "import sys, explanations; explanations.made_up().plot(); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "support"
    )
    assert b"matplotlib.figure" in modules
    assert b"matplotlib.pyplot" not in modules


def test_a_point_target_in_a_large_image_is_zoomed_to_or_ringed():
    values = np.zeros((1, 200, 300, 1), np.float32)
    values[0, 100, 30] = 9
    e = made_up((200, 300), 1, 1, values=values)
    near = panel(e.plot(), "target 0")
    assert near.get_xlim()[0] < 30 < near.get_xlim()[1] < 60
    whole = panel(e.plot(zoom=False), "target 0")
    (rings,) = whole.collections
    np.testing.assert_allclose(rings.get_offsets(), [[30, 100]], atol=4)
    assert whole.get_xlim() == (-0.5, 299.5)
    assert not panel(made_up((200, 300), 1, 1).plot(), "target 0").collections
