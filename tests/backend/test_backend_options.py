"""The backend is found by its name, takes Inductor's settings, and touches no other model."""

import re
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.backend.messages import reduced, sample, summed
from tests.helpers.inductor_graphs import Compiled, value_and_gradients
from tests.helpers.processes import ROOT, run_python
from torch_tfops._backend import compile_graph
from torch_tfops._torch import rewriting

pytestmark = pytest.mark.native


def passes(x, w, s, t):
    return summed(x.index_select(0, s) * w, t)


def loops(x, w, s, t):
    return tfops.foldl(lambda x, scale: x.index_add(0, t, x[s] * w) * scale, w[:3] / 4, x)


def ops_that_run(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name for event in profile.events() if event.name.startswith("tfops::")}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_the_name_needs_no_import_and_one_switch_explains(tmp_path):
    project = (ROOT / "pyproject.toml").read_text()
    (target,) = re.findall(r'entry-points.torch_dynamo_backends]\ntfops = "(.*)"', project)
    (info := tmp_path / "stand_in-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stand_in\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntfops = {target}\n")
    program = f"""
import os, sys
os.dup2(1, 2)
sys.path.append({str(tmp_path)!r})
import torch
x, ids = torch.eye(2), torch.tensor([1, 1, 0])
add = lambda: x.new_zeros(2, 2).index_add(0, ids, x.index_select(0, ids))
print(torch.compile(add, backend="tfops")().tolist())
"""
    *log, result = run_python("-W", "ignore", "-c", program, TFOPS_EXPLAIN="1")
    assert result == "[[1.0, 0.0], [0.0, 2.0]]"
    assert any(re.search(r"aten.index_add.default \(forward.*\): fused", line) for line in log)


@pytest.mark.exhaustive
def test_an_import_after_dynamos_registers_the_name():
    program = """
import torch._dynamo, torch_tfops
print(torch._dynamo.backends.registry._COMPILER_FNS["tfops"].__name__)
"""
    assert run_python("-c", program) == ["compile_graph"]


def test_the_log_says_why_a_near_miss_was_not_fused(caplog, monkeypatch):
    def function(x, w, s, t):
        return summed(x[s] - x[t], t), reduced(x[s], t, "prod")

    for switch in "01":
        monkeypatch.setenv("TFOPS_EXPLAIN", switch)
        Compiled(function, asked=True)(*sample())
    first, second = (x.message for x in caplog.records if x.name == "torch_tfops")
    assert "its rows come from aten.sub.Tensor" in first
    assert re.fullmatch(rf"aten.scatter_reduce.* {__file__}:\d+.*: left to .* a product", second)


def test_generated_code_and_its_cache_serve_only_those_who_ask(monkeypatch):
    def is_fused_and_cached(backend):
        torch.compiler.reset()
        counters.clear()
        compiled, args = torch.compile(passes, backend=backend), sample()
        assert_close(compiled(*args), passes(*args))
        return bool(ops_that_run(compiled, *args)), counters["aot_autograd"]["autograd_cache_hit"]

    with fresh_cache():
        found = [is_fused_and_cached(x) for x in (compile_graph, "inductor", compile_graph)]
        assert found == [(True, 0), (False, 0), (True, 1)]
        monkeypatch.setattr(rewriting, "digest_of_rules", lambda: "edited")
        assert is_fused_and_cached(compile_graph) == (True, 0)


class Recording(CustomGraphPass):
    def __init__(self):
        self.calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return "recording"


def test_the_users_own_pass_still_runs():
    given, configured = Recording(), Recording()
    with config.patch(joint_custom_post_pass=configured):
        for options in {"joint_custom_post_pass": given}, None:
            compiled = Compiled(passes, asked=True, options=options)
            compiled(*sample())
            assert compiled.our_ops
    assert (given.calls, configured.calls) == (1, 1)


def settings_for(function, **settings):
    torch.compiler.reset()
    with mock.patch("torch._inductor.compile_fx.compile_fx") as inductor:
        inductor.side_effect = lambda module, *args, **kwargs: module.forward
        torch.compile(function, backend=compile_graph, fullgraph=True, **settings)(*sample())
    found = dict(inductor.call_args.kwargs["config_patches"])
    del found["joint_custom_post_pass"]
    return found


def test_mode_and_options_are_inductors():
    assert settings_for(passes) == {}
    assert settings_for(passes, mode="reduce-overhead") == {"triton.cudagraphs": True}
    assert settings_for(passes, options={"max-autotune": True}) == {"max_autotune": True}
    for wrong in {"mode": "fastest"}, {"options": {"fastest": True}}:
        with pytest.raises(RuntimeError, match="fastest"):
            settings_for(passes, **wrong)


def test_a_loop_gets_cpp_wrapper_unless_told_otherwise():
    assert settings_for(loops) == {"cpp_wrapper": True}
    assert settings_for(loops, options={"cpp_wrapper": False}) == {"cpp_wrapper": False}
    assert settings_for(loops, mode="reduce-overhead") == {"triton.cudagraphs": True}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_that_passes_messages(dynamic):
    compiled, args = torch.compile(loops, backend=compile_graph, dynamic=dynamic), sample()
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(loops, *args))


def test_a_long_chain_of_ops_is_read_in_bounded_time():
    def function(x, w, s, t):
        rows = x[s].sign()
        for _ in range(30):
            rows = rows * rows
        return summed(rows, t)

    args = sample()
    assert_close(Compiled(function, asked=True)(*args), function(*args))
