"""The primitive through which an iteration of `pfor` sees the others."""

from typing import Any, NoReturn

from torch import Tensor

from torch_tfops._core.primitive import Primitive
from torch_tfops._core.rules import batch_first
from torch_tfops._dtensor.rules import replicated


class AllIterations(Primitive):
    """Stacks `x` over the members of the one vmap that batches `index`, and gives that to them all.

    That level turns it into torch's own ops, whose derivatives serve everything outside the loop.
    """

    schema = "_pfor_all_iterations(Tensor x, Tensor index) -> Tensor"
    has_native_kernels = reads_on_host = False
    sharding = staticmethod(replicated)
    portable = fake = staticmethod(lambda x, index: x.unsqueeze(0).clone())

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, index: Tensor) -> tuple[Tensor, Any]:
        x = batch_first(x, dims.x, info.batch_size)
        if dims.index is None:  # a vmap inside the body
            return AllIterations.op(x, index), 1
        return x.clone(), None

    def vjp(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "pfor: a derivative that is taken inside loop_fn cannot pass through a reduction. "
            "Detach the reduction's argument, or differentiate outside pfor."
        )

    jvp = vjp
