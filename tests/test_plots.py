"""What the pictures show."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from explanations import made_up

from onnxcshap.errors import InputError


def panels(figure):
    """The titled axes, row by row: all but the colour bars."""
    return [axes for axes in figure.axes if axes.get_title()]


def shown(axes):
    return np.asarray(axes.images[0].get_array())


@pytest.mark.parametrize(
    ("shape", "summed_axes"),
    [
        ((8, 9), ()),
        ((1, 8, 9), 0),
        ((3, 8, 9), 0),
        ((8, 9, 3), 2),
        ((16, 8, 8), 0),
        ((8, 8, 16), 2),
        ((2, 5, 8, 9), (0, 1)),
    ],
)
def test_images_show_the_magnitude_and_the_sum_over_channels(shape, summed_axes):
    e = made_up(shape, samples=1)
    source, _, second = panels(e.plot())
    assert "magnitude" in source.get_title()
    np.testing.assert_allclose(shown(source), np.abs(e.data[0]).sum(summed_axes), rtol=1e-5)
    np.testing.assert_allclose(shown(second), e.values[0, ..., 1].sum(summed_axes))


def test_a_row_shares_one_labelled_scale_centred_on_zero():
    e = made_up((8, 9), samples=1)
    figure = e.plot()
    limit = np.abs(e.values).max()
    assert [axes.images[0].get_clim() for axes in panels(figure)[1:]] == [(-limit, limit)] * 2
    assert "contribution" in figure.axes[-1].get_ylabel()


def test_a_zero_map_is_blank():
    e = made_up((8, 9), samples=1, targets=1, values=np.zeros((1, 8, 9, 1)))
    image = panels(e.plot())[1].images[0]
    assert image.to_rgba(image.get_array()).min() > 0.95


@pytest.mark.parametrize(("shape", "channels"), [((100,), 1), ((2, 100), 2), ((100, 1, 2), 2)])
def test_a_series_has_a_line_and_a_strip_for_each_channel(shape, channels):
    source, strip = panels(made_up(shape, samples=1, targets=1).plot())
    assert len(source.lines) == channels
    assert shown(strip).shape == (channels, 100)


def test_a_narrow_peak_in_a_long_series_stays_visible():
    values = np.full((1, 16000, 1), 0.01)
    values[0, 1234] = -1
    assert shown(panels(made_up((16000,), 1, 1, values=values).plot())[1]).min() == -1


@pytest.mark.parametrize("shape", [(), (5,), (1, 5)])
def test_few_features_are_bars(shape):
    e = made_up(shape, samples=1, targets=1)
    assert [bar.get_width() for bar in panels(e.plot())[1].patches] == e.values.ravel().tolist()


def test_complex_values_show_both_parts():
    e = made_up((8, 9), samples=1, targets=1, dtype=np.complex64)
    _, real, imaginary = panels(e.plot())
    assert imaginary.get_title() == "target 0, imaginary part"
    np.testing.assert_array_equal(shown(real) + 1j * shown(imaginary), e.values[0, ..., 0])


def test_each_input_has_a_row_and_names_are_not_mathtext(tmp_path):
    e = made_up({r"$\bad{$": (8, 9), "bell\a": (4,)}, samples=1, targets=1)
    figure = e.plot(tmp_path / "p.png", target_name="$^$", note="$_$")
    titles = [axes.get_title() for axes in panels(figure)]
    assert r"$\bad{$" in titles[0]
    assert r"bell\x07" in titles[2]
    assert titles[1] == titles[3] == "$^$"


def test_a_cut_is_stated():
    figure = made_up((8, 9), samples=9, targets=10).plot()
    assert len(panels(figure)) == 4 * 5
    assert "4 of 9 samples, 4 of 10 targets" in figure.get_suptitle()
    assert "showing" not in made_up().plot().get_suptitle()


@pytest.mark.parametrize(
    ("name", "start"),
    [("p.PNG", b"\x89PNG"), ("p.jpg", b"\xff\xd8"), ("p.pdf", b"%PDF"), ("p.svg", b"<?xml")],
)
def test_the_suffix_picks_the_format(tmp_path, name, start):
    made_up(samples=1, targets=1).plot(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.png"):
        made_up().plot(tmp_path / "p.doc")


def test_pyplot_is_never_imported():
    code = "import sys, explanations; explanations.made_up().plot(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    assert b"matplotlib.figure" in modules
    assert b"matplotlib.pyplot" not in modules
