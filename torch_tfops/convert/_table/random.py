"""Random numbers: from torch's generator, or TensorFlow's own, from a seed.

`_passes/seeds.py` chooses between them. TensorFlow's come from Philox 4x32-10, which maps a counter
of four 32-bit words and a key of two to four random words. Here each word is held in an int64.
"""

import math
from collections.abc import Callable
from typing import Any

import torch as real_torch
from torch import Tensor

from torch_tfops.convert._recording import DEVICE, helper, torch, unpack
from torch_tfops.convert._sizes import as_sizes
from torch_tfops.convert._table.checks import check
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.state import assign

_THREEFRY = 2  # the other values of `alg` mean Philox, on a CPU


@op("RandomUniform")
def uniform(shape: list[int], *, dtype: torch.dtype) -> Tensor:
    return torch.rand(shape, dtype=dtype, device=DEVICE)


@op("RandomStandardNormal")
def normal(shape: list[int], *, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


@op("TruncatedNormal")
def truncated_normal(shape: list[int], *, dtype: torch.dtype) -> Tensor:
    """Within two standard deviations."""
    shares = torch.rand(shape, dtype=dtype, device=DEVICE) * 2 - 1
    return (shares * math.erf(math.sqrt(2))).erfinv() * math.sqrt(2)


@op("RandomUniformInt")
def uniform_int(shape: list[int], low: Tensor, high: Tensor) -> Tensor:
    return (torch.randint(2**62, shape, device=DEVICE) % (high.long() - low) + low).to(low.dtype)


@op("RandomShuffle")
def shuffle(value: Tensor) -> Tensor:
    return value[torch.randperm(value.size(0), device=DEVICE)]


@op("Multinomial")
def multinomial(logits: Tensor, num_samples: int, *, output_dtype: torch.dtype) -> Tensor:
    return torch.multinomial(logits.softmax(-1), num_samples, replacement=True).to(output_dtype)


def low_word(x: Tensor) -> Tensor:
    return x & 0xFFFFFFFF


def high_word(x: Tensor) -> Tensor:
    return torch.bitwise_right_shift(x, 32) & 0xFFFFFFFF


def joined_words(words: Tensor) -> Tensor:
    """Each pair along the last dimension becomes one number. The low word comes first."""
    pairs = words.unflatten(-1, (words.shape[-1] // 2, 2))
    return pairs[..., 0] + pairs[..., 1] * 2**32


def advanced_counter(counter: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The two 64-bit halves of a 128-bit counter, after `steps` are added."""
    low = counter[0] + steps
    return low, counter[1] + ((counter[0] < 0) & (low >= 0)).long()


def philox(key: Tensor, counter: Tensor, steps: Tensor) -> Tensor:
    """Four words for each of `steps`, which are offsets from the counter."""
    low, high = advanced_counter(counter.long(), steps)
    a, b, c, d = low_word(low), high_word(low), low_word(high), high_word(high)
    key_low, key_high = low_word(key.long()[0]), high_word(key.long()[0])
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = high_word(second) ^ b ^ key_low, high_word(first) ^ d ^ key_high
        b, d = low_word(second), low_word(first)
        key_low, key_high = low_word(key_low + 0x9E3779B9), low_word(key_high + 0xBB67AE85)
    return torch.stack([a, b, c, d], -1)


def random_words(key: Tensor, counter: Tensor, count: int) -> Tensor:
    """At least `count` words, in rows of four."""
    return philox(key, counter, torch.arange((count + 3) // 4, device=key.device))


def in_shape(numbers: Tensor, shape: list[int]) -> Tensor:
    places = torch.arange(math.prod(shape), device=numbers.device)
    return numbers.flatten().index_select(0, places).reshape(shape)


def as_fractions(words: Tensor, bits: int) -> Tensor:
    """Numbers in [0, 1) with a mantissa of `bits`. Those of a float64 take two words each."""
    if bits > 32:
        words = joined_words(words.unflatten(-1, (2, 2)).flip(-1)).squeeze(-1)
    return (words & (2**bits - 1)).to(torch.double if bits > 32 else torch.float) / 2**bits


def box_muller(words: Tensor, bits: int) -> Tensor:
    """Normal numbers: four for each row of words, or two in float64."""
    fractions = as_fractions(words, max(bits, 23))
    radius = (-2 * fractions[..., 0::2].clamp(min=1e-7).log()).sqrt()
    angle = fractions[..., 1::2] * fractions.new_tensor([2 * math.pi])
    return torch.stack([radius * angle.sin(), radius * angle.cos()], -1).flatten(-2)


@helper
def seeded_uniform(shape: list[int], key: Tensor, counter: Tensor, bits: int) -> Tensor:
    words = random_words(key, counter, math.prod(shape) * (2 if bits > 32 else 1))
    return in_shape(as_fractions(words, bits), shape)


@helper
def seeded_normal(shape: list[int], key: Tensor, counter: Tensor, bits: int) -> Tensor:
    words = random_words(key, counter, math.prod(shape) * (2 if bits > 32 else 1))
    return in_shape(box_muller(words, bits), shape)


@helper
def seeded_truncated_normal(shape: list[int], key: Tensor, counter: Tensor, bits: int) -> Tensor:
    """Each group of results has its own stretch of counters, and takes its first numbers within 2.

    Of 20 candidates, the chance that too few are within is below 1e-19.
    """
    size = 2 if bits > 32 else 4
    groups = torch.arange((math.prod(shape) + size - 1) // size, device=key.device)
    steps = groups.unsqueeze(1) * (64 * size) + torch.arange(20 // size, device=key.device)
    candidates = box_muller(philox(key, counter, steps), bits).flatten(1)
    accepted = (candidates.abs() < 2).long().cumsum(1)
    wanted = torch.arange(size, device=key.device).unsqueeze(1)
    return in_shape(candidates.gather(1, (accepted.unsqueeze(1) <= wanted).sum(2)), shape)


@helper
def seeded_bits(shape: list[int], key: Tensor, counter: Tensor, bits: int) -> Tensor:
    words = random_words(key, counter, math.prod(shape) * (bits // 32))
    return in_shape(joined_words(words) if bits > 32 else words, shape)


@helper
def seeded_integers(
    shape: list[int], key: Tensor, counter: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    span = high.long() - low.long()
    check(span > 0, "a random integer needs bounds that are in order, and within 2**63")
    bits = seeded_bits(shape, key, counter, 8 * low.dtype.itemsize)
    # The remainder of the unsigned number, from that of its upper 63 bits, with no overflow.
    half = ((bits // 2) & (2**63 - 1)) % span
    return ((half - span + half + (bits & 1)) % span + low.long()).to(low.dtype)


@helper
def seeded_shuffle(value: Tensor, key: Tensor, counter: Tensor) -> Tensor:
    """Fisher and Yates's swaps, each of which depends on those before it."""
    count = value.shape[0] if value.ndim else 0
    order, words = list(range(count)), random_words(key, counter, count).flatten().tolist()
    for place in range(count - 1):
        other = place + words[place] % (count - place)
        order[place], order[other] = order[other], order[place]
    return value[order] if order else value


@op("StatelessRandomGetKeyCounter")
@helper
def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    """Scrambles the seed, so that seeds that are near each other give unrelated numbers."""
    zero = torch.zeros(1, dtype=torch.int64, device=seed.device)
    key, high = joined_words(philox(zero + 0x02461E293EC8F720, seed, zero)).unbind(1)
    return key.to(torch.uint64), torch.cat([zero, high]).to(torch.uint64)


@op("StatelessRandomGetKeyCounterAlg")
def key_counter_and_algorithm(seed: Tensor) -> Any:
    return *unpack(key_and_counter(seed), 2), algorithm()


@op("StatelessRandomGetAlg")
def algorithm() -> Any:
    return as_sizes(1)


@op("RngReadAndSkip")
def read_and_skip(state: Tensor, alg: int, delta: Tensor) -> Tensor:
    _check_algorithm(alg)
    return advance_generator(state, delta)


@helper
def advance_generator(state: Tensor, count: Tensor) -> Tensor:
    """Returns the old state, which is a counter and a key. Each number reserves 256 counters."""
    old = state.clone()
    assign(state, torch.stack([*advanced_counter(old, count.long() * 256), old[2]]))
    return old


@op("StatelessShuffle")
def stateless_shuffle(value: Tensor, key: Tensor, counter: Tensor, alg: int) -> Tensor:
    _check_algorithm(alg)
    return seeded_shuffle(value, key, counter)


def _check_algorithm(alg: Any) -> None:
    if isinstance(alg, int) and alg == _THREEFRY:
        raise NotImplementedError("the algorithm ThreeFry")


def _add_stateless(name: str, function: Callable[..., Tensor]) -> None:
    """The first version of an op takes a seed, and the second a key and a counter."""

    @op(f"{name}V2")
    def second(
        shape: list[int],
        key: Tensor,
        counter: Tensor,
        alg: int,
        *bounds: Tensor,
        dtype: Any = None,
    ) -> Tensor:
        _check_algorithm(alg)
        if bounds:
            return function(shape, key, counter, *bounds)
        is_float = dtype.is_floating_point
        bits = round(-math.log2(real_torch.finfo(dtype).eps)) if is_float else 8 * dtype.itemsize
        return function(shape, key, counter, bits).to(dtype)

    @op(name)
    def first(shape: list[int], seed: Tensor, *bounds: Tensor, dtype: Any = None) -> Tensor:
        key, counter = unpack(key_and_counter(seed), 2)
        return second(shape, key, counter, 1, *bounds, dtype=dtype)


_add_stateless("StatelessRandomUniform", seeded_uniform)
_add_stateless("StatelessRandomNormal", seeded_normal)
_add_stateless("StatelessTruncatedNormal", seeded_truncated_normal)
_add_stateless("StatelessRandomUniformInt", seeded_integers)
_add_stateless("StatelessRandomUniformFullInt", seeded_bits)
