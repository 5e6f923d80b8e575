"""An op with kernels and rules of its own, and short forms for the commonest kinds."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import dataclass_transform

from torch_tfops._core import named, native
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

Needs = Any  # a bool for each argument, by its name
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
    under the same name. A rule lists only the arguments that it uses: the first ones by position,
    and any later ones as keyword-only parameters, named as in the schema. These rules are static:

    fake(...)
        Returns empty outputs of the right shape, dtype and strides.
    portable(...)
        Computes the op with torch's own ops, on devices that have no native kernel.
    lowered(...), which by default is `portable`
        Stands for the op in a lowered program, so it must trace at any size, and torch's own
        derivatives of it must be the op's. See `_core/traceable.py`.
    vmap(info, dims, ...)
        As for `torch.library.register_vmap`, but the batch dimension of `x` is `dims.x`.
    sharding(...), and optionally combine(shards, ...)
        See `_dtensor/rules.py`.

    An instance is what one call saves for its derivatives. Each annotated field is filled from the
    argument or result of that name; for a tensor `x`, the fields `x_rows`, `x_shape` and `x_dtype`
    work too. A field may be a group, as in `_core/named.py`, which any rule can then ask for too.
    These rules are methods:

    vjp(needs, *grads)
        Returns a gradient or None for each argument; trailing Nones may be left out. `needs.x`
        says whether that of `x` is wanted.
    jvp(...)
        Returns the outputs' tangents. In place of each argument, it gets a tangent or None.

    `vjp`, `jvp` and `vmap` may call any differentiable op, which gives derivatives of every order.
    A subclass with `is_base=True` registers nothing, and only shares rules.
    """

    schema: ClassVar[str]
    op: ClassVar[Callable[..., Any]]
    # `attempt(*args)` lets a public function skip its checks. It takes anything, anywhere, and
    # returns None unless the call is plain, its first tensor has one of `attempt_dtypes`, and the
    # kernel accepts it. So the binding must refuse whatever the public op would, in those dtypes.
    attempt: ClassVar[Callable[..., Any]]
    attempt_dtypes: ClassVar[frozenset[torch.dtype]] = frozenset()
    Arguments: ClassVar[Any]  # a named tuple with the schema's names, and the groups
    sources: ClassVar[list[Source]]
    overload: ClassVar[Op]  # as graphs name it
    # False for an op that is written in Python alone, whose portable form serves every device.
    has_native_kernels: ClassVar[bool] = True
    # True for an op that a compiler should fuse with its neighbours: it sees the portable form.
    decomposes: ClassVar[bool] = False
    # True for an op that reads a CUDA tensor's values on the host, which keeps it out of CUDA
    # graphs. One that is written in Python alone is taken to do so, unless it says False.
    reads_on_host: ClassVar[bool]
    # An optional rule: the fields that a call leaves as None, so that their memory is freed.
    unused: ClassVar[Any] = None

    def __init__(self, **saved: Any) -> None:
        self.__dict__ = saved

    def __init_subclass__(cls, is_base: bool = False) -> None:
        if not is_base:
            _register(cls)

    @classmethod
    def lower(cls: Any, *args: Any) -> Any:
        with exact_numbers(args):
            return named.bind(getattr(cls, "lowered", cls.portable), cls.Arguments)(*args)

    @classmethod
    def _fields(cls, arguments: list[str]) -> dict[str, Any]:
        bases = cls.__mro__[: cls.__mro__.index(Primitive)]
        annotations = [pair for base in bases for pair in inspect.get_annotations(base).items()]
        return {name: kind for name, kind in annotations if "ClassVar" not in str(kind)}

    @classmethod
    def _save(cls, output: Any, args: tuple[Any, ...]) -> dict[str, Any]:
        values = args + (output if type(output) is tuple else (output,))
        saved = {
            name: _ASPECTS[aspect](values[position]) if aspect else values[position]
            for name, position, aspect in cls.sources
        }
        return saved | dict.fromkeys(cls.unused(*args) if cls.unused else ())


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

    def jvp(self, tangent: Tensor) -> Tensor:
        return type(self).op(tangent, *map(vars(self).get, self.Arguments._fields[1:]))

    @classmethod
    def _fields(cls, arguments: list[str]) -> dict[str, Any]:
        passed = [argument for argument in cls.transpose.arguments if isinstance(argument, str)]
        return dict.fromkeys(arguments[1:] + passed)


def _register(cls: Any) -> None:
    backward = "transpose" if issubclass(cls, Transposed) else "vjp"
    rules = "schema", "fake", "portable", "vmap", "sharding", backward, "jvp"
    if missing := [name for name in rules if not hasattr(cls, name)]:
        raise TypeError(f"primitive {cls.__name__} has no {', '.join(missing)}")
    reads_on_host = getattr(cls, "reads_on_host", not cls.has_native_kernels)
    op = cls.overload = define(cls.schema, *[torch.Tag.cudagraph_unsafe] * reads_on_host)
    _declare_fields(cls, op)
    bind = functools.partial(named.bind, arguments=cls.Arguments)
    cls.portable = bind(cls.portable)
    cls.unused = cls.unused and bind(cls.unused)
    if cls.vjp:  # or Dynamo would trace a backward pass that a compiled function starts
        cls.vjp, cls._jvp = traced_whole_or_not_at_all(cls.vjp), bind(cls.jvp, skipped=1)
    PRIMITIVES[op.name().removeprefix("tfops::")] = cls

    # Only a binding checks what `attempt` hands it, and a build may have none for CUDA.
    on_cuda = has_cuda_kernel(op) if cls.has_native_kernels else "cuda" in native.DEVICES
    portable, vmap = without_autocast(cls.portable), bind(cls.vmap, skipped=2)
    only_kernel = None if cls.has_native_kernels else portable
    derivatives = Derivatives(op, cls._save, cls.vjp and cls, only_kernel)
    LIBRARY.impl(op, portable, "CompositeExplicitAutograd")
    if cls.has_native_kernels and "cuda" not in native.DEVICES:
        LIBRARY.impl(op, functools.partial(_portable_on_cuda, portable), "CUDA")
    for key in "SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA":
        LIBRARY.impl(op, functools.partial(_refuse_sparse, op), key)
    LIBRARY.impl(op, derivatives.kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(op, noticing_compilers(bind(cls.fake)), lib=LIBRARY)
    torch.library.register_vmap(
        op, lambda info, dims, *args: vmap(info, cls.Arguments(*dims), *args), lib=LIBRARY
    )
    swap_in_graphs(op, cls.lower, cls.portable if cls.decomposes else None, LIBRARY)

    otherwise = functools.partial(_dispatch, op)
    if accelerator.MODULE:
        cls.op, attempt = _accelerate(cls, otherwise, only_kernel, on_cuda)
    else:
        cls.op = functools.partial(derivatives.call, otherwise)
        attempt = functools.partial(derivatives.attempt, on_cuda)
    dtypes = cls.attempt_dtypes if native.DEVICES or not cls.has_native_kernels else frozenset()
    cls.attempt = lambda *args: None if is_dynamo_compiling() else attempt(dtypes, *args)
    combine = bind(cls.combine, skipped=1) if hasattr(cls, "combine") else None
    RULES[op] = Rule(cls.op, bind(cls.sharding), combine)


def _declare_fields(cls: Any, op: Op) -> None:
    arguments = [argument.name for argument in schema_of(op).arguments]
    names = arguments + [result.name for result in schema_of(op).returns]
    fields = cls._fields(arguments)
    groups = named.group_properties(fields, arguments)
    saved = [name for name in fields if name not in groups]
    for name, group in groups.items():
        saved += [leaf for leaf in named.leaves(name, fields[name]) if leaf in arguments]
        setattr(cls, name, group)
    cls.sources = [_source(cls, name, names) for name in dict.fromkeys(saved)]
    cls.Arguments = named.arguments_type(arguments, groups)


def _accelerate(cls: Any, otherwise: Any, portable: Any, on_cuda: bool) -> Any:
    aspects = [None, *_ASPECTS]
    entries = accelerator.MODULE.accelerate(
        cls.overload.name(),
        f"{node_name(cls.overload)}Backward",
        [(name, position, aspects.index(aspect)) for name, position, aspect in cls.sources],
        otherwise,
        portable,
        cls.vjp and cls,
        cls.unused,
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
        "and run `TFOPS_CUDA=1 pip install --force-reinstall --no-deps .` in "
        "the source folder, with a CUDA build of torch installed.",
        stacklevel=1,
    )
