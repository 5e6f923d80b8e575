"""Calls from several threads at once, and from DataLoader workers, give the usual bits."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import OPS, bind_constants, gradients, loss_of, requiring_grad

THREADS = 4


def forward_and_backward(function, args):
    args = requiring_grad(args)
    out = function(*args)
    return out, gradients(out, args, torch.ones_like)[0]


def without_autograd(function, args):
    with torch.inference_mode():
        return function(*args)


def per_example_gradients(function, args):
    bound, (x, *rest) = bind_constants(function, args)
    return torch.vmap(torch.func.grad(lambda x: loss_of(bound(x, *rest))))(torch.stack([x, -x]))


def decode(start):
    def step(index, state, states):
        return index + 1, state.sin(), states.write(index, state)

    loop_vars = 0, start, tfops.TensorArray(start.dtype, size=0, dynamic_size=True)
    states = tfops.while_loop(lambda index, *_: index < 5, step, loop_vars)[2]
    return tfops.scan(torch.mul, states.stack())


def large_calls(seed):
    """Large enough for the thread pool and for kept scratch memory, with sizes that differ."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    rows, images = draw(40_000 + 999 * seed, 16), draw(8 + seed, 48, 48, 32)
    ids = (draw(len(rows)).abs() * 1000).long()
    segments = tfops.Segments(ids, 8000)
    return [
        (tfops.unsorted_segment_max, (rows, ids, 8000)),
        (lambda x: tfops.segment_reduce(x, segments, "mean", indices=ids.flip(0)), (rows,)),
        (tfops.max_pool, (images, 3, 2, "SAME")),
        (tfops.avg_pool, (images, 3, 1, "SAME")),
        (tfops.fused_batch_norm, (images, draw(32), draw(32))),
    ]


@pytest.fixture
def in_threads():
    """Runs each list of jobs in its own thread, and compares with running them one by one."""

    def run(lists):
        expected = [[job() for job in jobs] for jobs in lists]
        start = threading.Barrier(len(lists))

        def work(jobs):
            start.wait()
            return [job() for job in jobs]

        with ThreadPoolExecutor(len(lists)) as pool:
            assert_close(list(pool.map(work, lists)), expected, rtol=0, atol=0, equal_nan=True)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that threads also take turns inside our Python code
    yield run
    sys.setswitchinterval(interval)


def test_every_op_in_every_mode_at_once(in_threads):
    calls = [(info.function, info.sample(torch.float32)) for info in OPS if info.differentiable]
    modes = forward_and_backward, without_autograd, per_example_gradients
    calls.append((decode, (torch.randn(3),)))
    jobs = [functools.partial(mode, *call) for call in calls for mode in modes]
    in_threads([jobs[first:] + jobs[:first] for first in range(THREADS)])


@pytest.mark.kernel
def test_large_calls_at_once(in_threads, set_threads):
    set_threads(2)
    calls = [large_calls(seed) for seed in range(THREADS)]
    in_threads([[functools.partial(forward_and_backward, *c) for c in own * 2] for own in calls])


def test_an_error_stays_in_its_thread(in_threads):
    def job(last):
        try:
            return tfops.unsorted_segment_sum(torch.ones(3), [0, 1, last], 2)
        except IndexError as error:
            return torch.tensor(list(str(error).encode()))

    in_threads([[functools.partial(job, last)] * 200 for last in range(THREADS)])


def test_eager_calls_while_another_thread_compiles():
    def eager_calls():
        array = tfops.TensorArray(torch.float32, 1, clear_after_read=True).write(0, 1.0)
        array.read(0)
        with pytest.raises(ValueError, match="clear"):
            array.read(0)
        reversed_ids = np.array([0, 1])[::-1]
        return decode(torch.ones(2)), tfops.unsorted_segment_sum([1, 2], reversed_ids, 2)

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(eager_calls).result())
        return graph

    found = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert_close(found, [eager_calls()])


class Results(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        calls = [*large_calls(seed), (decode, (torch.ones(3),))]
        found = [forward_and_backward(*call) for call in calls]
        # Small enough for a container's shared memory, and exact in any order.
        leaves = torch.utils._pytree.tree_leaves(found)
        return torch.stack([leaf.detach().view(torch.int32).sum() for leaf in leaves])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_data_loader_workers(start, set_threads):
    set_threads(2)  # so the parent has used the thread pool, which a fork does not copy
    expected = [Results()[index] for index in range(2)]
    options = {"num_workers": 2, "multiprocessing_context": start, "timeout": 120}
    assert_close(list(torch.utils.data.DataLoader(Results(), None, **options)), expected)


@pytest.mark.native  # only the kernels promise this; the portable forms add as torch does
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("large", "small"), [((100_003,), ()), ((3001, 35), (35,))])
def test_the_gradient_of_a_broadcast_operand_ignores_the_threads(large, small, dtype, set_threads):
    x, grad = torch.rand(2, *large, dtype=dtype) + 1
    operand = (torch.rand(small, dtype=dtype) + 1).requires_grad_()
    functions = [
        *(functools.partial(f, x) for f in (tfops.pow, tfops.realdiv, tfops.squared_difference)),
        lambda y: tfops.realdiv(y, x),
    ]
    if not dtype.is_complex:
        functions += [
            lambda y: tfops.batch_normalization(x, x.flip(0), x, y, None, 0.1),
            lambda y: tfops.batch_normalization(x, y, x, None, y, 0.1),
            lambda y: tfops.batch_normalization(y, x, x, None, None, 0.1),
        ]
    for function in functions:
        found = []
        for threads in 1, 2, 3:
            set_threads(threads)
            found += torch.autograd.grad(function(operand), operand, grad)
        assert all(torch.equal(found[0], other) for other in found)
        whole = operand.detach().expand(large).clone().requires_grad_()
        expected = torch.autograd.grad(function(whole), whole, grad)[0].sum_to_size(small)
        assert_close(found[0], expected, rtol=1e-4, atol=1e-2)
