"""The CPU back end in a thread that outlives the main one, and with no home directory."""

import os
import subprocess
import sys
import threading

import pytest

from onnxcshap.runtime.cpu.compiler import Compiler, cache_folder
from onnxcshap.runtime.cpu.device import Cpu

LATE_CALL = """
import sys, threading

def late():
    threading.main_thread().join()
    import numpy as np
    from onnxcshap import Explainer
    from onnxcshap.runtime.cpu.device import Cpu
    print(Cpu(2).map(abs, [0, -1]))
    explainer = Explainer(sys.argv[1], device="cpu", threads=2)
    print(explainer(np.ones((5000, 5)), 0).values.sum(1).max())

threading.Thread(target=late).start()
"""


def test_a_thread_that_outlives_the_main_one(linear_model):
    model, weights = linear_model
    ran = subprocess.run([sys.executable, "-c", LATE_CALL, model], capture_output=True, text=True)
    assert not ran.stderr and ran.returncode == 0
    assert ran.stdout.splitlines()[0] == "[0, 1]"
    assert float(ran.stdout.splitlines()[1]) == pytest.approx(weights[:, 0].sum(), rel=1e-5)


def test_a_helper_works_beside_the_caller_and_hands_back_its_error():
    both, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def work(item):
        both.wait()
        return 1 / (threading.current_thread() is caller)

    with pytest.raises(ZeroDivisionError):
        Cpu(2).map(work, range(2))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no nameless users")
@pytest.mark.parametrize(
    "variables",
    [{}, {"HOME": "gone"}, {"XDG_CACHE_HOME": "~/.cache"}, {"ONNXCSHAP_CACHE": "~/kernels"}],
)
def test_no_home_means_no_cache(variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME", "ONNXCSHAP_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(tmp_path / value) if name == "HOME" else value)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # a container's nameless user
    assert Compiler("").address("define void @kernel() { ret void }")
    assert not os.listdir()


def test_the_cache_is_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.setenv("ONNXCSHAP_CACHE", "~/kernels")
    assert cache_folder() == tmp_path / "kernels"
    monkeypatch.delenv("ONNXCSHAP_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_folder() == tmp_path / ".cache" / "onnxcshap"
