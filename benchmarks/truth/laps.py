"""Measures distance and CPU time on one case, for onnxcshap and for each peer at rising budgets."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.truth.peers import PEERS, Game, Way
from benchmarks.truth.score import Truth

OURS = "onnxcshap"
REFINEMENTS, COMPARED = (0, 32, 256, 2048), 256
SEEDS, CHEAP_SECONDS = 3, 0.5  # a longer run has one seed
PATIENCE_SECONDS = 1.5  # or twice our time: a peer's budget is not doubled after a longer run
SETTLED = 8  # coalitions for each player, from which a way that lags is dropped
NEARLY = 1.2
EXACT = 1e-4


@dataclass(frozen=True)
class Lap:
    """One way at one budget: the RMS distance over the seeds, and the median times."""

    way: str
    budget: int
    distance: float
    seconds: float
    model_seconds: float
    seeds: int


@dataclass(frozen=True)
class Race:
    case: str
    players: int
    noise: float  # of the known values, relative to their size
    batch: int
    compiling: float
    session: float
    laps: dict[str, list[Lap]]  # by library

    @property
    def ours(self) -> Lap:
        return next(lap for lap in self.laps[OURS] if lap.budget == COMPARED)


def by_way(laps: list[Lap]) -> dict[str, list[Lap]]:
    ways: dict[str, list[Lap]] = {}
    for lap in sorted(laps, key=lambda lap: lap.budget):
        ways.setdefault(lap.way, []).append(lap)
    return ways


def in_time(laps: list[Lap], seconds: float) -> Lap:
    """The closest lap that fits, or else that is nearly the quickest."""
    if (least := min(lap.seconds for lap in laps)) > seconds:
        seconds = NEARLY * least
    return min((lap for lap in laps if lap.seconds <= seconds), key=lambda lap: lap.distance)


def _between(x: float, xs: tuple[float, float], ys: tuple[float, float]) -> float:
    """On a straight line, with both axes logarithmic."""
    return float(ys[0] * (ys[1] / ys[0]) ** (math.log(x / xs[0]) / math.log(xs[1] / xs[0])))


def cost_to_reach(laps: list[Lap], distance: float, cost: str = "seconds") -> float:
    """The least over the ways, between the budgets on either side. Infinite if none gets there."""
    distance, costs = max(distance, EXACT), [math.inf]
    for own in by_way(laps).values():
        for before, lap in zip([None, *own], own, strict=False):
            if lap.distance <= distance:
                costs.append(getattr(lap, cost))
                if before and lap.distance > EXACT:
                    ends = getattr(before, cost), getattr(lap, cost)
                    costs.append(_between(distance, (before.distance, lap.distance), ends))
                break
    return min(costs)


def _lap(way: str, budget: int, run: Callable[[int], tuple[float, float, float]]) -> Lap:
    """`run` takes a seed, and gives a distance, its time, and the time in the model."""
    runs = [run(0)]
    if budget and runs[0][1] < CHEAP_SECONDS:
        runs += map(run, range(1, SEEDS))
    distances, seconds, in_model = zip(*runs, strict=True)
    rms = math.hypot(*distances) / math.sqrt(len(runs))
    return Lap(way, budget, rms, statistics.median(seconds), statistics.median(in_model), len(runs))


def _ours(case: Truth, refine: int, seed: int) -> tuple[float, float, float]:
    explainer = case.explainer(refine=refine, seed=seed, device="cpu", threads=1)
    case.values(explainer)
    start = time.process_time()
    values = case.values(explainer)
    return case.distance(values), time.process_time() - start, 0


def _peer(game: Game, way: Way, budget: int, seed: int) -> tuple[float, float, float]:
    """A budget that the way refuses, or at which it gives only zeros, is infinitely far."""
    estimate = way(game, budget, seed)
    game.spent, start = 0.0, time.process_time()
    try:
        values = estimate()
    except (ValueError, np.linalg.LinAlgError):
        values = np.zeros(game.count)
    seconds = time.process_time() - start
    distance = game.case.distance(game.of_all_players(values)) if values.any() else math.inf
    return distance, seconds, game.spent


def _climb(game: Game, ways: Mapping[str, Way], ours: Lap) -> list[Lap]:
    """Doubles each way's budget while that can tell more, then fits a budget to our time."""
    laps: list[Lap] = []

    def run(name: str, budget: int) -> Lap:
        lap = _lap(name, budget, partial(_peer, game, ways[name], budget))
        if math.isfinite(lap.distance):
            laps.append(lap)
        return lap

    def is_last(lap: Lap) -> bool:
        if lap.distance == 0 or lap.budget >= 2**game.count:
            return True
        for_the_picture = min(4 * ours.seconds, CHEAP_SECONDS / 2)
        return lap.seconds > ours.seconds and (
            lap.seconds > max(PATIENCE_SECONDS, 2 * ours.seconds)
            or lap.seconds >= max(cost_to_reach(laps, ours.distance), for_the_picture)
        )

    def lags(lap: Lap) -> bool:
        rivals = [other for other in laps if other.way != lap.way and other.seconds <= lap.seconds]
        is_settled = lap.seconds > ours.seconds and lap.budget >= SETTLED * game.count
        return is_settled and any(other.distance < lap.distance for other in rivals)

    running, budget = list(ways), max(4, game.count // 2 + 1)
    for way in ways.values():
        _peer(game, way, budget, 0)  # warms it up
    while running:
        unfinished = [lap for lap in [run(name, budget) for name in running] if not is_last(lap)]
        running = [lap.way for lap in unfinished if not lags(lap)]
        if unfinished and not running and math.isinf(cost_to_reach(laps, ours.distance)):
            running = [min(unfinished, key=lambda lap: lap.distance).way]
        budget = min(2 * budget, 2**game.count)
    for name, own in by_way(laps).items():
        under = [lap for lap in own if lap.seconds <= ours.seconds]
        if not under or under[-1] is own[-1]:
            continue
        low, high = under[-1], own[own.index(under[-1]) + 1]
        if high.distance < in_time(laps, ours.seconds).distance:
            fit = _between(ours.seconds, (low.seconds, high.seconds), (low.budget, high.budget))
            for budget in (int(share * fit) // 2 * 2 for share in (0.97, 0.85)):
                if budget <= low.budget or run(name, budget).seconds <= ours.seconds:
                    break
    return laps


def race(case: Truth) -> Race:
    start = time.process_time()
    case.values(case.explainer(device="cpu", threads=1))
    compiling, game = time.process_time() - start, Game(case)
    laps = {OURS: [_lap(OURS, refine, partial(_ours, case, refine)) for refine in REFINEMENTS]}
    ours = laps[OURS][REFINEMENTS.index(COMPARED)]
    laps |= {library: _climb(game, ways, ours) for library, ways in PEERS.items()}
    noise = case.noise / case.size
    return Race(case.name, game.count, noise, game.batch, compiling, game.setup, laps)
