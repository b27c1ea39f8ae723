"""Distance from the Shapley values against time: onnxcshap beside shap and shapiq.

    python -m benchmarks.truth.race FOLDER [NAME ...] [--plot P.png] [--keep RESULTS]

FOLDER holds cases as `benchmarks.truth.make` writes them. See docs/accuracy-race.md.
"""

import json
import math
import os
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.terminal import milliseconds, new_parser, print_table
from benchmarks.truth.laps import (
    COMPARED,
    EXACT,
    OURS,
    REFINEMENTS,
    Lap,
    Race,
    cost_to_reach,
    in_time,
    race,
)
from benchmarks.truth.peers import PEERS
from benchmarks.truth.score import Truth, cases_in

COLOURS = {OURS: "#d55e00", "shap": "#0072b2", "shapiq": "#009e73"}
PANELS = 8


def kept_race(case: Truth, folder: Path) -> Race:
    path = folder / f"{case.name}.json"
    if not path.exists():
        print(f"measuring {case.name}", file=sys.stderr)
        path.write_text(json.dumps(asdict(race(case))))
    saved = json.loads(path.read_text())
    laps = {library: [Lap(**lap) for lap in own] for library, own in saved.pop("laps").items()}
    return Race(**saved, laps=laps)


def _distance(lap: Lap) -> str:
    return "0" if lap.distance < EXACT else f"{lap.distance:#.2g}".rstrip(".")


def _equal_time(one: Race, library: str) -> str:
    lap = in_time(one.laps[library], one.ours.seconds)
    late = f" in {milliseconds(lap.seconds)}" if lap.seconds > one.ours.seconds else ""
    return f"{_distance(lap)}{late}"


def _catching_up(one: Race, library: str, cost: str = "seconds") -> str:
    """What the peer needs for our distance, or else the most that it was given."""
    laps, over = one.laps[library], ""
    if math.isinf(needed := cost_to_reach(laps, one.ours.distance, cost)):
        needed, over = max(getattr(lap, cost) for lap in laps), "over "
    ratio = needed / one.ours.seconds
    return (
        over
        + {
            "seconds": f"{milliseconds(needed)} ({ratio:.1f}×)",
            "model_seconds": f"{ratio:.1f}×",
            "budget": f"{needed:,.0f}",
        }[cost]
    )


def print_tables(races: list[Race]) -> None:
    def table(header: list[str], rows: list[list[object]]) -> None:
        print_table(["case", *header], ([r.case, *row] for r, row in zip(races, rows, strict=True)))
        print()

    def best_way(one: Race, library: str) -> str:
        lap = in_time(one.laps[library], one.ours.seconds)
        return f"{lap.way}: {lap.budget}"

    table(
        ["players", f"refine={COMPARED}", "time"]
        + [f"{name} {what}" for what in ("in that time", "catches up in") for name in PEERS],
        [
            [one.players, _distance(one.ours), milliseconds(one.ours.seconds)]
            + [cell(one, name) for cell in (_equal_time, _catching_up) for name in PEERS]
            for one in races
        ],
    )
    table(
        ["noise", *(f"refine={n}" if n else "no refine" for n in REFINEMENTS), "compiling"],
        [
            [f"{one.noise:.3f}"]
            + [f"{_distance(lap)} in {milliseconds(lap.seconds)}" for lap in one.laps[OURS]]
            + [milliseconds(one.compiling)]
            for one in races
        ],
    )
    table(
        ["batch", "session"]
        + [f"{name}{what}" for what in ("'s way", ", coalitions", ", model") for name in PEERS],
        [
            [one.batch, milliseconds(one.session)]
            + [best_way(one, name) for name in PEERS]
            + [_catching_up(one, name, c) for c in ("budget", "model_seconds") for name in PEERS]
            for one in races
        ],
    )


def _frontier(laps: list[Lap]) -> list[Lap]:
    """Those that are closer than every quicker one."""
    kept: list[Lap] = []
    for lap in sorted(laps, key=lambda lap: lap.seconds):
        if not kept or lap.distance < kept[-1].distance:
            kept.append(lap)
    return kept


def draw(races: list[Race], path: Path) -> None:
    """Cases at even steps in the order of their players, but for those that we solve exactly."""
    shown = [one for one in races if one.ours.distance > EXACT] or races
    if len(shown) > PANELS:
        shown = [shown[round(i * (len(shown) - 1) / (PANELS - 1))] for i in range(PANELS)]
    columns = min(len(shown), PANELS // 2)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(8, 2.9 * columns), 0.8 + 2.6 * rows), layout="constrained")
    for number, one in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number, xscale="log", yscale="log")
        for library, laps in one.laps.items():
            laps = laps if library == OURS else _frontier(laps)
            laps = [lap for lap in laps if lap.distance > EXACT]
            label = f"{library}, its best way"
            if library == OURS:
                label = f"{OURS}, refine = {', '.join(map(str, REFINEMENTS))}"
            times, distances = [1e3 * lap.seconds for lap in laps], [lap.distance for lap in laps]
            axes.plot(times, distances, "o-", color=COLOURS[library], ms=3.5, label=label)
        axes.axvline(
            1e3 * one.ours.seconds, color="0.5", ls=":", label=f"time of refine={COMPARED}"
        )
        axes.set_title(f"{one.case}, {one.players} players", size=10)
        axes.set_ylim(top=min(axes.get_ylim()[1], 4))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        low, high = axes.get_ylim()
        axes.set_yticks([y for y in (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3) if low <= y <= high])
        axes.grid(color="0.92")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("CPU time on one thread (ms)", size=11)
    figure.supylabel("distance from the Shapley values", size=11)
    figure.savefig(path, dpi=110)
    if path.suffix == ".png":
        with Image.open(path) as picture:
            small = picture.convert("RGB").quantize(128)
        small.save(path, optimize=True)


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("cases", type=cases_in, metavar="FOLDER")
    add("names", nargs="*", metavar="NAME", help="default: all")
    add("--plot", type=Path, metavar="P.png")
    add("--keep", type=Path, metavar="RESULTS", help="a folder; cases in it are not measured again")
    arguments = parser.parse_args()
    cases = {case.name: case for case in arguments.cases}
    if unknown := set(arguments.names) - set(cases):
        parser.error(f"no case is named {min(unknown)}: choose from {', '.join(cases)}")
    warnings.simplefilter("ignore")  # the peers warn of every small budget
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        os.environ["ONNXCSHAP_CACHE"] = scratch  # so that compiling starts from nothing
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        races = [kept_race(cases[name], folder) for name in arguments.names or cases]
    races.sort(key=lambda one: -one.players)
    print_tables(races)
    if arguments.plot:
        draw(races, arguments.plot)


if __name__ == "__main__":
    main()
