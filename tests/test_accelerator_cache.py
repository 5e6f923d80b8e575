"""An install without an accelerator for this torch builds one into the user's cache."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

import torch_tfops
from torch_tfops._torch import accelerator
from torch_tfops._torch.accelerator import cache
from torch_tfops._torch.accelerator.build import file_name

pytestmark = pytest.mark.native

# It notes its call, waits until `hold` is gone, and then gives the accelerator of the test run.
COMPILER = """#!/bin/sh
echo $$ >> {home}/calls
while [ -e {home}/hold ]; do sleep 0.05; done
[ ! -e {home}/broken ] || {{ echo "error: no such header"; exit 1; }}
for output; do :; done
cp {built} "$output"
"""
PROGRAM = """
import torch, torch_tfops as tfops
from torch_tfops._torch import accelerator
print(tfops.unsorted_segment_sum(torch.ones(2), torch.tensor([0, 0]), 1), bool(accelerator.MODULE))
"""


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Machine:
    def __init__(self, home):
        self.home, self.folder = home, cache.folder()
        self.target = self.folder / file_name()

    def install(self):
        """The package, as a wheel has it."""
        ignore = shutil.ignore_patterns("accelerator-*.so")
        return shutil.copytree(
            Path(torch_tfops.__file__).parent, self.home / "torch_tfops", ignore=ignore
        )

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [sys.executable, *(arguments or ["-c", PROGRAM])],
            cwd=self.home,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **variables):
        return self.start(*arguments, **variables).communicate()

    def calls(self):
        path = self.home / "calls"
        return [*map(int, path.read_text().split())] if path.exists() else []

    def wait(self):
        filelock.FileLock(f"{self.target}.lock", timeout=600).acquire().lock.release()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    if not accelerator.MODULE:
        pytest.skip(accelerator.WHY_NOT)
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(home=tmp_path, built=accelerator.MODULE.__file__))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache.tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(accelerator, "FOLDER", tmp_path)
    yield Machine(tmp_path)
    (tmp_path / "hold").unlink(missing_ok=True)


@pytest.fixture
def start(machine, monkeypatch, caplog):
    """Does what an import does, without the seconds that it takes. Returns what it says."""

    def run():
        caplog.clear()
        monkeypatch.setattr(accelerator, "_import", lambda path: path)
        for name, value in zip(["MODULE", "WHY_NOT"], accelerator._load(), strict=True):
            monkeypatch.setattr(accelerator, name, value)
        accelerator.build_if_missing()
        return caplog.text

    return run


def test_ranks_run_at_once_and_share_one_build(machine):
    machine.install()
    (machine.home / "hold").touch()
    outputs = [rank.communicate() for rank in [machine.start() for _ in range(3)]]
    assert [out for out, _ in outputs] == ["tensor([2.]) False\n"] * 3
    (line,) = "".join(error for _, error in outputs).splitlines()
    assert line.startswith("torch_tfops: building the accelerator")
    (machine.home / "hold").unlink()
    machine.wait()
    assert machine.run() == ("tensor([2.]) True\n", "")
    assert len(machine.calls()) == 1
    assert not list(machine.home.glob("torch_tfops/**/accelerator-*"))


@pytest.mark.exhaustive
def test_the_real_compiler(machine):
    machine.install()
    machine.run(CXX="")
    machine.wait()
    assert machine.run(CXX="") == ("tensor([2.]) True\n", "")


def test_the_command_builds_into_the_package(machine):
    package = machine.install()
    out, error = machine.run("-m", "torch_tfops", "build")
    assert "is built" in out and not error
    assert (package / "_torch/accelerator" / file_name()).stat().st_mode & 0o777 == 0o755
    assert len(machine.calls()) == 1


def test_another_torch_gets_its_own(machine, start, monkeypatch):
    start()
    machine.wait()
    monkeypatch.setattr("torch.__version__", "9")
    assert "building the accelerator for torch 9" in start()
    assert accelerator.MODULE is None


@pytest.mark.parametrize("kill", [os.kill, lambda pid, how: os.killpg(os.getpgid(pid), how)])
def test_a_killed_build_starts_again(machine, start, kill):
    (machine.home / "hold").touch()
    start()
    wait_for(machine.calls)
    assert start() == ""
    kill(machine.calls()[0], signal.SIGKILL)
    machine.wait()
    (machine.home / "hold").unlink()
    assert "building" in start()
    machine.wait()
    assert start() == "" and machine.target == accelerator.MODULE
    assert not list(machine.folder.glob("*.partial"))


def test_a_failed_build_is_told_once_and_tried_again_only_with_a_change(
    machine, start, monkeypatch
):
    (machine.home / "broken").touch()
    start()
    machine.wait()
    (log,) = machine.folder.glob("*.failed")
    assert "no such header" in log.read_text()
    assert str(log) in start()
    assert start() == "" and str(log) in accelerator.WHY_NOT
    assert len(machine.calls()) == 1
    monkeypatch.setenv("CXXFLAGS", "-O1")
    assert "building" in start()


def test_no_compiler_is_told_once(start, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "small calls are slower" in (said := start()) and "no-such-compiler" in said
    assert start() == ""


def test_the_switch(machine, start, monkeypatch):
    monkeypatch.setenv("TFOPS_ACCELERATOR", "0")
    assert start() == ""
    assert not list(machine.folder.iterdir())


@pytest.mark.parametrize("shared", ["file", "folder", "parent"])
def test_nothing_is_loaded_from_where_others_can_write(machine, start, shared):
    start()
    machine.wait()
    paths = {"file": machine.target, "folder": machine.folder, "parent": machine.folder.parent}
    paths[shared].chmod(0o777)
    start()
    assert accelerator.MODULE is None
    assert shared == "file" or cache.folder().parent == machine.home / "temporary"


def test_another_users_folder_is_refused(machine, monkeypatch):
    with contextlib.suppress(PermissionError):
        os.chown(machine.folder, 12345, -1)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(PermissionError, match="another user can write"):
        cache.check_private(machine.folder)


def test_a_broken_library_leaves_the_python_path(machine):
    machine.install()
    machine.target.write_bytes(b"")
    machine.target.chmod(0o755)
    out, error = machine.run()
    assert out == "tensor([2.]) False\n"
    assert "run `python -m torch_tfops build`" in error


def test_a_broken_library_in_the_package_gives_way_to_the_cache(machine):
    (machine.install() / "_torch/accelerator" / file_name()).write_bytes(b"")
    assert "building the accelerator" in machine.run()[1]
    machine.wait()
    assert machine.run() == ("tensor([2.]) True\n", "")


@pytest.mark.parametrize("is_built", [False, True])
def test_a_read_only_cache_serves_only_if_it_has_the_library(machine, start, monkeypatch, is_built):
    if is_built:
        start()
        machine.wait()
    access = os.access  # a mode would not stop root
    monkeypatch.setattr(
        os, "access", lambda path, how: path != machine.folder and access(path, how)
    )
    assert cache.folder().parent == machine.home / ("cache" if is_built else "temporary")


def test_a_user_without_a_home_gets_no_folder_named_tilde(machine, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(machine.home)
    assert cache.folder().parent == machine.home / "temporary"
    assert not (machine.home / "~").exists()
