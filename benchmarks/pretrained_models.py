"""Public pretrained models. As a script, this is what a Captum user would run on one of them."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

REFERENCES = STEPS = 16
TARGET = 0


@dataclass(frozen=True)
class Pretrained:
    repository: str
    loader: str
    sample_shape: tuple[int, ...]


PRETRAINED = {
    "resnet50": Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", (3, 224, 224)),
    "vit": Pretrained(
        "google/vit-base-patch16-224", "AutoModelForImageClassification", (3, 224, 224)
    ),
    "wav2vec2": Pretrained("facebook/wav2vec2-base-960h", "AutoModelForCTC", (32_000,)),
}


class Logits(nn.Module):
    def __init__(self, name: str) -> None:
        import transformers

        super().__init__()
        spec = PRETRAINED[name]
        self.model = getattr(transformers, spec.loader).from_pretrained(spec.repository)
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits.flatten(1)


def write_job(name: str, folder: Path) -> None:
    """The model, a sample and its references. The time does not depend on their values."""
    shape = (1 + REFERENCES, *PRETRAINED[name].sample_shape)
    data = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.savez(folder / "inputs.npz", x=data[:1])
    np.savez(folder / "background.npz", x=data[1:])
    example = (torch.from_numpy(data[:1]),)
    torch.onnx.export(
        Logits(name), example, folder / "model.onnx", input_names=["x"], verbose=False
    )


def explain_with_captum(name: str, method: str, folder: Path) -> None:
    import captum.attr

    x, r = (torch.from_numpy(np.load(folder / f"{n}.npz")["x"]) for n in ("inputs", "background"))
    model = Logits(name)
    if method == "DeepLiftShap":
        values = captum.attr.DeepLiftShap(model).attribute(x, r, TARGET)
    else:
        values = captum.attr.IntegratedGradients(model).attribute(x, r[:1], TARGET, n_steps=STEPS)
    np.save(folder / "captum.npy", values.detach().numpy())


if __name__ == "__main__":
    explain_with_captum(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
