"""Small models of each kind, for Keras 2 or 3, with inputs of two different sizes."""

import tensorflow as tf
import torch

from tests.helpers.convert.parity import with_realistic_statistics


def images(*sizes):
    return [[torch.randn(batch, height, width, 3) * 2 + 1] for batch, height, width in sizes]


def tokens(*sizes):
    batches = [torch.randint(1, 11, size, dtype=torch.int32) for size in sizes]
    for batch in batches:
        batch[0, -2:] = 0  # padding
    return [[batch] for batch in batches]


def residual(keras):
    layers, inputs = keras.layers, keras.Input([None, None, 3], name="image")
    x = layers.Conv2D(8, 3, 2, "same")(layers.Rescaling(0.5, -1)(inputs))
    x = layers.ReLU(6)(layers.BatchNormalization()(x))
    y = layers.SeparableConv2D(8, 3, padding="same", dilation_rate=2)(x)
    y = layers.Activation("swish")(layers.BatchNormalization(scale=False)(y))
    gate = layers.Conv2D(8, 1, activation="sigmoid")(
        layers.GlobalAveragePooling2D(keepdims=True)(y)
    )
    x = layers.AveragePooling2D(2, padding="same")(layers.Add()([x, layers.Multiply()([y, gate])]))
    x = layers.BatchNormalization()(layers.GlobalMaxPooling2D()(x))
    return keras.Model(inputs, layers.Dense(4)(x)), images((4, 9, 12), (3, 14, 7))


def u_net(keras):
    layers, inputs = keras.layers, keras.Input([None, None, 3])
    top = layers.Conv2D(4, 3, padding="same", activation="relu")(inputs)
    middle = layers.Conv2D(6, 3, padding="same", use_bias=False)(layers.MaxPooling2D()(top))
    middle = layers.LeakyReLU()(layers.BatchNormalization()(middle))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2D(6, 3, 2, "same")(middle))
    x = layers.Conv2DTranspose(4, 3, 2, "same")(layers.Concatenate()([x, middle]))
    x = layers.Concatenate()([x, top, layers.UpSampling2D()(middle)])
    return keras.Model(inputs, layers.Conv2D(2, 1)(x)), images((2, 8, 12), (3, 16, 8))


def lstm(keras):
    layers, inputs = keras.layers, keras.Input([None], dtype="int32")
    x = layers.Embedding(11, 5, mask_zero=True)(inputs)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    return keras.Model(inputs, layers.Dense(3)(layers.GRU(6)(x))), tokens((2, 5), (3, 7))


def transformer(keras):
    layers, inputs = keras.layers, keras.Input([None], dtype="int32")
    x = layers.Embedding(11, 8)(inputs)
    attended = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    y = layers.Dense(8)(layers.Dense(16, "gelu")(x))
    x = layers.LayerNormalization(epsilon=1e-6)(layers.Add()([x, y]))
    return keras.Model(inputs, layers.Dense(11, "softmax")(x)), tokens((2, 5), (3, 7))


def build(make, keras):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    model, batches = make(keras)
    return with_realistic_statistics(model, *batches[0]), batches


class Recommender(tf.Module):
    """Weighted and plain bags of ids, of which some are empty."""

    def __init__(self):
        self.table = tf.Variable(torch.randn(20, 4).numpy(), name="table")
        self.head = tf.Variable(torch.randn(12, 1).numpy(), name="head")

    def __call__(self, indices, ids, weights, dense):
        shape = [tf.shape(dense, tf.int64)[0], 5]
        bags, weighted = (tf.SparseTensor(indices, x, shape) for x in (ids, weights))
        means = tf.nn.safe_embedding_lookup_sparse(self.table, bags)
        sums = tf.nn.safe_embedding_lookup_sparse(self.table, bags, weighted, "sqrtn")
        return tf.sigmoid(tf.concat([means, sums, dense], 1) @ self.head)


def bags(rows):
    indices = (torch.rand(rows, 5) < 0.5).index_fill(0, torch.tensor(1), False).nonzero()
    count = len(indices)
    return [indices, torch.randint(20, [count]), torch.rand(count) + 0.1, torch.randn(rows, 4)]
