"""Train the patch classifier, and write it beside this file with a scene to explain.

From the repository root: python -m models.polsar.train
"""

import time
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from models.digits.train import accuracy, train
from models.layers import export_onnx
from models.polsar import simulate
from models.polsar.network import PATCH, PATCH_SHAPE, patch_classifier
from models.polsar.simulate import CLASSES, Labels, Matrices

FOLDER = Path(__file__).parent
SEED = 0
SIDE, PARCELS, PATCHES_PER_SCENE = 128, 15, 1000
TRAINING_SCENES, TEST_SCENES = 30, 10
REFERENCES_PER_CLASS = 4


def patches(matrices: Matrices, labels: Labels) -> tuple[Tensor, Tensor]:
    """Every whole patch of a scene, and the label of its centre."""
    windows = sliding_window_view(simulate.channels(matrices), (PATCH, PATCH), (1, 2))
    flat = np.moveaxis(windows, 0, 2).reshape(-1, *PATCH_SHAPE[:-1])
    inner = slice(PATCH // 2, -(PATCH // 2))
    return torch.view_as_real(torch.tensor(flat)), torch.tensor(labels[inner, inner].ravel())


def random_patches(scenes: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Some straddle a border between parcels. None holds a corner reflector."""
    drawn = []
    for _ in range(scenes):
        parcels = simulate.random_parcels(SIDE, PARCELS, random)
        inputs, labels = patches(simulate.speckled(parcels, random), parcels)
        chosen = random.choice(len(labels), PATCHES_PER_SCENE, replace=False)
        drawn.append((inputs[chosen], labels[chosen]))
    return torch.cat([each[0] for each in drawn]), torch.cat([each[1] for each in drawn])


def write_examples(network: nn.Module) -> None:
    random = np.random.default_rng(SEED + 1)
    labels = simulate.example_labels()
    scene = simulate.speckled(labels, random) + simulate.reflector()
    simulate.write_t3(scene, FOLDER / "T3")
    np.save(FOLDER / "labels.npy", labels.astype(np.uint8))
    (FOLDER / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    # The classes take turns, so that the first few references are a fair background too.
    references = [
        simulate.channels(simulate.speckled(np.full((PATCH, PATCH), label), random))
        for label in list(range(len(CLASSES))) * REFERENCES_PER_CLASS
    ]
    np.save(FOLDER / "background.npy", references)
    print(f"accuracy on the example scene: {accuracy(network, *patches(scene, labels)):.2%}")


def main() -> None:
    torch.manual_seed(SEED)
    random = np.random.default_rng(SEED)
    training, test = random_patches(TRAINING_SCENES, random), random_patches(TEST_SCENES, random)
    network = patch_classifier(len(CLASSES))
    start = time.process_time()
    train(network, *training)
    print(f"trained on {len(training[1])} patches in {time.process_time() - start:.0f} CPU s")
    print(f"accuracy on {len(test[1])} of other scenes: {accuracy(network, *test):.2%}")
    export_onnx(network, PATCH_SHAPE, FOLDER / "model.onnx")
    write_examples(network)


if __name__ == "__main__":
    main()
