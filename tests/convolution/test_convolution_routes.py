"""No convolution reaches oneDNN with a geometry that it mishandles, on any processor."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops
from tests.helpers.convolution import sweep
from tests.helpers.convolution.sweep import KNOWN_FAULTS, Case, derivatives, drawn, operands
from tests.helpers.processes import run_python

# oneDNN's name for each instruction set, and the processor flag that it needs.
INSTRUCTION_SETS = {
    "SSE41": "sse4_1",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX512_CORE": "avx512bw",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_FP16": "avx512_fp16",
    "AVX512_CORE_AMX": "amx_bf16",
}


def instruction_sets():
    info = Path("/proc/cpuinfo")
    flags = info.read_text().split() if info.exists() else []
    return [name for name, flag in INSTRUCTION_SETS.items() if flag in flags] or ["DEFAULT"]


@pytest.mark.parametrize(
    ("count", "threads"),
    [(40, "1"), *(pytest.param(1500, n, marks=pytest.mark.exhaustive) for n in "14")],
)
@pytest.mark.parametrize("name", instruction_sets())
def test_the_sweep_matches_the_definition(name, count, threads):
    first_seed = sum(name.encode()) * 10_000
    arguments = "-m", sweep.__name__, str(first_seed), str(count)
    # glibc then fills new memory with huge floats, so that reading it shows.
    variables = {"ONEDNN_MAX_CPU_ISA": name, "OMP_NUM_THREADS": threads, "MALLOC_PERTURB_": "128"}
    cases = run_python(*arguments, **variables)
    assert len(cases) == len(KNOWN_FAULTS) + count


COMPILED = """
import torch
from tests.helpers.convolution.sweep import KNOWN_FAULTS, operands
for case in KNOWN_FAULTS:
    print(case, flush=True)
    torch.compiler.reset()
    found = []
    for function, dtype in (case.defined, torch.float64), (torch.compile(case.ours), torch.float32):
        x, filters, upstream = (t.to(dtype).requires_grad_() for t in operands(case))
        out = function(x, filters)
        found.append([t.float() for t in (out, *torch.autograd.grad(out, (x, filters), upstream))])
    torch.testing.assert_close(*found, rtol=0, atol=0)
"""


@pytest.mark.exhaustive
def test_the_known_faults_under_inductor():
    assert len(run_python("-c", COMPILED, OMP_NUM_THREADS="1")) == len(KNOWN_FAULTS)


def test_a_single_strided_window():
    x = torch.arange(24.0).view(1, 6, 4, 1)
    out = tfops.conv2d(x, torch.ones(4, 4, 1, 1), [1, 3], "VALID")
    assert out.flatten().tolist() == [120, 184, 248]


class Convolutions(TorchDispatchMode):
    """Notes the arguments of torch's convolutions, as those of one that is not transposed."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.convolution.default:
            image, weight, _, strides, pads, dilations, is_transposed, *_ = args
            image, out = (result, image) if is_transposed else (image, result)
            self.calls.append((image, weight, out, strides, pads, dilations))
        return result


def faults_of(image, weight, out, strides, pads, dilations):
    """The geometries that oneDNN's sources and bug reports name."""
    window, faults = weight.shape[2:], set()
    is_pointwise = set(window) == {1} and set(pads) == {0}
    if is_pointwise and max(strides) > 1 and weight.shape[1] < 16:
        faults.add("a strided 1x1 filter on few channels")
    if out.shape[-1] == 1 and strides[-1] > 1:
        faults.add("a single strided window")
    if len(window) == 3 and pads[0] > strides[0] > 1 and image.shape[2] < window[0] + strides[0]:
        faults.add("a shallow input with padding above the stride")
    for taps, stride, pad, dilation in zip(window, strides, pads, dilations, strict=True):
        if stride > taps and not is_pointwise:
            faults.add("a stride above the window")
        if pad > (taps - 1) * dilation:
            faults.add("a window in the padding")
    return faults


def test_no_faulty_geometry_reaches_torch():
    """On meta tensors, so this holds for the kernels that this processor cannot run."""
    for case in [*KNOWN_FAULTS, *map(drawn, range(400))]:
        args = [torch.empty(shape, device="meta") for shape in case.shapes()]
        with Convolutions() as seen:
            assert case.ours(*args[:2]).shape == args[2].shape
        (call,) = seen.calls
        assert not faults_of(*call), case


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("case", KNOWN_FAULTS[-3:], ids=str)
def test_faulty_filter_gradients_of_bfloat16_are_taken_in_float32(case, is_autocast):
    def convolve(x, filters):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            return case.ours(x, filters)

    torch.compiler.reset()
    x, filters, upstream = operands(case)
    right = case.defined(x, filters.requires_grad_())
    expected = [t.bfloat16() for t in (right, *torch.autograd.grad(right, filters, upstream))]
    x, filters = (t.to(torch.float32 if is_autocast else torch.bfloat16) for t in (x, filters))
    for function in convolve, torch.compile(convolve, backend="aot_eager", fullgraph=True):
        out = function(x, filters)
        (gradient,) = torch.autograd.grad(out, filters, upstream.bfloat16())
        assert_close([out, gradient.bfloat16()], expected, rtol=0, atol=0)
    with Convolutions() as seen:
        convolve(x, filters)
        convolve(x, filters.detach())
    assert [image.dtype for image, *_ in seen.calls] == [torch.float32, torch.bfloat16]


def test_second_derivatives_have_no_single_strided_window():
    for case in [*KNOWN_FAULTS, *map(drawn, range(60))]:
        with Convolutions() as seen:
            derivatives(case.ours, *operands(case))
        assert len(seen.calls) > 1
        assert not any("a single strided window" in faults_of(*c) for c in seen.calls), case


@pytest.mark.parametrize(
    "case",
    [
        Case(2, [57, 57], [7, 7], 3, 8, [2, 2], [1, 1], "SAME"),
        Case(2, [28, 28], [3, 3], 1, 8, [1, 1], [1, 1], "SAME"),
        Case(2, [56, 56], [1, 1], 24, 8, [2, 2], [1, 1], "SAME"),
        Case(2, [56, 56], [1, 1], 3, 8, [1, 1], [1, 1]),
        Case(2, [64, 64], [16, 16], 3, 8, [16, 16], [1, 1]),
        Case(2, [15, 15], [3, 3], 1, 1, [2, 2], [1, 1], "SAME", groups=8),
        Case(2, [14, 14], [3, 3], 8, 8, [1, 1], [18, 18], "SAME"),
        Case(2, [14, 14], [3, 3], 8, 8, [1, 1], [18, 18], [[18, 18], [18, 18]]),
        Case(2, [1, 1], [3, 3], 8, 8, [1, 1], [1, 1], "SAME"),
    ],
    ids=str,
)
def test_ordinary_layers_read_their_input_in_place(case):
    x, filters, _ = operands(case)
    with Convolutions() as seen:
        case.ours(x, filters)
    ((image, *_),) = seen.calls
    assert image.data_ptr() == x.data_ptr()


def test_a_graph_for_any_size_gives_way_to_one_for_a_single_window():
    def convolve(x):
        return tfops.conv2d(x, filters, [1, 3], "VALID")

    def backend(graph, inputs):
        def run(*args):
            with seen:
                return graph(*args)

        return run

    torch.compiler.reset()
    seen, filters = Convolutions(), torch.ones(4, 4, 1, 1)
    compiled = torch.compile(convolve, backend=backend, fullgraph=True, dynamic=True)
    for width in 13, 5:
        out = compiled(torch.ones(2, 9, width, 1))
        assert_close(out, torch.full((2, 6, (width - 1) // 3, 1), 16.0))
    assert [call[3] for call in seen.calls] == [[1, 3], [1, 1]]


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_an_export_for_any_width_never_has_a_single_strided_window(padding):
    class Model(torch.nn.Module):
        def forward(self, x, filters):
            return tfops.conv2d(x, filters, [1, 3], padding)

    x, filters = torch.randn(2, 6, 20, 1), torch.randn(3, 3, 1, 2)
    sizes = {2: torch.export.Dim.AUTO}, None
    program = torch.export.export(Model(), (x, filters), dynamic_shapes=sizes)
    for width in 3, 11:
        narrow = x[:, :, :width].contiguous()
        with Convolutions() as seen:
            out = program.module(check_guards=False)(narrow, filters)
        assert_close(out, Model()(narrow, filters))
        assert not faults_of(*seen.calls[0])
