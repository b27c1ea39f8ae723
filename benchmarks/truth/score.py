"""How far onnxcshap's values lie from the Shapley values of each case in a folder.

    python -m benchmarks.truth.score FOLDER              # the defaults
    python -m benchmarks.truth.score FOLDER refine=256   # any keywords of Explainer

The distance is ‖values - shapley‖ / ‖shapley‖, with the sampling noise of the known values taken
out of both. The excess is the same error over the larger of ‖shapley‖ and |f(x) - f(r)|.
"""

import argparse
import ast
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.terminal import new_parser
from onnxcshap import Explainer
from onnxcshap.errors import OnnxCShapError

Array = NDArray[Any]


class Truth:
    """A case as `shapley.write` saves it. The target is an index, or weights of the outputs."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as file:
            saved = dict(file)
        self.name, self.model = path.stem, path.parent / str(saved["model"])
        self.inputs, self.references = (
            {key.removeprefix(side): array for key, array in saved.items() if key.startswith(side)}
            for side in ("x/", "r/")
        )
        self.explained, self.fixed = str(saved["explained"]), saved["fixed"].tolist()
        self.groups, self.players = saved.get("groups"), saved["players"]
        self.target = saved["target"] if saved["target"].ndim else saved["target"].item()
        self.reading = {"fixed": self.fixed, "groups": self.groups, "stream": "stream" in saved}
        self.shapley, self.change = saved["shapley"], float(saved["change"])
        self.noise = float(np.linalg.norm(saved["errors"]))
        self.size = self._without_noise(self.shapley)

    def _without_noise(self, vector: Array) -> float:
        square = float(vector @ vector)
        return math.sqrt(max(square - self.noise**2, 0)) if math.isfinite(square) else math.inf

    def distance(self, values: Array) -> float:
        return self._without_noise(values - self.shapley) / self.size

    def excess(self, values: Array) -> float:
        return self._without_noise(values - self.shapley) / max(self.size, abs(self.change))

    def explainer(self, **options: Any) -> Explainer:
        background = self.references or None
        return Explainer(self.model, background, **self.reading, **options)

    def values(self, explainer: Explainer) -> Array:
        """One for each player."""
        parts = explainer(self.inputs, self.target).parts[self.explained]
        return np.bincount(self.players.ravel(), np.real(parts).ravel())


def cases_in(folder: str) -> list[Truth]:
    if not (paths := sorted(Path(folder).glob("*.npz"))):
        raise argparse.ArgumentTypeError(f"{folder} holds no .npz file")
    try:
        return [Truth(path) for path in paths]
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"a file in {folder} lacks the array {error}") from None


def keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as OPTION=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", type=cases_in, metavar="FOLDER")
    parser.add_argument("options", type=keyword, nargs="*", metavar="OPTION=VALUE")
    arguments = parser.parse_args()
    scores = []

    def show(name: str, distance: float, excess: float) -> None:
        print(f"{name:24} distance {distance:9.3g}   excess {excess:9.3g}", flush=True)

    for case in arguments.cases:
        try:
            values = case.values(case.explainer(**dict(arguments.options)))
        except OnnxCShapError as error:
            scores.append((math.inf, math.inf))
            print(f"{case.name:24} refused: {error}", flush=True)
        else:
            scores.append((case.distance(values), case.excess(values)))
            show(case.name, *scores[-1])
    show("median", *np.median(scores, 0))


if __name__ == "__main__":
    main()
