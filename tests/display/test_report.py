"""The HTML report and the notebook view, from file:// in headless Chromium and Firefox."""

import re
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from explanations import counting, made_up
from firefox import firefox_page
from playwright.sync_api import sync_playwright

from onnxcshap.display.plots.grid import robust_limit
from onnxcshap.display.report import page as report_page
from onnxcshap.errors import InputError
from onnxcshap.legend import Axis, Legend, Mark

HOSTILE = '</script><script>window.ran=1</script><!--<img src=x onerror="window.ran=1">&amp;\''
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
TIME, BINS = Axis(200, "time", 0, 0.016, "s"), Axis(33, "frequency", 0, 250, "Hz")
ROWS, COLUMNS = Axis(20, "row"), Axis(30, "column")
in_both = pytest.mark.parametrize("browser", PROGRAMS, indirect=True)


@contextmanager
def chromium_page(program, _profile):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        yield browser.new_page(offline=True)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """One page in each browser, started when it is first asked for."""

    @cache
    def page_of(name):
        if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
            pytest.skip(f"needs {name} on PATH")
        start = firefox_page if name == "firefox" else chromium_page
        return running.enter_context(start(program, tmp_path_factory.mktemp(name)))

    with ExitStack() as running:
        yield page_of


@pytest.fixture
def browser(request, pages):
    return pages(getattr(request, "param", "chromium"))


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report. The page may ask for nothing but itself, and may log no error."""
    path, requests, errors = tmp_path / "r.html", [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.append(message.text),
    }
    for event, listener in listeners.items():
        browser.on(event, listener)

    def open_(e, in_notebook=False, width=1400, **options):
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{e._repr_html_()}', "utf-8")
        else:
            e.report(path, **options)
        browser.set_viewport_size({"width": width, "height": 1100})
        browser.goto(path.as_uri())
        return browser.frames[-1] if in_notebook else browser

    yield open_
    for event, listener in listeners.items():
        browser.remove_listener(event, listener)
    assert {url for url in requests if not url.startswith("data:")} <= {path.as_uri()}
    assert not errors


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def explained(axes, output=(), **replaced):
    """One sample and target, with random values."""
    shape = tuple(axis.length for axis in axes)
    legend = Legend({"": axes}, output, model="net.onnx", output_name="y", background="noise")
    found = {"values": random(1, *shape, 1), "legend": legend}
    found["data"] = random(1, *shape, seed=1) + 1j * random(1, *shape, seed=2)
    return replace(made_up(shape, 1, 1), **found | replaced)


def speech():
    e = explained((TIME, BINS), (TIME, BINS), targets=np.array([[-1]]))
    marks = {
        "targets": (Mark("energy there", {"time": (1.6, 2.4), "frequency": (0, 4000)}, "dB"),),
        "annotations": (Mark("a word", {"time": (0.5, 1.0)}),),
    }
    return replace(e, legend=replace(e.legend, **marks), model_outputs=e.data / 2)


def box_of(page, panel):
    """The left, top, width and height of its axes, on the screen."""
    script = """id => {
        const {box, stage} = state.panels.find(each => each.figure.id === id);
        const {left, top} = stage.getBoundingClientRect();
        return [left + box.left, top + box.top, box.width, box.height];
    }"""
    return page.evaluate(script, panel)


def point(page, x, y, panel="contributions"):
    """At these shares of a panel's width and height."""
    left, top, width, height = box_of(page, panel)
    page.mouse.move(round(left + x * width), round(top + y * height))
    return page.inner_text("#readout")


def drag(page, start, end, panel="contributions"):
    point(page, *start, panel)
    page.mouse.down()
    point(page, *end, panel)
    page.mouse.up()
    return page.inner_text("#selected")


def colour_at(page, x, y, panel="contributions"):
    script = """([id, x, y]) => {
        const {box, pen} = state.panels.find(each => each.figure.id === id);
        const at = [box.left + x * box.width, box.top + y * box.height].map(Math.floor);
        const copy = new OffscreenCanvas(1, 1).getContext('2d');  // reading often logs a warning
        copy.drawImage(pen.canvas, -at[0], -at[1]);
        return [...copy.getImageData(0, 0, 1, 1).data].slice(0, 3);
    }"""
    return page.evaluate(script, [panel, x, y])


def sum_in(text):
    return float(re.search(r"sum (\S+)", text)[1].replace("−", "-"))


def exactly(values):
    """To the six digits that are shown."""
    return float(f"{values.sum(dtype=float):.6g}")


def cells_of(page, row):
    return page.evaluate("s => [...document.querySelector(s).cells].map(c => c.textContent)", row)


def panel_names(page):
    return page.locator("figure").evaluate_all("all => all.map(each => each.id)")


@pytest.mark.parametrize(("shape", "index"), [((3, 9, 9), (1, 2, 7)), ((9, 9, 3), (2, 7, 1))])
def test_the_reader_picks_and_hovers(opened, shape, index):
    e = made_up(shape, samples=3, targets=2)
    e.values[2, *index, 1], e.data[2, *index] = -1250, 3 + 4j
    page = opened(e, channel_names=["HH", "HV", "VV"], class_names="abc")
    page.select_option("#sample", label="sample 2: prediction c")
    page.select_option("#target", label="target b")
    page.select_option("#channel", label="HV")
    place, label = (7.5 / 9, 2.5 / 9), ",".join(map(str, index))
    expected = (
        f"row 2, column 7 [{label}]: contribution −1250; input 3+4j, magnitude 5, phase 0.927"
    )
    assert point(page, *place) == point(page, *place, "input-panel") == expected
    assert colour_at(page, *place) == [0x12, 0x50, 0x8F]
    assert "target b: output 0.5, base value 1.5," in page.inner_text("#totals")
    page.select_option("#channel", label="sum of 3 channels")
    summed = e.values[2, ..., 1].sum(index.index(1))[2, 7]
    where, value = point(page, *place).split(": contribution −")
    assert where.endswith(f"[{label.replace('1', ':')}]")
    assert float(value) == pytest.approx(-summed, abs=0.5)


@in_both
def test_a_dragged_range_sums_exactly_in_seconds_and_hertz(opened):
    e = speech()
    e.values[0, 60, 10], e.values[0, 61, 10] = 3e4, -3e4  # half precision would lose the rest
    page = opened(e)
    assert page.inner_text("h1") == "net.onnx: deepcshap contributions"
    assert page.inner_text("#setting") == "Output: y. Background: noise."
    assert "energy there: output −0.75 dB, base value 0.25 dB" in page.inner_text("#totals")
    text = drag(page, (50.5 / 200, 1 - 4.5 / 33), (99.5 / 200, 1 - 20.5 / 33), "output")
    assert text.startswith("Selected 0.8–1.584 s, 1–5 kHz:")
    assert sum_in(text) == exactly(e.values[0, 50:100, 4:21])
    assert point(page, 0.25, 0.5).endswith("a word")
    assert (
        colour_at(page, 0.62, 1 - 17 / 33, "output")[1]
        > 150
        > colour_at(page, 0.62, 1 - 17 / 33, "output")[0]
    )
    page.focus("button")
    page.keyboard.press("Enter")  # zooms to the selection
    assert "[50,20]" in point(page, 0.01, 0.01) and "[99,4]" in point(
        page, 0.99, 0.99, "input-panel"
    )


@in_both
def test_the_keyboard_does_it_all(opened):
    e = explained((Axis(2, "channel", labels=("水 田", "b")), ROWS, COLUMNS))
    page, values = opened(e), e.values[0, ..., 0]
    page.focus("#contributions .stage")
    page.keyboard.press("Shift+Tab")
    assert page.evaluate("document.activeElement.parentNode.id") == "input-panel"
    for key in (
        "Tab",
        "Home",
        "ArrowRight",
        "ArrowUp",
        *["Shift+ArrowRight"] * 4,
        "Shift+ArrowDown",
    ):
        page.keyboard.press(key)
    text = page.inner_text("#selected")
    assert text.startswith("Selected row 9–10, column 1–5:")
    assert sum_in(text) == exactly(values[:, 9:11, 1:6])
    name, _, own = cells_of(page, "#channels tr")
    assert (name, sum_in(f"sum {own}")) == ("水 田", float(f"{values[0, 9:11, 1:6].sum():.3g}"))
    page.keyboard.press("+")
    assert page.evaluate("extent(state.zoom.column)") == pytest.approx(6)
    page.keyboard.press("End")  # the view follows
    assert page.evaluate("state.zoom.column[1]") == pytest.approx(29.5)
    for key in ("0", "Escape"):
        page.keyboard.press(key)
    assert page.inner_text("#selected") == "Drag to sum a range."
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("pick.channel.value") == "b"


@in_both
def test_a_phone_fits_it_and_nothing_moves_under_the_pointer(opened):
    e = explained((Axis(6, "channel", labels=(HOSTILE, *"bcdef")), TIME, BINS))
    page = opened(e, width=375, class_names=[HOSTILE])
    script = """() => [...document.querySelectorAll('select, button, canvas, tr, #toolbar')]
        .map(each => each.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"""
    before = page.evaluate(script)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert max(right for _, _, right, _ in before) <= 375
    assert drag(page, (0.1, 0.1), (0.8, 0.7)).startswith("Selected")
    assert page.evaluate(script) == before
    page.keyboard.press("+")
    assert page.evaluate("isZoomed()") and page.evaluate(script) == before
    for line in ("readout", "selected"):  # nor is any of their text cut off
        assert page.evaluate(f"{line}.scrollHeight <= {line}.clientHeight")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(opened, in_notebook):
    e = made_up({HOSTILE: (2, 8, 9), "other": (4,)}, method=HOSTILE)
    names = {"class_names": [HOSTILE] * 2, "channel_names": [HOSTILE] * 2, "note": HOSTILE}
    page = opened(e, in_notebook, **names)
    page.locator("#features tr").first.hover()
    assert f"{HOSTILE}[:,7,8]" in page.inner_text("#readout")
    lists = [] if in_notebook else ["#sample", "#target", "#channel", "#channels", ".note"]
    for selector in ["h1", "#input", "#inputs", "#input-panel", *lists]:
        assert HOSTILE in page.text_content(selector)
    other = page.locator("#inputs td").last.inner_text()
    assert float(other) == e.values["other"][0, :, 0].sum()
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    assert page.locator("script:not([type])").count() == 1
    assert page.get_attribute("meta[http-equiv]", "content").startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("shape", "more"),
    [
        ((5,), None),
        ((100,), "constellation"),
        ((20000,), "spectrogram"),
        ((257,), ""),
        ((30, 65), ""),
        ((300, 200), ""),
    ],
)
def test_every_kind_draws_and_can_point_at_its_peak(opened, shape, more):
    values = np.zeros((1, *shape, 2))
    values[0, *[3] * len(shape), 0] = 2.5
    data = random(1, *shape) + 1j * random(1, *shape, seed=1)
    page = opened(made_up(shape, samples=1, values=values, data=data))
    wanted = set() if more is None else {"input-panel", "contributions", more} - {""}
    assert wanted <= set(panel_names(page)) and "phase" not in panel_names(page)
    page.locator("#features tr").nth(3 * (more is None)).hover()
    assert f"[{','.join('3' * len(shape))}]: contribution +2.5;" in page.inner_text("#readout")
    page.select_option("#target", index=1)  # whose values are all zero
    assert page.locator("#features tr").count() == 5 * (more is None)


def test_an_ffts_bins_ascend_and_keep_their_indices(opened):
    e = explained((Axis(25, "frequency", 868e6, 1e4, "Hz", wraps=True),))
    page = opened(e)
    assert point(page, 0.01, 0.5).startswith("867.88 MHz [13]:")
    assert sum_in(drag(page, (10.5 / 25, 0.5), (13.5 / 25, 0.5))) == exactly(
        e.values[0, [23, 24, 0, 1]]
    )


def test_outliers_do_not_set_the_scale_and_smooth_phase_is_shown(opened):
    e = explained((Axis(40, "row"), Axis(40, "column")))
    e.values[0, :3, 0], e.data[0] = 1e3, np.exp(0.2j * np.arange(40))
    page = opened(e)
    assert page.evaluate("scene.panel.limit") == robust_limit([e.values]) < 5
    assert panel_names(page) == ["input-panel", "phase", "contributions"]


def test_colours_classes_and_a_mask(opened):
    channels = Axis(3, "channel", labels=("T11", "T22", "T33"))
    data, scores = np.zeros((2, 1, 3, 20, 30), np.float32)
    data[0, 1, :10], data[0, 0, 10:], scores[0, 2, :, 15:] = 1, 1, 1
    output = Axis(3, "channel", labels=("sea", "town", "wood")), ROWS, COLUMNS
    mask = (np.arange(30) < np.arange(20)[:, None])[None, ..., None]
    found = {"model_outputs": scores, "regions": mask, "targets": np.array([[-1]])}
    page = opened(explained((channels, ROWS, COLUMNS), output, data=data, **found))
    assert "Pauli" in page.inner_text("#input-panel")
    assert [colour_at(page, 0.5, y, "input-panel") for y in (0.2, 0.8)] == [
        [255, 0, 0],
        [0, 0, 255],
    ]
    assert page.locator(".swatches span").all_inner_texts() == ["sea", "wood"]
    assert "output wood" in point(page, 0.9, 0.1, "output")
    red, green, _ = colour_at(page, 10 / 30, 10.5 / 20, "output")  # on the mask's edge
    assert green > red + 80


def test_a_complex_target_its_shares_and_groups(opened):
    groups = {"groups": np.array([0, 1]), "standard_errors": np.full((1, 2, 1), 0.25)}
    e = made_up((2,), 1, 1, np.complex64, group_values=counting((1, 2, 1), np.complex64), **groups)
    e.outputs[:], e.magnitude, e.phase = -2j, 3 * e.values, -2 * e.values
    page = opened(e)
    assert page.input_value("#quantity") == "contribution, along its own direction"
    assert "output 2," in page.inner_text("#totals")
    assert cells_of(page, "#groups tr") == ["0: [0]", "", "−1.5 ± 0.25"]
    assert page.locator("#groups i").count() == 2
    page.select_option("#quantity", label="contribution, by phase, imaginary part")
    assert page.locator("#features .number").first.inner_text() == "−3"


def test_a_group_shows_its_extent(opened):
    e = speech()
    e.groups = np.arange(200)[:, None] // 50 + 4 * (np.arange(33) > 16)
    e.group_values = np.float32([0, 0, 0, 0, 0, 7, 0, 1]).reshape(1, -1, 1)
    page = opened(e)
    page.locator("#groups tr").first.focus()
    assert "0.8–1.584 s, 4.25–8 kHz: +7" in page.inner_text("#readout")
    assert page.evaluate("state.cursor.time") == pytest.approx([0.792, 1.592])


def test_a_page_that_would_be_too_large_says_what_it_leaves_out(opened, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_BYTES", 30_000)
    page = opened(made_up((30, 30), samples=9, targets=2))
    count = page.locator("#sample option").count()
    assert count < 9 and f"the first {count} of 9 samples." in page.inner_text(".note")
    e = explained((Axis(201, "row"), Axis(201, "column")))
    page = opened(e)
    assert "sums over neighbouring features" in page.inner_text(".note")
    text = drag(page, (0.3, 0.5), (1, 1))
    top, bottom, left, right = map(int, re.findall(r"\d+", text)[:4])
    assert (bottom, right) == (200, 200)
    assert sum_in(text) == pytest.approx(e.values[0, top:, left:].sum(), rel=1e-5)


def test_sizes_are_bounded(tmp_path, monkeypatch):
    e = made_up((3, 600, 600), samples=2, targets=2)
    assert len(e._repr_html_()) < 2.1e6
    monkeypatch.setattr(report_page, "MAX_BYTES", 100_000)
    e.report(tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 160_000
    with pytest.raises(InputError, match="too many channels or bars"):
        made_up((30_000,)).report(tmp_path / "r.html", kind="bars")
