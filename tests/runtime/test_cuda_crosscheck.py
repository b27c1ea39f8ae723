"""Faults that are planted in CUDA kernels are caught, and rounding is not taken for one."""

import re
from functools import partial

import numpy as np
import pytest
from method_cases import cheap_options, complex_cnn
from small_models import model_of, normal

from onnxcshap import Explainer, evaluate, interactions
from onnxcshap.engine.accuracy import misses
from onnxcshap.engine.batch import unreported
from onnxcshap.engine.crosscheck import check_against_cpu
from onnxcshap.engine.job import Job
from onnxcshap.errors import DeviceError
from onnxcshap.inputs.intake import Intake
from onnxcshap.methods.table import METHODS
from onnxcshap.options import Options
from onnxcshap.runtime.cuda import device, fused, layers
from onnxcshap.runtime.machine import open_machine
from onnxcshap.runtime.planning.memory import FIRST_OPEN


class Trial:
    """A method, compiled for CUDA."""

    def __init__(self, model, references, samples, method="deepcshap", tf32=False):
        self.intake, self.method = Intake(model), METHODS[method]
        self.background = self.intake.background(references)
        self.network, self.samples = self.intake.points(samples)
        self.options = Options(**self.method.settle(cheap_options(method)))
        self.runner = self.compiled(open_machine("cuda", "float32", None, None, tf32))

    def compiled(self, machine):
        count = self.background.count(self.network)
        job = Job(self.intake.model, self.network, machine, count, self.options)
        with machine.device.active():
            return self.method.compile(job)

    def check(self):
        check_against_cpu(self.runner, self.compiled, self.samples, self.background)

    def keeps_the_sum(self):
        blocks = self.runner.explain(self.samples, self.background, None, unreported)
        return not any(misses(found, self.runner.job.machine).any() for _, found in blocks)


def dense(width=32, last="Relu"):
    def body(x):
        hidden = x.op("Tanh").op("MatMul", normal(width, width) / width**0.5).op(last)
        return hidden.op("MatMul", normal(width, width, seed=1))

    return model_of(body, [width]), normal(3, width, seed=2), normal(2, width, seed=3)


def plant(monkeypatch, module, printer, pattern, replacement):
    right = getattr(module, printer)
    monkeypatch.setattr(module, printer, lambda *args: re.sub(pattern, replacement, right(*args)))


def skip_a_term(monkeypatch):
    plant(
        monkeypatch,
        layers,
        "layer_source",
        r"rounded\(next_patches|terms\[k / RUN",
        r"(k > 0) * \g<0>",
    )


@pytest.mark.parametrize(
    "method", ["deepcshap", "gradient", "integrated-gradients", "gradcam", "occlusion"]
)
def test_right_kernels_pass(cuda, method):
    Trial(*complex_cnn(), method).check()


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("method", ["deepcshap", "gradient", "integrated-gradients", "occlusion"])
def test_a_layer_that_skips_a_term(host, monkeypatch, method, tf32):
    skip_a_term(monkeypatch)
    with pytest.raises(DeviceError, match="cuda:0 computes this model wrongly: its outputs"):
        Trial(*dense(), method, tf32).check()


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("method", ["deepcshap", "gradient", "integrated-gradients"])
def test_a_fused_kernel_that_swaps_neighbours(host, monkeypatch, method, tf32):
    """Only where it stores the contributions, so that the outputs and the sums stay right."""
    store = r"(real\* (v\d+p) = memory<real>\(slot\((.*?)\) \+.*\n.*)\2\[at\] ="
    monkeypatch.setattr(fused, "can_be_shaped", lambda kernel: False)
    plant(monkeypatch, device, "cuda_source", store, rf"\1\2[at ^ (\3 == {FIRST_OPEN + 3})] =")
    trial = Trial(*dense(), method, tf32)
    with pytest.raises(DeviceError, match="wrongly: its contributions"):
        trial.check()
    assert method != "deepcshap" or trial.keeps_the_sum()


@pytest.mark.parametrize("stage", ["compile", "launch"])
def test_a_kernel_that_does_not_run(host, monkeypatch, stage):
    def fail(*arguments):
        raise RuntimeError(f"cannot {stage}\nand a page of advice")

    monkeypatch.setattr(host.xp.kernels, {"compile": "build", "launch": "run"}[stage], fail)
    with pytest.raises(DeviceError, match=rf"to compile or to run on cuda:0 \(cannot {stage}\)$"):
        Trial(*dense()).check()


@pytest.mark.parametrize("tf32", [False, True])
def test_a_gradient_at_a_kink_is_no_alarm(cuda, tf32):
    """Half of the units are zero but for rounding, so each device switches them as it likes."""
    sample, weights = normal(1, 32), normal(32, 32)
    bias = -(sample.astype(float) @ weights)[0] * (np.arange(32) % 2)
    model = model_of(lambda x: (x.op("MatMul", weights) + bias.astype("f4")).op("Relu"), [32])
    Trial(model, None, sample, "gradient", tf32).check()


def test_a_model_that_is_not_finite_is_no_alarm(cuda):
    Trial(*dense(last="Log")).check()


@pytest.mark.parametrize("method", ["deepcshap", "gradient"])
def test_an_explainer_does_not_trust_a_wrong_card(host, monkeypatch, method):
    skip_a_term(monkeypatch)
    model, references, samples = dense()
    with pytest.raises(DeviceError, match="computes this model wrongly"):
        Explainer(model, references, method, "cuda")(samples)
    explainer = Explainer(model, references, method, "auto")
    assert explainer.device == "cuda:0"
    with pytest.warns(UserWarning, match="taking the CPU, since cuda:0 computes"):
        found = explainer(samples)
    assert found.device == explainer.device == "cpu"
    assert np.array_equal(found.values, Explainer(model, references, method, "cpu")(samples).values)


@pytest.mark.parametrize(
    "work",
    [
        partial(interactions, groups=np.arange(32) // 8),
        partial(evaluate, methods=["random"], measures=["deletion"]),
    ],
)
def test_work_that_is_no_method_is_compared_too(host, monkeypatch, work):
    skip_a_term(monkeypatch)
    model, references, samples = dense()
    with pytest.raises(DeviceError, match="computes this model wrongly"):
        work(model, samples, references, device="cuda", dtype="float32")
    with pytest.warns(UserWarning, match="taking the CPU"):
        assert work(model, samples, references, dtype="float32").device == "cpu"
