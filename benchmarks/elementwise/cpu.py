"""Times the gradient ops on the CPU: alone, under vmap, and in compiled chains."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.elementwise.workloads import ELEMENTS, IN_TORCH, draw, torch_cases
from benchmarks.harness import OURS, Case, run_torch
from benchmarks.peers_tensorflow import run_tensorflow


def _in_tensorflow(name: str) -> Callable[..., Any]:
    op = getattr(tf.raw_ops, name.title().replace("_", ""))
    keywords = inspect.signature(getattr(tfops, name)).parameters
    return lambda *args: op(**dict(zip(keywords, args, strict=False)))


def single_ops(elements: int, wanted: str) -> Iterator[Case]:
    for case, args in torch_cases(elements, wanted):
        case.contenders["TensorFlow"] = run_tensorflow(_in_tensorflow(case.name), args, (), None)
        yield case


def of_each_size(wanted: str) -> Iterator[Case]:
    for megabytes in 1, 7, 50:
        for case in single_ops(megabytes * 250_000, ""):
            case.name += f", {megabytes} MB"
            if wanted in case.name:
                yield case


def under_vmap(wanted: str) -> Iterator[Case]:
    for batch, dim in (100, 0), (ELEMENTS // 10, 0), (100, 1), (4, 1):
        name = f"tanh_grad, one y, {batch:,} of dy on dimension {dim}"
        if wanted in name:
            y = draw(ELEMENTS // batch)
            dy = draw(batch, len(y)) if dim == 0 else draw(len(y), batch)
            functions = {OURS: tfops.tanh_grad, "torch": IN_TORCH["tanh_grad"]}
            contenders = {
                label: run_torch(torch.vmap(function, (None, dim)), (y, dy), None)
                for label, function in functions.items()
            }
            yield Case(name, y.nbytes + 2 * dy.nbytes, contenders)


def _our_activations(x: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    grad = tfops.sigmoid_grad(y, tfops.tanh_grad(y, tfops.softplus_grad(grad, x)))
    return tfops.relu_grad(tfops.elu_grad(tfops.leaky_relu_grad(grad, x), y), y)


def _plain_activations(x: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    grad = grad / (1 + (-x).exp()) * (1 - y * y) * y * (1 - y)
    grad = torch.where(x > 0, grad, grad * 0.2)
    return torch.where(y < 0, grad * (y + 1), grad) * (y > 0)


def _our_powers(x: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    return tfops.reciprocal_grad(x, tfops.rsqrt_grad(y, tfops.sqrt_grad(x, grad)))


def _plain_powers(x: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    grad = torch.where(grad == 0, 0, 0.5 * grad / x)
    grad = torch.where(grad == 0, 0, -0.5 * grad * y**3)
    return torch.where(grad == 0, 0, -grad * x * x)


def compiled_chains(wanted: str) -> Iterator[Case]:
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    for elements in ELEMENTS, ELEMENTS // 100:
        for label, ours, plain in (
            ("six activations", _our_activations, _plain_activations),
            ("three powers", _our_powers, _plain_powers),
        ):
            if wanted in (name := f"{label}, {elements:,} elements"):
                args = tuple(draw(elements) for _ in range(3))
                contenders = {
                    OURS: run_torch(compiled(ours), args, None),
                    "plain torch": run_torch(compiled(plain), args, None),
                }
                yield Case(name, 4 * args[0].nbytes, contenders)


TABLES = [
    harness.table_of("Gradient ops", of_each_size, "1.3, and no case slower"),
    harness.table_of(
        f"Gradient ops on {ELEMENTS // 100:,} elements",
        functools.partial(single_ops, ELEMENTS // 100),
    ),
    harness.table_of("Gradient ops under vmap", under_vmap),
    harness.table_of("Gradient ops in compiled chains", compiled_chains, "1"),
]
