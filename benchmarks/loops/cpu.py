"""Times TensorArray beside a Python list, and the compiled loops beside `tf.function`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.figures import Figure
from benchmarks.harness import OURS

BATCH, WIDTH = 32, 128

Step = Callable[[Tensor], Tensor]


def fill_list(step: Step, xs: Tensor) -> Tensor:
    return torch.stack([step(x) for x in xs.unbind()])


def write_array(step: Step, xs: Tensor) -> Tensor:
    array = tfops.TensorArray(xs.dtype, len(xs))
    for i, x in enumerate(xs.unbind()):
        array = array.write(i, step(x))
    return array.stack()


def read_array(step: Step, xs: Tensor) -> Tensor:
    array = tfops.TensorArray(xs.dtype, len(xs)).unstack(xs)
    return torch.stack([step(array.read(i)) for i in range(len(xs))])


def with_backward(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, result.detach())]


def eager_figures(options: harness.Options) -> Iterator[Figure]:
    weight = torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    steps: dict[str, Step] = {
        "tanh(x @ w)": lambda x: torch.tanh(x @ weight),
        "2 * x": lambda x: 2 * x,
    }
    for name, step in steps.items():
        for count in 2_000, 20_000:
            ways = {
                f"{name}, {count} {way}": function
                for way, function in [("writes", write_array), ("reads", read_array)]
                if options.wanted in f"{name}, {count} {way}"
            }
            if not ways:
                continue
            xs = torch.randn(count, BATCH, WIDTH, requires_grad=True)
            calls = {
                way: functools.partial(with_backward, functools.partial(function, step), xs)
                for way, function in {"list": fill_list, **ways}.items()
            }
            expected = calls["list"]()
            for way in ways:
                assert all(map(torch.equal, calls[way](), expected)), f"{way} disagree"
            del expected
            ms = milliseconds(calls, options.rounds if count < 10_000 else min(options.rounds, 3))
            yield from (Figure(way, ms[way], "list", ms["list"]) for way in ways)


# Each of these runs on `tfops` or on `tf`, given that library's tanh.
def map_fn(lib: Any, tanh: Any, xs: Any, weight: Any) -> Any:
    return lib.map_fn(lambda x: tanh(x @ weight), xs)


def scan(lib: Any, tanh: Any, xs: Any, weight: Any) -> Any:
    return lib.scan(lambda h, x: tanh(h @ weight + x), xs, xs[0])


def foldl(lib: Any, tanh: Any, xs: Any, weight: Any) -> Any:
    return lib.foldl(lambda h, x: tanh(h @ weight + x), xs, xs[0])


def while_loop(lib: Any, tanh: Any, xs: Any, weight: Any, collect: bool = False) -> Any:
    count = xs.shape[0]

    def step(i: Any, h: Any, *out: Any) -> Any:
        h = tanh(h @ weight + 0.1)
        return i + 1, h, *[array.write(i, h) for array in out]

    start = xs[0]
    out = [lib.TensorArray(xs.dtype, count, element_shape=start.shape)] if collect else []
    end = lib.while_loop(lambda i, *_: i < count, step, (0, start, *out))[-1]
    return end.stack() if collect else end


def while_loop_with_array(lib: Any, tanh: Any, xs: Any, weight: Any) -> Any:
    return while_loop(lib, tanh, xs, weight, collect=True)


def loop_contenders(
    loop: Callable[..., Any], xs: Tensor, weight: Tensor, backward: bool
) -> dict[str, harness.Contender]:
    import tensorflow as tf

    @tf.function(autograph=False)
    def theirs(*inputs: Any) -> list[Any]:
        if not backward:
            return [loop(tf, tf.tanh, *inputs)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = loop(tf, tf.tanh, *inputs)
        return [result, *map(tf.convert_to_tensor, tape.gradient(result, inputs, result))]

    def eager(xs: Tensor, weight: Tensor) -> Tensor:
        return loop(tfops, torch.tanh, xs, weight)

    inputs = [tensor.detach().requires_grad_(backward) for tensor in (xs, weight)]

    def ours(function: Callable[..., Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            return with_backward(function, *inputs) if backward else [function(*inputs)]

    torch.compiler.reset()
    compiled = functools.partial(torch.compile, eager, fullgraph=True, dynamic=False)
    return {
        OURS: functools.partial(ours, compiled(options={"cpp_wrapper": True})),
        "default mode": functools.partial(ours, compiled()),
        "eager": functools.partial(ours, eager),
        "tf.function": functools.partial(theirs, tf.constant(xs), tf.constant(weight)),
    }


@functools.cache
def time_loops(options: harness.Options) -> dict[str, dict[str, float]]:
    found = {}
    for loop in map_fn, scan, foldl, while_loop, while_loop_with_array:
        # With one row, a step is so short that the array's own cost shows.
        batch = 1 if loop is while_loop_with_array else BATCH
        for backward in False, True:
            for count in 100, 1_000:
                name = f"{loop.__name__.replace('_with_', ' with an ')}, {count} steps"
                if options.wanted in (name := name + ", backward" * backward):
                    inputs = torch.randn(count, batch, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH
                    calls = loop_contenders(loop, *inputs, backward)
                    harness.check_agreement(harness.Case(name, 0, calls))
                    found[name] = milliseconds(calls, options.rounds)
    return found


def loop_figures(way: str, peer: str, options: harness.Options) -> Iterator[Figure]:
    for name, ms in time_loops(options).items():
        yield Figure(name, ms[way], peer, ms[peer])


def python_loop(xs: Tensor, weight: Tensor) -> Tensor:
    """`while_loop_with_array` by hand. A loop's counter is a tensor, so this one is too."""
    i, h, out, count = torch.tensor(0), xs[0], [], xs.shape[0]
    while i < count:
        h = torch.tanh(h @ weight + 0.1)
        out.append(h)
        i = i + 1
    return torch.stack(out)


def step_figures(options: harness.Options) -> Iterator[Figure]:
    ours = functools.partial(while_loop_with_array, tfops, torch.tanh)
    for batch, backward in itertools.product((1, BATCH), (False, True)):
        if options.wanted in (name := f"1000 steps of {batch} x {WIDTH}" + ", backward" * backward):
            inputs = torch.randn(1_000, batch, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH
            inputs = tuple(tensor.requires_grad_(backward) for tensor in inputs)
            run = with_backward if backward else lambda loop, *inputs: loop(*inputs)
            ways = {OURS: ours, "list": python_loop}
            calls = {way: functools.partial(run, loop, *inputs) for way, loop in ways.items()}
            torch.testing.assert_close(calls[OURS](), calls["list"]())
            ms = milliseconds(calls, options.rounds)
            yield Figure(name, ms[OURS], "list", ms["list"])


def milliseconds(calls: dict[str, Any], rounds: int) -> dict[str, float]:
    seconds = harness.race(calls, rounds, drops_slow_peers=False)
    return {way: 1e3 * time for way, time in seconds.items()}


TABLES = [
    harness.Table("TensorArray, beside a list", eager_figures, "no case under 0.67"),
    harness.Table("while_loop, beside a Python loop", step_figures, "no case under 0.77"),
    harness.Table(
        "Loops, compiled with cpp_wrapper",
        functools.partial(loop_figures, OURS, "tf.function"),
        "1.5 as a geometric mean, and no case under 1",
    ),
    harness.Table(
        "Loops, compiled in the default mode",
        functools.partial(loop_figures, "default mode", "eager"),
        "no case under 1",
    ),
    harness.Table("Loops, eager", functools.partial(loop_figures, "eager", "tf.function")),
]
