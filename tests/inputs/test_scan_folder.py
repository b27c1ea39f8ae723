"""Faults in a folder with a BART file for each input, and in a repeated --target."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from onnxcshap.cli.main import main

MRI = Path(__file__).parents[2] / "models" / "mri"
EXPLAIN = ["explain", str(MRI / "model.onnx"), "--fixed", "maps", "--fixed", "mask", "--no-check"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(np.full(64, 1j), "has imaginary parts"), (np.ones(60), "(1, 60) does not fit")],
)
def test_the_file_at_fault_is_named(tmp_path, capsys, pattern, message):
    scan = shutil.copytree(MRI / "scan", tmp_path / "scan")
    pattern.astype("<c8").tofile(scan / "mask.cfl")
    (scan / "mask.hdr").write_text(f"# Dimensions\n1 {len(pattern)}\n")
    assert main([*EXPLAIN, "--input", str(scan)]) == 2
    error = capsys.readouterr().err
    assert "mask.cfl" in error and message in error


def test_a_target_that_cannot_be_one_of_several_is_refused(capsys):
    assert main([*EXPLAIN, "--target", "all", "--target", "3"]) == 2
    assert "give any other alone" in capsys.readouterr().err
