"""Each tool set up for the same job, as a function that returns values like shap's."""

import copy
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]
# Returns (samples, *features, targets), in host memory.
Explain = Callable[[], Array]

# Captum and ONNX Runtime would otherwise hold every pair's activations at once.
PAIRS_PER_BATCH = 128


@dataclass(frozen=True)
class Job:
    """Explain `targets` adjacent outputs. The network and the ONNX file have the same weights."""

    network: nn.Module | None  # None for a model that exists only as ONNX
    model: Path
    samples: Array
    references: Array
    targets: int
    device: str
    threads: int
    first_target: int = 0
    pairs_per_batch: int = PAIRS_PER_BATCH
    input_name: str = "x"
    fixed: Mapping[str, Array] = field(default_factory=dict)

    @property
    def outputs(self) -> list[int]:
        return list(range(self.first_target, self.first_target + self.targets))

    @property
    def samples_per_batch(self) -> int:
        return max(1, self.pairs_per_batch // len(self.references))

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class ChosenOutputs(nn.Module):
    """shap explains every output, unless it is given fewer or spends a pass on ranking them."""

    def __init__(self, network: nn.Module, chosen: list[int]) -> None:
        super().__init__()
        self.network = network
        self.chosen = slice(chosen[0], chosen[-1] + 1)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.network(x)
        return outputs[:, self.chosen]


def with_onnxcshap(job: Job) -> Explain:
    from onnxcshap import Explainer

    background, inputs = {job.input_name: job.references}, {job.input_name: job.samples}
    inputs |= {name: state[None] for name, state in job.fixed.items()}
    explainer = Explainer(
        job.model, background, device=job.device, threads=job.threads, fixed=list(job.fixed)
    )
    return lambda: np.asarray(explainer(inputs, targets=job.outputs).values)


def with_captum(job: Job) -> Explain:
    from captum.attr import DeepLift, DeepLiftShap

    # DeepLiftShap refuses a single reference, where it is DeepLift.
    method = (DeepLiftShap if len(job.references) > 1 else DeepLift)(job.network)
    references = job.tensor(job.references)

    def explain() -> Array:
        batches = job.tensor(job.samples).split(job.samples_per_batch)
        by_target = [
            torch.cat([method.attribute(batch, references, target).detach() for batch in batches])
            for target in job.outputs
        ]
        return torch.stack(by_target, -1).cpu().numpy()

    return explain


def with_shap(job: Job) -> Explain:
    from shap import DeepExplainer

    assert job.network is not None
    # A copy, because shap leaves activations on the modules, and after an error its hooks.
    network = ChosenOutputs(copy.deepcopy(job.network), job.outputs)
    explainer = DeepExplainer(network, job.tensor(job.references))
    return lambda: explainer.shap_values(job.tensor(job.samples), check_additivity=False)


PEERS = {"Captum": with_captum, "shap": with_shap}


def forward_floor(job: Job) -> Callable[[], object]:
    """ONNX Runtime's forward pass on as many samples as the job has pairs, at its best batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    provider, settings = "CPUExecutionProvider", {}
    if job.device == "cuda":
        provider, settings = "CUDAExecutionProvider", {"use_tf32": "0"}
    session = onnxruntime.InferenceSession(job.model, options, providers=[(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime has no working {provider}")
    count = len(job.samples) * len(job.references)
    largest = min(count, job.pairs_per_batch)
    batch = np.resize(job.references, (largest, *job.references.shape[1:]))

    def forward(samples: int, size: int) -> None:
        for done in range(0, samples, size):
            session.run(None, {job.input_name: batch[: min(size, samples - done)], **job.fixed})

    def trial_seconds(size: int) -> float:
        return min(timeit.repeat(partial(forward, largest, size), number=1, repeat=2))

    # Small batches stay in cache, and large ones share the cost of a call.
    return partial(forward, count, min({1, min(8, largest), largest}, key=trial_seconds))
