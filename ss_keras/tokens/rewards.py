"""How near a sample is to its reference, from 0 to 1, in a form that XLA compiles.

Both arguments are int32 ids `[rows, time]`, with no end token and with zeros as padding.
"""

import tensorflow as tf

_MAX_ORDER = 4


def overlap(samples: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
    """The clipped 1- to 4-gram matches, over the larger of the two sentences' n-gram counts."""
    # own[r, i, j] and shared[r, i, j] say that the n-grams at i and j are the same.
    own, shared = first_own, first_shared = _same(samples, samples), _same(samples, references)
    longer = tf.maximum(_lengths(samples), _lengths(references))
    matches = total = 0.0
    for order in range(_MAX_ORDER):
        if order:
            own, shared = first_own * _next(own), first_shared * _next(shared)
        repeats, found = tf.reduce_sum(own, -1), tf.reduce_sum(shared, -1)
        # Each occurrence takes an equal part of its n-gram's clipped count.
        matches += tf.reduce_sum(tf.minimum(repeats, found) / tf.maximum(repeats, 1), -1)
        total += tf.maximum(longer - order, 0)
    return matches / tf.maximum(total, 1)


def edit_similarity(samples: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
    """One less the edit distance, as a share of the longer sentence."""
    columns = tf.cast(tf.range(tf.shape(references)[1] + 1), tf.float32)
    gaps = columns[:, None] - columns
    insertions = tf.where(gaps >= 0, gaps, 1e9)

    def next_row(row: tf.Tensor, token: tf.Tensor) -> tf.Tensor:
        replaced = row[:, :-1] + tf.cast(tf.not_equal(references, token[:, None]), tf.float32)
        best = tf.minimum(row + 1, tf.pad(replaced, [[0, 0], [1, 0]], constant_values=1e9))
        best = tf.reduce_min(best[:, None, :] + insertions, -1)
        return tf.reshape(tf.where(token[:, None] > 0, best, row), tf.shape(row))

    first = columns + tf.zeros([tf.shape(samples)[0], 1])
    last = tf.foldl(next_row, tf.transpose(samples), first)
    distance = tf.gather(last, tf.cast(_lengths(references), tf.int32), batch_dims=1)
    return 1 - distance / tf.maximum(tf.maximum(_lengths(samples), _lengths(references)), 1)


def _lengths(ids: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ids > 0, tf.float32), -1)


def _same(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.equal(left[:, :, None], right[:, None]) & (left[:, :, None] > 0), tf.float32)


def _next(same: tf.Tensor) -> tf.Tensor:
    """Moves each entry one position back in both sentences."""
    return tf.pad(same[:, 1:, 1:], [[0, 0], [0, 1], [0, 1]])


SCORES = {"overlap": overlap, "edit_distance": edit_similarity}
