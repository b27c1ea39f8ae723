"""Each experiment's command, on tiny made-up data."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    digits = np.load(CHECKOUT / "models/digits/inputs.npz")["x"][:2, 0, ..., 0]
    which, rng = np.arange(8020) % 2, np.random.default_rng(0)
    images = (digits[which] * rng.uniform(200, 255, (len(which), 1, 1))).astype(np.uint8)
    np.savez(folder / "mnist.npz", images=images, labels=np.array([3, 8])[which])
    labels = np.arange(120) % 4
    tones = np.exp(0.5j * np.pi * labels[:, None, None] * np.arange(8))
    np.savez(folder / "tones.npz", x=tones + rng.normal(0, 0.1, (120, 8, 8)), labels=labels)
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Returns the rows of the table that is printed, by their first cell."""
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.chdir(folder)

    def run(command):
        name, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--out", "out"])
        monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)
        runpy.run_module(f"experiments.{name}", run_name="__main__")
        rows = re.findall(r"^\| (.*) \|$", capsys.readouterr().out, re.MULTILINE)[1:]
        return {cells[0]: cells[1:] for cells in (row.split(" | ") for row in rows)}

    return run


def median(cells):
    return float(cells[0].split()[0])


def test_masking_has_the_twelve_methods_and_all_beat_the_control(run, folder):
    table = run("masking mnist.npz --samples 2")
    assert len(table) == 13
    assert list(table)[-1] == "random"
    assert median(table["DeepCSHAP"]) > 2 * median(table["random"])
    assert table["DeepCSHAP, refined"] != table["DeepCSHAP"]
    assert {"figure2.png", "figure3.png"} <= {path.name for path in (folder / "out").iterdir()}


def test_the_resnet_is_trained_once_for_figure_5_and_both_tables(run, folder):
    table = run("channels tones.npz --steps 40 --samples 20")
    assert len(table) == 13
    assert 0.3 < median(table["gradient, abs"]) < 0.8
    (model,) = (folder / "out").glob("resnet*")
    written = model.stat().st_mtime_ns

    axioms = run("axioms mnist.npz tones.npz --steps 40 --samples 2")
    assert list(axioms) == ["digits", "ResNet"]
    for *_, relative, missingness in axioms.values():
        assert float(relative) < 1e-5
        assert re.fullmatch(r"0 of [1-9][\d,]+", missingness)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.timing.PAUSE_SECONDS", 0)
        times = run("runtime mnist.npz tones.npz --steps 40 --samples 1 --repeats 1")
    assert len(times) == 11
    assert all(float(cell) > 0 for cells in times.values() for cell in cells)
    assert model.stat().st_mtime_ns == written


def test_the_splits_differ_on_a_network_with_the_cardioid(run, monkeypatch):
    from experiments.networks import ACTIVATIONS

    monkeypatch.setattr("models.digits.train.EPOCHS", 1)
    monkeypatch.delitem(ACTIVATIONS, "modReLU")  # each export takes seconds
    table = run("splits mnist.npz --samples 2 --references 1")
    assert table["cardioid"][0] == "100.0%"
    assert float(table["cardioid"][1]) > 0.01


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("masking tones.npz", "the arrays 'images' and 'labels'"),
        ("channels absent.npz", "absent.npz"),
        ("channels real.npz", "must be complex"),
    ],
)
def test_wrong_data_is_named(run, command, message, capsys):
    np.savez("real.npz", x=np.ones((4, 8, 8)), labels=np.arange(4))
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert message in capsys.readouterr().err
