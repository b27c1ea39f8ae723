"""The speech guide's commands, on the published models and recordings."""

import re
import shlex
from pathlib import Path

from onnxcshap.cli.main import main

GUIDE = Path(__file__).parents[1] / "docs" / "guide-speech.md"
FILES = {
    "gtcrn.onnx": "public/gtcrn/model.onnx",
    "silero_vad.onnx": "public/silero_vad_if/model.onnx",
    "noisy.wav": "data/noisy_speech.wav",
    "clean.wav": "data/speech.wav",
}


def test_its_commands_run(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in FILES.items():
        Path(name).symlink_to(shared / source)
    text = GUIDE.read_text("utf-8").replace("\\\n", "")
    for line in re.findall("^onnxcshap (.*)", text, re.MULTILINE):
        quick = line.replace("--refine", "--refine 8") + " --no-check" * line.startswith("explain")
        assert main(shlex.split(quick)) == 0
    assert sorted(map(str, Path().glob("*.png"))) == ["detector.png", "groups.png", "why.png"]
