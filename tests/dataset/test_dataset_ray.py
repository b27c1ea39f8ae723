"""A data set on Ray. Every cluster here is the test's own, on loopback."""

import json
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from stores import command, complex_samples, contents, is_allowed, started, write_job

from onnxcshap import explain_dataset
from onnxcshap.cli.main import main
from onnxcshap.dataset import cluster
from onnxcshap.dataset.folder import Lease, leased
from onnxcshap.dataset.work import Task, Work
from onnxcshap.errors import ClusterError, DeviceError

SLOW = 300  # seconds


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # for sockets' paths
        monkeypatch.setenv("RAY_TMPDIR", short)
        yield


def offline(arguments):
    """With no network but loopback, where the system allows that."""
    if not is_allowed("unshare", "-n", "ip", "link", "set", "lo", "up"):
        return arguments
    return ["unshare", "-n", "sh", "-c", f"ip link set lo up && exec {shlex.join(arguments)}"]


def test_two_nodes_with_a_worker_killed_equal_one_process(tmp_path):
    seeded = ["--method", "expected-gradients", "--samples", "16", "--seed", "5"]
    arguments = [*write_job(tmp_path, 240, bad=[33]), *seeded, "--chunk-size", "2"]
    assert main([*arguments, "--threads", "1", "-o", "whole.zarr"]) == 1
    with started(
        offline([sys.executable, str(Path(__file__).parents[1] / "support" / "two_nodes.py")])
    ) as run:
        out, err = run.communicate(timeout=SLOW)
    assert run.returncode == 0, err
    seen = json.loads(out.splitlines()[-1])
    assert seen["nodes"] == 2 and 0 < seen["pending"] < 240
    assert contents("s.zarr") == contents("whole.zarr")


def test_a_local_cluster_stays_on_loopback(tmp_path):
    arguments = [*write_job(tmp_path, 12), "--chunk-size", "4", "--threads", "1", "-q", "-o"]
    assert main([*arguments, "whole.zarr"]) == 0
    watch = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", "calls"]
    watch *= bool(shutil.which("strace")) and is_allowed(*watch, "true")
    explain = command(*arguments, "s.zarr", "--ray", "local", "--workers", "1")
    with started(offline([*watch, *explain])) as run:
        _, err = run.communicate(timeout=SLOW)
    assert run.returncode == 0 and "Warning" not in err, err
    assert contents("s.zarr") == contents("whole.zarr")
    logs = Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs")
    assert (logs / "raylet.out").exists() and not (logs / "dashboard.log").exists()
    if watch:
        calls = Path("calls").read_text()
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', calls))
        assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_an_address_where_nothing_answers_is_reported(tmp_path, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main([*write_job(tmp_path, 2), "-o", "s.zarr", "--ray", address]) == 2
    assert f"no Ray cluster answers at {address}" in capsys.readouterr().err


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main([*write_job(tmp_path, 2), "-o", "s.zarr", "--ray", "local"]) == 2
    assert "pip install 'onnxcshap[ray]'" in capsys.readouterr().err


def test_retries_are_bounded_and_skip_what_is_done(tmp_path, monkeypatch):
    given = []

    def dying(ray, workers, task, lease, chunks):
        given.append(chunks)
        yield chunks[0]
        raise ChildProcessError("The actor died.")

    ray = SimpleNamespace(exceptions=SimpleNamespace(RayError=ChildProcessError))
    monkeypatch.setattr(cluster, "connected", lambda address: nullcontext(ray))
    monkeypatch.setattr(cluster, "_attempt", dying)
    write_job(tmp_path, 6)
    with pytest.raises(ClusterError, match="failed 4 times, the last with: The actor died"):
        explain_dataset("model.onnx", "x.npy", "s.zarr", ray="local", chunk_size=1)
    assert given == [list(range(first, 6)) for first in range(4)]


def test_a_worker_that_sees_other_files_writes_nothing(tmp_path):
    write_job(tmp_path, 4)
    path = explain_dataset("model.onnx", "x.npy", "s.zarr", device="cpu").path
    task = Task("model.onnx", complex_samples(4, seed=9), None, None, {"device": "cpu"})
    with leased(path) as lease:
        unshared = Lease(tmp_path / "elsewhere", tmp_path / "elsewhere" / lease.scratch.name)
        for held, words in ((lease, "in: data"), (unshared, "storage that every worker shares")):
            assert words in cluster.ChunkWorker(task, held)({"chunk": [0]})["fault"][0]


def test_one_worker_for_each_gpu_or_else_for_each_core():
    both = {"CPU": 64.0, "GPU": 8.0}
    on_gpu = {"num_cpus": 0, "num_gpus": 1}, {"device": "cuda", "threads": 1}
    assert cluster.placement(both, None, "auto", None) == (8, *on_gpu)
    assert cluster.placement(both, 99, "cuda", None) == (8, *on_gpu)
    on_cpu = {"num_cpus": 4}, {"device": "cpu", "threads": 4}
    assert cluster.placement(both, None, "cpu", 4) == (16, *on_cpu)
    assert cluster.placement({"CPU": 64.0}, 3, "auto", 4) == (3, *on_cpu)
    with pytest.raises(DeviceError, match="no GPU"):
        cluster.placement({"CPU": 2.0}, None, "cuda", None)
    with pytest.raises(ClusterError, match="no room for a worker of 4 cores"):
        cluster.placement({"CPU": 2.0}, None, "auto", 4)


def test_auto_takes_the_cpus_where_ray_sees_a_gpu_that_does_not_work(tmp_path, monkeypatch):
    arguments = [*write_job(tmp_path, 4)[:-2], "--threads", "1", "-q", "-o"]
    assert main([*arguments, "whole.zarr", "--device", "cpu"]) == 0
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with started(offline(command(*arguments, "s.zarr", "--ray", "local", "--workers", "1"))) as run:
        _, err = run.communicate(timeout=SLOW)
    assert run.returncode == 0 and "take the CPUs, and not its GPUs: " in err, err
    assert contents("s.zarr") == contents("whole.zarr")


def test_a_gpu_that_works_is_kept(host, tmp_path):
    write_job(tmp_path, 2)
    task = Task("model.onnx", "x.npy", None, None, {"tf32": True})
    assert cluster._gpu_fault(task) == ""
    # The run begins on the CPU, and its workers must find the same origin on their GPUs.
    on_cpu = replace(task, options={"tf32": True, "device": "cpu"})
    assert Work(task).origin({}) == Work(on_cpu).origin({})
