"""The private names that only compiled code needs, as attributes that resolve on first use.

So a torch that renames one still runs every eager op, and importing us imports no compiler.
"""

import pkgutil
from typing import Any

import torch

NAMES = {
    "BuiltinVariable": "torch._dynamo.variables:BuiltinVariable",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FrameAction": "torch._C._dynamo.eval_frame:_FrameAction",
    "FrameStrategy": "torch._C._dynamo.eval_frame:_FrameExecStrategy",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "ModeStack": "torch._dynamo.variables.torch_function:TorchFunctionModeStackVariable",
    "PROXY_MODE": "torch._C:_TorchDispatchModeKey.PROXY",
    "Source": "torch._guards:Source",
    "TensorVariable": "torch._dynamo.variables:TensorVariable",
    "TracingContext": "torch._guards:TracingContext",
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "UserFunctionVariable": "torch._dynamo.variables:UserFunctionVariable",
    "aot_config": "torch._functorch.config:",
    "call_builtin": "torch._dynamo.variables:BuiltinVariable.call_function",
    "call_in_dynamo": "torch._higher_order_ops.utils:_maybe_compile_and_run_fn",
    "dynamo_state": "torch._dynamo.symbolic_convert:tls",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "graph_break": "torch._dynamo:graph_break",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "partitioners": "torch._functorch.partitioners:",
    "runtime_wrappers": "torch._functorch._aot_autograd.runtime_wrappers:",
    "set_frame_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "size_config": "torch.fx.experimental._config:",
    # The loop operator's
    "CheckpointMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "ObservedException": "torch._dynamo.exc:ObservedException",
    "ProxyMode": "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode",
    "RecomputationMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "allocate_size": "torch._library.fake_impl:allocate_size",
    "constrain_size": "torch.fx.experimental.symbolic_shapes:_constrain_range_for_size",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "functionalize": "torch._subclasses.functional_tensor:dispatch_functionalize",
    "has_data_mutation": "torch._functorch._aot_autograd.functional_utils:has_data_mutation",
    "hop_tracing": "torch._dynamo.variables.higher_order_ops:",
    "onnx_passes": "torch.onnx._internal.exporter._ir_passes:",
    "put_unchecked": "torch._inductor.inductor_prims:_unsafe_index_put_",
    "suspend_functionalization": "torch._dispatch.python:suspend_functionalization",
    "trace_subgraph": "torch._higher_order_ops.utils:reenter_make_fx",
    "with_node_meta": "torch._higher_order_ops.utils:_maybe_run_with_interpreter",
    "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
    # Inductor's
    "CacheDetails": "torch._inductor.codecache:FxGraphHashDetails",
    "CallFunctionVarArgs": "torch._inductor.pattern_matcher:CallFunctionVarArgs",
    "ExternKernel": "torch._inductor.ir:ExternKernel",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    "Layout": "torch._inductor.ir:Layout",
    "TensorBox": "torch._inductor.ir:TensorBox",
    "V": "torch._inductor.virtualized:V",
    "fallback_handler": "torch._inductor.lowering:fallback_handler",
    "ir": "torch._inductor.ir:",
    "joint_passes": "torch._inductor.fx_passes.joint_graph:pass_patterns",
    "lowerings": "torch._inductor.lowering:lowerings",
    "post_grad_passes": "torch._inductor.fx_passes.post_grad:pass_patterns",
    "register_graph_pattern": "torch._inductor.pattern_matcher:register_graph_pattern",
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
