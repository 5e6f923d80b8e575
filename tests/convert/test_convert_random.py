"""Seeds that are shared, fixed or chosen give TensorFlow's numbers. Others give torch's."""

import keras
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    converted,
    fixed_spec,
    traced,
)
from torch_tfops import convert
from torch_tfops.convert._table import TABLE

raw, random = tf.raw_ops, tf.random


def stateless(seed, count):
    shape, kinds = [count, 3], (tf.float32, tf.float64)
    key, counter, alg = raw.StatelessRandomGetKeyCounterAlg(seed=seed)
    near_the_carry = tf.constant([2**64 - 2, 5], tf.uint64)
    return [
        *(random.stateless_uniform(shape, seed, dtype=x) for x in (*kinds, tf.half, tf.bfloat16)),
        *(random.stateless_normal(shape, seed, dtype=x) for x in kinds),
        *(random.stateless_truncated_normal(shape, seed, dtype=x) for x in kinds),
        *(random.stateless_uniform(shape, seed, -3, 1000, x) for x in (tf.int32, tf.int64)),
        random.stateless_uniform(shape, seed, -5, 2**63 - 9, tf.int64),
        *(random.stateless_uniform(shape, seed, None, None, x) for x in (tf.int32, tf.int64)),
        random.stateless_uniform(shape, random.split(seed)[1]),
        random.experimental.stateless_shuffle(tf.range(count), seed),
        raw.StatelessRandomUniformV2(shape=shape, key=key, counter=near_the_carry, alg=alg),
        raw.StatelessRandomNormalV2(
            shape=shape, key=key, counter=counter, alg=raw.StatelessRandomGetAlg()
        ),
        raw.StatelessRandomUniform(shape=shape, seed=seed),
        raw.StatelessRandomNormal(shape=shape, seed=seed),
        raw.StatelessTruncatedNormal(shape=shape, seed=seed),
        raw.StatelessRandomUniformInt(shape=shape, seed=seed, minval=2, maxval=9),
        raw.StatelessRandomUniformFullInt(shape=shape, seed=seed, dtype=tf.int32),
    ]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_stateless_ops_give_tensorflows_numbers(dtype):
    function = traced(stateless, [torch.ones(2, dtype=dtype), torch.tensor(1).int()], fixed_spec)
    used = {op.type for op in function.graph.get_operations()}
    assert {name for name in TABLE if name.startswith("Stateless")} <= used
    module = convert.from_function(function, check=False)
    for seed, count in ([1, 2], 101), ([-7, 2**31 - 1], 1), ([0, 0], 0):
        inputs = [torch.tensor(seed, dtype=dtype), torch.tensor(count).int()]
        assert_same_function(module, function, inputs)


def assert_same_stream(program, x):
    """Both start from the same state, and advance it in each call."""
    function = traced(program, [x])
    module = convert.from_function(function, check=False)
    function = traced(program, [x])  # a stateful op's counter belongs to its graph
    for _ in range(3):
        assert_same_function(module, function, [x], gradients=False)
    assert not module.state_dict()


def test_stateful_ops_that_share_a_seed():
    def program(x):
        shape = tf.shape(x)
        draws = [
            lambda: random.uniform(shape, seed=10**8),
            lambda: random.normal(shape, seed=10**8 + 1),
            lambda: random.truncated_normal(shape, seed=10**8 + 2),
            lambda: random.uniform(shape, 0, 9, tf.int32, seed=10**8 + 3),
            lambda: random.shuffle(x, seed=10**8 + 4),
            lambda: tf.nn.dropout(x, 0.5, seed=10**8 + 5),
        ]
        return [(draw(), draw()) for draw in draws], random.uniform(shape, seed=42)

    assert_same_stream(program, torch.randn(7, 3))


def test_a_generator():
    generator = random.Generator.from_seed(42)
    assert_same_stream(
        lambda x: [generator.normal(tf.shape(x)), generator.make_seeds(2)], torch.ones(5)
    )


def test_categories_that_share_a_seed_are_refused():
    with pytest.raises(NotImplementedError, match="seed that another op shares"):
        converted(lambda x: [random.categorical(x, 3, seed=1) for _ in "ab"], [torch.ones(1, 2)])


def flips(seed, count):
    inputs = [keras.Input([4, 4, 1]) for _ in range(count)]
    return keras.Model(inputs, [keras.layers.RandomFlip(seed=seed)(x) for x in inputs])


@pytest.mark.parametrize("seed", [42, 987_654_321])
def test_an_image_and_its_mask_are_flipped_alike(seed):
    model, x = flips(seed, 2), torch.randn(16, 4, 4, 1)
    module = convert.from_keras(model, training=True)
    images = []
    for _ in range(2):
        image, mask = module(x, x > 0)
        assert torch.equal(image > 0, mask > 0)
        assert_near(image, model([x.numpy()] * 2, training=True)[0])
        images.append(image)
    assert not torch.equal(*images)


def test_a_chosen_seed_gives_the_same_flips_in_two_modules():
    x = torch.randn(16, 4, 4, 1)
    first, second = (convert.from_keras(flips(42, 1), training=True) for _ in range(2))
    for _ in range(2):
        assert torch.equal(*(tf.nest.flatten(module(x))[0] for module in (first, second)))


def test_a_seed_that_is_drawn_once_serves_two_ops():
    def program(x):
        seed = random.uniform([2], 0, 1000, tf.int32)
        return [tf.image.stateless_random_flip_left_right(y, seed) for y in (x, -x)]

    x = torch.randn(16, 2, 2, 1)
    image, negative = converted(program, [x])(x)
    assert torch.equal(image, -negative) and not torch.equal(image, x)


def test_a_seed_that_nobody_chose_follows_torchs_generator():
    keras.utils.set_random_seed(0)
    module, x = convert.from_keras(flips(None, 1), training=True), torch.randn(16, 4, 4, 1)
    tf.random.set_seed(None)
    draws = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        draws += tf.nest.flatten(module(x))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


@pytest.mark.exhaustive
def test_seeded_flips_compile():
    model, x = flips(42, 2), torch.randn(16, 4, 4, 1)
    module = torch.compile(convert.from_keras(model, training=True), fullgraph=True)
    for _ in range(2):
        assert_near(module(x, x)[1], model([x.numpy()] * 2, training=True)[1])
