"""Splits f(x) − f(r) into the terms of its Taylor series at r."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.bound_model import BoundModel
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import ModelSource
from onnxcshap.graph.index import Array
from onnxcshap.methods.accuracy import diagnose
from onnxcshap.methods.coalitions import EXACT_PLAYERS, AllCoalitions, without_and_with
from onnxcshap.methods.compiled import with_baseline
from onnxcshap.methods.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.methods.engine import Engine
from onnxcshap.methods.forward import Forward, output_alone
from onnxcshap.methods.game import Game
from onnxcshap.methods.machine import open_machine
from onnxcshap.methods.multipliers import alone, multiplier_graph
from onnxcshap.methods.options import check_option
from onnxcshap.methods.registry import SPLITS, Settings
from onnxcshap.methods.runner import Job, unreported
from onnxcshap.progress import Progress
from onnxcshap.runtime.tiling import even_slices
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
    """Works on one sample at a time. `row` has its explained inputs, and then its fixed ones."""

    def __init__(self, job: Job, is_exact: bool) -> None:
        self.job, self.features, self.is_exact = job, job.features, is_exact
        self.references = np.concatenate(job.background, 1).astype(np.float64)
        players, count = job.features.groups, len(self.references)
        self.game = Game(job, AllCoalitions(players * is_exact, count))
        slopes = gradient_network(job)
        if is_exact:
            inputs = [*slopes.explained.values(), *slopes.fixed.values()]
            self.gradient = Forward(inputs, output_alone(slopes.output), job.machine)
        else:
            graph = multiplier_graph(slopes.output, self.game.explained, job.settings, alone)
            zero = [np.zeros((1, node.size)) for node in self.game.explained]
            self.curvature = Engine(replace(job, network=slopes, background=zero), graph)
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
        players, rows = self.features.groups, [*self.game.by_input(reference[None]), *fixed]
        products = np.empty((players, players))
        for some in even_slices(players, _DIRECTIONS_AT_ONCE):
            own = np.arange(players)[some, None] == self.features.group_of_slot
            directions = Targets(np.zeros((1, len(own)), int), own * change)
            ((_, found),) = self.curvature.explain(rows, directions, unreported)
            products[some] = self.features.sums(found.contributions[0] * change, of_groups=True)
        return np.asarray((products + products.T) / 2)

    def fields(
        self, row: Sequence[Array], targets: Targets | None, progress: Progress
    ) -> dict[str, Array]:
        """The sample's entry in each field of the result, with the targets last."""
        outputs = self.game.typed(self.game.forward.outputs(row))
        targets = targets or Targets(self.game.predictions(outputs)[:, None])
        sums = self.game.references(row[len(self.job.background) :]).sums
        return self._terms(row, targets, progress) | {
            "outputs": targets.pick(outputs)[0],
            "base_values": targets.pick(sums / len(self.references))[0],
            "targets": targets.indices[0],
        }

    def _terms(
        self, row: Sequence[Array], targets: Targets, progress: Progress
    ) -> dict[str, Array]:
        explained, fixed = row[: len(self.job.background)], row[len(self.job.background) :]
        changes, players = np.concatenate(explained, 1) - self.references, self.features.groups
        dtype, columns = complex if self.game.is_complex else float, targets.indices.shape[1]
        first = np.zeros((players, columns), dtype)
        pairs = np.zeros((players, players, columns), dtype)
        seeds = list(self._seeds(targets))
        for column, part, seed in seeds:
            slopes = self.gradient.outputs([*self.job.background, *fixed, seed])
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
            dividends = _dividends(self.game.worths(row, targets, progress.advance)[:, 0])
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
    options = {"groups": groups, "baseline": check_option("baseline", baseline)}
    machine, hours = (
        open_machine(device, dtype, memory_limit, threads),
        check_time_limit(time_limit),
    )
    bound = BoundModel(model, background, layout, output, fixed)
    samples, known = bound.samples(inputs, "input")
    samples.rows(bound.input_names, bound.input_names, "input")
    network = bound.network(samples.examples, known)
    rows = samples.rows([*network.explained, *network.fixed], list(network.fixed), "input")
    count, is_complex = len(rows[0]), network.output_layout is not None
    chosen = resolve_targets(targets, count, network.output_shape, is_complex)
    columns = chosen.indices.shape[1] if chosen else 1
    settings = Settings("gradient", SPLITS[0], float(np.finfo(machine.dtype).eps))
    job = with_baseline(Job(network, bound.references(network), settings, machine, options))
    references = len(job.background[0])
    counter, found = Progress(count * references, progress), []
    with machine.device.active(), np.errstate(all="ignore"):
        expander = _Expander(job, _checked_size(job.features.groups, exact, count * columns))
        forward = expander.game.forward if expander.is_exact else expander.gradient
        cheaper = cheaper_options(options, references, has_players=True)
        check_cost("interactions", forward, count * expander.passes(columns), hours, cheaper)
        for i in range(count):
            one = slice(i, i + 1)
            row = [values[one] for values in rows]
            terms = expander.fields(row, chosen and chosen.of_samples(one), counter)
            if not all(np.isfinite(array).all() for array in terms.values()):
                raise diagnose(expander.game, i, [values[0] for values in row], sums=False)
            found.append(terms)
    counter.finish()
    return Interactions(
        **{name: np.stack([terms[name] for terms in found]) for name in found[0]},
        groups=job.features.shaped(job.features.group),
        device=machine.device.name,
    )
