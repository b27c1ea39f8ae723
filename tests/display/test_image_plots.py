"""Pictures of images: colours, phase, k-space, and the output with its target."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from explanations import made_up
from figures import bar_lengths, boxes, cells, heights, panel, panels, texts
from graphs import Graph
from matplotlib import font_manager

from onnxcshap import Explainer
from onnxcshap.display.labels import printable
from onnxcshap.display.plots.levels import pauli_amplitudes
from onnxcshap.targets import Mask

CLASSES = ["water", "forest", "town"]


def complex_noise(*shape):
    return np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]


def showing(data, **options):
    return made_up(data.shape, 1, 1, data=data[None]).plot(**options)


def test_three_colours_are_one_picture_whatever_their_order():
    photo = np.random.default_rng(0).integers(0, 2, (9, 8, 3)).astype(float)
    figure = showing(255 * photo)
    assert len(figure.axes) == 2
    np.testing.assert_allclose(cells(figure.axes[0]), photo)
    standardised = (photo - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.1]
    reversed_ = showing(standardised[..., ::-1], channel_names=["blue", "green", "red"])
    np.testing.assert_allclose(cells(reversed_.axes[0]), photo, atol=1e-6)


def test_pauli_colours_agree_between_the_three_matrices():
    hh, hv, vv = complex_noise(3, 5, 6)
    pauli = np.stack([hh + vv, hh - vv, 2 * hv]) / 2**0.5
    expected = np.moveaxis(abs(pauli)[[1, 2, 0]], 0, -1)
    forms = {"HH HV VH VV": np.stack([hh, hv, hv, vv])}
    for letter, k in (("T", pauli), ("C", np.stack([hh, 2**0.5 * hv, vv]))):
        pairs = list(zip(*np.triu_indices(3), strict=True))
        names = " ".join(f"{letter}{i + 1}{j + 1}" for i, j in pairs)
        forms[names] = np.stack([k[i] * k[j].conj() for i, j in pairs])
    for names, planes in forms.items():
        np.testing.assert_allclose(pauli_amplitudes(names.split(), planes), expected)


def test_a_double_bounce_is_red_and_a_surface_blue():
    scattering = np.zeros((3, 8, 8), complex)
    scattering[0], scattering[2, :, :4], scattering[2, :, 4:] = 1j, -1j, 1j
    colours = cells(panel(showing(scattering, channel_names=["hh", "hv", "vv"]), "Pauli"))
    assert (colours[0, [0, 7]] > 0).tolist() == [[True, False, False], [False, False, True]]


def test_phase_gets_a_panel_only_where_it_shows_something():
    fringes = np.exp(0.4j * np.arange(20)) * np.ones((20, 1))
    np.testing.assert_allclose(cells(panel(showing(fringes), "phase")), np.angle(fringes))
    for data in (complex_noise(20, 20), np.full((20, 20), 1j), fringes.real + 0j):
        assert not panels(showing(data), "phase")


def test_kspace_is_centred_and_each_line_and_coil_gets_its_sum():
    image = np.pad(np.ones((3, 16, 16)), [(0, 0), (8, 8), (8, 8)]) + 0.01 * complex_noise(3, 32, 32)
    values = np.random.default_rng(0).normal(size=(1, 3, 32, 32, 1))
    figure = made_up((3, 32, 32), 1, 1, data=np.fft.fft2(image)[None], values=values).plot()
    level, _, by_row, by_column, coils = figure.axes[:5]
    assert np.unravel_index(cells(level).argmax(), (32, 32)) == (16, 16)
    assert level.get_xlim() == (-16.5, 15.5)
    np.testing.assert_allclose(heights(by_row), np.fft.fftshift(values.sum((0, 1, 3, 4))))
    np.testing.assert_allclose(heights(by_column), np.fft.fftshift(values.sum((0, 1, 2, 4))))
    np.testing.assert_allclose(bar_lengths(coils), values.sum((0, 2, 3, 4)))


@pytest.fixture(scope="module")
def segmenter():
    """Its scores are the first three of five channels."""
    graph = Graph()
    scores = graph.input("x", [5, 80, 100]).op("Conv", np.eye(3, 5)[..., None, None])
    scene = np.random.default_rng(0).normal(size=(1, 5, 80, 100)).astype(np.float32)
    return Explainer(graph.model(scores, [3, 80, 100]), layout="real"), scene


def test_a_segmenter_shows_its_classes_with_the_region_marked(segmenter):
    explainer, scene = segmenter
    e = explainer(scene, "class=1,row=10-20,column=30-45")
    figure = e.plot(class_names=CLASSES)
    classes, values = panel(figure, "top class"), panel(figure, "contributions to forest")
    np.testing.assert_array_equal(cells(classes), scene[0, :3].argmax(0))
    assert [text.get_text().strip() for text in classes.get_legend().get_texts()] == CLASSES
    assert boxes(classes) == boxes(values) == [(29.5, 45.5, 9.5, 20.5)]
    assert (
        f"output {scene[0, 1, 10:21, 30:46].mean():.3g}, base value 0"
        in values.get_title().replace("−", "-")
    )
    assert "Output: y. Background: zeros." in texts(figure)

    alone = replace(e, model_outputs=None).plot()
    assert boxes(panel(alone, "input"))[0] == (29.5, 45.5, 9.5, 20.5)
    assert np.ptp(panel(alone, "contributions").get_xlim()) < 40


def test_a_mask_is_outlined(segmenter):
    explainer, scene = segmenter
    mask = np.zeros((80, 100), bool)
    mask[10:20, 10:40] = mask[20:50, 10:15] = True
    (outline,) = panel(explainer(scene, Mask(mask, 2)).plot(), "top channel").lines
    corners = {tuple(each) for each in outline.get_xydata() + 0.5 if not np.isnan(each).any()}
    assert corners == {(10, 10), (40, 10), (40, 20), (15, 20), (15, 50), (10, 50)}


def test_no_break_spaces_stay_and_control_characters_do_not():
    assert printable("sol\u00a0nu\u3000水田\u202e\x1b") == "sol\u00a0nu\u3000水田\\u202e\\x1b"


def test_a_name_in_another_script_is_set_in_an_installed_font(tmp_path):
    fonts = map(font_manager.get_font, font_manager.findSystemFonts())
    if not any(font.get_char_index(ord("水")) for font in fonts):
        pytest.skip("no installed font has CJK characters")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each missing glyph
        names = {"class_names": ["水田"], "channel_names": ["東", "西"], "note": "水"}
        made_up((2, 8, 9), 1, 1).plot(tmp_path / "p.png", **names)
