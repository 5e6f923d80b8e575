"""The private torch names that only compiled code needs, as attributes that resolve on first use.

So a torch that renames one still runs every eager op, and importing us imports no compiler. The
rows of `patches.py` say which names they need, and so what is switched off without one.
"""

import pkgutil
from typing import Any

import torch

# The loop compiler needs all of these.
FOR_LOOPS = {
    "CheckpointMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "ModeStack": "torch._dynamo.variables.torch_function:TorchFunctionModeStackVariable",
    "ObservedException": "torch._dynamo.exc:ObservedException",
    "ProxyMode": "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode",
    "RecomputationMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    "Source": "torch._guards:Source",
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "allocate_size": "torch._library.fake_impl:allocate_size",
    "aot_config": "torch._functorch.config:",
    "call_in_dynamo": "torch._higher_order_ops.utils:_maybe_compile_and_run_fn",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "functionalize": "torch._subclasses.functional_tensor:dispatch_functionalize",
    "has_data_mutation": "torch._functorch._aot_autograd.functional_utils:has_data_mutation",
    "suspend_functionalization": "torch._dispatch.python:suspend_functionalization",
    "trace_subgraph": "torch._higher_order_ops.utils:reenter_make_fx",
    "with_node_meta": "torch._higher_order_ops.utils:_maybe_run_with_interpreter",
    "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
    "HopVariable": "torch._dynamo.variables.higher_order_ops:TorchHigherOrderOperatorVariable",
    "call_hop": "torch._dynamo.variables.higher_order_ops:_call_function_and_unflatten_output",
    "discard_graph_changes": "torch._dynamo.variables.higher_order_ops:discard_graph_changes",
    "make_attr": "torch._dynamo.variables.higher_order_ops:make_attr",
    "speculate_subgraph": "torch._dynamo.variables.higher_order_ops:speculate_subgraph",
    "unimplemented": "torch._dynamo.exc:unimplemented",
}
NAMES = FOR_LOOPS | {
    # For tracing any op
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FrameAction": "torch._C._dynamo.eval_frame:_FrameAction",
    "FrameStrategy": "torch._C._dynamo.eval_frame:_FrameExecStrategy",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "TracingContext": "torch._guards:TracingContext",
    "dynamo_state": "torch._dynamo.symbolic_convert:tls",
    "graph_break": "torch._dynamo:graph_break",
    "set_frame_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "TensorVariable": "torch._dynamo.variables:TensorVariable",
    "UserFunctionVariable": "torch._dynamo.variables:UserFunctionVariable",
    "size_config": "torch.fx.experimental._config:",
    # For the backend
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "backends": "torch._dynamo.backends.registry:_BACKENDS",
    "inductor_config": "torch._inductor.config:",
    "register_backend": "torch._dynamo.backends.registry:register_backend",
    # Inductor's
    "CallFunctionVarArgs": "torch._inductor.pattern_matcher:CallFunctionVarArgs",
    "MutationOutput": "torch._inductor.ir:MutationOutput",
    "NoneLayout": "torch._inductor.ir:NoneLayout",
    "TensorBox": "torch._inductor.ir:TensorBox",
    "V": "torch._inductor.virtualized:V",
    "WhileLoop": "torch._inductor.ir:WhileLoop",
    "constrain_size": "torch.fx.experimental.symbolic_shapes:_constrain_range_for_size",
    "fallback_handler": "torch._inductor.lowering:fallback_handler",
    "put_unchecked": "torch._inductor.inductor_prims:_unsafe_index_put_",
    "require_exact_strides": "torch._inductor.ir:ExternKernel.require_exact_strides",
}


class MissingNameError(RuntimeError):
    pass


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise MissingNameError(
            f"torch_tfops cannot compile or trace this with torch {torch.__version__}, which has "
            f"no {NAMES[name]}. Run it eagerly, upgrade torch_tfops, or use an earlier torch."
        ) from error
    return found
