"""The sparse lookups beside real TensorFlow, on seeded cases."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops

pytest.importorskip("tensorflow")

import tensorflow as tf

from tests.helpers.tensorflow_parity import to_tensorflow, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


def in_form(form, places, shape, order):
    """The same entries for torch and for TensorFlow."""
    if form == "jagged":
        offsets = torch.searchsorted(places[:, 0].contiguous(), torch.arange(shape[0] + 1))
        return (
            lambda x: torch.nested.nested_tensor_from_jagged(x, offsets),
            lambda x: tf.RaggedTensor.from_row_splits(x, offsets.numpy()),
        )

    def ours(x):
        coo = torch.sparse_coo_tensor(places[order].T, x[order], shape, check_invariants=True)
        if form != "csr":
            return coo.coalesce() if form == "coalesced" else coo
        rows = places[:, -2].view(*shape[:-2], -1).contiguous()
        limits = torch.arange(shape[-2] + 1).expand(*shape[:-2], -1).contiguous()
        parts = (
            torch.searchsorted(rows, limits),
            torch.tensor(places[:, -1].tolist()).view(rows.shape),
            x.view(rows.shape),
        )
        return torch.sparse_csr_tensor(*parts, shape, check_invariants=True)

    return ours, lambda x: tf.SparseTensor(places.numpy(), x, shape)


def random_places(form, shape, pick):
    places = torch.tensor(list(itertools.product(*map(range, shape))))
    if form == "csr":  # each matrix of a batch has as many entries
        places = places.view(-1, shape[-2] * shape[-1], len(shape))
        count = pick([1, 4, 7])
        return torch.cat([each[torch.randperm(len(each))[:count].sort().values] for each in places])
    count = max(len(places) // pick([1, 2, 5]), 1)
    chosen = (
        torch.randint(len(places), (count,))
        if form == "repeats"
        else torch.randperm(len(places))[:count]
    )
    return places[chosen.sort().values]


@pytest.mark.parametrize("name", ["embedding_lookup_sparse", "safe_embedding_lookup_sparse"])
@pytest.mark.parametrize("form", ["coalesced", "shuffled", "repeats", "csr", "jagged"])
def test_values_and_gradients(name, form):
    is_safe = name.startswith("safe")
    for seed in range(12):
        pick = random.Random(f"{form}{seed}").choice
        ranks = {"jagged": [2], "csr": [2, 2, 3, 4]}.get(form, [1, 2, 2, 3, 4])
        shape = (2, 2, 4, 3)[-pick(ranks) :]
        places = random_places(form, shape, pick)
        ids = torch.randint(-2 * is_safe, 7, (len(places),), dtype=pick([torch.int32, torch.int64]))
        weights = torch.randint(-1, 4, ids.shape).double() if pick([False, True, True]) else None
        options = {"combiner": pick([None, "sum", "mean", "sqrtn"]), "max_norm": pick([None, 1.5])}
        if is_safe:
            options["default_id"] = pick([None, 0, 5])
        # TensorFlow fills empty rows with zeros only in a matrix.
        row = (3,) if options.get("default_id", 0) is None else pick([(), (3,), (2, 2)])
        table = torch.randn(7, *row, dtype=torch.float64)
        leaves = [shard.clone().requires_grad_() for shard in table.tensor_split(pick([1, 1, 3]))]
        shards = len(leaves)
        if weights is not None and form != "repeats":
            leaves.append(weights.requires_grad_())
        ours, theirs = in_form(form, places, shape, torch.randperm(len(ids)))

        sparse = pick([False, True])
        found = getattr(tfops, name)(
            leaves[:shards] if shards > 1 else leaves[0],
            ours(ids),
            None if weights is None else ours(weights),
            sparse_gradient=sparse,
            **options,
        )
        upstream = torch.randn_like(found)
        grads = torch.autograd.grad(found, leaves, upstream)
        assert all(grad.is_sparse == sparse for grad in grads[:shards])

        tf_shards, tf_weights = [*map(to_tensorflow, leaves[:shards])], to_tensorflow(weights)
        sources = [*tf_shards, tf_weights][: len(leaves)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            factors = None if weights is None else theirs(tf_weights)
            out = getattr(tf.nn, name)(tf_shards, theirs(to_tensorflow(ids)), factors, **options)
        message = f"seed {seed}, {options}: {{}}".format
        assert_close(found, to_torch(out), msg=message)
        expected = tape.gradient(out, sources, to_tensorflow(upstream), "zero")
        expected = [to_torch(tf.convert_to_tensor(grad)) for grad in expected]
        # At weights that are all 0, TensorFlow's sqrtn has NaN for their gradient.
        expected[shards:] = [grad.nan_to_num(0) for grad in expected[shards:]]
        assert_close([grad.to_dense() for grad in grads], expected, msg=message)
