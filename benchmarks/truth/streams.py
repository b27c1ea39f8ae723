"""Make cases with known Shapley values for published streaming models.

    python -m benchmarks.truth.streams FOLDER MODELS NOISY.wav SPEECH.wav

MODELS has the folders gtcrn, dtln1 and silero_vad, each with its model.onnx.
"""

from pathlib import Path

import numpy as np

from benchmarks.terminal import new_parser
from benchmarks.truth.shapley import Array, Case, write
from onnxcshap import Explainer

FRAMES = 12
ENHANCED = "stft=512,hop=256,window=sqrt-hann,start=2.3s"


def stream(model: Path, files: list[str | None], groups: Array, **details: object) -> Case:
    """Of the sample's file, and the reference's or None for zeros."""
    explainer = Explainer(model, stream=True)
    name, read = explainer.input_names[0], explainer.intake.samples
    x, r = (file and read(file).arrays[name][:, :FRAMES] for file in files)
    return Case(model, x[0], r, groups, name, state=explainer.settings["stream"], **details)


def cases(models: Path, noisy: Path, speech: Path) -> dict[str, Case]:
    gtcrn, dtln, silero = (
        models / name / "model.onnx" for name in ("gtcrn", "dtln1", "silero_vad")
    )
    frames, bands = np.arange(FRAMES)[:, None], np.searchsorted([12, 40], np.arange(257))
    tiles = 3 * np.searchsorted([8, 11], frames, "right") + bands
    spectra = [f"{file}:{ENHANCED}" for file in (noisy, speech)]
    magnitudes = [f"{file}:stft=512,hop=128,window=rect,start=2.3s" for file in (noisy, speech)]
    onset, noise = f"{speech}:hop=512,start=0.95s", f"{noisy}:hop=512"
    enhancer = {"groups": tiles[..., None], "is_complex": True, "complex_output": True}
    energy = {"energy": (8, range(129))}
    return {
        "gtcrn-stream": stream(gtcrn, spectra, **enhancer),
        "gtcrn-stream-zeros": stream(gtcrn, [spectra[0], None], **enhancer),
        "gtcrn-energy": stream(gtcrn, spectra, **enhancer, **energy),
        "dtln-stream": stream(dtln, magnitudes, tiles[:, None]),
        "dtln-stream-zeros": stream(dtln, [magnitudes[0], None], tiles[:, None]),
        "silero-stream": stream(silero, [onset, noise], frames),
        "silero-stream-zeros": stream(silero, [onset, None], frames),
    }


def main() -> None:
    parser = new_parser(__doc__)
    for name in ("folder", "models", "noisy", "speech"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, case in cases(arguments.models, arguments.noisy, arguments.speech).items():
        print(name, len(write(case, arguments.folder / f"{name}.npz")["shapley"]), "players")


if __name__ == "__main__":
    main()
