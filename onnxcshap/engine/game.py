"""Runs the model on coalitions: their players hold the sample's values, the rest a reference's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.engine.batch import Advance, Attribution, Batch, unreported
from onnxcshap.engine.forward import as_complex
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner
from onnxcshap.inputs.points import Points
from onnxcshap.multipliers.passes import output_alone
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.targets import Targets

_BYTES_OF_A_WORTH = 16 * 4  # complex, with a plan's temporary copies
_HOST_BYTES = 2**31  # worths are on the host, however much memory a GPU has


class Plan:
    """Which coalitions to run, and how their worths give each player's value. All on the host."""

    count: int  # of coalitions
    turns = 1  # how many references each coalition is averaged over
    by_group = True  # whether the players are the groups, or the features

    def references(self, coalitions: Array, turns: Array) -> Array:
        """For each coalition, the number of the reference that fills it in at its turn."""
        return turns

    def members(self, coalitions: Array) -> Array:
        """Truth values, (coalitions, players)."""
        raise NotImplementedError

    def solve(self, worths: Array) -> tuple[Array, Array | None]:
        """From (coalitions, games) to the values, (players, games), and their standard errors.
        A game is one sample and target."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Sides:
    """What present players hold, `ends`: (samples, references or 1, slots); and what absent ones
    hold, `starts`: (references, slots)."""

    ends: Any
    starts: Any
    fixed: Sequence[Array]


class Coalitions:
    """A plan, run on any runner's forward pass. `player` has the player of each slot."""

    def __init__(self, runner: Runner, plan: Plan, player: Array) -> None:
        self.network, self.plan, self.player = runner.network, plan, player
        self.forward, self.device = runner.forward, runner.device
        self._player_on_device = self.device.xp.asarray(player)

    def _sides(self, ends: Array, starts: Points) -> _Sides:
        moved = [
            self.device.xp.asarray(rows.astype(self.forward.dtype)) for rows in (ends, starts.slots)
        ]
        return _Sides(moved[0], moved[1], starts.fixed)

    def _mixes(self, sides: _Sides, cells: Array, turns: Array) -> Any:
        """The model's inputs. A cell is a sample and a coalition; a turn picks its reference."""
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
            for node, values in zip(
                self.network.explained.values(), self.network.by_input(mixes), strict=True
            ):
                forward.view(records, node)[...] = values
            forward.fill(records, forward.inputs[len(self.network.explained) :], sides.fixed)
            outputs = forward.run(records)
            yield cells, mixes, as_complex(outputs) if self.network.is_complex else outputs

    def worths(self, ends: Array, starts: Points, targets: Targets, advance: Advance) -> Array:
        """(coalitions, samples, targets)."""
        count, turns, sides = self.plan.count, self.plan.turns, self._sides(ends, starts)
        shape = (len(sides.ends) * count, targets.indices.shape[1])
        totals = np.zeros(shape, complex if self.network.is_complex else float)
        for cells, _, outputs in self._runs(sides):
            firsts = np.flatnonzero(np.diff(cells, prepend=-1))
            picked = targets.of_samples(cells // count).pick(outputs)
            totals[cells[firsts]] += np.add.reduceat(picked, firsts)
            advance(len(cells) * len(starts) / (count * turns))
        return (totals / turns).reshape(-1, count, shape[1]).swapaxes(0, 1)

    def play(self, ends: Array, starts: Points, targets: Targets, advance: Advance) -> list[Array]:
        """The values and any errors, each (samples, targets, players), in bounded memory."""
        samples, columns = targets.indices.shape
        games = min(self.forward.budget.limit, _HOST_BYTES) // (
            4 * _BYTES_OF_A_WORTH * self.plan.count
        )
        found: list[Array] = []
        pieces = even_slices(samples, games // columns), even_slices(columns, games)
        for some, few in itertools.product(*pieces):
            worths = self.worths(
                ends[some],
                starts,
                targets.of_samples(some).of_columns(few),
                lambda done: advance(done / len(pieces[1])),
            )
            solved = [a for a in self.plan.solve(worths.reshape(len(worths), -1)) if a is not None]
            found = found or [np.empty((samples, columns, len(a)), a.dtype) for a in solved]
            for whole, piece in zip(found, solved, strict=True):
                whole[some, few] = piece.T.reshape(length(some), length(few), -1)
        return found

    def suspects(self, sample: Points, references: Points) -> Iterator[Points]:
        with self.device.active():
            for _, mixes, outputs in self._runs(self._sides(sample.slots[None], references)):
                for i in np.flatnonzero(~np.isfinite(outputs).all(1))[:1]:
                    yield Points(self.network.by_input(on_host(mixes[int(i)])[None]), sample.fixed)


class Game(Runner):
    """A method that only runs the model."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, output_alone(job.output))
        player = job.features.group_of_slot if plan.by_group else job.features.of_slot
        self.plan, self.coalitions = plan, Coalitions(self, plan, player)
        self._slots_of_player = np.bincount(player)[player]

    def passes(self, targets: int) -> float:
        return self.plan.count * self.plan.turns

    def _spread(self, by_player: Array) -> Array:
        """A player's value goes to its slots in equal shares."""
        return np.asarray(by_player[..., self.coalitions.player] / self._slots_of_player)

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        ends, starts = batch.samples.slots[:, None], batch.references.points
        values, *errors = self.coalitions.play(ends, starts, batch.targets, advance)
        return batch.attribution(self._spread(values), *errors)

    def along_legs(self, ends: Points, starts: Points, target: Targets) -> Array:
        """As one game, since a plan shares its draws out among the references."""
        return self._spread(
            self.coalitions.play(ends.slots[None], starts, target, unreported)[0][0]
        )

    def suspects(self, sample: Points, references: Points) -> Iterator[Points]:
        return self.coalitions.suspects(sample, references)
