"""``python -m torch_tfops`` describes the installation, builds its accelerator, or converts."""

import argparse
import platform
import subprocess

import numpy
import torch

import torch_tfops
from torch_tfops._core import native
from torch_tfops._torch import accelerator
from torch_tfops._torch.accelerator.build import build
from torch_tfops.convert import _command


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


def _build() -> None:
    if accelerator.MODULE is None:
        print(f"Building the accelerator for torch {torch.__version__}; this takes about a minute.")
        try:
            build()
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(
                "torch_tfops: cannot build the accelerator, which needs a C++20 compiler, Python's "
                f"headers and write access to the package: {error}"
            ) from None
    print(f"The accelerator is built for torch {torch.__version__}.")


def _main() -> None:
    parser = argparse.ArgumentParser("python -m torch_tfops", description=__doc__.replace("``", ""))
    parser.set_defaults(run=_describe)
    commands = parser.add_subparsers()
    builds = commands.add_parser("build", help="build the accelerator for this torch")
    builds.set_defaults(run=_build)
    converts = commands.add_parser("convert", help="write a TensorFlow model as torch source")
    _command.add_arguments(converts)
    converts.set_defaults(run=_command.run)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    _main()
