"""Public and library models, exported as their users would. Each writes a model and its data."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

MODELS: dict[str, Callable[[Path], None]] = {}
PROMPT = "The Eiffel Tower is located in the city of"
RATE = 16_000


def model(write: Callable[[Path], None]) -> Callable[[Path], None]:
    MODELS[write.__name__] = write
    return write


class Call(nn.Module):
    def __init__(self, network: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.network, *inputs)


def export(
    folder: Path,
    network: nn.Module,
    inputs: dict[str, torch.Tensor],
    outputs: list[str],
    dynamo: bool = False,
    **options: Any,
) -> None:
    np.savez(folder / "inputs.npz", **{name: x.numpy() for name, x in inputs.items()})
    with torch.no_grad():
        torch.onnx.export(
            network.eval(),
            tuple(inputs.values()),
            folder / "model.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamo=dynamo,
            verbose=False,
            **options,
        )


def photo(size: int, normalised: bool = True) -> torch.Tensor:
    """Matplotlib's portrait of Grace Hopper."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    picture = Image.open(get_sample_data("grace_hopper.jpg")).resize((size, size))
    x = np.asarray(picture, np.float32) / 255
    if normalised:
        x = (x - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return torch.from_numpy(x).permute(2, 0, 1)[None].contiguous()


def voiced(seconds: float) -> torch.Tensor:
    """A gliding harmonic tone in noise."""
    t = torch.arange(int(seconds * RATE)) / RATE
    tone = sum(torch.sin(2 * torch.pi * k * (140 * t + 20 * t**2)) / k for k in range(1, 12))
    return (0.1 * tone * torch.sin(2 * torch.pi * t) ** 2 + 0.01 * torch.randn(len(t)))[None]


def calibrated(network: nn.Module, call: Callable[[nn.Module], object]) -> nn.Module:
    """Random weights need batch norms that fit them, or the signal dies out."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
    with torch.no_grad():
        call(network.train())
    return network.eval()


def varied_photos(size: int, normalised: bool = True) -> torch.Tensor:
    x = photo(size, normalised)
    return torch.cat([x, x.flip(2), x.flip(1).mT, 0.5 * x.flip(3)])


def _timm(folder: Path, name: str, **options: Any) -> Path:
    import timm

    network = timm.create_model(name, pretrained=True)
    export(folder, network, {"image": photo(224)}, ["logits"], **options)
    return folder / "model.onnx"


@model
def mobilenet_v3(folder: Path) -> None:
    _timm(folder, "mobilenetv3_small_100.lamb_in1k", dynamic_axes={"image": {0: "n"}})


@model
def mobilenet_v3_float16(folder: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    mobilenet_v3(folder)
    path = folder / "model.onnx"
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


@model
def resnet18_int8(folder: Path) -> None:
    from onnxruntime import quantization

    feeds = iter([{"image": x[None].numpy()} for x in varied_photos(224)])

    class Photos(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    source = _timm(folder, "resnet18.a1_in1k").replace(folder / "float32.onnx")
    quantization.quantize_static(source, folder / "model.onnx", Photos(), per_channel=True)


@model
def convnext(folder: Path) -> None:
    _timm(folder, "convnext_atto.d2_in1k", dynamo=True)


@model
def swin(folder: Path) -> None:
    from transformers import AutoModelForImageClassification as Loader

    network = Loader.from_pretrained("microsoft/swin-tiny-patch4-window7-224")
    export(folder, Call(network, lambda m, x: m(x).logits), {"image": photo(224)}, ["logits"])


@model
def lraspp(folder: Path) -> None:
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large as build

    network = calibrated(build(weights_backbone=None), lambda m: m(varied_photos(128)))

    def segment(m: nn.Module, x: torch.Tensor) -> Any:
        scores = m(x)["out"]
        return scores.argmax(1), scores

    export(folder, Call(network, segment), {"image": photo(128)}, ["labels", "scores"])


@model
def detr(folder: Path) -> None:
    from transformers import DetrForObjectDetection

    def detect(m: nn.Module, x: torch.Tensor) -> Any:
        found = m(x)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        kept = scores > 0.9
        return found.pred_boxes[0][kept], labels[kept], scores[kept], found.logits

    network = Call(DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"), detect)
    export(folder, network, {"image": photo(224)}, ["boxes", "labels", "scores", "logits"])


def _detector(folder: Path, network: nn.Module, size: int) -> None:
    calibrated(network.backbone, lambda m: m(varied_photos(size)))
    detect = Call(network, lambda m, x: tuple(m(x)[0][k] for k in ("boxes", "labels", "scores")))
    export(folder, detect, {"image": photo(size, False)}, ["boxes", "labels", "scores"])


@model
def ssdlite(folder: Path) -> None:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large as build

    _detector(folder, build(weights_backbone=None, num_classes=4, detections_per_img=10), 320)


@model
def faster_rcnn(folder: Path) -> None:
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as build

    network = build(weights_backbone=None, num_classes=4, min_size=160, box_detections_per_img=10)
    _detector(folder, network, 160)


@model
def raft(folder: Path) -> None:
    from torchvision.models.optical_flow import raft_small

    flow = Call(raft_small(), lambda m, a, b: m(a, b, num_flow_updates=3)[-1])
    export(folder, flow, {"first": photo(128), "second": photo(128).roll(3, 3)}, ["flow"])


def _whisper() -> tuple[nn.Module, torch.Tensor, np.ndarray]:
    """The model, and the log-mel spectrograms of a sound and of silence."""
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    name = "openai/whisper-tiny"
    sounds = [voiced(3)[0].numpy(), np.zeros(RATE, np.float32)]
    mel = WhisperFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=RATE).input_features
    network = WhisperForConditionalGeneration.from_pretrained(name)
    return network, torch.from_numpy(mel[0][None]), mel[1][None]


@model
def whisper(folder: Path) -> None:
    """The encoder and one step of the decoder."""
    network, mel, silence = _whisper()
    start = torch.tensor([[50258, 50259, 50359, 50363]])
    step = Call(network, lambda m, x, ids: m(x, decoder_input_ids=ids).logits[:, -1])
    export(folder, step, {"mel": mel, "tokens": start}, ["logits"], dynamo=True)
    np.savez(folder / "background.npz", mel=silence)


def _gpt2() -> tuple[nn.Module, torch.Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name), tokens


@model
def distilgpt2(folder: Path) -> None:
    network, tokens = _gpt2()
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    class Last(Call):  # dynamic shapes need named arguments
        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
            return super().forward(ids, mask)

    logits = Last(network, lambda m, ids, mask: m(ids, attention_mask=mask).logits[:, -1])
    lengths = ({1: torch.export.Dim.DYNAMIC},) * 2
    export(folder, logits, inputs, ["logits"], dynamo=True, dynamic_shapes=lengths)


@model
def distilgpt2_cache(folder: Path) -> None:
    from transformers import DynamicCache

    network, tokens = _gpt2()
    with torch.no_grad():
        layers = network(tokens[:, :-1]).past_key_values.layers

    def step(m: nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = m(ids, past_key_values=cache).logits[:, -1]
        return logits, *[t for layer in cache.layers for t in (layer.keys, layer.values)]

    past = {
        f"{i}.{kind}": tensor
        for i, layer in enumerate(layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }
    inputs = {"input_ids": tokens[:, -1:]} | {f"past_key_values.{n}": t for n, t in past.items()}
    outputs = ["logits", *[f"present.{name}" for name in past]]
    export(folder, Call(network, step), inputs, outputs, dynamo=True)


@model
def minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(name, "onnx/model.onnx"), folder / "model.onnx")
    np.savez(folder / "inputs.npz", **AutoTokenizer.from_pretrained(name)([PROMPT]))


@model
def t5(folder: Path) -> None:
    """The encoder and one step of the decoder."""
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    name = "google-t5/t5-small"
    text = AutoTokenizer.from_pretrained(name)(f"translate English to German: {PROMPT}")
    network, start = T5ForConditionalGeneration.from_pretrained(name), torch.tensor([[0]])
    step = Call(network, lambda m, ids: m(ids, decoder_input_ids=start).logits[:, -1])
    export(folder, step, {"input_ids": torch.tensor([text.input_ids])}, ["logits"], dynamo=True)


@model
def mixtral(folder: Path) -> None:
    """Each token goes to two of four experts."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, experts_implementation="batched_mm")
    network = Call(MixtralForCausalLM(config), lambda m, ids: m(ids).logits[:, -1])
    export(folder, network, {"input_ids": torch.randint(200, (1, 8))}, ["logits"], dynamo=True)


@model
def piper(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), folder / "model.onnx")
    config = Path(hf_hub_download("rhasspy/piper-voices", voice + ".json"))
    table = json.loads(config.read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [table[phoneme][0] for phoneme in "_".join("^həlˈoʊ$")]
    scales = np.float32([0.667, 1, 0.8])
    np.savez(folder / "inputs.npz", input=[ids], input_lengths=[len(ids)], scales=scales)


@model
def conv_tasnet(folder: Path) -> None:
    from torchaudio.models import ConvTasNet

    network = ConvTasNet(enc_num_feats=128, msk_num_hidden_feats=128, msk_num_stacks=2)
    export(folder, network, {"mixture": voiced(0.5)[None]}, ["sources"])


@model
def conformer(folder: Path) -> None:
    from torchaudio.models import Conformer

    network = Call(Conformer(80, 4, 128, 4, 31), lambda m, x, n: m(x, n)[0])
    inputs = {"features": torch.randn(1, 100, 80), "lengths": torch.tensor([100])}
    export(folder, network, inputs, ["encoded"])


@model
def masked_encoder(folder: Path) -> None:
    """With a padding mask that is as long as the longest utterance."""

    def encode(m: nn.ModuleList, x: torch.Tensor, lengths: torch.Tensor) -> Any:
        h, lengths = m[0](x.transpose(1, 2)).relu().transpose(1, 2), (lengths - 1) // 2
        is_padding = torch.arange(lengths.max()) >= lengths[:, None, None]
        weights = (h @ h.transpose(1, 2) / 8).masked_fill(is_padding, -1e4).softmax(-1)
        return m[1](h + weights @ h).log_softmax(-1), lengths

    network = Call(nn.ModuleList([nn.Conv1d(80, 64, 3, 2), nn.Linear(64, 30)]), encode)
    inputs = {"x": torch.randn(1, 101, 80), "x_lens": torch.tensor([101])}
    axes = {"x": {0: "N", 1: "T"}, "x_lens": {0: "N"}}
    export(folder, network, inputs, ["log_probs", "out_lens"], dynamic_axes=axes)


@model
def wav2vec2(folder: Path) -> None:
    from transformers import Wav2Vec2ForCTC

    network = Call(
        Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), lambda m, x: m(x).logits
    )
    export(folder, network, {"audio": 10 * voiced(0.5)}, ["logits"])


@model
def mvdr(folder: Path) -> None:
    """A mask estimator, and Souden's beamformer in real blocks, as ONNX has no complex inverse."""

    def beamform(m: nn.Module, x: torch.Tensor) -> torch.Tensor:
        mask = m(torch.log(x[0, 0].square().sum(-1) + 1e-6).T).sigmoid().T[:, None]
        re, im = x[0].permute(3, 1, 0, 2)  # frequency, microphone, time
        y, turned = torch.cat([re, im], 1), torch.cat([-im, re], 1)
        speech, noise = (
            sum((w * part) @ part.transpose(1, 2) for part in (y, turned)) for w in (mask, 1 - mask)
        )
        ratio = torch.linalg.inv(noise + 1e-3 * torch.eye(8)) @ speech
        weights = ratio[..., :1] / ((ratio * torch.eye(8)).sum((1, 2), keepdim=True) / 2 + 1e-8)
        return torch.stack([(weights * y).sum(1), -(weights * turned).sum(1)], -1)[None]

    torch.onnx.register_custom_op_symbolic(
        "aten::linalg_inv", lambda g, x: g.op("com.microsoft::Inverse", x).setType(x.type()), 1
    )
    sound = torch.cat([voiced(0.5).roll(2 * i, 1) for i in range(4)])
    spectra = torch.stft(sound, 128, 128, window=torch.hann_window(128), return_complex=True)
    network = Call(nn.Sequential(nn.Linear(65, 64), nn.ReLU(), nn.Linear(64, 65)), beamform)
    export(folder, network, {"spectra": torch.view_as_real(spectra)[None]}, ["enhanced"])


def _scikit(folder: Path, estimator: Any, labels: Any = None) -> None:
    from skl2onnx import to_onnx
    from sklearn.datasets import load_wine

    x, y = load_wine(return_X_y=True)
    x = x.astype(np.float32)
    estimator.fit(x, y if labels is None else np.array(labels)[y])
    onnx.save(to_onnx(estimator, x[:1]), folder / "model.onnx")
    np.savez(folder / "inputs.npz", X=x[::70])
    np.savez(folder / "background.npz", X=x[5::12])


@model
def sklearn_mlp(folder: Path) -> None:
    from sklearn.decomposition import PCA
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    _scikit(folder, make_pipeline(StandardScaler(), PCA(8), MLPClassifier(random_state=0)))


@model
def sklearn_imputer(folder: Path) -> None:
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    _scikit(folder, make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()))
    for path in (folder / "inputs.npz", folder / "background.npz"):
        x = np.load(path)["X"]
        x.flat[::5] = np.nan
        np.savez(path, X=x)


@model
def sklearn_forest(folder: Path) -> None:
    from sklearn.ensemble import RandomForestClassifier

    _scikit(folder, RandomForestClassifier(30, random_state=0), ["barolo", "grignolino", "barbera"])


@model
def sklearn_boosting(folder: Path) -> None:
    from sklearn.ensemble import GradientBoostingRegressor

    _scikit(folder, GradientBoostingRegressor(random_state=0))


@model
def sklearn_svm(folder: Path) -> None:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    _scikit(folder, make_pipeline(StandardScaler(), SVC(probability=True, random_state=0)))


@model
def sklearn_knn(folder: Path) -> None:
    from sklearn.neighbors import KNeighborsClassifier

    _scikit(folder, KNeighborsClassifier(3))


@model
def sklearn_columns(folder: Path) -> None:
    """An input for each column of a table, one of them text."""
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.datasets import load_wine
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    wine = load_wine(as_frame=True)
    numbers = ["alcohol", "flavanoids", "proline"]
    table = wine.data[numbers].astype(np.float32)
    table["shade"] = np.where(wine.data["hue"] > 1, "light", "dark").astype(object)
    table = table.astype({"shade": object})
    columns = make_column_transformer((StandardScaler(), numbers), (OneHotEncoder(), ["shade"]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, wine.target)
    onnx.save(to_onnx(pipeline, table[:1]), folder / "model.onnx")
    for name, rows in (("inputs", table[::70]), ("background", table[5::12])):
        arrays = {column: np.array(rows[[column]].to_numpy().tolist()) for column in table}
        np.savez(folder / f"{name}.npz", **arrays)
