"""Times TensorArray beside a Python list, and the compiled loops beside `tf.function`."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness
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


def report_eager(wanted: str, rounds: int) -> None:
    weight = torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    steps: dict[str, Step] = {
        "tanh(x @ w)": lambda x: torch.tanh(x @ weight),
        "2 * x": lambda x: 2 * x,
    }
    print("\n### TensorArray, eagerly, with backward\n")
    print("| step | steps | list, ms | writes, ms | over list | reads, ms | over list |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, step in steps.items():
        for count in 2_000, 20_000:
            if wanted not in f"eager {name} {count}":
                continue
            xs = torch.randn(count, BATCH, WIDTH, requires_grad=True)
            ways = {"list": fill_list, "writes": write_array, "reads": read_array}
            calls = {
                way: functools.partial(with_backward, functools.partial(function, step), xs)
                for way, function in ways.items()
            }
            for way in "writes", "reads":
                assert all(map(torch.equal, calls[way](), calls["list"]())), f"{way} disagree"
            ms = milliseconds(calls, rounds if count < 10_000 else min(rounds, 3))
            cells = [f"{ms[way]:.0f} | {ms[way] / ms['list']:.2f}" for way in ("writes", "reads")]
            print(f"| `{name}` | {count} | {ms['list']:.0f} | {' | '.join(cells)} |", flush=True)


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
    return {
        OURS: functools.partial(ours, torch.compile(eager, fullgraph=True, dynamic=False)),
        "eager": functools.partial(ours, eager),
        "tf.function": functools.partial(theirs, tf.constant(xs), tf.constant(weight)),
    }


def report_loops(wanted: str, rounds: int) -> None:
    print("\n### Loops, in ms\n\n| loop | steps | compiled | eager | tf.function | ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for loop in map_fn, scan, foldl, while_loop, while_loop_with_array:
        for backward in False, True:
            name = loop.__name__.replace("_with_", " with an ") + ", backward" * backward
            # Backward keeps a carried array once a step: 16 GB for 1,000 steps of a full batch.
            batch = 1 if loop is while_loop_with_array else BATCH
            for count in 100, 1_000:
                if wanted not in f"compiled {name} {count}":
                    continue
                inputs = torch.randn(count, batch, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH
                calls = loop_contenders(loop, *inputs, backward)
                harness.check_agreement(harness.Case(name, 0, calls))
                ms = milliseconds(calls, rounds)
                cells = " | ".join(f"{time:.1f}" for time in ms.values())
                ratio = ms["tf.function"] / ms[OURS]
                print(f"| {name} | {count} | {cells} | {ratio:.2f} |", flush=True)


def milliseconds(calls: dict[str, Any], rounds: int) -> dict[str, float]:
    """Medians over alternating rounds. Unlike in a race, slow contenders run to the end."""
    times = [
        {way: harness.seconds_per_call(call) for way, call in calls.items()} for _ in range(rounds)
    ]
    return {way: 1e3 * statistics.median(seconds[way] for seconds in times) for way in calls}


def run(wanted: str, rounds: int) -> None:
    report_eager(wanted, rounds)
    report_loops(wanted, rounds)
