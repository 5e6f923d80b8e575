"""Small graphs, and a comparison of layers in their values and gradients."""

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NODES, EDGES, WIDTH = 9, 23, 4


def features(*shape, width=WIDTH):
    return torch.randn(*shape, width, dtype=torch.float64, requires_grad=True)


def edges(sources=NODES, targets=NODES, count=EDGES):
    """With repeats and loops, and a last target that has no edge."""
    pairs = torch.stack([torch.randint(sources, (count,)), torch.randint(targets - 1, (count,))])
    pairs[:, count // 2] = 1
    return pairs


def with_gradients(layer, *args, **options):
    torch.manual_seed(2)  # for dropout
    out = layer(*args, **options)
    inputs = [arg for arg in tree_leaves(args) if getattr(arg, "requires_grad", False)]
    inputs += [x for _, x in sorted(layer.named_parameters())]  # export may reorder them
    floats = [x for x in tree_leaves(out) if x.is_floating_point() and x.layout == torch.strided]
    loss = sum(x.sin().sum() for x in floats)
    return out, torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_all_agree(layers, *args, **options):
    expected = with_gradients(layers[0], *args, **options)
    for layer in layers[1:]:
        assert_close(with_gradients(layer, *args, **options), expected)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen |= {out.shape for out in tree_leaves(result) if isinstance(out, torch.Tensor)}
        return result
