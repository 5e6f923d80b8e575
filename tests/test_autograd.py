"""Every op among autograd's tools, which the accelerator's node must serve as a Function does."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.helpers.op_table import bind_constants, each_op, loss_of, outputs, requiring_grad

each_differentiable_op = each_op(differentiable=True)


@pytest.fixture
def case(info, device):
    """A function, its inputs, and the gradients of its loss by the Python rules."""
    function, inputs = bind_constants(info.function, info.sample(device=device))
    expected = torch.func.grad(lambda inputs: loss_of(function(*inputs)))(inputs)
    return function, requiring_grad(inputs), expected


def gradients_of(loss, inputs, **options):
    return torch.autograd.grad(loss, inputs, materialize_grads=True, **options)


@each_differentiable_op
def test_hooks_change_the_gradient(case):
    function, inputs, _ = case
    expected = torch.func.grad(lambda inputs: 2 * loss_of(outputs(function(*inputs))[0]))(inputs)
    out, seen = outputs(function(*inputs))[0], []
    out.register_hook(lambda grad: 2 * grad)
    out.grad_fn.register_prehook(lambda grads: seen.append("before"))
    out.grad_fn.register_hook(lambda *grads: seen.append("after"))
    assert_close(gradients_of(loss_of(out), inputs), expected)
    assert seen == ["before", "after"]


@each_differentiable_op
def test_a_retained_graph_serves_again_and_each_input_alone(case):
    function, inputs, expected = case
    loss = loss_of(function(*inputs))
    for leaf, grad in zip(inputs, expected, strict=True):
        assert_close(gradients_of(loss, leaf, retain_graph=True)[0], grad)
    assert_close(gradients_of(loss, inputs), expected)


@each_differentiable_op
def test_saved_tensors_pass_through_hooks_and_are_freed(case):
    function, inputs, expected = case
    copies = []

    def pack(tensor):
        copy = tensor.detach().clone()
        copies.append(weakref.ref(copy))
        return copy

    changing = [leaf.clone() for leaf in inputs]
    with saved_tensors_hooks(pack, lambda copy: copy):
        result = function(*changing)
    for tensor in changing:
        tensor.data.fill_(torch.nan)  # so a tensor that was kept in any other way is spoilt
    assert_close(gradients_of(loss_of(result), inputs), expected)
    assert not any(copy() is not None for copy in copies)


@each_differentiable_op
def test_a_saved_result_makes_no_circle(case):
    function, inputs, _ = case
    gc.disable()
    try:
        results = [weakref.ref(out) for out in outputs(function(*inputs))]
        assert not any(result() is not None for result in results)
    finally:
        gc.enable()


@each_differentiable_op
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(case, use_reentrant):
    function, inputs, expected = case
    checkpoint(lambda *x: loss_of(function(*x)), *inputs, use_reentrant=use_reentrant).backward()
    assert_close([torch.zeros_like(x) if x.grad is None else x.grad for x in inputs], expected)


@each_differentiable_op
def test_a_change_in_place_raises_or_does_not_matter(info, device):
    sample = info.sample(device=device)
    function, inputs = bind_constants(info.function, sample)
    expected = torch.func.grad(lambda inputs: loss_of(function(*inputs)))(inputs)
    for position in (place for place, arg in enumerate(sample) if isinstance(arg, torch.Tensor)):
        args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in sample]
        function, inputs = bind_constants(info.function, args := requiring_grad(args))
        loss = loss_of(function(*inputs))
        args[position].detach().zero_()
        try:
            found = gradients_of(loss, inputs)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert_close(found, expected)


@each_op(slow=True, differentiable=True)
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_names_the_forward_call(case):
    function, inputs, expected = case
    with torch.autograd.detect_anomaly():
        assert_close(gradients_of(loss_of(function(*inputs)), inputs), expected)
        out = outputs(function(*inputs))[0]
        with (
            pytest.warns(match="(?s)Traceback of forward call.*test_anomaly_mode"),
            pytest.raises(RuntimeError, match="returned nan values"),
        ):
            out.backward(torch.full_like(out, torch.nan))


@each_op(slow=True, differentiable=True)
def test_the_profiler_sees_both_passes(info, case):
    function, inputs, _ = case
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = function(*inputs)
        gradients_of(loss_of(result), inputs)
    names = {event.name for event in profiler.events()}
    assert outputs(result)[0].grad_fn.name() in names
    is_ours = inputs[0].dtype not in info.torch_only
    assert any(name.startswith("tfops::_") for name in names) == is_ours


@each_differentiable_op
def test_threads_share_one_graph(case):
    function, inputs, expected = case
    loss = loss_of(function(*inputs))
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: gradients_of(loss, inputs, retain_graph=True), range(6)):
            assert_close(found, expected)


@each_op(slow=True, differentiable=True)
def test_compiled_autograd(case):
    function, inputs, expected = case
    torch.compiler.reset()
    for _ in range(2):  # the second is served from its cache
        loss = loss_of(function(*inputs))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            assert_close(gradients_of(loss, inputs), expected)
