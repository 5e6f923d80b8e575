"""What only CUDA tensors meet on their way to a kernel: its autocast, and waits for the GPU."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_tfops as tfops
from tests.helpers.cuda.calls import CALLS, CONVOLUTIONS
from tests.helpers.cuda.fakes import OpLog, WaitError, cuda_autocast, fake_cuda, run_backward_rules
from tests.helpers.op_table import (
    bind_constants,
    each_op,
    is_differentiable,
    outputs,
    requiring_grad,
)
from tests.tensor_array.test_tensor_array_functional import CASES
from torch_tfops._core.arguments import as_tensor, as_tensor_like
from torch_tfops._core.primitive import PRIMITIVES

HALVES = [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
CUDA = torch.DispatchKeySet(torch.DispatchKey.CUDA)
ARRAY_CASES = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.label}")


def log_of(function, args, context=contextlib.nullcontext, derivatives=False):
    with fake_cuda() as to_gpu:
        args = to_gpu(args)
        with context(), OpLog() as log:
            function(*args)
            if derivatives:
                bound, inputs = bind_constants(function, args)
                torch.func.jvp(bound, inputs, inputs)
                for out in outputs(function(*requiring_grad(args))):
                    run_backward_rules(out.grad_fn)
    return log


def assert_autocast_changes_no_op(function, args, autocast_dtype, **options):
    found = log_of(function, args, lambda: cuda_autocast(autocast_dtype), **options)
    assert found.calls == log_of(function, args, **options).calls


def in_dtype(args, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if is_differentiable(x) else x, args)


@each_op()
def test_autocast_changes_no_op_and_nothing_waits(info):
    args = info.sample(torch.float16)
    options = {"derivatives": info.differentiable}
    assert_autocast_changes_no_op(info.function, args, torch.bfloat16, **options)


@each_op(slow=True)
def test_no_sample_waits_or_calls_an_op_that_graphs_leave_out(info):
    for dtype in {info.dtypes[0], info.dtypes[-1]}:
        for args in info.samples(dtype, "cpu"):
            # Torch 2.11 cannot split a fake tensor that has no rows.
            if all(arg.numel() for arg in args if isinstance(arg, torch.Tensor)):
                assert log_of(info.function, args).tagged == []


@pytest.mark.parametrize("name", CALLS)
def test_nor_do_the_functions_that_the_table_lacks(name):
    function, *args = CALLS[name]
    args = in_dtype(tuple(args), torch.float16)
    assert_autocast_changes_no_op(function, args, torch.bfloat16, derivatives=True)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_follows_autocast_and_does_not_wait(name):
    function, *args = CONVOLUTIONS[name]
    log = log_of(function, (*args,), lambda: cuda_autocast(torch.bfloat16))
    dtypes = [dtypes for op, dtypes in log.calls if "convolution" in op.name()]
    assert dtypes == [[torch.bfloat16] * 2]


@ARRAY_CASES
@pytest.mark.parametrize(("dtype", "autocast_dtype"), HALVES)
def test_the_array_ops_wait_only_in_tagged_ops_and_ignore_autocast(case, dtype, autocast_dtype):
    args = in_dtype(case.args, dtype)
    if any(case.symbolic):
        with pytest.raises(WaitError, match="_tensor_array_range"):
            log_of(case.op, args)
    else:
        assert_autocast_changes_no_op(case.op, args, autocast_dtype)


@pytest.mark.parametrize(("dtype", "autocast_dtype"), HALVES)
def test_an_array_ignores_autocast(dtype, autocast_dtype):
    def use(x, index):
        empty = tfops.TensorArray(dtype, 3, device=x.device)
        empty.unstack(x).write(1, x[0]).read(2)
        empty.write(index, x[1]).stack()
        tfops.scan(torch.add, x)

    args = torch.ones(3, 2, dtype=dtype), torch.tensor(1)
    assert_autocast_changes_no_op(use, args, autocast_dtype)


def test_a_portable_form_ignores_autocast():
    def softplus(x):  # as the kernel of a plain call, which the log does not hide
        return PRIMITIVES["_elementwise"].overload.redispatch(CUDA, x, "softplus")

    assert_autocast_changes_no_op(softplus, (torch.ones(2).half(),), torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"unbiased_variance": True}])
@pytest.mark.parametrize("mask", [None, torch.ones(4, dtype=torch.bool)])
def test_the_batch_norm_layer_ignores_autocast(options, mask):
    def use(x, mask):
        layer = tfops.nn.BatchNormalization(num_features=3, device=x.device, **options)
        with torch.no_grad():
            return layer(x, mask=mask), layer.eval()(x)

    assert_autocast_changes_no_op(use, (torch.ones(4, 3).half(), mask), torch.bfloat16)


@each_op()
def test_a_python_number_is_not_copied_to_the_gpu(info):
    for args in info.samples(info.dtypes[0], "cpu"):
        places = [place for place, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        for place in places:
            if args[place].ndim == 0 and len(places) > 1:
                number = args[place].item()
                log_of(info.function, (*args[:place], number, *args[place + 1 :]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tfops.pow(2, x),
        lambda x: tfops.realdiv(x, np.float32(2)),
        lambda x: tfops.squared_difference(x, np.array(2)),
        lambda x: tfops.batch_normalization(x, 0, 1.0, None, 2, 0.001),
        lambda x: tfops.square([x[0], 2.0]),
        lambda x: tfops.segment_max(x, x.long(), 2, empty_value=-1),
        lambda x: tfops.TensorArray(x.dtype, 1, device=x.device).write(0, 2.0).stack(),
    ],
)
def test_nor_is_any_other_number(call):
    log_of(call, (torch.ones(3),))


@pytest.mark.parametrize(
    ("number", "dtype", "expected"),
    [
        (1e10, torch.float16, torch.inf),
        (0.1, torch.float64, 0.1),
        (2**64 - 1, torch.uint64, 2**64 - 1),
        (np.float32(0.1), torch.float64, float(np.float32(0.1))),
        (1 + 2j, torch.complex64, 1 + 2j),
        (True, None, True),
    ],
)
def test_a_filled_number_has_the_value_of_a_copied_one(number, dtype, expected, monkeypatch):
    monkeypatch.setattr(torch, "full", lambda *a, full=torch.full, device, **k: full(*a, **k))
    gpu = torch.device("cuda")
    found = as_tensor_like("", "", number, dtype, gpu) if dtype else as_tensor("", "", number, gpu)
    assert (found.item(), found.dtype) == (expected, dtype or torch.bool)


def test_the_log_notices_a_copy_and_a_read():
    for call in lambda x: tfops.pow(x, [1.0, 2.0]), lambda x: x.tolist(), lambda x: x.cpu():
        with pytest.raises(WaitError):
            log_of(call, (torch.ones(2),))


@pytest.mark.parametrize(
    "name",
    [
        "_segment_ids_from_offsets",
        "_segment_distinct",
        "_segment_sorted_lookup",
        "_segment_sparse_gradient",
        "_tape_add",
        "_tape_join",
        "_tape_piece",
        "_tensor_array_checked_lengths",
        "_tensor_array_range",
    ],
)
def test_an_op_that_reads_on_the_host_is_tagged(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.tfops, name).default.tags
