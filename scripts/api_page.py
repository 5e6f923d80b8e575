"""Prints docs/api.md, from the signatures and docstrings. A test checks that it is current."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

import torch_tfops as tfops
from torch_tfops import convert

INTRODUCTION = """\
# API

These are the public names of `import torch_tfops as tfops`; `help` on each gives its edge behaviour
and an example. A name marked *op* is also `torch.ops.tfops.<name>`, which takes only tensors and
plain values, and has the same derivatives and vmap rule. [`torch_tfops.pyg`](pyg.md) is a separate
import, and [`tfops.scatter`](scatter.md) has torch_scatter's names.

`python scripts/api_page.py > docs/api.md` writes this page."""

SECTIONS = {
    "[Segment reductions](segment.md), and [sorted ids, lookups and graphs](segment_gather.md)": (
        tfops.segment
    ),
    "[Embeddings](embedding.md)": tfops.embedding,
    "[Pooling](pooling.md)": tfops.pooling,
    "[Batch normalisation](batch_norm.md)": tfops.batch_norm,
    "[Convolution](convolution.md)": tfops.convolution,
    "[Images](image.md)": tfops.image,
    "[Elementwise functions and gradient ops](elementwise.md)": tfops.elementwise,
    "[Parallel for](parallel_for.md)": tfops.parallel_for,
    "[TensorArray](tensor_array.md)": tfops.tensor_array,
    "[Loops](loops.md)": tfops.loops,
    "Layers": tfops.nn,
    "[Deployment](deployment.md)": tfops.export,
    "[Converting](convert.md), after `from torch_tfops import convert`": convert,
}


def call(name: str, function: Any) -> str:
    if isinstance(function, property):
        return name
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def row(name: str, value: Any, is_op: bool = False) -> str:
    summary = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
    return f"| `{call(name, value)}`{' *op*' * is_op} | {summary} |"


def rows(module: ModuleType) -> Iterator[str]:
    for name in sorted(module.__all__):
        prefix = "" if name in tfops.__all__ else f"{module.__name__.removeprefix('torch_tfops.')}."
        value = getattr(module, name)
        yield row(prefix + name, value, hasattr(torch.ops.tfops, name))
        for member in vars(value) if inspect.isclass(value) else ():
            item = vars(value)[member]
            is_documented = isinstance(item, property) or (item.__doc__ and type(item) is not str)
            if is_documented and not member.startswith("_"):
                yield row(f"{prefix}{name}.{member}", getattr(value, member))


def page() -> str:
    lines = [INTRODUCTION]
    for title, module in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Name | Summary |", "|---|---|", *rows(module)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
