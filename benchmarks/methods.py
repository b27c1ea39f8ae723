"""Time each method beside its counterpart in Captum, on the same work, in float32.

From the repository root:

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m benchmarks.methods

The exit status is 1 if a method is slower than its counterpart, or if one that samples or
perturbs is not twice as fast.
"""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from captum import attr
from captum.attr._utils.lrp_rules import Alpha1_Beta0_Rule, EpsilonRule
from torch import Tensor, nn

from benchmarks.process import keep_freed_memory
from benchmarks.timing import interleaved_medians
from models.digits.network import DIGIT_SHAPE, digits_cnn
from models.layers import export_onnx
from onnxcshap import Explainer

TARGET, REFERENCES, PATCH = 3, 16, 4
BATCHES = (32, 128)  # Captum gets the better of these, wherever it has the choice
DRAWS, ORDERS = 512, 16


class FlatLinear(nn.Linear):
    """Captum's LRP has no rule for a Flatten module."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1))


def real_cnn() -> nn.Module:
    """For all the counterparts: Captum's LRP takes no complex layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = [FlatLinear(1152, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers, *head)


NETWORKS = {"real": (real_cnn, (1, 28, 28)), "complex": (digits_cnn, DIGIT_SHAPE)}


@dataclass(frozen=True)
class Race:
    peer: str
    attribute: Callable[..., Any] | None  # takes the samples
    references: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    batch_option: str = ""
    wanted: float = 1  # how many times as fast


def _lrp(network: nn.Module, rule: Callable[[], object], x: Tensor) -> Tensor:
    for layer in network.modules():  # Captum removes the rules after each call
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.rule = rule()
    return attr.LRP(network).attribute(x, TARGET)


def races(network: nn.Module, r: Tensor) -> dict[str, Race]:
    is_real, one = isinstance(network, nn.Sequential), r[:1]
    pair = () if is_real else (2,)
    rows, columns = torch.meshgrid(torch.arange(28), torch.arange(28), indexing="ij")
    pixels, patches = (
        ids.reshape(1, 1, 28, 28, *[1] * len(pair)).expand_as(one).contiguous()
        for ids in (28 * rows + columns, rows // PATCH * 7 + columns // PATCH)
    )
    last_conv = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)][-1]
    window = (1, PATCH, PATCH, *pair)

    def race(peer: str, *layer: nn.Module, ours: Any = None, **theirs: Any) -> Race:
        call = partial(getattr(attr, peer)(network, *layer).attribute, target=TARGET, **theirs)
        return Race(peer, call, len(theirs.get("baselines", one)), ours or {})

    def perturbing(peer: str, **given: Any) -> Race:
        found = race(peer, baselines=one, **given)
        return Race(peer, found.attribute, 1, found.options, "perturbations_per_eval", 2)

    def relevance(peer: str, rule: Callable[[], object], **ours: Any) -> Race:
        return Race(
            peer, partial(_lrp, copy.deepcopy(network), rule) if is_real else None, options=ours
        )

    sampled = {"feature_mask": patches, "n_samples": DRAWS}
    grouped = {"groups": PATCH, "samples": DRAWS}
    paths = race("IntegratedGradients", baselines=one)
    draws = race("GradientShap", baselines=r, n_samples=256)
    return {
        "deepcshap": race("DeepLiftShap", baselines=r),
        "gradient": race("Saliency", abs=False),
        "gradient-x-input": race("InputXGradient"),
        "integrated-gradients": Race(paths.peer, paths.attribute, 1, {}, "internal_batch_size"),
        "expected-gradients": Race(draws.peer, draws.attribute, len(r), wanted=2),
        "guided-z": race("GuidedBackprop"),
        "guided-c": race("GuidedBackprop"),
        "deeplift": race("DeepLift", baselines=one),
        "expected-deeplift": race("DeepLiftShap", baselines=r),
        "reveal-cancel": Race("none", None),
        "lrp-epsilon": relevance("LRP", EpsilonRule),
        "lrp-alpha-beta": relevance("LRP, α1β0", Alpha1_Beta0_Rule, beta=0),
        "deep-taylor": relevance("LRP, α1β0", partial(Alpha1_Beta0_Rule, True)),
        "gradcam": race("LayerGradCam", last_conv),
        "occlusion": perturbing("FeatureAblation", feature_mask=pixels),
        "occlusion-patch": perturbing("Occlusion", sliding_window_shapes=window, strides=window),
        "shapley": perturbing(
            "ShapleyValueSampling",
            feature_mask=patches,
            n_samples=ORDERS,
            ours=grouped | {"samples": ORDERS},
        ),
        "kernel-shap": perturbing("KernelShap", ours=grouped, **sampled),
        "lime": perturbing("Lime", ours=grouped, **sampled),
    }


def run(name: str, arguments: argparse.Namespace, folder: Path) -> bool:
    """Prints a line for each method, and tells whether all are as fast as wanted."""
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    network, all_hold = build().eval(), True
    export_onnx(network, shape, folder / "model.onnx")
    x, r = torch.randn(arguments.samples, *shape), torch.randn(REFERENCES, *shape)
    print(f"\n{name} CNN, {len(x)} of 28×28, {arguments.threads} threads; medians in ms")
    print(f"{'method':22}{'onnxcshap':>10}{'Captum':>10}{'ratio':>8}  counterpart")
    for method, race in races(network, r).items():
        if arguments.method and method not in arguments.method:
            continue
        given = r[: race.references].numpy(), method, "cpu"
        ours = Explainer(folder / "model.onnx", *given, threads=arguments.threads, **race.options)
        calls = {"ours": partial(ours, x.numpy(), TARGET)}
        for batch in (BATCHES if race.batch_option else [None]) if race.attribute else ():
            batching = {race.batch_option: batch} if batch else {}
            calls[f"theirs {batch}"] = partial(race.attribute, x, **batching)
        times = interleaved_medians(calls, arguments.repeats)
        line = f"{method:22}{1e3 * (own := times.pop('ours')):10.2f}"
        if times:
            ratio = min(times.values()) / own
            all_hold &= ratio >= race.wanted
            line += f"{1e3 * ratio * own:10.2f}{ratio:7.1f}x  {race.peer}"
            line += f" (wanted: {race.wanted:g}x)" * (ratio < race.wanted)
        print(line, flush=True)
    return all_hold


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--network", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--method", nargs="+", help="default: all")
    add("--samples", type=int, default=1)
    add("--threads", type=int, default=torch.get_num_threads())
    add("--repeats", type=int, default=7, help="timed calls of each tool")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [run(name, arguments, Path(folder)) for name in arguments.network]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
