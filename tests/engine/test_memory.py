"""The memory limit's shares, and going on after memory runs out."""

import numpy as np
import pytest
from measures import relative_error
from method_cases import cheap_options, complex_cnn
from networks import build_model, feed
from specimens import specimen

from onnxcshap import Explainer
from onnxcshap.runtime import binding, resources
from onnxcshap.runtime.budget import Budget
from onnxcshap.runtime.cpu.device import Cpu


@pytest.mark.parametrize("seed", range(50))
def test_the_shares_stay_within_the_limit(seed):
    rng = np.random.default_rng(seed)
    record, example, held, references = (int(2 ** rng.uniform(0, top)) for top in (27, 27, 29, 14))
    budget = Budget(2**30, record, held, example, references)
    blocks = 1 + (budget.kept < references)
    used = (budget.kept + blocks * budget.block) * record + max(budget.tiles, example)
    assert held + used <= budget.limit
    assert budget.kept == references or references * record > budget.limit // 4


def scarce_memory(monkeypatch, most):
    """No single array may have more numbers than `most[0]`. Returns the sizes refused."""
    empty, refused = Cpu.empty, []

    def allocate(self, size, dtype):
        if size > most[0]:
            refused.append(size)
            raise MemoryError
        return empty(self, size, dtype)

    monkeypatch.setattr(Cpu, "empty", allocate)
    return refused


@pytest.mark.parametrize("method", ["deepcshap", "integrated-gradients", "occlusion"])
def test_running_out_of_memory_shrinks_the_tiles(monkeypatch, method):
    model, references, samples = complex_cnn()
    references, samples = (
        np.concatenate([a * i for i in range(1, 9)]) for a in (references, samples)
    )
    options = {"method": method, "device": "cpu", "dtype": "float64", **cheap_options(method)}
    expected = Explainer(model, references, **options)(samples, [0, 2]).values
    explainer, most = Explainer(model, references, **options), [10]
    refused = scarce_memory(monkeypatch, most)
    with pytest.raises(MemoryError):
        explainer(samples, [0, 2])
    refused.clear()
    most[0] = 2000
    assert relative_error(explainer(samples, [0, 2]).values, expected) <= 1e-12
    assert refused


@pytest.mark.parametrize("name", ["resnet", "pool-4x4"])
@pytest.mark.parametrize("copies", [(1, 5), (7, 1)], ids=["references", "samples"])
def test_light_layers_may_run_in_slices_of_a_tile(monkeypatch, name, copies):
    case = specimen(name)
    model = build_model(case.layers, case.shape, "trailing")
    samples, references = (
        feed(np.concatenate([rows[:1] * (1 + i / 3) for i in range(count)]), "trailing")
        for rows, count in zip((case.samples, case.references), copies, strict=True)
    )
    expected = Explainer(model, references, device="cpu", threads=1)(samples, [0, 2]).values
    counted, stages = [], binding.in_stages

    def watched(*args):
        found = stages(*args)
        counted.append(len({stage.counts for stage in found[0]}))
        return found

    monkeypatch.setattr(binding, "in_stages", watched)
    monkeypatch.setattr(resources, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(resources, "_WELL_USED", 2)
    monkeypatch.setattr(Cpu, "cache_bytes", 1)
    found = Explainer(model, references, device="cpu", threads=1)(samples, [0, 2]).values
    assert max(counted) > 1
    np.testing.assert_array_equal(found, expected)
