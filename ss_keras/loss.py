"""The per-token cross-entropy, from the softmax that the cell has already computed."""

from typing import NamedTuple

import tensorflow as tf

from ss_keras.tensors import project, read


class Decoded(NamedTuple):
    """The decoder's steps, stacked as `[time, batch, ...]`."""

    features: tf.Tensor  # carries the gradient
    probabilities: tf.Tensor  # carries none
    log_normalizers: tf.Tensor  # log Σ exp(logits); carries none
    fed: tf.Tensor
    declined: tf.Tensor  # 1 where a flag was set, but the feed did not accept it


class Totals(NamedTuple):
    """Sums over a batch."""

    loss: tf.Tensor  # of its tokens, by their weights
    declined: tf.Tensor | float = 0.0
    score: tf.Tensor | float = 0.0  # of each source's samples, on average
    sources: tf.Tensor | float = 0.0  # that were sampled from


def cross_entropy(
    decoded: Decoded,
    table: tf.Tensor,
    bias: tf.Tensor,
    targets: tf.Tensor,
    smoothing: tf.Tensor | float,
) -> tf.Tensor:
    """The label-smoothed loss of each token, where logits = features · tableᵀ + bias.

    The loss is log Σ exp(logits), less the logits' mean under the smoothed target. The loop has
    given the first term's value, and its gradient by the logits is the softmax. The mean is linear
    in the table. So the logits are never computed again, and nothing as wide as the vocabulary is
    differentiated inside the loop.
    """
    features, dtype = tf.cast(decoded.features, tf.float32), decoded.features.dtype

    @tf.custom_gradient
    def normalizer(features: tf.Tensor, table: tf.Tensor, _: tf.Tensor) -> tuple:
        def gradient(weights: tf.Tensor) -> list[tf.Tensor]:
            softmax = tf.reshape(decoded.probabilities, [-1, table.shape[0]])
            narrow, weights = tf.cast(softmax, dtype), tf.reshape(weights, [-1, 1])
            weighted = tf.cast(weights * tf.reshape(features, [-1, table.shape[1]]), dtype)
            expected = tf.cast(project(narrow, table), tf.float32)
            return [
                tf.reshape(weights * expected, tf.shape(features)),
                tf.cast(tf.matmul(narrow, weighted, transpose_a=True), tf.float32),
                tf.matmul(weights, softmax, transpose_a=True)[0],
            ]

        return tf.identity(decoded.log_normalizers), gradient

    def logit(row: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(features * row, -1) + offset

    table, bias = read(table), read(bias)
    target = logit(tf.gather(table, targets), tf.gather(bias, targets))
    uniform = logit(tf.reduce_mean(table, 0), tf.reduce_mean(bias))
    return normalizer(features, table, bias) - (1 - smoothing) * target - smoothing * uniform
