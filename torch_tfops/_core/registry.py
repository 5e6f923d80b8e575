"""The two ways to register an op: as a primitive, or as a composite of other ops."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from torch_tfops._core import native, sharding
from torch_tfops._core.autograd import Derivatives, Op
from torch_tfops._core.tracing import decompose_when_compiled, traced_whole_or_not_at_all

_LIBRARY = torch.library.Library("tfops", "DEF")
_RULES = ("fake", "portable", "save", "vjp", "jvp", "vmap")

COMPOSITES: dict[Op, Callable[..., Any]] = {}


class Primitive:
    """An op with kernels of its own. Defining a subclass registers it; `Subclass.op` calls it.

    A subclass gives its `schema`, whose arguments are positional and have no defaults, and these
    static methods. C++ registers the native kernels under the same name.

    fake(*args)
        Returns empty outputs of the right shape, dtype and strides.
    portable(*args)
        Computes the op with plain torch ops, on devices that have no native kernel.
    save(output, *args)
        Returns a tuple of what `vjp` and `jvp` need: tensors, and anything else.
    vjp(saved, needs_grad, *grads)
        Returns a gradient or None for each argument; trailing Nones may be left out.
    jvp(saved, *tangents)
        Returns the outputs' tangents, given a tangent or None for each argument.
    vmap(info, in_dims, *args)
        Returns the outputs and their batch dimensions, as for `torch.library.register_vmap`.

    `vjp`, `jvp` and `vmap` may call any differentiable op, which gives derivatives of every order.
    """

    schema: ClassVar[str]
    op: ClassVar[Callable[..., Any]]
    # False for an op that is written in Python alone, whose portable form serves every device.
    has_native_kernels: ClassVar[bool] = True
    # True for an op that a compiler should fuse with its neighbours: it sees the portable form.
    decomposes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if missing := [name for name in ("schema", *_RULES) if not hasattr(cls, name)]:
            raise TypeError(f"primitive {cls.__name__} has no {', '.join(missing)}")
        fake, portable, save, vjp, jvp, vmap = (getattr(cls, name) for name in _RULES)
        op = _define(cls.schema)
        derivatives = Derivatives(op, save, vjp, jvp)
        cls.op = derivatives.call
        _LIBRARY.impl(op, portable, "CompositeExplicitAutograd")
        if cls.has_native_kernels and "cuda" not in native.DEVICES:
            _LIBRARY.impl(op, functools.partial(_portable_on_cuda, portable), "CUDA")
        _LIBRARY.impl(op, derivatives.kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_vmap(op, vmap, lib=_LIBRARY)
        if cls.decomposes:
            decompose_when_compiled(op, portable, _LIBRARY)


def composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `function` as an op that takes all its rules from the ops that it calls.

    Returns a function that calls the op. It skips the dispatcher, which would only hand the
    arguments back to `function`, unless something wants to see the op by name.
    """
    op = _define(schema)

    # Without fullgraph, a size that depends on data breaks the graph, and Python runs the op.
    @traced_whole_or_not_at_all
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if sharding.has_dtensor(args, kwargs):
            args, kwargs = sharding.rules().with_dtensors_only(args, kwargs)
        return function(*args, **kwargs)

    COMPOSITES[op] = kernel
    _LIBRARY.impl(op, kernel, "CompositeImplicitAutograd")
    _LIBRARY.impl(op, kernel, "FuncTorchBatchedDecomposition")  # or vmap would loop

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or has_torch_function(args):
            return op(*args, **kwargs)
        return (kernel if sharding.has_dtensor(args, kwargs) else function)(*args, **kwargs)

    return call


def _define(schema: str) -> Op:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.tfops, name).default


def _portable_on_cuda(portable: Callable[..., Any], *args: Any) -> Any:
    _warn_no_cuda_kernels()
    return portable(*args)


@functools.cache
def _warn_no_cuda_kernels() -> None:
    warnings.warn(
        "torch_tfops has no CUDA kernels here, so CUDA tensors use a slower portable form whose "
        "sums may differ from run to run. To get the kernels, put nvcc (CUDA 12 or later) on PATH "
        "and run `TFOPS_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .` in "
        "the source folder, with a CUDA build of torch installed.",
        stacklevel=1,
    )
