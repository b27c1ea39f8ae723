"""The package works when installed with no extras, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A new repository of the tracked files, so that nothing untracked can fill a gap."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout, to know which files are tracked")
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mt", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The bin folder of a fresh virtual environment."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def test_the_wheel_holds_every_module_under_one_name(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(source).as_posix() for path in source.glob("onnxcshap/**/*.py")}
    rules = {
        f"onnxcshap/{path.relative_to(source).as_posix()}" for path in source.glob("rules/**/*.py")
    }
    assert modules | rules | {"onnxcshap/py.typed"} <= packed
    assert {name.partition("/")[0] for name in packed} == {"onnxcshap"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_explains_with_no_extras(
    origin, source, wheel, scripts, linear_model, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("ONNXCSHAP_CACHE", str(tmp_path / "kernels"))
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    requirement = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    run(*pip, "uninstall", "--yes", "onnxcshap", cwd=tmp_path)
    run(*pip, "install", "--no-compile", requirement, cwd=tmp_path)

    model, weights = linear_model
    np.save(tmp_path / "x.npy", np.ones((1, 5)))
    options = ["--input", "x.npy", "--target", "all", "-o", "e.npz", "--plot", "p.png"]
    options += ["--report", "r.html"]
    run(scripts / "onnxcshap", "explain", model, *options, cwd=tmp_path)
    with np.load(tmp_path / "e.npz") as result:
        np.testing.assert_allclose(result["values"][0], weights, atol=1e-6)

    list_modules = "import pkgutil; print(*(m.name for m in pkgutil.iter_modules()))"
    installed = set(run(scripts / "python", "-c", list_modules, cwd=tmp_path).split())
    assert "onnxcshap" in installed
    assert not installed & {"torch", "onnxruntime", "rules"}
