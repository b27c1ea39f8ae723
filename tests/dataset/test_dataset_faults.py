"""Runs that are killed, fill their disk or meet each other. Each store ends as an unbroken one."""

import errno
import itertools
import os
import random
import resource
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from stores import assert_right_so_far, command, contents, is_allowed, started, write_job

from onnxcshap.cli.main import main
from onnxcshap.dataset.folder import leased
from onnxcshap.dataset.store import Outcome, StoreWriter
from onnxcshap.errors import InputError


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Gives the arguments for so many samples, and leaves their unbroken store as whole.zarr."""
    monkeypatch.chdir(tmp_path)

    def make(count, chunk_size, *options):
        options = [*options, "--chunk-size", str(chunk_size), "-q", "-o"]
        arguments = [*write_job(tmp_path, count), *options]
        assert main([*arguments, "whole.zarr"]) == 0
        return arguments

    return make


def wait_for(process, path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_sigkill_at_random_moments(job):
    arguments, seed = [*job(100, 2), "s.zarr"], random.randrange(2**32)
    print("seed", seed)
    rng, done = random.Random(seed), 0
    for turn in range(6):
        with started(command(*arguments)) as process:
            # The first dies as it lays out the store, and the others a few chunks further each.
            chunk = f"status/c.{done // 2 + rng.randrange(4)}"
            wait_for(process, Path("s.zarr", chunk if turn else ".onnxcshap-lock"))
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        before, done = done, assert_right_so_far("s.zarr", "whole.zarr")
        assert before + bool(turn) <= done < 100
    assert main(arguments) == 0
    assert contents("s.zarr") == contents("whole.zarr")


def test_a_second_run_is_refused_while_the_first_lives(job, capsys):
    arguments = [*job(30, 2), "s.zarr"]
    with started(command(*arguments)) as first:
        wait_for(first, Path("s.zarr/status/c.0"))
        first.send_signal(signal.SIGSTOP)
        assert main(arguments) == 2 and "in use by another run" in capsys.readouterr().err
        first.send_signal(signal.SIGCONT)
        assert first.wait(120) == 0
    assert contents("s.zarr") == contents("whole.zarr")


def test_a_worker_that_outlives_its_run_cannot_write(job):
    job(4, 2)
    with leased(Path("whole.zarr")) as killed:
        orphan = StoreWriter(killed)
    killed.scratch.mkdir()  # as SIGKILL leaves it
    before = contents("whole.zarr")
    with leased(Path("whole.zarr")), pytest.raises(InputError, match="a later run took it over"):
        orphan.write(Outcome(0, [], {0: "stale"}))
    assert contents("whole.zarr") == before


def test_no_space_at_each_write_in_turn(job, monkeypatch, capsys):
    arguments, replace = job(2, 2, "--groups", "channel"), Path.replace
    for failing in range(len(contents("whole.zarr")) - 1):  # the lock is not written
        calls, path = itertools.count(), f"{failing}.zarr"

        def full(source, destination, calls=calls, failing=failing):
            if next(calls) >= failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return replace(source, destination)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", full)
            assert main([*arguments, path]) == 2
        assert f"{path}: No space left on device" in capsys.readouterr().err
        assert assert_right_so_far(path, "whole.zarr") == 0
        assert main([*arguments, path]) == 0
        assert contents(path) == contents("whole.zarr")


def test_a_file_that_is_cut_short_by_a_size_limit(job):
    arguments = [*job(1200, 600), "s.zarr"]

    def limit():  # above the metadata and the values, and below the complex data
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    stopped = subprocess.run(command(*arguments), preexec_fn=limit, capture_output=True, text=True)
    assert stopped.returncode == 2 and stopped.stderr.endswith("s.zarr: File too large\n")
    assert assert_right_so_far("s.zarr", "whole.zarr") == 0
    assert main(arguments) == 0
    assert contents("s.zarr") == contents("whole.zarr")


def test_a_real_disk_that_fills_up(job, tmp_path):
    if not is_allowed("unshare", "-m", "mount", "-t", "tmpfs", "none", tmp_path):
        pytest.skip("needs the right to mount a file system")
    explain = shlex.join(command(*job(40, 2), "disk/s.zarr"))
    script = f"""
        mkdir disk && mount -t tmpfs -o size=400k none disk || exit
        {explain}; echo $?
        cp -r disk/s.zarr full.zarr && mount -o remount,size=10m disk
        {explain}; echo $?
        cp -r disk/s.zarr s.zarr"""
    ran = subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True, text=True)
    assert ran.stdout.split() == ["2", "0"]
    assert ran.stderr.count("\n") == 1 and "No space left on device" in ran.stderr
    assert 0 < assert_right_so_far("full.zarr", "whole.zarr") < 40
    assert contents("s.zarr") == contents("whole.zarr")
