"""Splits f(x) − f(r) into the terms of its Taylor series at r."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Batch, unreported
from onnxcshap.engine.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.engine.diagnosis import diagnose
from onnxcshap.engine.forward import Forward
from onnxcshap.engine.game import Game
from onnxcshap.engine.job import Job
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import ModelSource
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
from onnxcshap.methods.coalitions import EXACT_PLAYERS, AllCoalitions, without_and_with
from onnxcshap.methods.runners import trusted_machine
from onnxcshap.multipliers.passes import alone, multiplier_graph, output_alone
from onnxcshap.options import Options, check_option
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.progress import Progress
from onnxcshap.plumbing.spans import even_slices
from onnxcshap.runtime.machine import open_machine, spare_for
from onnxcshap.targets import Targets, TargetsLike, resolve_targets
from onnxcshap.taylor.derivatives import gradient_network
from onnxcshap.taylor.result import Interactions

_LARGEST_RESULT = 2**28  # numbers
_DIRECTIONS_AT_ONCE = 128


def _dividends(worths: Array) -> Array:
    """The Möbius transform: I(S) is the sum of the Taylor terms in just the players of S."""
    dividends = worths.copy()
    for player in range(len(worths).bit_length() - 1):
        without, with_it = without_and_with(dividends, player)
        with_it -= without
    return dividends


class _Expander:
    """Works on one sample at a time."""

    def __init__(self, job: Job, background: Background, is_exact: bool) -> None:
        self.job, self.features, self.is_exact = job, job.features, is_exact
        self.starts = background.rows(job.network)
        self.references = np.concatenate(self.starts, 1).astype(np.float64)
        self.game = Game(job, AllCoalitions(job.features.groups * is_exact, job.references))
        slopes = gradient_network(job)
        if is_exact:
            self.gradient = Forward(
                list(slopes.inputs.values()), output_alone(slopes.output), job.machine
            )
        else:
            graph = multiplier_graph(
                slopes.output, self.game.explained, job.settings, alone, may_be_flat=True
            )
            self.curvature = Engine(replace(job, network=slopes, references=1), graph)
            self.gradient = self.curvature.forward

    def passes(self, targets: int) -> float:
        if self.is_exact:
            return self.game.passes(targets)
        return (
            2 * self.features.groups * len(self.references) * targets * (1 + self.game.is_complex)
        )

    def _seeds(self, targets: Targets) -> Iterator[tuple[int, complex, Array]]:
        """Each real target: its column, the part of that which it is, and its weights."""
        for column in range(targets.indices.shape[1]):
            seeds = self.game.seeds(targets, slice(column, column + 1))[0, 0]
            for part, seed in zip((1, 1j), seeds, strict=False):
                yield column, part, seed[None]

    def _second_order(self, reference: Array, change: Array, fixed: Sequence[Array]) -> Array:
        """Δᵢ·∇²f·Δⱼ for all players i and j, from one backward pass for each i."""
        players, at = (
            self.features.groups,
            Points(self.job.network.by_input(reference[None]), fixed),
        )
        products = np.empty((players, players))
        for some in even_slices(players, _DIRECTIONS_AT_ONCE):
            own = np.arange(players)[some, None] == self.features.group_of_slot
            directions = Targets(np.zeros((1, len(own)), int), own * change)
            ((_, found),) = self.curvature.explain(at, Background(), directions, unreported)
            products[some] = self.features.sums(found.contributions[0] * change, of_groups=True)
        return np.asarray((products + products.T) / 2)

    def fields(self, batch: Batch, progress: Progress) -> dict[str, Array]:
        """The sample's entry in each field of the result, with the targets last."""
        return self._terms(batch, progress) | {
            "outputs": batch.targets.pick(batch.outputs)[0],
            "base_values": batch.targets.pick(batch.references.means()[0])[0],
            "targets": batch.targets.indices[0],
        }

    def _terms(self, batch: Batch, progress: Progress) -> dict[str, Array]:
        targets, fixed = batch.targets, batch.samples.fixed
        changes, players = batch.samples.slots - self.references, self.features.groups
        dtype, columns = complex if self.game.is_complex else float, targets.indices.shape[1]
        first = np.zeros((players, columns), dtype)
        pairs = np.zeros((players, players, columns), dtype)
        seeds = list(self._seeds(targets))
        for column, part, seed in seeds:
            slopes = self.gradient.outputs([*self.starts, *fixed, seed])
            first[:, column] += part * self.features.sums(
                (slopes * changes).mean(0), of_groups=True
            )
            if self.is_exact:
                continue
            for reference, change in zip(self.references, changes, strict=True):
                products = self._second_order(reference, change, [*fixed, seed])
                pairs[..., column] += part * products / len(changes)
                progress.advance(1 / len(seeds))
        own, bits = np.arange(players), 1 << np.arange(players * self.is_exact)
        terms = {"first_order": first}
        if self.is_exact:
            ends, starts = batch.samples.slots[:, None], batch.references.points
            worths = self.game.coalitions.worths(ends, starts, targets, progress.advance)
            dividends = _dividends(worths[:, 0])
            terms |= {"independent": dividends[bits] - first, "dividends": dividends}
            pairs = dividends[bits[:, None] | bits]
        else:
            terms["independent"] = pairs[own, own] / 2
        pairs[own, own] = 0
        return terms | {"pairwise": pairs}


def _checked_size(players: int, exact: bool | None, games: int) -> bool:
    """Whether the expansion is to be exact."""
    if exact and players > EXACT_PLAYERS:
        raise InputError(
            f"exact interactions take up to {EXACT_PLAYERS} players, not {players:,}; "
            "give fewer groups, or leave it to the second-order expansion"
        )
    exact = players <= EXACT_PLAYERS if exact is None else bool(exact)
    if (size := games * (2**players if exact else players**2)) > _LARGEST_RESULT:
        raise InputError(
            f"the interactions of {players:,} players would take {size / 2**27:,.0f} GiB; give "
            "fewer, larger groups (such as groups='patch:8'), or fewer inputs or targets"
        )
    return exact


def interactions(
    model: ModelSource,
    inputs: Any,
    background: Any = None,
    targets: TargetsLike = None,
    *,
    groups: Any = None,
    exact: bool | None = None,
    baseline: str = "each",
    device: str = "auto",
    dtype: Any = "float64",
    layout: str | None = None,
    output_layout: str | None = None,
    output: str | None = None,
    fixed: str | Sequence[str] = (),
    memory_limit: int | None = None,
    time_limit: float = ONE_DAY,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Interactions:
    """The terms for each sample, averaged over the references. See docs/interactions.md.

    They are `exact` for up to 20 players, and else of second order. The other arguments are
    those of `Explainer` and of its call.
    """
    options = Options(groups=groups, baseline=check_option("baseline", baseline))
    machine, hours = (
        open_machine(device, dtype, memory_limit, threads),
        check_time_limit(time_limit),
    )
    intake = Intake(model, layout, output, fixed, output_layout)
    starts = intake.background(background)
    starts = starts.averaged() if options.baseline == "mean" else starts
    network, samples = intake.points(inputs)
    spare = spare_for(device, dtype, memory_limit, threads)
    machine = trusted_machine(intake.model, "gradient", (network, samples, starts), machine, spare)
    count = len(samples)
    chosen = resolve_targets(targets, count, network.output_shape, network.is_complex)
    columns = chosen.indices.shape[1] if chosen else 1
    job = Job(intake.model, network, machine, starts.count(network), options)
    counter, found = Progress(count * job.references, progress), list[dict[str, Array]]()
    with machine.device.active(), np.errstate(all="ignore"):
        expander = _Expander(
            job, starts, _checked_size(job.features.groups, exact, count * columns)
        )
        forward = expander.game.forward if expander.is_exact else expander.gradient
        cheaper = cheaper_options(["baseline"], job.references, has_players=True)
        check_cost("interactions", forward, count * expander.passes(columns), hours, cheaper)
        for i in range(count):
            one = slice(i, i + 1)
            for batch in expander.game.batches(
                samples[one], starts, chosen and chosen.of_samples(one)
            ):
                found.append(expander.fields(batch, counter))
            if not all(np.isfinite(array).all() for array in found[-1].values()):
                raise diagnose(expander.game, samples, starts, i, sums=False)
    counter.finish()
    return Interactions(
        **{name: np.stack([terms[name] for terms in found]) for name in found[0]},
        groups=job.features.shaped(job.features.group),
        device=machine.device.name,
    )
