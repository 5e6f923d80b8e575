"""TensorArray, used eagerly."""

import copy
import cProfile
import pickle
import pstats
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import torch_tfops as tfops
from tests.helpers.op_info import COMPLEX, FLOATS, INTEGERS
from torch_tfops import TensorArray

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
F32 = torch.float32


def filled(rows=3, **options):
    return TensorArray(F32, rows, **options).unstack(torch.arange(2.0 * rows).reshape(rows, 2))


@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 40) | st.integers(0, 1100))))
def test_every_version_keeps_its_own_contents(writes):
    versions = [(TensorArray(torch.int64, dynamic_size=True, element_shape=()), [])]
    for value, (version, index) in enumerate(writes, 1):
        array, model = versions[version % len(versions)]
        model = model + [0] * (index + 1 - len(model))
        model[index] = value
        versions.append((array.write(index, value), model))
    for array, model in versions:
        assert array.stack().tolist() == model
        assert array.size() == len(model)


@pytest.mark.parametrize("rows", [0, 1, 32, 33, 1024, 1025])
def test_unstack_then_stack(rows):
    expected = torch.arange(2.0 * rows).reshape(rows, 2)
    assert_close(filled(rows).stack(), expected)
    assert_close(tree_leaves(filled(rows)), list(expected))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *COMPLEX, torch.bool])
def test_every_dtype(dtype, device):
    value = torch.tensor([1, 0, 1]).to(dtype).to(device)
    expected = torch.tensor([[0, 0, 0], [1, 0, 1]]).to(dtype).to(device)
    assert_close(TensorArray(dtype, 2).write(1, value).stack(), expected)


@pytest.mark.parametrize("form", [int, np.int32, np.array, torch.tensor])
def test_indices_and_sizes_in_any_form(form):
    array = TensorArray(F32, form(3)).write(form(1), 5)
    assert array.read(form(1)) == 5
    assert_close(array.size(), torch.tensor(3, dtype=torch.int32))


@pytest.mark.parametrize(
    "indices",
    [[2, 1], (2, 1), range(2, 0, -1), np.array([1, 2])[::-1], torch.tensor([2, 1]).int()],
)
def test_lists_of_indices_in_any_form(indices):
    array = TensorArray(F32, 3).scatter(indices, [7.0, 8.0])
    assert array.stack().tolist() == [0, 8, 7]
    assert array.gather(indices).tolist() == [7, 8]


def test_numbers_are_not_rounded_on_the_way_in():
    array = TensorArray(torch.float64, 2).write(0, 0.1).write(1, np.float64(0.3))
    assert array.stack().tolist() == [0.1, 0.3]


def test_a_huge_size_costs_nothing():
    assert TensorArray(F32, 10**9).write(10**9 - 1, 2.0).read(10**9 - 1) == 2


def test_unstack_and_split_resize_only_a_dynamic_array():
    ones = torch.ones(1, 2)
    assert filled().unstack(ones).stack().tolist() == [[1, 1], [2, 3], [4, 5]]
    assert filled(dynamic_size=True).unstack(ones).stack().tolist() == [[1, 1]]
    assert TensorArray(F32, dynamic_size=True).split(torch.ones(4), [1, 3]).size() == 2


def test_elements_may_differ_in_rows():
    value = torch.arange(10.0).reshape(5, 2)
    array = TensorArray(F32, 4, infer_shape=False).split(value, [2, 0, 3])
    assert [array.read(i).shape[0] for i in range(4)] == [2, 0, 3, 0]
    assert_close(array.concat(), value)
    assert_close(array.write(1, value[:1]).concat(), value[[0, 1, 0, 2, 3, 4]])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("lengths", [[2], [1, 1], [2, 0], torch.tensor([1, 1])], ids=str)
def test_a_short_split_gains_no_rows(lengths, is_compiled):
    def rejoined(value):
        array = TensorArray(F32, 3, infer_shape=False).split(value, lengths)
        return array.concat(), array.write(2, value[:1]).concat()

    torch.compiler.reset()
    run = torch.compile(rejoined, backend="eager", fullgraph=True) if is_compiled else rejoined
    assert [rows.tolist() for rows in run(torch.tensor([1.0, 2.0]))] == [[1, 2], [1, 2, 1]]


def test_unwritten_elements_follow_the_shapes_that_remain():
    array = TensorArray(F32, 3, clear_after_read=True, infer_shape=False)
    for index, rows, expected in (0, 2, 2), (1, 3, 0), (0, 3, 3), (0, 1, 0):
        array = array.write(index, torch.ones(rows, 4))
        assert array.gather([2]).shape == (1, expected, 4)
    array.read(1)
    assert array.gather([2]).shape == (1, 1, 4)


def test_reading_unwritten_elements_is_linear():
    def calls(steps):
        array, profile = TensorArray(F32, steps + 1, infer_shape=False), cProfile.Profile()
        with profile:
            for index in range(steps):
                array = array.write(index, torch.ones(1 + index % 2))
                array.read(index + 1)
        return pstats.Stats(profile).total_calls

    assert calls(400) < 4.4 * calls(100)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_the_largest_index_of_a_narrow_dtype_grows_an_array(dtype):
    def sizes(index):
        empty = TensorArray(F32, dynamic_size=True)
        arrays = empty.write(index, 1.0), empty.scatter(index.unsqueeze(0), [1.0])
        return [(array.size(), array.read(index)) for array in arrays]

    last = 127 if dtype == torch.int8 else 255
    indices = torch.tensor([last, 3], dtype=dtype)
    expected = torch.tensor([last + 1, 4], dtype=torch.int32), torch.ones(2)
    assert_close(vmap(sizes)(indices), [expected] * 2)
    torch.compiler.reset()
    compiled = torch.compile(sizes, backend="eager", fullgraph=True)
    assert_close(compiled(indices[0]), [(expected[0][0], expected[1][0])] * 2)


def test_a_size_beyond_int32_is_refused():
    with pytest.raises(ValueError, match="2147483648 does not fit in int32"):
        grown = vmap(lambda index: TensorArray(F32, dynamic_size=True).write(index, 1.0).size())
        grown(torch.tensor([2**31 - 1], dtype=torch.int32))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lists_of_index_tensors(is_compiled):
    def run(values):
        array = TensorArray(F32, 2).unstack(values)

        def loop_fn(i):
            swapped = array.scatter((1 - i, i.to(torch.uint8)), values).stack()
            return array.gather([i]), array.gather([1, i]), swapped

        return tfops.pfor(loop_fn, 2, False)

    torch.compiler.reset()
    run = torch.compile(run, backend="eager", fullgraph=True) if is_compiled else run
    found = [result.tolist() for result in run(torch.tensor([5.0, 6.0]))]
    assert found == [[[5], [6]], [[6, 5], [6, 6]], [[6, 5], [5, 6]]]


def test_empty_results():
    assert TensorArray(F32, 0).stack().shape == (0,)
    assert TensorArray(F32, 0, element_shape=(2, 3)).stack().shape == (0, 2, 3)
    assert TensorArray(F32, 0, element_shape=(-1, 3)).concat().shape == (0, 3)
    assert filled().gather([]).shape == (0, 2)
    assert_close(filled().scatter([], torch.ones(0, 2)).stack(), filled().stack())


def test_writes_to_a_gradient_array_add():
    array = filled(dynamic_size=True)
    sums = array.grad("a").write(0, [1.0, 2.0]).scatter([0, 0], torch.ones(2, 2))
    assert sums.unstack(torch.ones(2, 2)).stack().tolist() == [[4, 5], [1, 1], [0, 0]]
    assert array.grad("a").stack().tolist() == [[0, 0]] * 3
    with pytest.raises(IndexError, match="index 3 is out of range"):
        sums.write(3, [1.0, 1.0])
    ragged = TensorArray(F32, 2).split(torch.ones(3), [1, 2]).grad("a")
    assert ragged.write(1, [1.0, 2.0]).concat().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"shape \[1\] to element 1, of shape \[2\]"):
        ragged.write(1, [1.0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_changing_a_tensor_in_place_leaves_the_array_alone(mode):
    with mode():
        value = torch.ones(1, 1)
        array = TensorArray(F32, 1, infer_shape=False)
        written = [array.write(0, value[0]), array.unstack(value), array.scatter([0], value)]
        written.append(array.split(value[0], [1]))
        value.numpy()[...] = 7
        for array in written:
            for result in array.read(0), array.stack(), array.concat(), array.gather([0]):
                result.add_(1)
            assert array.stack().tolist() == [[1]]


def test_a_dropped_write_warns():
    array, ones = TensorArray(F32, 2), torch.ones(2)
    with pytest.warns(UserWarning, match="never used") as caught:
        array.write(0, 1.0)
        array.write(0, 1.0).write(1, 1.0)
        array.unstack(ones)
        array.scatter([0, 1], ones)
        array.split(ones, [1, 1])
        [array.write(0, 1.0) for _ in range(1)]
    assert [warning.filename for warning in caught] == [__file__] * 6


def test_a_kept_write_does_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        empty = TensorArray(F32, 2)
        empty.write(0, 1.0).stack()
        tfops.while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, a.write(i, 1.0)), (0, empty))
        array = TensorArray(F32, 2)
        for i in range(2):
            array = array.write(i, 1.0)
        del array
    assert not caught


def test_pack_and_unpack_name_their_replacements():
    with pytest.warns(DeprecationWarning, match="use TensorArray.unstack"):
        array = TensorArray(F32, 2).unpack([1.0, 2.0])
    with pytest.warns(DeprecationWarning, match="use TensorArray.stack") as caught:
        assert array.pack().tolist() == [1, 2]
    assert caught[0].filename == __file__


def test_clear_after_read():
    array = filled(clear_after_read=True)
    twin = array.identity()
    assert array.read(1).tolist() == [2, 3]
    for use in lambda: array.read(1), array.stack, array.concat, lambda: array.gather([1]):
        with pytest.raises(ValueError, match="element 1 was cleared"):
            use()
    assert array.write(1, [9.0, 9.0]).read(1).tolist() == [9, 9]
    assert_close(twin.stack(), filled().stack())


def test_close():
    array = filled()
    twin = array.identity()
    array.close()
    for use in lambda: array.read(0), array.stack, lambda: array.write(0, [1.0, 1.0]):
        with pytest.raises(ValueError, match="the array is closed"):
            use()
    assert array.size() == 3
    assert repr(array) == "TensorArray(torch.float32, closed)"
    assert_close(twin.stack(), filled().stack())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: a.read(3), IndexError, "read: index 3 is out of range for an array of size 3"),
        (lambda a: a.read(-1), IndexError, "index -1"),
        (lambda a: a.read(1.0), TypeError, "index must be an integer, got 1.0"),
        (lambda a: a.read(torch.tensor([1])), ValueError, r"one integer, .* shape \[1\]"),
        (lambda a: a.write(torch.tensor(3), [1.0, 1.0]), IndexError, "write: index 3"),
        (lambda a: a.write(0, torch.ones(2).double()), ValueError, "float32, got torch.float64"),
        (lambda a: a.write(0, [1j, 1j]), ValueError, "float32, got torch.complex64"),
        (lambda a: a.write(0, torch.ones(3)), ValueError, r"shape \[2\], got \[3\]"),
        (lambda a: a.write(0, torch.ones(2, device="meta")), ValueError, "on cpu, got meta"),
        (lambda a: a.write(0, "one"), TypeError, "value must be a tensor"),
        (lambda a: a.gather([0, -1]), IndexError, "gather: index -1"),
        (lambda a: a.gather([0, 0, 4]), IndexError, "gather: index 4"),
        (lambda a: a.gather([0.5]), ValueError, "indices must be a list of integers"),
        (lambda a: a.scatter([0, 5], torch.ones(2, 2)), IndexError, "scatter: index 5"),
        (lambda a: a.scatter([0], torch.ones(2, 2)), ValueError, r"1 indices .* \[2, 2\]"),
        (lambda a: a.unstack(torch.ones(4, 2)), IndexError, "4 elements do not fit .* size 3"),
        (lambda a: a.unstack(torch.ones(())), ValueError, "got a scalar"),
        (lambda a: a.split(torch.ones(5), [2, 2]), ValueError, "the 5 rows .* add up to 4"),
        (lambda a: a.split(torch.ones(1), [2, -1]), ValueError, r"lengths\[1\] .* got -1"),
        (lambda a: a.split(torch.ones(3), [2, 1]), ValueError, r"shape \[2\], got \[1\]"),
    ],
)
def test_bad_input_leaves_the_array_as_it_was(use, error, message):
    array = filled()
    with pytest.raises(error, match=message):
        use(array)
    assert_close(array.stack(), filled().stack())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: TensorArray("float32", 1), "dtype must be a torch.dtype, got 'float32'"),
        (lambda: TensorArray(F32), "pass a size"),
        (lambda: TensorArray(F32, -1), "size must not be negative, got -1"),
        (lambda: TensorArray(F32, 1, element_shape=3), "element_shape must be a sequence"),
        (lambda: TensorArray(F32, 1, element_shape=[-2]), r"negative, got \[-2\]"),
        (lambda: TensorArray(F32, 2).read(1), "unwritten element 1 .* Pass element_shape"),
        (lambda: TensorArray(F32, 1).write(0, 1.0).concat(), "element 0 is a scalar"),
        (lambda: TensorArray(torch.int64, 1).write(0, 0.5), "int64, got torch.float32"),
        (
            lambda: TensorArray(F32, 2).split(torch.ones(3), [1, 2]).stack(),
            r"element 0, of shape \[1\], with element 1, of shape \[2\]",
        ),
    ],
)
def test_other_errors(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def every_method(x):
    array = TensorArray(x.dtype, 4).unstack(x).write(0, x[1].sin())
    array = array.scatter([3, 1, 3], x.square())
    pieces = TensorArray(x.dtype, 2).split(array.concat(), [3, 5])
    summed = array.grad("source").write(0, x[0]).write(0, x[2].cos())
    parts = array.read(1), array.read(1), array.gather([3, 0, 3]), pieces.read(1), summed.stack()
    return torch.cat([part.flatten() for part in parts])


def test_derivatives(device):
    x = torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(every_method, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(every_method, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32])
def test_autocast_changes_nothing(dtype, device):
    def results():
        x = torch.arange(6, dtype=dtype, device=device).reshape(3, 2)
        array = TensorArray(dtype, 3).unstack(x)
        return array.stack(), array.concat(), array.gather([0, 0]), tfops.scan(torch.add, x)

    with torch.autocast(device, torch.bfloat16):
        found = results()
    assert_close(found, results(), rtol=0, atol=0)


def test_half_precision_gradients_of_a_repeated_index_add_in_float32():
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    TensorArray(x.dtype, 1).unstack(x).gather([0] * 1024).sum().backward()
    assert x.grad == 1024


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("dynamic_size", [False, True])
def test_vmap_over_values_and_indices(in_dims, dynamic_size, device):
    def loss(x, indices):
        array = TensorArray(F32, 4, dynamic_size).scatter(indices, x).write(indices[1], x[0].sin())
        pieces = TensorArray(F32, 3).split(torch.cat([x, x])[:4], indices)
        parts = array.stack(), array.gather(indices), array.read(indices[0]), pieces.concat()
        values = torch.cat([part.flatten() for part in parts])
        return values.cumsum(0).sin().sum(), values

    function = grad(loss, has_aux=True)
    batch = torch.randn(2, 3, 2, device=device), torch.tensor([[0, 3, 1], [1, 2, 1]], device=device)
    args = [arg if dim == 0 else arg[0] for arg, dim in zip(batch, in_dims, strict=True)]
    members = [
        function(*[arg[k] if dim == 0 else arg for arg, dim in zip(args, in_dims, strict=True)])
        for k in range(2)
    ]
    assert_close(vmap(function, in_dims)(*args), tree_map(lambda *t: torch.stack(t), *members))


def test_vmap_members_keep_their_own_sizes():
    def grown(index):
        return TensorArray(F32, dynamic_size=True).write(index, 1.0)

    indices = torch.tensor([0, 2])
    assert vmap(lambda i: grown(i).size())(indices).tolist() == [1, 3]
    with pytest.raises(ValueError, match="from 1 to 3 rows"):
        vmap(lambda i: grown(i).stack())(indices)
    for read in lambda i: grown(i).read(1), lambda i: grown(i).read(2 - i):
        with pytest.raises(IndexError, match="size 1"):
            vmap(read)(indices)


def test_it_is_a_pytree_of_its_elements():
    array = TensorArray(F32, 3).write(2, [1.0, 2.0])
    leaves, structure = tree_flatten(array)
    assert_close(leaves, [torch.tensor([1.0, 2.0])])
    assert_close(tree_unflatten(leaves, structure).stack(), array.stack())
    assert tree_flatten(tree_map(lambda _: 0, array))[1] == structure
    assert_close(tree_map(lambda t: t.double().sum(), array).stack(), array.stack().sum(1).double())
    assert grad(lambda a: a.read(2).square().sum())(array).stack()[2].tolist() == [2, 4]
    assert_close(vmap(lambda a: a.write(0, a.read(2)))(array).read(0), leaves[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies(duplicate):
    assert_close(duplicate(filled()).stack(), filled().stack())


def test_repr():
    array = TensorArray(F32, 0, True, infer_shape=False, element_shape=[-1, 2], device="meta")
    array = array.write(1, torch.ones(3, 2, device="meta"))
    assert repr(array) == (
        "TensorArray(torch.float32, size=2, dynamic_size=True, infer_shape=False, "
        "element_shape=(None, 2), device='meta', written=1)"
    )


class ElementCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count += sum(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        return result


def copy_by_while_loop(xs, count):
    source = TensorArray(F32, len(xs)).unstack(xs)
    return tfops.while_loop(
        lambda i, out: i < count,
        lambda i, out: (i + 1, out.write(i, source.read(i))),
        (0, TensorArray(F32, len(xs))),
    )[1].stack()


@pytest.mark.parametrize(
    "loop",
    [
        lambda xs: copy_by_while_loop(xs, len(xs)),
        lambda xs: vmap(copy_by_while_loop, (None, 0))(xs, torch.tensor([2, len(xs)])),
        lambda xs: tfops.scan(torch.add, xs),
    ],
    ids=["while_loop", "vmap", "scan"],
)
def test_the_work_is_linear(loop):
    def work(steps):
        with ElementCounter() as counter:
            loop(torch.ones(steps, 16, requires_grad=True)).sum().backward()
        return counter.count

    assert work(80) < 4.4 * work(20)
