"""The HTML report and the notebook view, in a headless browser."""

import shutil

import numpy as np
import pytest
from explanations import counting, made_up
from playwright.sync_api import sync_playwright

from onnxcshap.display.report import page as report_page

HOSTILE = '</script><script>window.ran=1</script><!--<img src=x onerror="window.ran=1">&amp;'


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report. The page may ask for nothing but itself, and may log no error."""
    path, requests, errors = tmp_path / "r.html", [], []
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))

    def open_(e, in_notebook=False, **options):
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{e._repr_html_()}', "utf-8")
        else:
            e.report(path, **options)
        page.goto(path.as_uri())
        return page.frames[-1]

    yield open_
    page.close()
    assert set(requests) == {path.as_uri()}
    assert not errors


def hovered(page, x, y, panel=-1):
    page.locator("canvas").nth(panel).hover(position={"x": x, "y": y})
    return page.inner_text("#readout")


def colour_at(page, x, y):
    script = "(c, [x, y]) => [...c.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator("canvas").last.evaluate(script, [x, y])[:3]


@pytest.mark.parametrize(("shape", "index"), [((3, 9, 9), (1, 2, 7)), ((9, 9, 3), (2, 7, 1))])
def test_the_reader_picks_and_hovers(opened, shape, index):
    e = made_up(shape, samples=3, targets=2)
    e.values[2, *index, 1], e.data[2, *index] = -1250, 3 + 4j
    page = opened(e, channel_names=["HH", "HV", "VV"], class_names="abc")
    page.select_option("#sample", label="sample 2: prediction c")
    page.select_option("#target", label="target b")
    page.select_option("#channel", label="HV")
    place = 62 + 30 * 7 + 15, 8 + 30 * 2 + 15
    label = ",".join(map(str, index))
    expected = f"[{label}]: contribution -1250; input 3+4j, magnitude 5, phase 0.927"
    assert hovered(page, *place) == hovered(page, *place, panel=0) == expected
    assert colour_at(page, *place) == [0x05, 0x30, 0x61]
    assert f"output {e.outputs[2, 1]:.4g}," in page.inner_text("#totals")
    page.select_option("#channel", label="sum of 3 channels")
    summed = e.values[2, ..., 1].sum(index.index(1))[2, 7]
    words = hovered(page, *place).split()
    assert words[0] == f"[{label.replace('1', ':')}]:"
    assert float(words[2].rstrip(";")) == pytest.approx(summed, rel=5e-3)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(opened, in_notebook):
    e = made_up({HOSTILE: (2, 8, 9), "other": (4,)}, method=HOSTILE)
    names = {"class_names": [HOSTILE] * 2, "channel_names": [HOSTILE] * 2, "note": HOSTILE}
    page = opened(e, in_notebook, **names)
    assert hovered(page, 70, 15).startswith(f"{HOSTILE}[:,0,0]")
    lists = ["#input"] if in_notebook else ["#input", "#sample", "#target", "#channel", ".note"]
    for selector in ["h1", *lists]:
        assert HOSTILE in page.text_content(selector)
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    assert page.locator("script:not([type])").count() == 1
    assert page.get_attribute("meta[http-equiv]", "content").startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("shape", "panels"),
    [((5,), 1), ((100,), 3), ((20000,), 3), ((257,), 2), ((30, 65), 3), ((512, 512), 3)],
)
def test_every_kind_draws_and_can_point_at_its_peak(opened, shape, panels):
    values = np.zeros((1, *shape, 2))
    values[0, *[3] * len(shape), 0] = 2.5
    page = opened(made_up(shape, samples=1, values=values))
    assert page.locator("canvas").count() == panels
    page.locator("tr").first.hover()
    expected = f"[{','.join('3' * len(shape))}]: contribution +2.5;"
    assert page.inner_text("#readout").startswith(expected)
    panel = 1 if len(shape) == 1 and panels > 1 else -1
    x, y = page.locator(".mark").nth(panel).evaluate("m => [m.style.left, m.style.top]")
    assert hovered(page, float(x[:-2]), float(y[:-2]), panel).startswith(expected)
    page.select_option("#target", index=1)  # whose values are all zero
    assert page.locator("tr").count() == 0


def test_complex_parts_the_polar_split_and_groups(opened):
    e = made_up((2,), 1, 1, np.complex64, group_values=counting((1, 2, 1), np.complex64))
    e.magnitude, e.phase = 3 * e.values, -2 * e.values
    page = opened(e)
    page.select_option("#quantity", label="contribution, by phase, imaginary part")
    assert hovered(page, 200, 20).startswith("[0]: contribution, by phase, imaginary part -3;")
    assert "group 0\t+1.5" in page.locator("table").last.inner_text()


def test_a_page_that_would_be_too_large_says_what_it_leaves_out(opened, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_NUMBERS", 2000)
    page = opened(made_up((10, 10), samples=9, targets=2))
    assert "the first 3 of 9 samples." in page.inner_text(".note")
    assert page.locator("#sample option").count() == 3


def test_sizes(tmp_path):
    e = made_up((1, 28, 28), samples=256, targets=10)
    e.report(tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 7.5e6
    assert 'id="sample255"' in (tmp_path / "r.html").read_text("utf-8")
    assert len(e._repr_html_()) < 2.2e6
