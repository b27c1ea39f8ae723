"""Small networks with norms, quotients and attention masks, spelled as libraries spell them.

Signals are (batch, STEPS, CHANNELS), complex ones with a last axis of parts.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEPS, CHANNELS, WIDTH, CLASSES, WORDS = 12, 8, 16, 4, 24
Function = Callable[[Tensor], Tensor]


def power_norm(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * ((centred * centred).mean(-1, keepdim=True) + 1e-5) ** -0.5


def flax_norm(x: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    variance = (x.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    return (x - mean) * torch.rsqrt(variance + 1e-6)


def deviation_norm(x: Tensor) -> Tensor:
    """The Annotated Transformer's: epsilon is added to the unbiased deviation."""
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)


def llama_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def global_norm(x: Tensor) -> Tensor:
    """Conv-TasNet's, of (batch, channels, time)."""
    mean = x.mean(1, keepdim=True).mean(2, keepdim=True)
    variance = torch.pow(x - mean, 2).mean(1, keepdim=True).mean(2, keepdim=True)
    return (x - mean) / torch.pow(variance + 1e-8, 0.5)


def cumulative_norm(x: Tensor) -> Tensor:
    """Conv-TasNet's causal one: the statistics of all the frames so far."""
    count = x.shape[1] * torch.arange(1, x.shape[2] + 1, dtype=x.dtype)
    total, power = x.sum(1, keepdim=True).cumsum(2), x.pow(2).sum(1, keepdim=True).cumsum(2)
    mean = total / count
    variance = (power - 2 * mean * total) / count + mean.pow(2)
    return (x - mean) / (variance + 1e-8).sqrt()


def gain_control(z: Tensor) -> Tensor:
    return z / (z.abs().square().mean((1, 2), keepdim=True).sqrt() + 1e-6)


def phase(z: Tensor) -> Tensor:
    return z / (z.abs() + 1e-6)


def compressed(z: Tensor) -> Tensor:
    return z * z.abs().clamp(min=1e-5).pow(-0.7)


def whitened(z: Tensor) -> Tensor:
    """Trabelsi's inverse square root of the parts' covariance, over the whole sample."""
    mean = partial(torch.mean, dim=(1, 2), keepdim=True)
    re, im = z.real - mean(z.real), z.imag - mean(z.imag)
    rr, ii, ri = mean(re * re) + 1e-5, mean(im * im) + 1e-5, mean(re * im)
    root = (rr * ii - ri * ri).sqrt()
    scale = (root * (rr + ii + 2 * root).sqrt()).reciprocal()
    return torch.complex(((ii + root) * re - ri * im) * scale, ((rr + root) * im - ri * re) * scale)


def softmax_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.transpose(1, 2) / WIDTH**0.5).softmax(-1) @ value


def linear_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """EfficientViT's, whose denominator is next to nothing at zero."""
    query, key = query.relu(), key.relu().transpose(1, 2)
    return query @ (key @ value) / (query @ key.sum(2, keepdim=True) + 1e-6)


class Scaled(nn.Module):
    """A norm with a learned gain."""

    def __init__(self, norm: Function, *shape: int) -> None:
        super().__init__()
        self.norm, self.gain = norm, nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.norm(x)


class Transformer(nn.Module):
    """A pre-norm block with a gated perceptron. Without biases, zeros reach every norm."""

    def __init__(
        self, norm: Function, bias: bool = False, attend: Callable[..., Tensor] = softmax_attention
    ) -> None:
        super().__init__()
        self.norms = nn.ModuleList(Scaled(norm, WIDTH) for _ in range(3))
        self.embed, self.project = nn.Linear(CHANNELS, WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)
        self.heads, self.up = nn.Linear(WIDTH, 3 * WIDTH, bias), nn.Linear(WIDTH, 4 * WIDTH, bias)
        self.down, self.head = nn.Linear(2 * WIDTH, WIDTH, bias), nn.Linear(WIDTH, CLASSES)
        self.attend = attend

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = x + self.project(self.attend(*self.heads(self.norms[0](x)).chunk(3, -1)))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        x = x + self.down(F.silu(gate) * value)
        return self.head(self.norms[2](x).mean(1))


class Convolutional(nn.Module):
    """Two convolutions of the signal as an image, each with a norm."""

    def __init__(self, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        first = nn.Conv2d(1, WIDTH, 3, padding=1, bias=False), norm(), nn.LeakyReLU(0.2)
        second = nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), norm(), nn.SiLU()
        head = nn.Flatten(), nn.Linear(WIDTH * STEPS * CHANNELS // 4, CLASSES)
        self.layers = nn.Sequential(*first, *second, *head)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x[:, None])


class TasNet(nn.Module):
    """Conv-TasNet's encoder and one block of its separator, whose mask feeds a classifier."""

    def __init__(self, norm: Function) -> None:
        super().__init__()
        self.encode, self.head = nn.Conv1d(1, WIDTH, 8, 4, bias=False), nn.Linear(WIDTH, CLASSES)
        self.mask = nn.Sequential(
            *(Scaled(norm, WIDTH, 1), nn.Conv1d(WIDTH, WIDTH, 1), nn.PReLU()),
            *(Scaled(norm, WIDTH, 1), nn.Conv1d(WIDTH, WIDTH, 3, 1, 1, groups=WIDTH), nn.PReLU()),
            *(Scaled(norm, WIDTH, 1), nn.Conv1d(WIDTH, WIDTH, 1), nn.Sigmoid()),
        )

    def forward(self, x: Tensor) -> Tensor:
        frames = self.encode(x.flatten(1)[:, None]).relu()
        return self.head((frames * self.mask(frames)).mean(2))


class Cosine(nn.Module):
    """Logits that are cosines between an embedding and the classes' centres."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(CHANNELS, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.centres = nn.Parameter(torch.randn(CLASSES, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        embedding = self.second(self.first(x).relu().mean(1))
        return 10 * F.linear(F.normalize(embedding), F.normalize(self.centres))


class Complex(nn.Module):
    """Two complex layers with a norm between them, and the logits from magnitudes."""

    def __init__(self, norm: Function) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(CHANNELS, WIDTH, 2) / 4)
        self.second = nn.Parameter(torch.randn(WIDTH, WIDTH, 2) / 6)
        self.norm, self.head = norm, nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        z = self.norm(torch.view_as_complex(x) @ torch.view_as_complex(self.first))
        return self.head((z @ torch.view_as_complex(self.second)).abs().mean(1))


class Reversible(nn.Module):
    """RevIN: a forecaster that sees a standardised series, and restores its level and scale."""

    def __init__(self) -> None:
        super().__init__()
        self.forecast = nn.Sequential(nn.Linear(STEPS, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))
        self.gain, self.bias = (nn.Parameter(torch.full((CHANNELS,), v)) for v in (1.0, 0.0))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(1, keepdim=True)
        deviation = torch.sqrt(x.var(1, keepdim=True, unbiased=False) + 1e-5)
        x = (x - mean) / deviation * self.gain + self.bias
        y = self.forecast(x.transpose(1, 2)).transpose(1, 2)
        return ((y - self.bias) / (self.gain + 1e-10) * deviation + mean).flatten(1)


class Solver(nn.Module):
    """Four steps of conjugate gradients on a learned ridge problem, then a classifier."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.operator = nn.Parameter(torch.randn(CHANNELS, WIDTH) / 4)
        self.epsilon, self.head = epsilon, nn.Linear(WIDTH, CLASSES)

    def _quotient(self, above: Tensor, below: Tensor) -> Tensor:
        return above / (below + self.epsilon if self.epsilon else below)

    def forward(self, x: Tensor) -> Tensor:
        residual = direction = x @ self.operator
        solution, size = torch.zeros_like(residual), (residual * residual).sum((1, 2), True)
        for _ in range(4):
            image = direction @ self.operator.T @ self.operator + 0.1 * direction
            step = self._quotient(size, (direction * image).sum((1, 2), True))
            solution, residual = solution + step * direction, residual - step * image
            size, before = (residual * residual).sum((1, 2), True), size
            direction = residual + self._quotient(size, before) * direction
        return self.head(solution.relu().mean(1))


def added(scores: Tensor, kept: Tensor) -> Tensor:
    """BERT's first mask, under a softmax that is spelled out."""
    return _softmax(scores + (1 - kept.float()) * -1e4)


def filled(scores: Tensor, kept: Tensor, value: float) -> Tensor:
    return _softmax(scores.masked_fill(~kept, value))


def multiplied(scores: Tensor, kept: Tensor) -> Tensor:
    powers = scores.exp() * kept.float()
    return powers / (powers.sum(-1, keepdim=True) + 1e-7)


def _softmax(scores: Tensor) -> Tensor:
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


class Masked(nn.Module):
    """Attention that ignores padding: the token 0, or a frame of zeros as in Keras."""

    def __init__(self, weigh: Callable[[Tensor, Tensor], Tensor], tokens: bool = True) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH) if tokens else nn.Linear(CHANNELS, WIDTH)
        self.places = nn.Parameter(torch.randn(STEPS, WIDTH) / 4)
        self.heads, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
        self.weigh, self.tokens = weigh, tokens

    def forward(self, x: Tensor) -> Tensor:
        kept = x != 0 if self.tokens else (x != 0).any(-1)
        x = self.embed(x) + self.places
        query, key, value = self.heads(x).chunk(3, -1)
        weights = self.weigh(query @ key.transpose(1, 2) / WIDTH**0.5, kept[:, None])
        return self.head(self.norm(x + weights @ value).mean(1))


class Wrapped(nn.Module):
    """A function of a pretrained network and the inputs, as a module to export."""

    def __init__(self, network: nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.run = network.eval(), run

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.run(self.network, *inputs)


def sentence_embedding(network: nn.Module, tokens: Tensor) -> Tensor:
    """As sentence-transformers pools: the mean of the tokens that are not padding, of length 1."""
    mask = (tokens != 0).long()
    hidden = network(tokens, attention_mask=mask).last_hidden_state
    kept = mask[..., None].float()
    return F.normalize((hidden * kept).sum(1) / kept.sum(1).clamp(min=1e-9))
