"""From a cell of a table to a job: the network, its ONNX file and the data."""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import Job
from benchmarks.networks import NETWORKS, UNET_SIZE, sized_unet
from benchmarks.terminal import new_parser, positive
from models.layers import export_onnx

GTCRN, GTCRN_BINS = "gtcrn", 257
GTCRN_FOLDER = Path("../shared/public/gtcrn")


@dataclass(frozen=True)
class Cell:
    network: str
    references: int
    samples: int = 1
    targets: int = 1
    unet_size: int = UNET_SIZE

    @property
    def label(self) -> str:
        return f"unet-{self.unet_size}" if self.network == "unet" else self.network


def all_targets(network: str) -> int:
    return GTCRN_BINS if network == GTCRN else NETWORKS[network].all_targets


@dataclass(frozen=True)
class Bench:
    """What all the jobs of a run have in common."""

    exports: Path
    device: str
    threads: int
    gtcrn: Path = GTCRN_FOLDER

    def job(self, cell: Cell) -> Job:
        return self._gtcrn_job(cell) if cell.network == GTCRN else self._pytorch_job(cell)

    def _pytorch_job(self, cell: Cell) -> Job:
        spec = sized_unet(cell.unet_size) if cell.network == "unet" else NETWORKS[cell.network]
        torch.manual_seed(0)
        network, model = spec.build().eval(), self.exports / f"{cell.label}.onnx"
        if not model.exists():
            self.exports.mkdir(parents=True, exist_ok=True)
            export_onnx(network, spec.sample_shape, model.with_suffix(".partial"))
            model.with_suffix(".partial").replace(model)
        rng = np.random.default_rng(0)
        samples, references = (
            rng.standard_normal((count, *spec.sample_shape), np.float32)
            for count in (cell.samples, cell.references)
        )
        # Frozen weights spare the peers from saving activations for weight gradients.
        network.requires_grad_(False).to(self.device)
        shared = network, model, samples, references, cell.targets, self.device, self.threads
        return Job(*shared, spec.first_target, spec.pairs_per_batch)

    def _gtcrn_job(self, cell: Cell) -> Job:
        """The folder's frames at random gains, with the recurrent state of the first."""
        inputs, background = (np.load(self.gtcrn / f"{n}.npz") for n in ("inputs", "background"))
        rng = np.random.default_rng(0)
        samples, references = (
            rng.choice(data["mix"][:, 0], count) * (0.5 + rng.random((count, 1, 1, 1), np.float32))
            for data, count in ((inputs, cell.samples), (background, cell.references))
        )
        state = {name: values[0] for name, values in inputs.items() if name != "mix"}
        model = self.gtcrn / "model.onnx"
        shared = None, model, samples, references, cell.targets, self.device, self.threads
        return Job(*shared, pairs_per_batch=1, input_name="mix", fixed=state)


def bench_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    add = parser.add_argument
    add("--exports", type=Path, help="keep the ONNX files here; empty it if a network changes")
    add("--threads", type=positive, default=torch.get_num_threads())
    parser.set_defaults(device="cpu", gtcrn=GTCRN_FOLDER)
    return parser


def configure_torch(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # The peers warn on every call, about their hooks and about layers they have no rule for.
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)


@contextmanager
def open_bench(arguments: argparse.Namespace) -> Iterator[Bench]:
    configure_torch(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        exports = arguments.exports or Path(folder)
        yield Bench(exports, arguments.device, arguments.threads, arguments.gtcrn)
