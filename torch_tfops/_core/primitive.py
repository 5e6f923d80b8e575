"""An op with kernels and rules of its own, and short forms for the commonest kinds."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from torch_tfops._core import native
from torch_tfops._core.composite import LIBRARY, define
from torch_tfops._dtensor import detection
from torch_tfops._dtensor.detection import has_dtensor
from torch_tfops._dtensor.rules import RULES, Rule
from torch_tfops._torch import accelerator
from torch_tfops._torch.autocast import without_autocast
from torch_tfops._torch.autograd import Derivatives, Op, has_cuda_kernel, node_name, schema_of
from torch_tfops._torch.exact_numbers import exact_numbers
from torch_tfops._torch.lowering import swap_in_graphs
from torch_tfops._torch.rewriting import noticing_compilers
from torch_tfops._torch.tracing import traced_whole_or_not_at_all

PRIMITIVES: dict[str, type["Primitive"]] = {}

Needs = tuple[bool, ...]
Grads = tuple[Tensor | None, ...]

# What a saved name can ask of a tensor, in place of the tensor itself.
_ASPECTS: dict[str, Callable[[Tensor], Any]] = {
    "rows": lambda tensor: tensor.shape[0],
    "shape": operator.attrgetter("shape"),
    "dtype": operator.attrgetter("dtype"),
}


class Source(NamedTuple):
    name: str
    position: int  # among the arguments, and then the results
    aspect: str | None


@dataclass_transform(kw_only_default=True)
class Primitive:
    """Defining a subclass registers an op, which `Subclass.op` calls. A missing rule is an error.

    The arguments in its `schema` are positional, and have no defaults. C++ registers native kernels
    under the same name. These rules are static:

    fake(*args)
        Returns empty outputs of the right shape, dtype and strides.
    portable(*args)
        Computes the op with plain torch ops, on devices that have no native kernel.
    lowered(*args), which by default is `portable`
        Stands for the op in a lowered program, so it must trace at any size, and torch's own
        derivatives of it must be the op's. See `_core/traceable.py`.
    vmap(info, in_dims, *args)
        Returns the outputs and their batch dimensions, as for `torch.library.register_vmap`.
    sharding(*args), and optionally combine(shards, *args)
        See `_dtensor/rules.py`.

    An instance is what one call saves for its derivatives. Each annotated field is filled from the
    argument or result of that name; for a tensor `x`, the fields `x_rows`, `x_shape` and `x_dtype`
    work too. These rules are methods:

    vjp(needs, *grads)
        Returns a gradient or None for each argument; trailing Nones may be left out.
    jvp(*tangents)
        Returns the outputs' tangents, given a tangent or None for each argument.

    `vjp`, `jvp` and `vmap` may call any differentiable op, which gives derivatives of every order.
    A subclass with `is_base=True` registers nothing, and only shares rules.
    """

    schema: ClassVar[str]
    op: ClassVar[Callable[..., Any]]
    # `attempt(dtypes, *args)` spares a public function its checks. It calls the op if the call is
    # plain, its first tensor has one of `dtypes` and the kernel takes it, and else returns None.
    # Dynamo cannot trace it, so ask `is_dynamo_compiling` or `is_ordinary` first.
    attempt: ClassVar[Callable[..., Any]]
    sources: ClassVar[list[Source]]
    overload: ClassVar[Op]  # as graphs name it
    # False for an op that is written in Python alone, whose portable form serves every device.
    has_native_kernels: ClassVar[bool] = True
    # True for an op that a compiler should fuse with its neighbours: it sees the portable form.
    decomposes: ClassVar[bool] = False
    # True for an op that reads a CUDA tensor's values on the host, which keeps it out of CUDA
    # graphs. One that is written in Python alone is taken to do so, unless it says False.
    reads_on_host: ClassVar[bool]

    def __init__(self, **saved: Any) -> None:
        self.__dict__ = saved

    def __init_subclass__(cls, is_base: bool = False) -> None:
        if not is_base:
            _register(cls)

    @staticmethod
    def unused(*args: Any) -> Collection[str]:
        """The fields that a call with these arguments leaves as None, to free their memory."""
        return ()

    @classmethod
    def lower(cls: Any, *args: Any) -> Any:
        return getattr(cls, "lowered", cls.portable)(*args)

    @classmethod
    def _fields(cls, arguments: list[str]) -> list[str]:
        bases = cls.__mro__[: cls.__mro__.index(Primitive)]
        annotations = [pair for base in bases for pair in inspect.get_annotations(base).items()]
        return [name for name, kind in annotations if "ClassVar" not in str(kind)]

    @classmethod
    def _save(cls, output: Any, args: tuple[Any, ...]) -> dict[str, Any]:
        values = args + (output if type(output) is tuple else (output,))
        saved = {
            name: _ASPECTS[aspect](values[position]) if aspect else values[position]
            for name, position, aspect in cls.sources
        }
        return saved | dict.fromkeys(cls.unused(*args))


class NoDerivative(Primitive, is_base=True):
    """A primitive whose results are constants, such as positions."""

    vjp = jvp = None

    @classmethod
    def lower(cls, *args: Any) -> Any:
        return super().lower(*(x.detach() if isinstance(x, Tensor) else x for x in args))


class Transpose(NamedTuple):
    """A call of another primitive, whose results are the gradients of the first arguments."""

    op: str
    # Each is `...` for the gradient, the name of a field, or a float.
    arguments: tuple[Any, ...]


class Transposed(Primitive, is_base=True):
    """A primitive whose `vjp` is its `transpose`, which the accelerator then calls by itself.

    It may override `vjp` only for a gradient of a later result, or none for its first argument.
    """

    transpose: ClassVar[Transpose]

    def vjp(self, needs: Needs, grad: Any, *_: Any) -> Grads:
        op, arguments = self.transpose
        values: dict[Any, Any] = {...: grad, **vars(self)}
        found = PRIMITIVES[op].op(*(values.get(x, x) for x in arguments))
        return found if type(found) is tuple else (found,)


class Linear(Transposed, is_base=True):
    """One that is linear in its first argument, and constant in the others. It needs no fields."""

    _others: ClassVar[list[str]]

    def jvp(self, tangent: Tensor, *_: None) -> Tensor:
        return type(self).op(tangent, *map(vars(self).get, self._others))

    @classmethod
    def _fields(cls, arguments: list[str]) -> list[str]:
        cls._others = arguments[1:]
        named = [argument for argument in cls.transpose.arguments if isinstance(argument, str)]
        return list(dict.fromkeys(cls._others + named))


def _register(cls: Any) -> None:
    backward = "transpose" if issubclass(cls, Transposed) else "vjp"
    rules = "schema", "fake", "portable", "vmap", "sharding", backward, "jvp"
    if missing := [name for name in rules if not hasattr(cls, name)]:
        raise TypeError(f"primitive {cls.__name__} has no {', '.join(missing)}")
    reads_on_host = getattr(cls, "reads_on_host", not cls.has_native_kernels)
    op = cls.overload = define(cls.schema, *[torch.Tag.cudagraph_unsafe] * reads_on_host)
    arguments = [argument.name for argument in schema_of(op).arguments]
    names = arguments + [result.name for result in schema_of(op).returns]
    cls.sources = [_source(cls, field, names) for field in cls._fields(arguments)]
    if cls.vjp:  # or Dynamo would trace a backward pass that a compiled function starts
        cls.vjp = traced_whole_or_not_at_all(cls.vjp)
    derivatives = Derivatives(op, cls._save, None if issubclass(cls, NoDerivative) else cls)
    PRIMITIVES[op.name().removeprefix("tfops::")] = cls

    # Only a binding checks what `attempt` hands it, and some ops have one for the CPU alone.
    on_cuda = has_cuda_kernel(op) if cls.has_native_kernels else "cuda" in native.DEVICES
    portable = without_autocast(cls.portable)
    LIBRARY.impl(op, portable, "CompositeExplicitAutograd")
    if cls.has_native_kernels and "cuda" not in native.DEVICES:
        LIBRARY.impl(op, functools.partial(_portable_on_cuda, portable), "CUDA")
    for key in "SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA":
        LIBRARY.impl(op, functools.partial(_refuse_sparse, op), key)
    LIBRARY.impl(op, derivatives.kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(op, noticing_compilers(cls.fake), lib=LIBRARY)
    torch.library.register_vmap(op, cls.vmap, lib=LIBRARY)
    swap_in_graphs(
        op, functools.partial(_lower, cls), cls.portable if cls.decomposes else None, LIBRARY
    )

    otherwise = functools.partial(_dispatch, op)
    if accelerator.MODULE:
        cls.op, cls.attempt = _accelerate(cls, op, otherwise, on_cuda)
    else:
        cls.op = functools.partial(derivatives.call, otherwise)
        cls.attempt = functools.partial(derivatives.attempt, on_cuda)
    if cls.has_native_kernels and not native.DEVICES:  # so no binding would check the arguments
        cls.attempt = lambda *args: None
    RULES[op] = Rule(cls.op, cls.sharding, getattr(cls, "combine", None))


def _accelerate(cls: Any, op: Op, otherwise: Callable[..., Any], on_cuda: bool) -> Any:
    aspects = [None, *_ASPECTS]
    entries = accelerator.MODULE.accelerate(
        op.name(),
        f"{node_name(op)}Backward",
        [(name, position, aspects.index(aspect)) for name, position, aspect in cls.sources],
        otherwise,
        None if cls.has_native_kernels else without_autocast(cls.portable),
        None if issubclass(cls, NoDerivative) else cls,
        None if cls.unused is Primitive.unused else cls.unused,
        on_cuda,
    )
    for name, other in PRIMITIVES.items():  # a transpose may be defined before or after
        transpose = getattr(other, "transpose", None)
        if transpose and transpose.op in PRIMITIVES and cls in (other, PRIMITIVES[transpose.op]):
            accelerator.MODULE.set_transpose(
                f"tfops::{name}", f"tfops::{transpose.op}", transpose.arguments
            )
    return entries


def _source(cls: type, field: str, names: list[str]) -> Source:
    if field in names:
        return Source(field, names.index(field), None)
    tensor, _, aspect = field.rpartition("_")
    if tensor not in names or aspect not in _ASPECTS:
        raise TypeError(f"primitive {cls.__name__} saves {field}, which its schema does not name")
    return Source(field, names.index(tensor), aspect)


def _lower(cls: type[Primitive], *args: Any) -> Any:
    with exact_numbers(args):
        return cls.lower(*args)


def _dispatch(op: Op, *args: Any) -> Any:
    return op(*(detection.dispatch().with_rule_placements(op, args) if has_dtensor(args) else args))


def _refuse_sparse(op: Op, *args: Any) -> NoReturn:
    raise NotImplementedError(f"{op.name()}: Sparse tensors are not supported")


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
