"""Lookup tables with integer keys, from wherever TensorFlow keeps their entries."""

import keras
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near, assert_same_function, traced
from torch_tfops import convert

v1 = tf.compat.v1
IDS = tf.TensorSpec([None, None], tf.int64)
KEYS = torch.tensor([[7, -3, 2**62, 0], [2**62 + 1, 8, -(2**63), 11]])


def int64(values):
    return tf.constant(values, tf.int64)


def static(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def fixed(folder):
    return static(int64([11, 2**62, -3, 7]), [0.5, 1.5, 2.5, 3.5], -1.0)


def from_file(folder):
    (folder / "ids.txt").write_text("8\n7\n-3\n")
    index = tf.lookup.TextFileIndex
    path = str(folder / "ids.txt")
    columns = tf.int64, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    return tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(path, *columns), 9)


def mutable(folder):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [-1.0, -2.0])
    table.insert(int64([7, 0, 7]), [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    return table


def empty(folder):
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 4)


@pytest.mark.parametrize("make", [fixed, from_file, mutable, empty])
def test_a_table_in_a_function_and_in_a_saved_model(make, tmp_path):
    model = tf.Module()
    model.table = make(tmp_path)
    model.f = tf.function(lambda x: {"n": model.table.size(), "y": model.table.lookup(x)}, [IDS])
    assert_same_function(convert.from_function(model.f, check=False), model.f, [KEYS])
    tf.saved_model.save(model, tmp_path / "saved")
    (tmp_path / "ids.txt").unlink(missing_ok=True)
    assert_same_function(
        convert.from_saved_model(tmp_path / "saved", check=make is not empty), model.f, [KEYS]
    )


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 100])
def test_every_key_is_found(count):
    keys = torch.randperm(count, dtype=torch.int32) * 2
    table = static(keys.numpy(), tf.range(count), -1)
    wanted = [torch.arange(-2, 2 * count + 2, dtype=torch.int32)]
    assert_same_function(convert.from_function(traced(table.lookup, wanted)), table.lookup, wanted)


@pytest.mark.parametrize("suffix", ["", "V2"])
def test_the_initialisers_of_a_frozen_graph(suffix):
    with tf.Graph().as_default() as graph:
        op = {x: getattr(tf.raw_ops, x + suffix) for x in ("HashTable", "InitializeTable")}
        table = op["HashTable"](key_dtype=tf.int64, value_dtype=tf.int64)
        op["InitializeTable"](
            table_handle=table, keys=tf.range(int64(9)), values=-tf.range(int64(9))
        )
        find = getattr(tf.raw_ops, f"LookupTableFind{suffix}")
        find(
            table_handle=table,
            keys=v1.placeholder(tf.int64, [None], "x"),
            default_value=int64(5),
            name="y",
        )
    assert convert.from_graph_def(graph.as_graph_def(), "x", "y")([8, 9, 2]).tolist() == [-8, 5, -2]


def test_keras_integer_lookup_trains_and_exports():
    layers = keras.layers.IntegerLookup(vocabulary=[11, 7, 8]), keras.layers.Embedding(4, 3)
    model = keras.Sequential([keras.Input([4], dtype="int64"), *layers])
    module = convert.from_keras(model)
    assert [tuple(x.shape) for x in module.parameters()] == [(4, 3)]
    assert_near(module(KEYS), model(KEYS.numpy()))
    assert_near(torch.export.export(module, (KEYS * 0,)).module()(KEYS), model(KEYS.numpy()))


def test_a_table_that_changes_is_refused(tmp_path):
    table = empty(tmp_path)

    def count(x):
        table.insert(x, table.lookup(x) + 1)
        return table.lookup(x)

    with pytest.raises(NotImplementedError, match="a table that the graph changes"):
        convert.from_function(tf.function(count, [IDS]))
    assert table.size() == 0


def test_a_file_outside_the_model_is_not_read(tmp_path):
    with tf.Graph().as_default() as graph:
        y = from_file(tmp_path).lookup(v1.placeholder(tf.int64, [None], "x"))
    with pytest.raises(NotImplementedError, match="no initialiser, asset or checkpoint fills"):
        convert.from_graph_def(graph.as_graph_def(), "x", y.name)
