"""A modulation classifier: complex convolutions, then the mean magnitude of each channel."""

from torch import Tensor, nn

from models.layers import Chain, ComplexProduct, CReLU, complex_map, magnitude
from models.radio.signals import CLASSES, FRAME

FRAME_SHAPE = (2, FRAME)  # I and Q


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> ComplexProduct:
    return complex_map(lambda: nn.Conv1d(inputs, outputs, kernel, stride))


class ModulationClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = Chain(
            _conv(1, 16, 11, 2), CReLU(), _conv(16, 24, 5, 2), CReLU(), _conv(24, 32, 3, 1)
        )
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, len(CLASSES)))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(magnitude(*self.features(x[:, :1], x[:, 1:])).mean(2))
        return logits
