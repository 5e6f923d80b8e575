"""Our rewrites, and the digest of our rules in the cache's key, touch only graphs with our ops."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import torch_tfops as tfops
from tests.helpers.inductor_graphs import Compiled
from torch_tfops._torch import rewriting

IDS = torch.tensor([1, 0, 1])


def ours(x):
    return tfops.unsorted_segment_sum(x, IDS, 2)


def is_cached(function):
    torch.compiler.reset()
    counters.clear()
    torch.compile(function, fullgraph=True)(torch.ones(3, 3))
    return counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize(("function", "has_our_ops"), [(ours, True), (lambda x: x @ x, False)])
def test_another_version_or_other_rules_miss_both_caches(function, has_our_ops, monkeypatch):
    with fresh_cache():
        assert [is_cached(function), is_cached(function)] == [False, True]
        for change in (
            (tfops, "__version__", "99"),
            (rewriting, "digest_of_rules", lambda: "edited"),
        ):
            monkeypatch.setattr(*change)
            assert is_cached(function) != has_our_ops
            assert counters["inductor"]["fxgraph_cache_miss"] == has_our_ops


def test_torchs_own_key_still_ignores_the_rules_of_an_op():
    """When this fails, the patch of the key can go."""
    with torch.library._scoped_library("tfops_test", "DEF") as library, fresh_cache():
        rule = [torch.mm]
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", lambda x: rule[0](x, x), "CompositeImplicitAutograd")
        assert not is_cached(lambda x: torch.ops.tfops_test.op(x))
        rule[0] = lambda a, b: torch.mm(a, torch.mm(a, b))
        assert is_cached(lambda x: torch.ops.tfops_test.op(x))


@pytest.mark.exhaustive
def test_an_op_that_calls_no_primitive_is_keyed():
    program = """
import os, torch, torch_tfops as tfops
tfops._torch.rewriting.digest_of_rules = lambda: (print("keyed", flush=True), os._exit(0))
torch.compile(tfops.sin)(torch.ones(1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "keyed\n"


def test_the_first_graph_of_a_process_is_keyed_and_rewritten():
    program = """
import torch, torch_tfops as tfops
from torch_tfops._torch import rewriting

seen = []
rewriting.digest_of_rules = lambda: seen.append("keyed")

@rewriting.rewrites(torch.ops.tfops._segment_add.default)
def stop(node):
    print(seen)
    raise SystemExit

torch.compile(tfops.unsorted_segment_sum)(torch.ones(1), torch.tensor([1]), 2)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['keyed']\n"


def test_a_graph_without_our_ops_is_offered_to_no_rewrite(monkeypatch):
    offered = []
    monkeypatch.setattr(rewriting, "_REWRITES", [(torch.ops.aten.sin.default, offered.append)])
    Compiled(lambda x: ours(x).sin())(torch.ones(3))
    assert len(offered) == 1
    Compiled(lambda x: x.sin())(torch.ones(3))
    assert len(offered) == 1
