"""Generated segment reductions against real TensorFlow."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.op_table import OPS

pytest.importorskip("tensorflow")

import tensorflow as tf

from tests.helpers.tensorflow_parity import assert_matches_tensorflow

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
each_op = pytest.mark.parametrize(
    "info",
    [
        info
        for info in OPS
        if info.tensorflow == f"math.{info.name}" and "unsorted_segment" in info.name
    ],
    ids=lambda info: info.name,
)


@st.composite
def arguments(draw, dtype, pool):
    id_shape = draw(st.lists(st.integers(0, 6), max_size=2))
    shape = id_shape + draw(st.lists(st.sampled_from([0, 1, 2, 3, 9, 35]), max_size=2))
    count = draw(st.integers(1, 6))
    values = torch.tensor(draw(st.lists(st.sampled_from(pool), min_size=1, max_size=6)))
    torch.manual_seed(draw(st.integers(0, 999)))
    data = values[torch.randint(len(values), shape)]
    if dtype.is_complex:
        data = torch.complex(data, values[torch.randint(len(values), shape)])
    ids = torch.randint(
        -2, count, id_shape, dtype=draw(st.sampled_from([torch.int32, torch.int64]))
    )
    return data.to(dtype), ids, count


@each_op
@seeded
@given(st.data())
def test_ties_and_zeros_in_every_dtype(info, data):
    dtype = data.draw(st.sampled_from([d for d in info.dtypes if d not in info.not_in_tensorflow]))
    # Small, because TensorFlow sums an integer mean in the input's dtype.
    pool = [-2.0, -1.0, 0.0, 0.5, 1.0, 2.0] if dtype.is_signed else [0.0, 1.0, 2.0, 3.0]
    args = data.draw(arguments(dtype, pool))
    assert_matches_tensorflow(info.function, getattr(tf.math, info.name), args)


@each_op
@seeded
@given(arguments(torch.float32, [math.nan, math.inf, -math.inf, -1.0, 0.0, 2.0]))
def test_nan_and_infinity(info, args):
    # TensorFlow gives dropped rows a NaN product gradient; the edge tests have the right one.
    gradients = not info.name.endswith("prod")
    assert_matches_tensorflow(info.function, getattr(tf.math, info.name), args, gradients)
