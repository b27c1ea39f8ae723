"""Each tool set up for the same job, as a function that returns values like shap's."""

from collections.abc import Callable
from dataclasses import dataclass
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
    """Explain the first `targets` outputs. The network and the ONNX file have the same weights."""

    network: nn.Module
    model: Path
    samples: Array
    references: Array
    targets: int
    device: str
    threads: int

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class FirstOutputs(nn.Module):
    """shap explains every output, unless it is given fewer or spends a pass on ranking them."""

    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        self.network = network
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.network(x)
        return outputs[:, : self.count]


def with_onnxcshap(job: Job) -> Explain:
    from onnxcshap import Explainer

    explainer = Explainer(job.model, job.references, device=job.device, threads=job.threads)
    targets = list(range(job.targets))
    return lambda: np.asarray(explainer(job.samples, targets=targets).values)


def with_captum(job: Job) -> Explain:
    from captum.attr import DeepLift, DeepLiftShap

    # DeepLiftShap refuses a single reference, where it is DeepLift.
    method = (DeepLiftShap if len(job.references) > 1 else DeepLift)(job.network)
    references = job.tensor(job.references)

    def explain() -> Array:
        batches = job.tensor(job.samples).split(max(1, PAIRS_PER_BATCH // len(references)))
        by_target = [
            torch.cat([method.attribute(batch, references, target).detach() for batch in batches])
            for target in range(job.targets)
        ]
        return torch.stack(by_target, -1).cpu().numpy()

    return explain


def with_shap(job: Job) -> Explain:
    from shap import DeepExplainer

    explainer = DeepExplainer(FirstOutputs(job.network, job.targets), job.tensor(job.references))
    return lambda: explainer.shap_values(job.tensor(job.samples), check_additivity=False)


PEERS = {"Captum": with_captum, "shap": with_shap}


def forward_floor(job: Job) -> Callable[[], object]:
    """ONNX Runtime's forward pass on as many samples as the job has pairs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    provider, settings = "CPUExecutionProvider", {}
    if job.device == "cuda":
        provider, settings = "CUDAExecutionProvider", {"use_tf32": "0"}
    session = onnxruntime.InferenceSession(job.model, options, providers=[(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime has no working {provider}")
    count = len(job.samples) * len(job.references)
    batch = np.resize(job.references, (min(count, PAIRS_PER_BATCH), *job.references.shape[1:]))
    return lambda: [
        session.run(None, {"x": batch[: count - done]}) for done in range(0, count, len(batch))
    ]
