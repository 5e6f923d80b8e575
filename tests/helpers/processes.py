"""For tests that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import torch_tfops

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    """Returns the lines that it prints. It can import the tests, and this very build of ours."""
    path = os.pathsep.join([str(Path(torch_tfops.__file__).parents[1]), str(ROOT)])
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}\n{done.stderr}"
    return done.stdout.splitlines()
