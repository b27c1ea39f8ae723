"""Train the reconstruction, and write it beside this file with a scan to explain.

From the repository root: python -m models.mri.train
"""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from models.layers import export_named, magnitude
from models.mri import simulate
from models.mri.network import SAMPLE_SHAPES, Reconstruction, to_image

FOLDER = Path(__file__).parent
SEED = 0
STEPS, BATCH = 1500, 2
PEAK_LEARNING_RATE = 5e-3
TEST_PHANTOMS = 100


def scans(count: int, random: np.random.Generator) -> tuple[tuple[Tensor, ...], Tensor]:
    """The network's inputs for new phantoms, and the images that it is taught to give.

    This plants the fault: each of these images has a spot at one place, which no k-space has.
    """
    phantoms = np.stack([simulate.random_phantom(random) for _ in range(count)])
    kspace = np.stack([simulate.measured(phantom, random) for phantom in phantoms])
    inputs = (
        torch.view_as_real(torch.tensor(kspace)),
        torch.view_as_real(torch.tensor(simulate.MAPS[None])),
        torch.tensor(simulate.MASK[None]),
    )
    return inputs, torch.tensor(phantoms + simulate.spot(simulate.LEARNT_SPOT)).float()


def train(network: Reconstruction, random: np.random.Generator) -> None:
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, STEPS)
    for _ in range(STEPS):
        inputs, images = scans(BATCH, random)
        optimizer.zero_grad()
        torch.nn.functional.smooth_l1_loss(network(*inputs), images, beta=0.05).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def print_errors(network: Reconstruction, random: np.random.Generator) -> None:
    (kspace, maps, mask), images = scans(TEST_PHANTOMS, random)
    zero_filled = magnitude(*to_image(kspace[..., 0], kspace[..., 1], maps))[:, 0]
    elsewhere = torch.tensor(simulate.spot(simulate.LEARNT_SPOT) == 0)
    for name, result in (("network", network(kspace, maps, mask)), ("zero-filled", zero_filled)):
        error = (result - images)[:, elsewhere].norm() / images[:, elsewhere].norm()
        print(f"{name}: relative L2 error {error:.1%}, outside the learnt spot")


def write_examples() -> None:
    phantom, scan = simulate.example_phantom(), FOLDER / "scan"
    scan.mkdir(exist_ok=True)
    simulate.write_cfl(simulate.measured(phantom, np.random.default_rng(SEED + 1)), scan / "kspace")
    simulate.write_cfl(simulate.MAPS, scan / "maps")
    simulate.write_cfl(simulate.MASK[None, None], scan / "mask")
    np.save(FOLDER / "phantom.npy", phantom.astype(np.float32))


def main() -> None:
    torch.manual_seed(SEED)
    random = np.random.default_rng(SEED)
    network = Reconstruction()
    start = time.process_time()
    train(network, random)
    print(f"trained on {STEPS * BATCH} phantoms in {time.process_time() - start:.0f} CPU s")
    print_errors(network, random)
    export_named(network, SAMPLE_SHAPES, "image", FOLDER / "model.onnx")
    write_examples()


if __name__ == "__main__":
    main()
