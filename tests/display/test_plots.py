"""What the pictures show."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from explanations import counting, made_up

from onnxcshap import compare
from onnxcshap.cli.main import main
from onnxcshap.display.plots.view import views_of
from onnxcshap.errors import InputError


def panels(figure):
    """Row by row. The colour bars are their children."""
    return figure.axes


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


def shown(axes):
    return np.asarray(axes.images[0].get_array())


def stems(axes):
    """The signed length at each place."""
    return sum(np.array(lines.get_segments())[:, 1, 1] for lines in axes.collections)


def lengths(axes):
    return [bar.get_width() for bar in axes.patches]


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
def test_each_channel_shows_its_magnitude_phase_and_contribution(axis):
    e = made_up((3, 8, 9) if axis == 0 else (8, 9, 3), samples=1, targets=1)
    figure = e.plot(channel_names=["HH", "HV", "VV"], class_names=["ship"])
    magnitude, phase, values = panels(figure)[3:6]
    assert magnitude.get_title() == "sample 0: prediction ship\nmagnitude of HV"
    assert values.get_title() == "target ship"
    np.testing.assert_allclose(shown(magnitude), abs(e.data[0].take(1, axis)))
    angles = np.where(e.data == 0, np.nan, np.angle(e.data))
    np.testing.assert_allclose(shown(phase), angles[0].take(1, axis))
    np.testing.assert_array_equal(shown(values), e.values[0, ..., 0].take(1, axis))


def test_many_channels_are_summed_unless_chosen():
    e = made_up((16, 8, 8), samples=1, targets=1)
    np.testing.assert_allclose(shown(panels(e.plot())[-1]), e.values[0, ..., 0].sum(0))
    np.testing.assert_array_equal(shown(panels(e.plot(channels=[9]))[-1]), e.values[0, 9, ..., 0])


def test_a_sample_has_one_labelled_scale_centred_on_zero():
    e = made_up((2, 8, 9), samples=1)
    maps = [axes for axes in panels(e.plot()) if axes.get_title().startswith("target")]
    limit = np.abs(e.values).max()
    assert [axes.images[0].get_clim() for axes in maps] == [(-limit, limit)] * 4
    assert maps[-1].child_axes[0].get_ylabel() == "contribution"


@pytest.mark.parametrize("shape", [(8, 9), (100,), (257,), (30, 65), (3,)])
def test_all_zeros_draw_a_blank(shape, tmp_path):
    zeros = np.zeros((1, *shape))
    e = made_up(shape, 1, 1, values=zeros[..., None], data=zeros + 0j)
    last = panels(e.plot(tmp_path / "p.png"))[-1]
    if last.images:
        assert last.images[0].to_rgba(shown(last)).min() > 0.95
    else:
        low, high = last.get_xlim() if shape == (3,) else last.get_ylim()
        assert -low == high > 0


def test_a_spectrogram_is_in_decibels_with_frequency_upwards():
    e = made_up((30, 65), samples=1, targets=1)
    level, _, values = panels(e.plot())
    assert shown(level).max() == pytest.approx(20 * np.log10(abs(e.data).max()))
    np.testing.assert_array_equal(shown(values), e.values[0, ..., 0].T)
    assert values.get_ylim() == (-0.5, 64.5)


def test_iq_has_its_parts_its_contributions_and_its_constellation():
    e = made_up((100,), samples=1, targets=1)
    signal, values, constellation = panels(e.plot())
    in_phase, quadrature = (line.get_ydata() for line in signal.lines)
    np.testing.assert_array_equal(in_phase + 1j * quadrature, e.data[0])
    np.testing.assert_array_equal(stems(values), e.values[0, :, 0])
    strongest = constellation.collections[0].get_offsets()[-1]
    assert complex(*strongest) == e.data[0, abs(e.values).argmax()]


def test_a_narrow_peak_stays_visible():
    values = np.zeros((1, 600, 600, 1))
    values[0, 123, 457] = -1
    assert shown(panels(made_up((600, 600), 1, 1, values=values).plot())[-1]).min() == -1
    series = made_up((360000,), 1, 1, values=values.reshape(1, -1, 1))
    assert stems(panels(series.plot())[1]).min() == -1


def test_bars_show_few_features_or_the_largest_of_many():
    e = made_up((5,), samples=1, targets=1)
    assert lengths(panels(e.plot())[0]) == e.values.ravel().tolist()
    many = made_up((8, 9), samples=1, targets=1)
    (axes,) = panels(many.plot(kind="bars"))
    assert lengths(axes) == many.values.ravel()[-24:].tolist()
    assert "largest 24 of 72" in axes.get_xlabel()


def test_groups_are_bars_with_names_and_errors():
    sums = counting((1, 3, 1))
    e = made_up((8, 9), 1, 1, group_values=sums, standard_errors=abs(sums) / 10)
    (axes,) = panels(e.plot(channel_names=["low", "mid", "high"]))
    assert lengths(axes) == sums.ravel().tolist()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["low", "mid", "high"]
    assert "standard error" in axes.get_xlabel()


def test_magnitude_and_phase_are_maps_or_are_set_against_each_other():
    values = counting((1, 8, 9, 1))
    e = made_up((8, 9), 1, 1, magnitude=values / 4, phase=3 * values / 4)
    by_phase = panels(e.plot())[-1]
    assert by_phase.get_title() == "target 0, by phase"
    np.testing.assert_array_equal(shown(by_phase), e.phase[0, ..., 0])
    (axes,) = panels(e.plot(kind="magnitude-phase"))
    assert axes.collections[0].get_offsets()[-1].tolist() == [e.magnitude.max(), e.phase.max()]


def test_methods_lie_side_by_side_on_their_own_scales():
    e = made_up((8, 9), 1, 1)
    other = made_up((8, 9), 1, 1, values=100 * e.values, method="gradient")
    ours, theirs = panels(compare([e, other]))[-2:]
    assert theirs.get_title() == "gradient\ntarget 0"
    assert theirs.images[0].get_clim()[1] == 100 * ours.images[0].get_clim()[1]
    with pytest.raises(InputError, match="different targets"):
        compare([e, made_up((8, 9), 1, 2)])
    with pytest.raises(InputError, match="different samples"):
        compare([e, made_up((8, 9), 1, 1, data=-e.data)])


def test_complex_values_show_both_parts():
    e = made_up((8, 9), samples=1, targets=1, dtype=np.complex64)
    real, imaginary = panels(e.plot())[-2:]
    assert imaginary.get_title() == "target 0, imaginary part"
    np.testing.assert_array_equal(shown(real) + 1j * shown(imaginary), e.values[0, ..., 0])


def test_each_input_has_a_row_and_names_are_not_mathtext(tmp_path):
    e = made_up({r"$\bad{$": (8, 9), "bell\a": (2,)}, samples=1, targets=1)
    options = {"target_name": "$^$", "note": "$_$", "channel_names": ["$^$", "$_$"]}
    found = titles(e.plot(tmp_path / "p.png", **options))
    assert r"$\bad{$" in found[0]
    assert found[2] == "$^$"
    assert r"bell\x07" in found[3]


def test_a_cut_is_stated():
    e = made_up((3,), samples=9, targets=10)
    assert "4 of 9 samples, 4 of 10 targets" in e.plot().get_suptitle()
    assert "sample 7" in titles(e.plot(samples=[7]))[0]
    assert "showing" not in made_up().plot().get_suptitle()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": "pie"}, "spectrogram"),
        ({"kind": "image"}, "too few axes"),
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


def test_a_point_target_in_a_large_image_is_ringed():
    values = np.zeros((1, 200, 300, 1), np.float32)
    values[0, 100, 30], values[0, 5, 5] = 9, 1
    axes = panels(made_up((200, 300), 1, 1, values=values).plot())[-1]
    (rings,) = axes.collections
    assert rings.get_offsets().tolist() == [[30, 100]]
    assert axes.get_xlim() == (-0.5, 299.5)
    assert not panels(made_up((200, 300), 1, 1).plot())[-1].collections
