"""Make cases with known Shapley values, for networks with norms, quotients and attention masks.

From the repository root, with transformers and complextorch installed:

    python -m benchmarks.truth.make FOLDER [NAME ...] [--public MODELS]

MODELS has a folder for each published speech enhancer, with its model.onnx and inputs.npz.
"""

import argparse
import importlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.truth import networks as nets
from benchmarks.truth.networks import CHANNELS, CLASSES, STEPS, WIDTH, WORDS
from benchmarks.truth.shapley import Array, Case, write

Task = Callable[[int], tuple[Tensor, Tensor]]
Maker = Callable[[Path], Case]

FRAMES = np.arange(STEPS)[:, None]
PATCHES = FRAMES // 4 * 4 + np.arange(CHANNELS) // 2
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def complex_tones(count: int) -> tuple[Tensor, Tensor]:
    """A noisy burst at any time and of any loudness, whose frequency is the class."""
    labels, times = torch.randint(CLASSES, (count,)), torch.arange(STEPS * CHANNELS)
    start, centre, gain = torch.rand(3, count, 1)
    envelope = (0.5 + 2 * gain) * torch.exp(-((3 * (times / len(times) - centre)) ** 2))
    tones = torch.polar(envelope, 0.5 * (labels[:, None] + 1) * times + 2 * torch.pi * start)
    signals = torch.view_as_real(tones + 0.3 * torch.randn_like(tones))
    return signals.reshape(count, STEPS, CHANNELS, 2), labels


def tones(count: int) -> tuple[Tensor, Tensor]:
    signals, labels = complex_tones(count)
    return signals[..., 0].contiguous(), labels


def series(count: int) -> tuple[Tensor, Tensor]:
    """Seasons around a level, and the step that follows them."""
    level, scale, start = torch.randn(3, count, 1, CHANNELS)
    values = level + scale * torch.sin(0.9 * torch.arange(STEPS + 1)[:, None] + 3 * start)
    values += 0.1 * torch.randn_like(values)
    return values[:, :-1], values[:, -1]


def sentences(count: int) -> tuple[Tensor, Tensor]:
    """Token 1, words, then padding. Each word votes for a class."""
    tokens = torch.randint(2, WORDS, (count, STEPS))
    tokens *= torch.arange(STEPS) < torch.randint(8, STEPS, (count, 1))
    tokens[:, 0] = 1
    return tokens, (F.one_hot(tokens % CLASSES) * (tokens > 1)[..., None]).sum(1).argmax(1)


def train(network: nn.Module, task: Task) -> None:
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(150):
        inputs, wanted = task(32)
        loss = F.mse_loss if wanted.is_floating_point() else F.cross_entropy
        optimizer.zero_grad()
        loss(network(inputs), wanted).backward()
        optimizer.step()


def export(network: nn.Module, path: Path, dynamo: bool, opset: int, **inputs: Array) -> None:
    examples = tuple(torch.tensor(value[None]) for value in inputs.values())
    options: dict[str, Any] = {"dynamo": dynamo, "opset_version": opset, "external_data": False}
    torch.onnx.export(
        network.eval(), examples, path, input_names=list(inputs), verbose=False, **options
    )


def small(
    build: Callable[[], nn.Module],
    task: Task = tones,
    reference: str = "zeros",
    groups: Array | None = FRAMES,
    opset: int = 18,
) -> Maker:
    """A briefly trained network. Opsets from 18 are the dynamo exporter's, the others legacy."""

    def make(path: Path) -> Case:
        network = build()
        train(network, task)
        sample, *others = task(3)[0].numpy()
        export(network, path, opset >= 18, opset, x=sample)
        references = {
            "zeros": None,
            "faint": 1e-3 * torch.randn(1, *sample.shape).numpy(),
            "data": np.stack(others),
            "start": np.where(sample == 1, sample, 0)[None],
        }
        return Case(path, sample, references[reference], groups, is_complex=task is complex_tones)

    return make


def complextorch() -> nn.Module:
    return nets.Complex(importlib.import_module("complextorch.nn").LayerNorm(WIDTH))


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """From transformers, which only these cases need."""
    return getattr(importlib.import_module("transformers"), kind).from_pretrained(name, **options)


def tokenized(name: str, text: str, padding: int = 0) -> Array:
    return np.array(pretrained("AutoTokenizer", name)(text)["input_ids"] + [0] * padding)


def distilbert_padding(path: Path) -> Case:
    network = pretrained("AutoModelForSequenceClassification", SENTIMENT)
    tokens = tokenized(SENTIMENT, "a dull but oddly moving film")
    wrapped = nets.Wrapped(network, lambda net, x: net(x, attention_mask=(x != 0).long()).logits)
    export(wrapped, path, False, 17, x=tokens)
    return Case(path, tokens)


def distilbert_masks(path: Path) -> Case:
    network = pretrained("AutoModelForSequenceClassification", SENTIMENT)
    tokens = tokenized(SENTIMENT, "great actors wasted on a poor script", padding=2)
    tokenizer, mask = pretrained("AutoTokenizer", SENTIMENT), (tokens != 0).astype(np.int64)
    reference = np.where(
        np.isin(tokens, tokenizer.all_special_ids), tokens, tokenizer.mask_token_id
    )
    wrapped = nets.Wrapped(network, lambda net, x, mask: net(x, attention_mask=mask).logits)
    export(wrapped, path, False, 14, x=tokens, mask=mask)
    return Case(path, tokens, reference[None], fixed={"mask": mask[None]})


def similarity(path: Path, kind: str, name: str, dynamo: bool) -> Case:
    """The cosine between a sentence and a query, against padding alone."""
    network = pretrained(kind, name, attn_implementation="eager").eval()
    tokens = tokenized(name, "the cat sleeps on the sofa")
    query = torch.tensor(tokenized(name, "a kitten is resting")[None])
    embedding = nets.sentence_embedding(network, query).detach().T
    wrapped = nets.Wrapped(network, lambda net, x: nets.sentence_embedding(net, x) @ embedding)
    export(wrapped, path, dynamo, 18 if dynamo else 17, x=tokens)
    return Case(path, tokens)


def dinov2(path: Path) -> Case:
    """How far a photograph's embedding points along its own direction, in nine patches."""
    network = pretrained("AutoModel", "facebook/dinov2-small").eval()
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = np.asarray(Image.open(file).resize((42, 42)), np.float32).transpose(2, 0, 1)
    image, thirds = (pixels / 255 - 0.45) / 0.225, np.arange(42) // 14
    direction = F.normalize(network(torch.tensor(image[None])).pooler_output).detach().T
    wrapped = nets.Wrapped(network, lambda net, x: net(x).pooler_output @ direction)
    export(wrapped, path, True, 18, x=image)
    return Case(path, image, groups=3 * thirds[:, None] + thirds)


def wav2vec2(path: Path) -> Case:
    """The feature extractor with its group norm, and the projection, on a synthetic vowel."""
    network = pretrained("AutoModel", "facebook/wav2vec2-base-960h")
    times, pitches = np.arange(1080) / 16000, 140 * np.arange(1, 20)[:, None]
    formants = sum(1 / (1 + ((pitches - centre) / 120) ** 2) for centre in (700, 1200, 2500))
    vowel = (formants * np.sin(2 * np.pi * pitches * times)).sum(0) * np.hanning(len(times))
    wave = (vowel + 0.02 * torch.randn(len(times)).numpy()).astype(np.float32)

    def features(net: Any, x: Tensor) -> Tensor:
        return net.feature_projection(net.feature_extractor(x).transpose(1, 2))[0].mean(1)

    export(nets.Wrapped(network, features), path, False, 14, x=wave)
    return Case(path, wave, groups=np.arange(len(wave)) // 120)


def enhancer(folder: Path, explained: str, has_reference: bool) -> Case:
    """The loudest frame, by bands that widen, with the state held."""
    inputs = dict(np.load(folder / "inputs.npz"))
    frames = inputs.pop(explained)[:, 0]
    order = np.square(frames).sum((1, 2, 3)).argsort()
    bands = np.searchsorted([4, 8, 12, 18, 26, 40, 64, 100, 160], np.arange(257), side="right")
    return Case(
        folder / "model.onnx",
        frames[order[-1]],
        frames[order[:1]] if has_reference else None,
        bands[:, None],
        explained,
        {name: value[order[-1]] for name, value in inputs.items()},
        is_complex=True,
        complex_output=True,
    )


def masked(value: float, reference: str, opset: int) -> Maker:
    build = partial(nets.Masked, partial(nets.filled, value=value))
    return small(build, sentences, reference, None, opset)


INSTANCE = partial(nets.Convolutional, partial(nn.InstanceNorm2d, WIDTH, affine=True))
GROUP = partial(nets.Convolutional, partial(nn.GroupNorm, 4, WIDTH))
MADE: dict[str, Maker] = {
    "power-norm": small(lambda: nets.Transformer(nets.power_norm), opset=13),
    "flax-norm": small(lambda: nets.Transformer(nets.flax_norm)),
    "flax-norm-data": small(lambda: nets.Transformer(nets.flax_norm, True), reference="data"),
    "deviation-norm": small(lambda: nets.Transformer(nets.deviation_norm, True), opset=13),
    "llama-norm": small(lambda: nets.Transformer(nets.llama_norm), opset=17),
    "rms-operator": small(
        lambda: nets.Transformer(nn.RMSNorm(WIDTH, 1e-6)), tones, "faint", None, opset=23
    ),
    "instance-legacy": small(INSTANCE, groups=PATCHES, opset=17),
    "instance-dynamo": small(INSTANCE, reference="faint"),
    "group-legacy": small(GROUP, groups=None, opset=17),
    "group-dynamo": small(GROUP, groups=PATCHES, opset=21),
    "group-data": small(GROUP, reference="data", groups=PATCHES),
    "tasnet-global": small(lambda: nets.TasNet(nets.global_norm), opset=17),
    "tasnet-cumulative": small(lambda: nets.TasNet(nets.cumulative_norm), opset=17),
    "cosine": small(nets.Cosine, opset=17),
    "cosine-faint": small(nets.Cosine, reference="faint", groups=None),
    "whitening-complextorch": small(complextorch, complex_tones, groups=PATCHES),
    "whitening-faint": small(lambda: nets.Complex(nets.whitened), complex_tones, "faint"),
    "gain-control": small(lambda: nets.Complex(nets.gain_control), complex_tones),
    "phase": small(lambda: nets.Complex(nets.phase), complex_tones, groups=PATCHES),
    "compression": small(lambda: nets.Complex(nets.compressed), complex_tones, groups=PATCHES),
    "revin": small(nets.Reversible, series, opset=17),
    "revin-data": small(nets.Reversible, series, "data"),
    "solver": small(lambda: nets.Solver(1e-12), opset=17),
    "solver-faint": small(lambda: nets.Solver(0), reference="faint", groups=PATCHES),
    "linear-attention": small(
        lambda: nets.Transformer(lambda x: x, attend=nets.linear_attention), opset=17
    ),
    "mask-added": small(lambda: nets.Masked(nets.added), sentences, groups=None, opset=13),
    "mask-billion": masked(-1e9, "zeros", 18),
    "mask-lowest": masked(torch.finfo(torch.float32).min, "data", 17),
    "mask-infinite": masked(-torch.inf, "start", 17),
    "mask-frames": small(lambda: nets.Masked(nets.multiplied, tokens=False), opset=17),
    "distilbert-padding": distilbert_padding,
    "distilbert-masks": distilbert_masks,
    "minilm-padding": partial(
        similarity, kind="AutoModel", name="sentence-transformers/all-MiniLM-L6-v2", dynamo=True
    ),
    "t5-padding": partial(
        similarity, kind="T5EncoderModel", name="google-t5/t5-small", dynamo=False
    ),
    "dinov2": dinov2,
    "wav2vec2": wav2vec2,
}
PUBLIC = {
    "ulunas": ("ulunas", "mix", False),
    "ulunas-data": ("ulunas", "mix", True),
    "fastenhancer": ("fastenhancer_t", "spec_in", False),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MADE, *PUBLIC], help="default: all")
    parser.add_argument("--public", type=Path, metavar="MODELS")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*MADE, *PUBLIC}:
        parser.error(f"no case is named {min(unknown)}: choose from {', '.join([*MADE, *PUBLIC])}")
    (arguments.folder / "models").mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in arguments.names:
        start = time.process_time()
        if name in MADE:
            torch.manual_seed(sum(name.encode()))
            case = MADE[name](arguments.folder / "models" / f"{name}.onnx")
        else:
            model, explained, has_reference = PUBLIC[name]
            if arguments.public is None or not (arguments.public / model).is_dir():
                print(f"{name:24} skipped: --public names no folder that holds {model}")
                continue
            case = enhancer(arguments.public / model, explained, has_reference)
        found = write(case, arguments.folder / f"{name}.npz")
        noise = np.linalg.norm(found["errors"]) / np.linalg.norm(found["shapley"])
        summary = f"{len(found['shapley']):3} players   noise {noise:5.1%}"
        print(f"{name:24} {summary}   {time.process_time() - start:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
