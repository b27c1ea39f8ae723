"""Indexes work digit by digit. NumPy on the written-out tables is the truth."""

import numpy as np
import pytest

from onnxcshap.graph import composition, index_sets
from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.stencil import Stencil, Window


def random_shape(rng, size):
    shape = []
    while size > 1:
        shape.append(int(rng.choice([n for n in range(2, size + 1) if size % n == 0][:4])))
        size //= shape[-1]
    return shape or [1]


def random_view(rng, size, injective=False):
    """What a few ONNX operators in a row make of `size` elements."""
    table = positions(size)
    for _ in range(rng.integers(1, 5)):
        table = table.reshape(random_shape(rng, table.size))
        axis = rng.integers(table.ndim)
        length, widths = table.shape[axis], np.zeros((table.ndim, 2), int)
        widths[axis] = rng.integers(3, size=2)
        match rng.integers(5 if injective or table.size > 2000 else 8):
            case 0:
                table = table.transpose(rng.permutation(table.ndim))
            case 1:
                span = slice(rng.integers(length), None, rng.choice([1, 1, 2, -1]))
                table = table[(slice(None),) * axis + (span,)]
            case 2:
                table = np.pad(table, widths, constant_values=PAD)
            case 3:
                table = np.roll(table, rng.integers(length), axis)
            case 4:
                table = table.take(rng.permutation(length), axis)
            case 5:
                table = np.repeat(table, rng.integers(2, 4), axis)
            case 6:
                table = table.take(rng.integers(length, size=length), axis)
            case 7:
                table = np.lib.stride_tricks.sliding_window_view(table, min(length, 2), axis)
    return table.ravel()


def check(index, table):
    np.testing.assert_array_equal(index.dense(), table)
    if table.min() >= 0:  # equal nodes must be one object, whichever way they were reached
        assert index == Index(table)


@pytest.mark.parametrize("seed", range(10))
def test_composition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        inner = random_view(rng, int(rng.choice([1, 24, 60, 64, 210, 360])))
        outer = random_view(rng, inner.size)
        check(Index(inner), inner)
        check(Index(outer).through(Index(inner)), np.where(outer < 0, PAD, inner[outer]))
        np.testing.assert_array_equal(
            Index(inner).at(outer), np.where(outer < 0, PAD, inner[outer])
        )


@pytest.mark.parametrize("seed", range(10))
def test_inverses_and_supports(seed, monkeypatch):
    monkeypatch.setattr(composition, "_LONG_AXIS", [4, 2**12][seed % 2])
    rng = np.random.default_rng(seed)
    for turn in range(100):
        size = int(rng.choice([1, 24, 60, 64, 210, 360]))
        table = random_view(rng, size, injective=turn % 2)
        index, read = Index(table), table[table >= 0]
        assert index.injective == (np.unique(read).size == read.size)
        assert index.count == read.size
        check(index_sets.support(index, size), np.isin(positions(size), read) - 1)
        absent = [place for box in index.absent() for place in box.dense()]
        assert sorted(absent) == np.flatnonzero(table < 0).tolist()
        kept, spread = index.without_repeats()
        check(spread.through(kept), table)
        if read.size:
            check(index.present(), np.flatnonzero(table >= 0))
            assert index.bounds == (read.min(), read.max())
        entries = index.inverse(size).dense()
        np.testing.assert_array_equal(table[entries[read]], read)
        other = positions(table.size)[::-1] // 2
        check(index_sets.added(index, Index(other)), np.where(table < 0, PAD, table + other))
        if index.injective:
            expected = np.full(size, PAD)
            expected[read] = np.flatnonzero(table >= 0)
            check(index.inverse(size), expected)


@pytest.mark.parametrize("seed", range(5))
def test_several_indexes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        tables = [random_view(rng, 120, injective=True) for _ in range(rng.integers(1, 4))]
        indexes = list(map(Index, tables))
        check(index_sets.joined(indexes), both := np.concatenate(tables))
        read = both[both >= 0]
        check(index_sets.covered(indexes, 120), np.isin(positions(120), read) - 1)
        assert index_sets.are_disjoint(indexes, 120) == (np.unique(read).size == read.size)
        supports = [index_sets.support(index, 120) for index in indexes if index.count]
        assert not supports or (index_sets.enclosing(supports).dense()[read] == 0).all()


def test_views_of_a_huge_tensor_are_never_written_out():
    shape = [64, 2**15, 2**15]
    channels_last = Index.transposing(shape, [1, 2, 0])
    padded = Index(np.pad(positions(2**15), 1, constant_values=PAD))
    view = Index.grid((Index.counting(64), 2**30), (padded, 2**15), (padded, 1))
    found = view.through(channels_last.inverse(channels_last.size))
    assert sum(len(digit.table or b"") for digit in found.digits) <= 2 * 8 * (2**15 + 2)
    assert found.at(np.array([0, 2**15 + 3, 2**15 + 4])).tolist() == [PAD, 0, 64]


@pytest.mark.parametrize("seed", range(5))
def test_stencils(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        windows = []
        for inputs, outputs, stride, spacing in rng.integers(1, [8, 8, 4, 4], (2, 4)).tolist():
            offsets = tuple(rng.choice(np.arange(-5, 6), rng.integers(1, 4), False).tolist())
            windows.append(Window(inputs, outputs, offsets, stride, spacing))
        stencil = Stencil(tuple(windows))
        table, back = stencil.table(), stencil.transposed().table()
        assert stencil.reads == (table >= 0).sum() == (back >= 0).sum()
        outputs, taps = np.nonzero(table >= 0)
        np.testing.assert_array_equal(back[table[outputs, taps], taps], outputs)
        for reads, index, (to, of) in zip(
            table.T, stencil.indexes(), stencil.slices(), strict=True
        ):
            check(index, reads)
            copied = np.full(stencil.output_shape, PAD)
            copied[to] = positions(*stencil.input_shape)[of]
            np.testing.assert_array_equal(copied.ravel(), reads)
