"""A large result reuses the memory of an earlier one, and is still an ordinary tensor."""

import copy
import io
import os
import threading

import pytest
import torch

import torch_tfops as tfops
from torch_tfops._torch import accelerator

pytestmark = pytest.mark.skipif(not accelerator.MODULE, reason=accelerator.WHY_NOT)

MEGABYTE = 2**20


def threes(megabytes=4):
    count = megabytes * MEGABYTE // 4
    return tfops.tanh_grad(torch.full([count], 0.5), torch.full([count], 4.0))


def test_memory_is_reused_only_once_its_last_view_is_gone():
    accelerator.MODULE.release_kept_memory()
    view = threes()[1:]
    address = view.data_ptr() - 4
    other = threes().zero_()
    assert other.data_ptr() != address and view.eq(3).all()
    thread = threading.Thread(target=[view].clear)
    del view
    thread.start()
    thread.join()
    assert threes().data_ptr() == address


def test_a_reused_block_starts_a_sum_from_zero():
    threes()
    sums = tfops.unsorted_segment_sum(torch.ones(1, 1024), torch.tensor([5]), 1024)
    assert sums.sum() == 1024


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resize_(2 * len(x))[: len(x) // 2],
        torch.Tensor.share_memory_,
        torch._lazy_clone,
        copy.deepcopy,
        saved,
        lambda x: torch.from_numpy(x.numpy()),
        torch.from_dlpack,
    ],
)
def test_a_result_is_an_ordinary_tensor(change):
    changed = change(threes())
    threes().zero_()
    assert changed.shape == (MEGABYTE,) and changed.eq(3).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own():
    kept = threes()
    threes()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        kept.zero_()
        os._exit(0 if threes().eq(3).all() else 1)
    assert os.waitpid(child, 0)[1] == 0 and kept.eq(3).all()


def test_what_is_kept_is_bounded():
    [threes(40) for _ in range(8)]
    assert 200 * MEGABYTE <= accelerator.MODULE.release_kept_memory() <= 256 * MEGABYTE
