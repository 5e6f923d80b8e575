"""``python -m torch_tfops`` describes the installation, or runs one of its commands."""

import argparse
import os
import platform
import subprocess
from pathlib import Path

import numpy
import torch

import torch_tfops
from torch_tfops._check._command import check
from torch_tfops._core import native
from torch_tfops._torch import accelerator
from torch_tfops._torch.accelerator import cache
from torch_tfops._torch.accelerator.build import FOLDER, build, file_name
from torch_tfops.convert import _command
from torch_tfops.scatter._shim import write_wheel


def _describe() -> None:
    facts = {
        "torch_tfops": torch_tfops.__version__,
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "call path": "accelerator" if accelerator.MODULE else f"Python ({accelerator.WHY_NOT})",
        "threads": torch.get_num_threads(),
        "native kernels": "none (this is a portable build, which is slower)",
    }
    if native.DEVICES:
        facts |= {
            "native kernels": f"{', '.join(native.DEVICES)} (other devices use the portable form)",
            "instruction set": f"{native.active_isa()} (available: {', '.join(native.ISAS)})",
            "dtypes": ", ".join(native.DTYPES),
            "built with CUDA": "yes" if native.BUILT_WITH_CUDA else "no",
        }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")


def _check() -> None:
    _describe()
    check()


def _build() -> None:
    """Into the package if that is allowed, so that it serves every user of a container image."""
    is_shared = os.access(FOLDER, os.W_OK)
    if not accelerator.MODULE or (is_shared and not (FOLDER / file_name()).exists()):
        print(f"Building the accelerator for torch {torch.__version__}; this takes about a minute.")
        try:
            build(FOLDER if is_shared else cache.folder())
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else "the compiler failed; it needs C++20"
            raise SystemExit(f"torch_tfops: cannot build the accelerator: {cause}") from None
    print(f"The accelerator is built for torch {torch.__version__}.")


def _shim(folder: Path, version: str) -> None:
    try:
        print(write_wheel(folder, version))
    except (OSError, ValueError) as error:
        raise SystemExit(f"torch_tfops: cannot write the wheel: {error}") from None


def _main() -> None:
    parser = argparse.ArgumentParser("python -m torch_tfops", description=__doc__.replace("``", ""))
    parser.set_defaults(run=_describe)
    commands = parser.add_subparsers()
    builds = commands.add_parser("build", help="build the accelerator for this torch")
    builds.set_defaults(run=_build)
    checks = commands.add_parser("check", help="compare every kernel with its portable form")
    checks.set_defaults(run=_check)
    shims = commands.add_parser("shim", help="write a wheel that stands in for torch-scatter")
    shims.add_argument("folder", type=Path, help="where the wheel goes")
    shims.add_argument(
        "--version",
        default=torch_tfops.scatter.__version__,
        help="the release to stand in for, if a program pins another (default: %(default)s)",
    )
    shims.set_defaults(run=_shim)
    converts = commands.add_parser("convert", help="write a TensorFlow model as torch source")
    _command.add_arguments(converts)
    converts.set_defaults(run=_command.run)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    _main()
