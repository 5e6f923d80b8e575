"""``python -m torch_tfops`` describes this installation."""

import platform

import numpy
import torch

import torch_tfops
from torch_tfops._core import native


def _main() -> None:
    facts = {
        "torch_tfops": torch_tfops.__version__,
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "instruction set": f"{native.active_isa()} (available: {', '.join(native.ISAS)})",
        "threads": torch.get_num_threads(),
        "dtypes": ", ".join(native.DTYPES),
        "native kernels": f"{', '.join(native.DEVICES)} (other devices use the portable form)",
        "built with CUDA": "yes" if native.BUILT_WITH_CUDA else "no",
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")


if __name__ == "__main__":
    _main()
