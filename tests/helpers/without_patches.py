"""Runs a program for each patch, in a forked process where the patch's target has another name.

It prints a line of JSON for each: the name, our warnings, and any error.
"""

import json
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch._inductor.compile_fx  # once, before the forks
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops._torch import lazy, patches

IDS = torch.tensor([1, 0, 1])


def assert_trains_as_eagerly(function, x, **options):
    x.requires_grad_()
    found, expected = torch.compile(function, **options)(x), function(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (found, expected)))


def messages(x):
    return tfops.unsorted_segment_sum(x[IDS], IDS, 2)


def passes_messages():
    assert_trains_as_eagerly(messages, torch.randn(2, 3), fullgraph=True)


def keys_every_graph():
    passes_messages()
    assert tfops.__version__ in torch.compiler.config.cache_key_tag


def refuses_only_a_changed_input():
    def changes(x, scale):
        out = torch.where(scale > 0, messages(x), 0.0)
        scale.add_(1)
        return out

    passes_messages()
    with pytest.raises(Exception, match="refuses to train a graph that changes an input"):
        torch.compile(changes)(torch.ones(2, 3, requires_grad=True), torch.ones(3))


def convolves():
    filters = torch.randn(3, 3, 8, 8)
    image = torch.randn(2, 9, 9, 8)
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    assert_trains_as_eagerly(lambda x: tfops.conv2d(x, filters, 1, "SAME"), image, **options)


def convolves_any_size():
    def convolve(x):
        return tfops.conv2d(x, torch.ones(3, 3, 2, 1), 1, "VALID")

    compiled = torch.compile(convolve, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(torch.ones(2, 9, 8, 2)).eq(18).all()


def runs_a_loop_eagerly():
    def program(x):
        return tfops.scan(torch.mul, messages(x))

    assert_trains_as_eagerly(program, torch.randn(2, 3), backend="aot_eager")
    torch.compiler.reset()
    with pytest.raises(Exception, match="loops run eagerly"):
        torch.compile(program, backend="eager", fullgraph=True)(torch.ones(2, 3))


def lowers_a_loop():
    class Product(torch.nn.Module):
        def forward(self, x):
            return tfops.foldl(torch.mul, x)

    x = torch.tensor([2.0, 3.0, 4.0])
    program = torch.export.export(Product(), (x,))
    assert tfops.export.lower(program, differentiable=False).module()(x) == 24


def takes_a_jacobian():
    x = torch.tensor([3.0], requires_grad=True)
    assert tfops.jacobian(x * x, x).tolist() == [[6]]


def aggregates():
    from torch_tfops.pyg import SumAggregation

    assert SumAggregation()(torch.ones(3, 1), IDS).tolist() == [[1], [2]]


PROGRAMS = {
    "cache key": keys_every_graph,
    "fusions": passes_messages,
    "changed inputs": refuses_only_a_changed_input,
    "image layouts": convolves,
    "convolution backward": convolves,
    "stride products": torch.no_grad()(convolves_any_size),
    "loops in Dynamo": runs_a_loop_eagerly,
    "rebinding": runs_a_loop_eagerly,
    "loop variables as inputs": lowers_a_loop,
    "loops in Inductor": runs_a_loop_eagerly,
    "cond strides": runs_a_loop_eagerly,
    "while_loop writes": runs_a_loop_eagerly,
    "nested loops in ONNX": lowers_a_loop,
    "retain_grad": takes_a_jacobian,
    "FusedAggregation": aggregates,
    "speculate_subgraph": runs_a_loop_eagerly,  # one of the names that a row needs
}


def run_without(name):
    if name in patches.PATCHES:
        row = patches.PATCHES[name]
        patches.PATCHES[name] = row._replace(target=row.target.replace(":", ":renamed"))
    else:
        lazy.NAMES[name] += "_renamed"
    error = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            PROGRAMS[name]()
        except BaseException:  # pytest's failures are not Exceptions
            error = traceback.format_exc()
    lines = [str(x.message) for x in caught if str(x.message).startswith("torch_tfops:")]
    print(json.dumps([name, lines, error]), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        if os.fork() == 0:
            run_without(name)
            os._exit(0)
        os.wait()
