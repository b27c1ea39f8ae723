"""Runs the model on coalitions: their players hold the sample's values, the rest a reference's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.methods.forward import length, output_alone
from onnxcshap.methods.runner import Advance, Job, References, Runner, Shares, unreported
from onnxcshap.residence import on_host
from onnxcshap.runtime.tiling import even_slices
from onnxcshap.targets import Targets

_BYTES_OF_A_WORTH = 16 * 4  # complex, with a plan's temporary copies
_HOST_BYTES = 2**31  # worths are on the host, however much memory a GPU has


class Plan:
    """Which coalitions to run, and how their worths give each player's value."""

    count: int  # of coalitions
    turns = 1  # how many references each coalition is averaged over
    by_group = True  # whether the players are the groups, or the features

    def references(self, coalitions: Array, turns: Array) -> Array:
        """The reference that each of these coalitions meets at these turns."""
        return turns

    def members(self, coalitions: Array) -> Array:
        """Truth values, (coalitions, players)."""
        raise NotImplementedError

    def solve(self, worths: Array) -> tuple[Array, Array | None]:
        """From (coalitions, games) to the values, (players, games), and their standard errors."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Sides:
    """`ends` is (samples, references or 1, slots), and `starts` is (references, slots)."""

    ends: Any
    starts: Any
    fixed: Sequence[Array]


class Game(Runner):
    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, output_alone(job.output))
        self.plan, features = plan, job.features
        self.player = features.group_of_slot if plan.by_group else features.of_slot
        self._slots_of_player = np.bincount(self.player)[self.player]
        self._player_on_device = self.device.xp.asarray(self.player)

    def passes(self, targets: int) -> float:
        return self.plan.count * self.plan.turns

    def _sides(self, ends: Array, starts: Array, fixed: Sequence[Array]) -> _Sides:
        moved = [self.device.xp.asarray(rows.astype(self.dtype)) for rows in (ends, starts)]
        return _Sides(moved[0], moved[1], fixed)

    def _mixes(self, sides: _Sides, cells: Array, turns: Array) -> Any:
        """The inputs of these cells, each a sample and a coalition, at these of their turns."""
        xp, plan = self.device.xp, self.plan
        samples, coalitions = np.divmod(cells, plan.count)
        references = plan.references(coalitions, turns)
        members = xp.take(xp.asarray(plan.members(coalitions)), self._player_on_device, axis=1)

        def rows(array: Any, chosen: Array) -> Any:
            return array if len(array) == 1 else array[xp.asarray(chosen)]

        each = sides.ends.shape[1]
        ends = rows(sides.ends.reshape(-1, len(self.player)), samples * each + references % each)
        return xp.where(members, ends, rows(sides.starts, references))

    def _runs(self, sides: _Sides) -> Iterator[tuple[Array, Any, Array]]:
        """Block by block: the cells, their inputs, and the model's outputs."""
        forward, turns = self.forward, self.plan.turns
        for span, records in forward.blocks(len(sides.ends) * self.plan.count * turns, share=4):
            cells, turn = np.divmod(np.arange(span.start, span.stop), turns)
            mixes = self._mixes(sides, cells, turn)
            for node, values in zip(self.explained, self.by_input(mixes), strict=True):
                forward.view(records, node)[...] = values
            forward.fill(records, forward.inputs[len(self.explained) :], sides.fixed)
            yield cells, mixes, self.typed(forward.run(records))

    def _worths(self, sides: _Sides, targets: Targets, advance: Advance) -> Array:
        """(coalitions, samples, targets). `advance` counts in samples."""
        count, turns = self.plan.count, self.plan.turns
        shape = (len(sides.ends) * count, targets.indices.shape[1])
        totals = np.zeros(shape, complex if self.is_complex else float)
        for cells, _, outputs in self._runs(sides):
            firsts = np.flatnonzero(np.diff(cells, prepend=-1))
            picked = targets.of_samples(cells // count).pick(outputs)
            totals[cells[firsts]] += np.add.reduceat(picked, firsts)
            advance(len(cells) / (count * turns))
        return (totals / turns).reshape(-1, count, shape[1]).swapaxes(0, 1)

    def _play(
        self,
        ends: Array,
        starts: Array,
        fixed: Sequence[Array],
        targets: Targets,
        advance: Advance,
    ) -> list[Array]:
        """The values and any errors, each (samples, targets, players), in bounded memory."""
        samples, columns = targets.indices.shape
        games = min(self.forward.budget.limit, _HOST_BYTES) // (
            4 * _BYTES_OF_A_WORTH * self.plan.count
        )
        found: list[Array] = []
        pieces = even_slices(samples, games // columns), even_slices(columns, games)
        for some, few in itertools.product(*pieces):
            worths = self._worths(
                self._sides(ends[some], starts, fixed),
                targets.of_samples(some).of_columns(few),
                lambda done: advance(done * len(starts) / len(pieces[1])),
            )
            solved = [a for a in self.plan.solve(worths.reshape(len(worths), -1)) if a is not None]
            found = found or [np.empty((samples, columns, len(a)), a.dtype) for a in solved]
            for whole, piece in zip(found, solved, strict=True):
                whole[some, few] = piece.T.reshape(length(some), length(few), -1)
        return found

    def worths(self, rows: Sequence[Array], targets: Targets, advance: Advance) -> Array:
        """(coalitions, samples, targets), for samples whose fixed inputs are equal."""
        explained, fixed = rows[: len(self.background)], rows[len(self.background) :]
        starts = np.concatenate(self.background, 1)
        sides = self._sides(np.concatenate(explained, 1)[:, None], starts, [a[:1] for a in fixed])
        return self._worths(sides, targets, lambda done: advance(done * len(starts)))

    def _spread(self, by_player: Array) -> Array:
        """A player's value goes to its slots in equal shares."""
        return np.asarray(by_player[..., self.player] / self._slots_of_player)

    def _shares(
        self, rows: Sequence[Array], x: Any, known: References, targets: Targets, advance: Advance
    ) -> Shares:
        ends = np.concatenate(rows[: len(self.background)], 1)[:, None]
        starts = np.concatenate(self.background, 1)
        values, *errors = self._play(ends, starts, known.fixed, targets, advance)
        return Shares(self._spread(values), *errors)

    def _between(
        self, ends: Array, starts: Array, fixed: Sequence[Array], targets: Targets
    ) -> Array:
        values = self._play(ends[None], starts, fixed, targets, unreported)[0]
        return self._spread(values[0])

    def suspects(self, sample: Sequence[Array]) -> Iterator[Sequence[Array]]:
        explained, fixed = sample[: len(self.background)], sample[len(self.background) :]
        ends, starts = np.concatenate(explained)[None, None], np.concatenate(self.background, 1)
        with self.device.active():
            sides = self._sides(ends, starts, [row[None] for row in fixed])
            for _, mixes, outputs in self._runs(sides):
                for i in np.flatnonzero(~np.isfinite(outputs).all(1))[:1]:
                    yield [*self.by_input(on_host(mixes[int(i)])), *fixed]
