"""The record that describes one public op to the generic tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

import torch_tfops as tfops

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
INTEGERS = (*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex64, torch.complex128)


@dataclass(frozen=True)
class OpInfo:
    name: str
    dtypes: tuple[torch.dtype, ...]
    # Yields argument tuples for a dtype and device, at points where the op is differentiable.
    # The function and the torch op both take them. `size` changes their shapes. The first sample
    # is the typical one.
    samples: Callable[..., Iterator[tuple]]
    # Its name under `tf` or a function of tf tensors, and the dtypes for which that has no kernel.
    tensorflow: str | Callable
    not_in_tensorflow: tuple[torch.dtype, ...] = ()
    # Tells apart several records of one op.
    case: str = ""
    # The names of a sample's last arguments, if they are keyword-only.
    keywords: tuple[str, ...] = ()
    # The positions of int arguments that export leaves symbolic.
    sizes: tuple[int, ...] = ()
    # By position, a function from a tensor argument to another valid one, for building batches.
    # The default draws new floats, and shuffles integers.
    vary: dict[int, Callable] = field(default_factory=dict)
    differentiable: bool = True
    # The dtypes for which the op calls only torch's own ops, and none of our primitives.
    torch_only: tuple[torch.dtype, ...] = ()
    # The slowest tests run on other records only under --exhaustive.
    representative: bool = False

    @property
    def label(self):
        return f"{self.name}-{self.case}" if self.case else self.name

    @property
    def overload(self):
        return getattr(torch.ops.tfops, self.name).default

    @property
    def function(self):
        return self._taking_samples(getattr(tfops, self.name))

    @property
    def op(self):
        return self._taking_samples(self.overload)

    def sample(self, dtype=torch.float64, device="cpu", size=0):
        return next(self.samples(dtype, device, size))

    def split(self, args):
        """A sample's positional and keyword arguments."""
        count = len(args) - len(self.keywords)
        return args[:count], dict(zip(self.keywords, args[count:], strict=True))

    def _taking_samples(self, function):
        def call(*args):
            positional, keywords = self.split(args)
            return function(*positional, **keywords)

        return call if self.keywords else function


def random_tensor(shape, dtype, device="cpu"):
    if dtype in INTEGERS:
        return torch.randint(-3 if dtype.is_signed else 0, 4, shape).to(dtype).to(device)
    return torch.randn(shape, dtype=dtype).to(device)
