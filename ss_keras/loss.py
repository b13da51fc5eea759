"""The per-token cross-entropy, from the softmax that the cell has already computed."""

from typing import NamedTuple

import tensorflow as tf

from ss_keras.tensors import project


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


def log_normalizer(logits: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
    """log Σ exp(logits), read off the largest entry, so that no second exp is needed."""
    return tf.stop_gradient(
        tf.reduce_max(logits, -1) - tf.math.log(tf.reduce_max(probabilities, -1))
    )


def cross_entropy(
    decoded: Decoded,
    table: tf.Tensor,
    bias: tf.Tensor,
    targets: tf.Tensor,
    smoothing: tf.Tensor | float,
) -> tf.Tensor:
    """The label-smoothed loss of each token, where logits = features · tableᵀ + bias.

    The loss is log Σ exp(logits), less the logits' mean under the smoothed target. The loop has
    given the first term's value. Its gradient is that of the logits' mean under the softmax, with
    the softmax held fixed. Both means are linear in the table, so the logits are never computed
    again, and nothing as wide as the vocabulary is differentiated inside the loop.
    """
    features = tf.cast(decoded.features, tf.float32)

    def logit(row: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(features * row, -1) + offset

    rows = tf.concat([table, bias[:, None]], -1)
    expected = project(tf.cast(decoded.probabilities, decoded.features.dtype), rows)
    expected = tf.cast(expected, tf.float32)
    under_softmax = logit(expected[..., :-1], expected[..., -1])
    normalizer = decoded.log_normalizers + (under_softmax - tf.stop_gradient(under_softmax))
    target = logit(tf.gather(table, targets), tf.gather(bias, targets))
    uniform = logit(tf.reduce_mean(table, 0), tf.reduce_mean(bias))
    return normalizer - (1 - smoothing) * target - smoothing * uniform
