"""Our results are those recorded from the real torch_scatter, eagerly and under TorchScript."""

import pytest
import torch

from tests.helpers.scatter import cases as scatter_cases
from tests.helpers.scatter import record as scatter_record
from torch_tfops import scatter

SIGNATURES, OUTCOMES = scatter_record.load()


def test_signatures():
    assert scatter_record.signatures(scatter) == SIGNATURES
    assert set(scatter.__all__) == {"install", *scatter_cases.NAMES}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_scripted", [False, True], ids=["eager", "scripted"])
@pytest.mark.parametrize("name", scatter_cases.NAMES)
def test_results(name, is_scripted, device):
    function, names = getattr(scatter, name), scatter_cases.NAMES
    if is_scripted:
        function = torch.jit.script(function)
    seeds = [seed for seed in OUTCOMES if names[seed % len(names)] == name]
    assert len(seeds) > 30
    for seed in seeds:
        case = scatter_cases.make(seed).to(device)
        with torch.jit.optimized_execution(False):  # which would fuse each new shape
            found = [tensor.cpu() for tensor in case.outcome(function)]
        scatter_record.check(seed, case, found, OUTCOMES[seed])
