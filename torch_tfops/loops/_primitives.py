"""The primitive by which a stopped vmap member borrows the values of one that still runs."""

from typing import Any

from torch import Tensor

from torch_tfops._core.primitive import NoDerivative
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import replicated


class ChosenMember(NoDerivative):
    """The value of one vmap member for which `chosen` is true, given to them all. Detach first."""

    schema = "_loop_chosen_member(Tensor value, Tensor chosen) -> Tensor"
    has_native_kernels = reads_on_host = False
    portable = fake = staticmethod(lambda value, chosen: value.clone())
    sharding = staticmethod(replicated)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Tensor) -> tuple[Tensor, None]:
        value, chosen = all_batch_first(args, dims, info.batch_size)
        first = chosen.byte().argmax().to(value.device).unsqueeze(0)
        return ChosenMember.op(value.index_select(0, first)[0], chosen.any()), None
