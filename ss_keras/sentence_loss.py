"""The loss of the last phase, in which the cell feeds itself whole sampled sentences."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ss_keras.architecture import MAX_SAMPLES
from ss_keras.configurable import Configurable, register
from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.feeding import Sample
from ss_keras.loss import Decoded, Totals
from ss_keras.network import Network
from ss_keras.scalars import plain
from ss_keras.sentence_scores import SCORES
from ss_keras.tokenizer import END_ID, PADDING_ID

# One step lets a sample outrun the batch's longest reference, and one more feeds its last token.
_EXTRA_STEPS = 2


@register
class SentenceLoss(Configurable):
    """Trains a `Seq2Seq` that has already learned the task on its own sampled sentences.

    Each source gets one teacher-forced row, with the usual loss, and `num_samples` rows with
    every flag set. A sample's log-probability is weighted by its score less its group's mean.
    The logged `loss` is the teacher-forced rows', and `sentence_score` is the samples' mean.

    >>> model.compile(loss=SentenceLoss())
    >>> model.fit(dataset, epochs=1000, callbacks=[RunLength(steps=300)])

    Args:
        weight: Of the samples' mean, against the teacher-forced row. 0 is the control.
        num_samples: For each source.
        temperature: Of the sampling.
        top_k: Each token is drawn among this many of the most probable ones, or all if None.
        score: `"overlap"`, `"edit_distance"`, or a function of TensorFlow operations from
            `(samples, references)` to `[rows]`, where higher is better. Both are int32 ids
            `[rows, time]`, with no end token and with zeros as padding. Register it with
            `keras.saving.register_keras_serializable`, so that a saved model opens.
    """

    def __init__(
        self,
        weight: float = 100.0,
        num_samples: int = 4,
        temperature: float = 1.0,
        top_k: int | None = 8,
        score: str | Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = "overlap",
    ) -> None:
        weight, num_samples, temperature, top_k = plain(weight, num_samples, temperature, top_k)
        check_number("weight", weight, 0)
        check_number("num_samples", num_samples, 2, MAX_SAMPLES, whole=True)
        if callable(score):
            # It is traced with the step in any case.
            score = getattr(score, "python_function", score)
            _check_saves(score)
        else:
            check_choice("score", score, SCORES)
        self._feed = Sample(temperature, top_k)
        self.weight, self.num_samples, self.score = weight, num_samples, score
        self.temperature, self.top_k = temperature, top_k

    def _totals(
        self, network: Network, x: dict, y: tf.Tensor, weights: tf.Tensor, key: tf.Tensor
    ) -> tuple[Totals, Decoded]:
        """The batch's sums, and its teacher-forced rows."""
        group, width = self.num_samples + 1, tf.shape(y)[1]

        def widen(rows: tf.Tensor) -> tf.Tensor:
            return tf.repeat(tf.pad(rows, [[0, 0], [0, _EXTRA_STEPS]]), group, axis=0)

        def grouped(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [tf.shape(y)[0], group, -1])

        positions = tf.range(width + _EXTRA_STEPS)
        is_sample = tf.tile(tf.range(group) > 0, tf.shape(y)[:1])[:, None]
        flags = tf.cast(is_sample & (positions > 0), tf.int32)
        inputs = {**x, "decoder_input": widen(x["decoder_input"]), "flags": flags}
        decoded = network._decode(inputs, key, defer=True, feed=self._feed, group=group)
        # What a step drew is what the next one was fed. Zeros follow the last, as if it had ended.
        drawn = tf.pad(tf.transpose(decoded.fed)[:, 1:], [[0, 0], [0, 1]])
        smoothing = tf.where(is_sample[:, 0], 0.0, network.architecture.label_smoothing)
        losses = network._cross_entropy(decoded, tf.where(is_sample, drawn, widen(y)), smoothing)
        anchor = tf.reduce_sum(grouped(losses)[:, 0, :width] * weights)

        samples = grouped(drawn)[:, 1:]
        scores = self._score(samples, y)
        counted = tf.equal(_ends_so_far(samples, exclusive=True), 0) & (positions <= width)
        surprise = tf.reduce_sum(tf.where(counted, grouped(losses)[:, 1:], 0.0), -1)
        # Through differences from the first, so that equal scores give exactly zero.
        offsets = scores - scores[:, :1]
        advantages = offsets - tf.reduce_mean(offsets, 1, keepdims=True)
        lengths = tf.reduce_sum(tf.cast(tf.not_equal(y, PADDING_ID), tf.float32), 1)
        row_weights = tf.reduce_sum(weights, 1) / tf.maximum(lengths, 1)
        reward = tf.reduce_sum(row_weights * tf.reduce_mean(advantages * surprise, 1))
        totals = Totals(
            # The samples' term has a gradient, but its value would tell nothing.
            anchor + self.weight * (reward - tf.stop_gradient(reward)),
            score=tf.reduce_sum(row_weights * tf.reduce_mean(scores, 1)),
            sources=tf.reduce_sum(row_weights),
        )
        return totals, Decoded(*(part[:width, ::group] for part in decoded))

    def _score(self, samples: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
        """From `[batch, num_samples, time]` and `[batch, time]` to `[batch, num_samples]`."""
        rows = tf.reshape(samples, [-1, tf.shape(samples)[2]])
        sides = (rows, tf.repeat(references, self.num_samples, axis=0))
        function = self.score if callable(self.score) else SCORES[self.score]
        scores = function(*(tf.where(_ends_so_far(ids) > 0, PADDING_ID, ids) for ids in sides))
        scores = tf.cast(scores, tf.float32)
        if not scores.shape.is_compatible_with([None]):
            raise InputError(f"`score` must give one number a row. Received: {scores.shape}")
        return tf.stop_gradient(tf.reshape(scores, tf.shape(samples)[:2]))

    def get_config(self) -> dict[str, Any]:
        names = ("weight", "num_samples", "temperature", "top_k")
        return {
            **{name: getattr(self, name) for name in names},
            "score": keras.saving.serialize_keras_object(self.score),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SentenceLoss":
        return cls(**{**config, "score": keras.saving.deserialize_keras_object(config["score"])})


def _check_saves(score: Callable) -> None:
    try:
        keras.saving.serialize_keras_object(score)
    except TypeError:
        raise InputError(
            "`score` is saved with the model, so it must be a function or have a `get_config`. "
            f"Received: {score!r}"
        ) from None


def _ends_so_far(ids: tf.Tensor, exclusive: bool = False) -> tf.Tensor:
    is_end = tf.equal(ids, END_ID) | tf.equal(ids, PADDING_ID)
    return tf.cumsum(tf.cast(is_end, tf.int32), -1, exclusive=exclusive)
