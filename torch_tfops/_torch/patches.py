"""Every change that we make to torch or PyG for the whole process, and the one way to make it.

A patch is installed when it is first needed, and passes other people's graphs through untouched.
If its target is gone or takes other arguments, it warns once and stays off.
"""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from torch_tfops._torch import lazy


class Patch(NamedTuple):
    target: str  # `module:attribute`, which may be followed by `[op]` for an entry of a table
    test: str  # shows why torch needs it
    without: str  # what happens if it cannot be installed
    needs: Collection[str] = ()  # names in `lazy.py`
    arguments: int = 0  # the target must take this many by position,
    keywords: Collection[str] = ()  # and these by name
    since: str = "2.11"  # the torch releases that need it
    before: str = "3"


_EAGER = "loops run eagerly"
_SLOWER = "compiled convolutions may be slower"
PATCHES = {
    "cache key": Patch(
        "torch._inductor.codecache:FxGraphHashDetails.__init__",
        "test_torchs_own_key_still_ignores_the_rules_of_an_op",
        "our version joins the cache key of every later graph",
        arguments=2,
    ),
    "fusions": Patch(
        "torch._inductor.fx_passes.joint_graph:pass_patterns",
        "test_no_row_is_built_for_an_edge",
        "compiled ops are not fused",
        needs=["CallFunctionVarArgs", "V"],
    ),
    "changed inputs": Patch(
        "torch._functorch.partitioners:_extract_fwd_bwd_modules",
        "test_torch_still_reads_the_new_value",
        "Inductor refuses to train a graph that changes an input in place",
        arguments=1,
        keywords=["num_fwd_outputs"],
    ),
    "image layouts": Patch(
        "torch._inductor.graph:GraphLowering.find_nodes_prefer_channels_last",
        "test_inductor_still_does_both_around_torchs_own_convolutions",
        _SLOWER,
        arguments=1,
    ),
    "convolution backward": Patch(
        "torch._inductor.lowering:lowerings[aten.convolution_backward.default]",
        "test_images_stay_channels_last_and_no_mask_is_saved",
        _SLOWER,
        needs=["V", "fallback_handler"],
    ),
    "stride products": Patch(
        "torch._inductor.ir:Layout._stride_expr_ge_or_false",
        "test_inductor_still_fails_on_the_strides_of_torchs_own_convolutions",
        "Inductor may fail on convolutions of dynamic sizes",
        needs=["V"],
        arguments=2,
        since="2.13",
        before="2.14",
    ),
    "loops in Dynamo": Patch(
        "torch._dynamo.variables.higher_order_ops:_hop_name_to_variable_class",
        "test_dynamo_refuses_an_operator_that_it_was_not_taught",
        _EAGER,
        needs=lazy.FOR_LOOPS,
    ),
    "rebinding": Patch(
        "torch._dynamo.variables:BuiltinVariable.call_function",
        "test_a_checkpoint_repeats_the_same_step",
        _EAGER,
        needs=["TensorVariable", "UserFunctionVariable"],
        arguments=4,
    ),
    "loop variables as inputs": Patch(
        "torch._functorch._aot_autograd.runtime_wrappers:HANDLED_TYPES",
        "test_an_eager_body_calls_a_compiled_function",
        "a loop's body may fail to call a compiled function",
        since="2.13",
    ),
    "loops in Inductor": Patch(
        "torch._inductor.fx_passes.post_grad:pass_patterns",
        "test_a_compiled_loop_takes_transposed_tensors",
        _EAGER,
        needs=["CallFunctionVarArgs", "V", "constrain_size", "put_unchecked"],
    ),
    "cond strides": Patch(
        "torch._inductor.lowering:lowerings[higher_order.cond]",
        "test_a_branch_gets_its_operand_in_the_wrong_order",
        _EAGER,
        needs=["TensorBox", "V", "require_exact_strides"],
        arguments=4,
    ),
    "while_loop writes": Patch(
        "torch._inductor.lowering:lowerings[higher_order.while_loop]",
        "test_a_loop_in_backward_overwrites_what_it_closes_over",
        _EAGER,
        needs=["MutationOutput", "NoneLayout", "V", "WhileLoop"],
        arguments=4,
    ),
    "nested loops in ONNX": Patch(
        "torch.onnx._internal.exporter._ir_passes:add_opset_imports",
        "test_nested_loops",
        "ONNX export may refuse nested loops",
        arguments=1,
    ),
    "retain_grad": Patch(
        "torch:Tensor.retain_grad",
        "test_a_retained_gradient_is_left_alone",
        "jacobian may add to a retained gradient",
    ),
    "FusedAggregation": Patch(
        "torch_geometric.nn.aggr.fused:FusedAggregation.__init__",
        "test_pygs_fused_aggregation_takes_ours",
        "it refuses our aggregations",
        arguments=2,
    ),
}

# Installs a patch, once. It returns "", or the line that says why the patch is off.
Installer = Callable[[], str]


def extends(name: str) -> Callable[[Callable[[Any], Any]], Installer]:
    """Decorates a function that adds to the target, a collection, and returns it."""
    return lambda add: _installer(name, lambda target, store: store(add(target)))


def wraps(name: str) -> Callable[[Callable[..., Any]], Installer]:
    """Decorates a function that takes the target's calls, with the target as its first argument."""
    row = PATCHES[name]

    def replace(wrapper: Callable[..., Any], target: Any, store: Callable[[Any], None]) -> None:
        if row.arguments:
            inspect.signature(target).bind_partial(
                *range(row.arguments), **dict.fromkeys(row.keywords)
            )
        store(functools.wraps(target)(lambda *args, **kwargs: wrapper(target, *args, **kwargs)))

    return lambda wrapper: _installer(name, functools.partial(replace, wrapper))


def is_needed(name: str) -> bool:
    release = torch.torch_version.TorchVersion(".".join(torch.__version__.split(".")[:2]))
    return release >= PATCHES[name].since and release < PATCHES[name].before


def _installer(name: str, change: Callable[[Any, Callable[[Any], None]], None]) -> Installer:
    @functools.cache
    def install() -> str:
        row = PATCHES[name]
        try:
            if is_needed(name):
                for needed in row.needs:
                    getattr(lazy, needed)
                change(*_find(row.target))
        except (ImportError, AttributeError, KeyError, TypeError, lazy.MissingNameError) as error:
            cause = f"{row.target} has changed in torch {torch.__version__}"
            reason = f"torch_tfops: {row.without}, since {cause} ({error.__cause__ or error})"
            warnings.warn(reason, stacklevel=1)
            return reason
        return ""

    return install


def _find(target: str) -> tuple[Any, Callable[[Any], None]]:
    """The target, and a function that replaces it."""
    path, _, op = target.removesuffix("]").partition("[")
    found = pkgutil.resolve_name(path)
    if op:
        key = pkgutil.resolve_name(f"torch:ops.{op}")
        return found[key], functools.partial(found.__setitem__, key)
    module, _, attributes = path.partition(":")
    parent, _, attribute = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
    return found, lambda new: setattr(owner, attribute, staticmethod(new) if is_static else new)
