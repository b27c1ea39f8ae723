"""Chains of DeepCSHAP through random coalitions.

A chain puts the players in a random order, cuts it into blocks, and goes from r to x a block at a
time, with DeepCSHAP on each leg. One leg is plain DeepCSHAP, and one player a leg is Shapley
sampling. Each order also runs in reverse, which cancels the noise of all pairwise interactions.

The two make a loop: from x, take the blocks out one by one down to r, then put them back in the
same order. So each leg starts where the last one ended, and needs one forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Advance
from onnxcshap.graph.index import positions
from onnxcshap.inputs.points import Points
from onnxcshap.methods.deepcshap.players import Estimate, Players
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.targets import Targets

_FEWEST_LOOPS = 4  # of one reference, that tell a typical value from a wild one
_ABSURD = 8  # times the model's response, where there is no typical value to go by
_BYTES_OF_A_VALUE = 16 * 8  # complex, with the temporary copies
_HOST_BYTES = 2**31


def shape_of_chains(budget: int, players: int, references: int) -> tuple[int, int]:
    """The legs of a chain, and the loops of a reference. More legs leave less of DeepCSHAP's
    bias, and more loops less noise; 0.3·√budget balanced the two in trials."""
    legs = max(3, round(0.3 * math.sqrt(budget)))
    legs = min(legs, players, max(2, budget // (2 * references)))
    return legs, max(-(-budget // (2 * legs * references)), 2 if references == 1 else 1)


def _blocks(rng: np.random.Generator, loops: int, players: int, legs: int) -> Array:
    """(loops, players). Over the loops, each player's places are spread evenly."""
    strata = rng.permuted(np.tile(np.arange(loops, dtype=np.float32), (players, 1)), axis=1).T
    from_the_end = (strata + rng.random(strata.shape, np.float32)) / (2 * loops)
    places = np.where(rng.random(strata.shape) < 0.5, from_the_end, 1 - from_the_end)
    ranks = np.empty((loops, players), np.int64)
    np.put_along_axis(ranks, places.argsort(1), np.arange(players), 1)
    return (ranks * legs // players).astype(np.int32)


def _damping(values: Array, blocks: Array, has_one_reference: bool) -> tuple[Array, Array]:
    """The values with wild legs tamed, and the share of its own pattern that each one keeps.

    A leg's values sum to the model's response to it. How they share that out is DeepCSHAP's guess,
    and now and then a wild one. So a leg may depart from the typical values by no more than the
    responses do. `values` is (chains, targets, players), and `blocks` is (chains, players).
    """
    chains, targets, _ = values.shape
    legs = int(blocks.max()) + 1
    cells = (positions(chains, targets, 1) * legs + blocks[:, None]).ravel()

    def by_leg(array: Array) -> Array:
        sums = np.bincount(cells, array.real.ravel())
        return (
            sums + 1j * np.bincount(cells, array.imag.ravel()) if array.dtype.kind == "c" else sums
        )

    def spread(array: Array) -> Array:
        return np.reshape(array[cells], values.shape)

    sizes = np.bincount(cells)
    is_typical = has_one_reference and chains >= 2 * _FEWEST_LOOPS
    typical = np.median(values, 0) * is_typical
    for _ in range(1 + is_typical):
        surprise = by_leg(values - typical)
        tame = typical + spread(surprise / sizes)
        departure = np.sqrt(by_leg(abs(values - tame) ** 2))
        responses = abs(surprise).reshape(chains, targets, legs)
        usual = np.sqrt((responses**2).mean((0, 2), keepdims=True))
        allowed = np.maximum(responses, usual).ravel() * (1 if is_typical else _ABSURD)
        kept = spread(np.where(departure > allowed, allowed / departure, 1))
        damped = tame + kept * (values - tame)
        typical = damped.mean(0)
    return damped, kept


class Chains:
    def __init__(self, engine: Engine, players: Players, budget: int, seed: int) -> None:
        self.engine, self.players, self.xp = engine, players, engine.device.xp
        references = len(players.r)
        self.legs, self.loops = shape_of_chains(budget, players.count, references)
        rng = np.random.default_rng(seed)
        # With one loop each, it is over the references that the places are spread.
        counts = [self.loops] * references if self.loops > 1 else [references]
        self.blocks = np.concatenate([_blocks(rng, n, players.count, self.legs) for n in counts])
        self._x, self._r, self._player = map(
            self.xp.asarray, (players.x, players.r, players.of_slot)
        )

    def _mixes(self, points: Array) -> Any:
        """The inputs at these points of the walk through all loops."""
        xp, (loops, turns) = self.xp, np.divmod(points, 2 * self.legs)
        loops = np.minimum(loops, len(self.blocks) - 1)  # the last point is x, like every first
        blocks = xp.take(xp.asarray(self.blocks[loops[0] : loops[-1] + 1]), self._player, axis=1)
        blocks, turns = blocks[xp.asarray(loops - loops[0])], xp.asarray(turns[:, None])
        present = (blocks >= turns) | (blocks < turns - self.legs)
        return xp.where(present, self._x, self._r[xp.asarray(loops // self.loops)])

    def _runs(self, loops: slice) -> Iterator[tuple[Array, Any, Array]]:
        """Block by block: the points of these loops, their records and their outputs."""
        forward, network, turns = self.engine.forward, self.engine.network, 2 * self.legs
        for span in even_slices(length(loops) * turns, forward.budget.block // 2):
            points = loops.start * turns + np.arange(span.start, span.stop + 1)
            with forward.records.lend(len(points) * forward.record_size) as room:
                records = room.reshape(len(points), -1)
                mixes = Points(network.by_input(self._mixes(points)), self.players.references.fixed)
                yield points, records, forward.record(mixes.rows, records)

    def _walked(self, loops: slice, targets: Targets, advance: Advance) -> Array:
        """(chains, targets, slots), with the two chains of each loop side by side."""
        shape = (2 * length(loops), targets.indices.shape[1], len(self.players.of_slot))
        totals = self.xp.zeros(shape, complex if self.engine.is_complex else float)
        for points, records, _ in self._runs(loops):
            each = targets.of_samples(np.zeros(len(points) - 1, int))
            legs = self.engine.pairwise(records[1:], records[:-1], each)
            chains = points[:-1] // self.legs - 2 * loops.start
            for chain in range(chains[0], chains[-1] + 1):
                first, last = np.searchsorted(chains, [chain, chain + 1]).tolist()
                totals[chain] += legs[first:last].sum(0)
            advance(len(chains) / (2 * self.legs * self.loops))
        totals[::2] *= -1  # these went from x to r
        return on_host(totals)

    def _rounds(self, most: int) -> list[slice]:
        """Runs of loops that are damped together: of one reference, if it has enough."""
        if self.loops < _FEWEST_LOOPS:
            return even_slices(len(self.blocks), most)
        firsts = range(0, len(self.blocks), self.loops)
        pieces = even_slices(self.loops, most)
        return [slice(first + own.start, first + own.stop) for first in firsts for own in pieces]

    def _of_targets(self, targets: Targets, most: int, advance: Advance) -> Estimate:
        players, by_slot, by_loop = self.players, np.zeros(()), []
        for loops in self._rounds(most):
            walked = self._walked(loops, targets, advance)
            values = players.sums(walked)
            if length(loops) >= _FEWEST_LOOPS:
                blocks = self.blocks[loops].repeat(2, 0)
                values, kept = _damping(values, blocks, self.loops >= _FEWEST_LOOPS)
                walked *= kept[..., players.of_slot]
            by_slot = by_slot + walked.sum(0) / (2 * len(self.blocks))
            by_loop.append((values[::2] + values[1::2]) / 2)
        means = np.concatenate(by_loop)
        # What differs between references is no error, but one loop cannot tell the two apart.
        draws = means.reshape(-1, self.loops if self.loops > 1 else len(means), *means.shape[1:])
        errors = np.sqrt(draws.var(1, ddof=1).mean(0) / len(means))
        return players.estimate(means.mean(0), errors, by_slot)

    def estimate(self, targets: Targets, advance: Advance) -> Estimate:
        limit = min(self.engine.forward.budget.limit, _HOST_BYTES)
        room = limit // (4 * _BYTES_OF_A_VALUE * len(self.players.of_slot))  # in loops and targets
        most = max(2 * _FEWEST_LOOPS, room)
        pieces = even_slices(targets.indices.shape[1], room // min(most, len(self.blocks)))
        found = [
            self._of_targets(targets.of_columns(few), most, lambda n: advance(n / len(pieces)))
            for few in pieces
        ]
        return Estimate(*map(np.concatenate, zip(*found, strict=True)))

    def suspects(self) -> Iterator[Points]:
        """The points at which the model is not finite."""
        for points, _, outputs in self._runs(slice(0, len(self.blocks))):
            for point in points[~np.isfinite(outputs).all(1)][:1]:
                mix = self.engine.network.by_input(on_host(self._mixes(point[None])))
                yield Points(mix, self.players.references.fixed)
