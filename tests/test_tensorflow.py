"""Every op's samples against real TensorFlow, in every dtype that both have."""

import operator

import pytest

from tests.helpers.op_table import each_op_and_dtype

pytest.importorskip("tensorflow")

import tensorflow as tf

from tests.helpers.tensorflow_parity import assert_matches_tensorflow


@each_op_and_dtype(lambda info, dtype: dtype not in info.not_in_tensorflow)
def test_values_dtypes_and_gradients(info, dtype):
    theirs = info.tensorflow
    if isinstance(theirs, str):
        theirs = operator.attrgetter(theirs)(tf)
    for args in info.samples(dtype, "cpu"):
        assert_matches_tensorflow(info.function, theirs, args)
