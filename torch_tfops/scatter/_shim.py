"""Writes a wheel named torch_scatter, which only imports this package under that name."""

import re
import zipfile
from base64 import urlsafe_b64encode
from hashlib import sha256
from pathlib import Path

_MODULE = '''\
"""Stands in for torch_scatter, with the functions of torch_tfops.scatter."""

import sys

import torch_tfops.scatter
from torch_tfops.scatter import *  # for type checkers and editors

sys.modules[__name__] = torch_tfops.scatter
torch_tfops.scatter.install()
'''

_METADATA = """\
Metadata-Version: 2.1
Name: torch_scatter
Version: {version}
Summary: Not the real torch_scatter: a stand-in that gives the functions of torch_tfops its name
Requires-Dist: torch_tfops>=0.3

Written by `python -m torch_tfops shim`. It has no code of torch_scatter's, and does not come from
that project's authors. `pip uninstall torch_scatter` removes it.
"""

_WHEEL = "Wheel-Version: 1.0\nGenerator: torch_tfops\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path, release: str) -> Path:
    """Its local version meets any requirement that `release` meets, and is preferred to it."""
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", release):
        raise ValueError(f"the version must be a release such as 2.0.9, got {release!r}")
    version = f"{release}+tfops"
    info = f"torch_scatter-{version}.dist-info"
    files = {
        "torch_scatter/__init__.py": _MODULE,
        f"{info}/METADATA": _METADATA.format(version=version),
        f"{info}/WHEEL": _WHEEL,
    }
    rows = [f"{name},sha256={_hash(text)},{len(text)}\n" for name, text in files.items()]
    files[f"{info}/RECORD"] = "".join(rows) + f"{info}/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"torch_scatter-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            entry = zipfile.ZipInfo(name)  # with a fixed date, so that a lock file's hash holds
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, text)
    return path


def _hash(text: str) -> str:
    return urlsafe_b64encode(sha256(text.encode()).digest()).decode().rstrip("=")
