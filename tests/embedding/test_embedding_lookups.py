"""The edges and the transforms of the sparse lookups."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_tfops as tfops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")
LOOKUPS = tfops.embedding_lookup_sparse, tfops.safe_embedding_lookup_sparse
TABLE = torch.tensor([[1.0], [10.0], [100.0]])


def coo(values, places=((0, 0, 2), (0, 1, 0)), shape=(4, 2), device="cpu"):
    places = torch.tensor(places, dtype=torch.int64, device=device)
    values = torch.as_tensor(values, device=device)
    return torch.sparse_coo_tensor(places, values, shape, check_invariants=False)


def test_zeros_and_repeats_are_entries(device):
    places = (1, 0, 1), (0, 0, 0)
    ids, weights = (coo(values, places, device=device) for values in ([1, 0, 1], [0.0, 2.0, 3.0]))
    assert LOOKUPS[0](TABLE.to(device), ids, None, "SUM").tolist() == [[1], [20]]
    assert LOOKUPS[1](TABLE.to(device), ids, weights, "sum", 2).tolist() == [
        [2],
        [30],
        [100],
        [100],
    ]


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0, "sparse_gradient": True}])
def test_no_entries(options, device):
    table = TABLE.to(device).clone().requires_grad_()
    ids = coo(torch.zeros(0, dtype=torch.int64), ((), ()), device=device)
    for lookup, rows in zip(LOOKUPS, (0, 4), strict=True):
        out = lookup(table, ids, None, **options)
        assert_close(out, table.new_zeros(rows, 1))
        assert not torch.autograd.grad(out.sum(), table)[0].to_dense().any()


def test_a_table_in_any_form():
    for table in TABLE.tolist(), TABLE.numpy(), tuple(TABLE.split(2)), [TABLE], TABLE.long():
        assert LOOKUPS[0](table, coo([0, 2, 1]), None, "sum").tolist() == [[101], [0], [10]]


def test_half_shards_are_rounded_once():
    shards = torch.tensor([[256.0], [1.0], [1.0]]).bfloat16().split(1)
    assert LOOKUPS[0](shards, coo([0, 1, 2], ((0, 0, 0), (0, 1, 0))), None, "sum").item() == 258


@pytest.mark.parametrize(("max_norm", "expected"), [(0, 0), (-1, 0), (5, 5), (float("inf"), 10)])
def test_max_norm_at_its_limits(max_norm, expected):
    table = torch.tensor([[0.0], [10.0]], requires_grad=True)
    out = LOOKUPS[0](table, coo([0, 0, 1]), None, max_norm=max_norm)
    assert out.tolist() == [[0], [0], [expected]]
    assert torch.autograd.grad(out.sum(), table)[0].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.2, "default_id": 3, "combiner": "sqrtn"}])
def test_every_derivative_and_vmap(options, device):
    ids = coo([0, 4, -1], device=device)
    table = torch.randn(5, 2, dtype=torch.float64, device=device, requires_grad=True)
    weights = torch.rand(3, dtype=torch.float64, device=device, requires_grad=True)

    def lookup(table, weights=weights.detach()):  # noqa: B008
        return LOOKUPS[1](table.tensor_split(2), ids, coo(weights, device=device), **options)

    assert gradcheck(lookup, (table, weights))
    assert gradcheck(lookup, table, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(lookup, table, check_fwd_over_rev=True)
    factors = coo(weights.detach(), device=device)

    def of_table(table):
        return LOOKUPS[1](table.tensor_split(2), ids, factors, **options)

    tables = torch.stack([table, -2 * table]).detach()
    expected = [torch.autograd.functional.jacobian(of_table, each) for each in tables]
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        assert_close(torch.vmap(jacobian(of_table))(tables), torch.stack(expected))


REPEATED = (0, 0, 2), (1, 1, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sp_ids": coo([0, 3, 1])}, IndexError, "sp_ids has 3 at position 1, but params has 3"),
        ({"sp_ids": coo([0, -1, 1])}, IndexError, "sp_ids has -1 at position 1"),
        ({"sp_ids": coo([1], ((-1,), (0,)))}, IndexError, "indices of sp_ids has -1 at position 0"),
        ({"sp_ids": coo([0.0, 2.0, 1.0])}, ValueError, "sp_ids must be integers"),
        ({"sp_ids": torch.ones(2, 2)}, TypeError, "COO, CSR or jagged tensor, got torch.strided"),
        ({"sp_ids": torch.ones(2, 2).to_sparse(1)}, ValueError, "got 1 sparse and 1 dense"),
        (
            {"sp_weights": [1.0]},
            TypeError,
            "sp_weights must be a COO, CSR or jagged tensor, got list",
        ),
        ({"sp_weights": coo([1.0] * 3, REPEATED)}, ValueError, "must have the entries of sp_ids"),
        ({"sp_weights": coo([1.0] * 3, shape=(5, 2))}, ValueError, r"\[4, 2\], got \[5, 2\]"),
        ({"sp_weights": coo([1.0] * 3).to_sparse_csr()}, ValueError, "the layout of sp_ids"),
        (
            {
                "sp_ids": coo([0, 2, 1], REPEATED),
                "sp_weights": coo(torch.ones(3, requires_grad=True), REPEATED),
            },
            ValueError,
            "requires grad, .* got 3 entries in 2 places",
        ),
        ({"combiner": "max"}, ValueError, "combiner must be sum, mean or sqrtn, got 'max'"),
        ({"params": []}, ValueError, "params must have a shard"),
        ({"params": [TABLE[:1], TABLE[1:]]}, ValueError, r"cut evenly, .* got \[1, 2\] rows"),
        ({"params": [TABLE, TABLE.double()]}, ValueError, "must have like rows"),
        ({"params": TABLE.long()}, ValueError, "params must be floats"),
    ],
)
def test_errors_name_their_cause(change, error, message):
    with pytest.raises(error, match=f"embedding_lookup_sparse: .*{message}"):
        LOOKUPS[0](**{"params": TABLE, "sp_ids": coo([0, 2, 1]), "sp_weights": None, **change})


def test_a_safe_lookup_still_refuses_ids_past_the_table():
    with pytest.raises(IndexError, match="sparse_ids has 3 at position 1, but embedding_weights"):
        LOOKUPS[1](TABLE, coo([0, 3, 1]))
    with pytest.raises(IndexError, match="default_id is 3, but embedding_weights has 3 rows"):
        LOOKUPS[1](TABLE, coo([0, 2, 1]), default_id=3)
