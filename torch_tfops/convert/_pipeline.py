"""The steps from a loaded model to a module."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops.convert._graph import rewrite
from torch_tfops.convert._model import Model
from torch_tfops.convert._module import ConvertedModule
from torch_tfops.convert._passes import arrays, loops, patterns, products
from torch_tfops.convert._passes.pruning import prune
from torch_tfops.convert._reading.preparing import prepare
from torch_tfops.convert._signature import build
from torch_tfops.convert._writing.module import write


def translate(
    model: Model, report: Callable[[str], object] = len, observer: str | None = None
) -> tuple[str, dict[str, Tensor]]:
    """The source and the state_dict. `report` hears of each step as it begins."""
    report("Reading the graph and its variables")
    root = prepare(model)
    report("Recognising layers and loops")
    patterns.fuse(root)
    products.fuse(root)
    rewrite(root, loops.as_scan)
    arrays.skip_round_trips(root)
    prune(root)
    report("Translating the ops")
    builder = build(model, root, observer)
    return write(builder.recorder.graph, builder.values.state)


def instantiate(source: str, state: dict[str, Tensor]) -> ConvertedModule:
    with torch.inference_mode(False):  # or the parameters could never be trained
        module = ConvertedModule(source)
        module.load_state_dict(state)
    return module
