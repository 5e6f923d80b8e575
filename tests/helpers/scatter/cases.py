"""Seeded random calls, for torch_scatter and for us. See record.py."""

import math
import random
from dataclasses import dataclass

import torch

from torch_tfops import scatter

SCATTER = [f"scatter_{name}" for name in ("sum", "add", "mul", "mean", "min", "max")]
COMPOSITE = [f"scatter_{name}" for name in ("std", "softmax", "log_softmax", "logsumexp")]
COO, CSR = (
    [f"segment_{name}_{form}" for name in ("sum", "add", "mean", "min", "max")]
    for form in ("coo", "csr")
)
NAMES = [*SCATTER, *COMPOSITE, *COO, *CSR]
NAMES += ["scatter", "segment_coo", "segment_csr", "gather_coo", "gather_csr"]
# One of each way to compute.
DISTINCT = [*SCATTER[2:4], "scatter_sum", "scatter_max", *COMPOSITE, "segment_min_coo"]
DISTINCT += ["segment_mean_csr", "segment_max_csr", "gather_coo", "gather_csr"]

FLOATS = [torch.float32, torch.float64]
OTHERS = [torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8]
OTHERS += [torch.uint8]


@dataclass
class Case:
    name: str
    src: torch.Tensor
    index: torch.Tensor
    options: dict
    has_gradient: bool = True

    @property
    def kind(self):
        """The reduction, whichever way it is named."""
        return self.options.get("reduce") or self.name.split("_")[1]

    def to(self, device):
        options = {k: x.to(device) if k == "out" else x for k, x in self.options.items()}
        return Case(
            self.name, self.src.to(device), self.index.to(device), options, self.has_gradient
        )

    def outcome(self, function):
        """The results, what `out` then holds, and the gradient, less what is a known fault."""
        wants_gradient = self.has_gradient and self.src.dtype in FLOATS
        src, options = self.src.detach().requires_grad_(wants_gradient), dict(self.options)
        if "out" in options:
            options["out"] = options["out"].clone()
        found = function(src, self.index, **options)
        found = list(found) if isinstance(found, tuple) else [found]
        if "out" in options and self.name.endswith("coo"):
            del found[1:]  # the position where `out` is not beaten
        if "out" in options and self.kind != "std":
            found.append(options["out"])
        if wants_gradient:
            upstream = (torch.arange(found[0].numel()) % 7 - 2.0).view(found[0].shape)
            (grad,) = torch.autograd.grad(found[0], src, upstream.to(src))
            found.append(grad.nan_to_num() if self.kind == "std" else grad)
        return [tensor.detach() for tensor in found]


def make(seed):
    """The same case on any machine, and none of those that docs/scatter.md lists as differences."""
    rng, name = random.Random(seed), NAMES[seed % len(NAMES)]
    while not _is_sound(case := _draw(rng, name)):
        pass
    return case


def _tensor(shape, draw, dtype=torch.int64):
    return torch.tensor([draw() for _ in range(math.prod(shape))]).to(dtype).view(shape)


def _values(rng, shape, dtype, specials=()):
    def draw():  # few values, so that many tie, and sums of halves are exact
        if specials and rng.random() < 0.15:
            return rng.choice(specials)
        if dtype.is_floating_point:
            return rng.randint(-6, 6) / 2
        return rng.randint(-9 if dtype.is_signed else 1, 9)

    if len(shape) > 1 and rng.random() < 0.2:
        return _tensor(shape[::-1], draw, dtype).permute(*reversed(range(len(shape))))
    return _tensor(shape, draw, dtype)


def _draw(rng, name):
    options, is_sorted = {}, not name.startswith("scatter")
    if name in ("scatter", "segment_coo", "segment_csr"):
        options["reduce"] = rng.choice(
            ["sum", "add", "mean", "min", "max"] + ["mul"] * (not is_sorted)
        )
    kind = options.get("reduce") or name.split("_")[1]
    plain = name in COMPOSITE or rng.random() < 0.6
    dtype = rng.choice(FLOATS if plain else OTHERS[2 * (kind == "mul") :])
    shape = [rng.choice([1, 2, 2, 3]) for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))]
    dim, size = rng.randrange(len(shape)), rng.randint(1, 4)
    shape[dim] = rng.randint(1, 7)
    if rng.random() < 0.08:
        shape[rng.choice([dim, rng.randrange(len(shape))])] = 0

    rank = dim + 1 if is_sorted else rng.choice([1, len(shape), rng.randint(1, len(shape))])
    like = [shape[dim]] if rank == 1 else shape[:rank]
    own = [1 if rng.random() < (0.05 if d == dim else 0.3) else n for d, n in enumerate(like)]
    is_whole = rng.random() < 0.7
    if name.endswith("csr"):
        index = _tensor([*own[:-1], size + 1], lambda: rng.randint(0, shape[dim])).sort().values
        if is_whole:
            index[..., 0], index[..., -1] = 0, shape[dim]
    else:
        index = _tensor(own, lambda: rng.randrange(size))
        index = index.sort().values if is_sorted else index
        index = index.expand(like) if rng.random() < 0.3 or name == "gather_coo" else index

    table = [*shape[:dim], size, *shape[dim + 1 :]]
    src_shape, out_shape = (table, shape) if name.startswith("gather") else (shape, table)
    specials = [math.nan] if kind != "std" and name != "scatter_logsumexp" else []
    specials += {"max": [math.inf], "min": [-math.inf]}.get(kind, [])
    specials += [math.inf, -math.inf] * ("softmax" in name)
    src = _values(rng, src_shape, dtype, specials * (dtype in FLOATS and rng.random() < 0.25))
    if not is_sorted and (dim != len(shape) - 1 or rng.random() < 0.7):
        options["dim"] = rng.choice([dim, dim - len(shape)])
    if "softmax" not in name and rng.random() < 0.3:
        options["out"] = _values(rng, out_shape, dtype)
        index = index.expand(like) if name.endswith("coo") else index
        options["out"] = options["out"].abs() if kind == "std" else options["out"]
    if not name.endswith("csr") and name != "gather_coo" and rng.random() < 0.5:
        options["dim_size"] = size
    if kind == "std":
        options["unbiased"] = rng.random() < 0.5
    if "log" in name and rng.random() < 0.3:
        options["eps"] = 0.25

    case = Case(name, src, index, options)
    covers = is_whole or not name.endswith("csr")
    case.has_gradient = (
        (covers or kind in ("min", "max"))
        and not (kind == "mul" and ((src == 0) | src.isnan()).any())
        and not (kind == "logsumexp" and "out" in options)
        and not (is_sorted and 0 in shape)  # which may end its process
        and not (name.endswith("coo") and list(index.shape) != like)
        and not (kind in ("min", "max") and name.endswith("coo") and "out" in options)
        and not ("softmax" in name and not src.isfinite().all())
    )
    return case if covers or name != "gather_csr" or "out" in options else _draw(rng, name)


def _is_sound(case):
    src, index, options, kind = case.src, case.index, case.options, case.kind
    is_sorted = not case.name.startswith("scatter")
    dim = index.ndim - 1 if is_sorted else options.get("dim", -1) % src.ndim
    if case.name == "gather_coo" and index.numel() == 0:
        return False
    if "out" in options and case.name not in (*SCATTER[:2], "scatter_mean", *COMPOSITE):
        starts_late = case.name.startswith("segment") and case.name.endswith("coo")
        if not options["out"].is_contiguous() or (starts_late and index[..., :1].any()):
            return False
    if src.numel() == 0:
        has_size = "dim_size" in options or "out" in options or case.name.startswith("segment")
        is_unwritten = case.name.endswith("csr") and ("out" in options or kind == "csr")
        is_wrong = kind == "mul" or (kind == "logsumexp" and "out" in options) or is_unwritten
        return (has_size or index.numel() == 0) and not is_wrong
    if kind in ("mean", "std") and not case.name.endswith("csr"):
        along = 0 if index.ndim == 1 else dim
        return index.ndim > along and index.shape[along] == src.shape[dim]
    if kind in ("min", "max") and is_sorted:
        return not src.isnan().any()  # where a segment has nothing else
    if kind == "logsumexp" and "out" in options:
        full = index.view(*[1] * dim * (index.ndim == 1), *index.shape)
        full = full[(..., *[None] * (src.ndim - full.ndim))].expand_as(src)
        return torch.zeros_like(options["out"]).scatter(dim, full, 1).all()
    return True


def typical(name, form, length=7, size=4, width=2):
    """A function of `src` and an index, and those: float64, with no ties and an empty segment.

    The index is a "vector" along dimension 0, or is "batched", along dimension 1. Where it can,
    the function leaves the size to be found, unless it is given one.
    """
    lead = [] if form == "vector" else [width + 1]
    ids = torch.randint(1, size, (*lead, length)).index_fill(-1, torch.tensor(0), size - 1)
    index = ids if name.startswith("scatter") else ids.sort().values
    if name.endswith("csr"):
        index = torch.searchsorted(index, torch.arange(size + 1).repeat(*lead, 1))
    src = torch.randn(*lead, size if name.startswith("gather") else length, width).double()

    def function(src, index, size=None):
        options = {"dim": len(lead)} if name.startswith("scatter") else {}
        if size is not None and not name.endswith("csr") and name != "gather_coo":
            options["dim_size"] = size
        return getattr(scatter, name)(src, index, **options)

    return function, src, index
