"""Sequence-level (minimum-risk) fine-tuning, on sentences that the cell samples by itself."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import MAX_SAMPLES, InputError, check_choice, check_number
from ss_keras.feeding import Sample
from ss_keras.ops.configurable import Configurable, register
from ss_keras.ops.cross_entropy import Decoded
from ss_keras.tokens.interfaces import TokenModel
from ss_keras.tokens.objective import TokenObjective
from ss_keras.tokens.rewards import SCORES
from ss_keras.tokens.special_tokens import END_ID, PADDING_ID
from ss_keras.training.step import Batch, Totals

# One step lets a sample outrun the batch's longest reference, and one more feeds its last token.
_EXTRA_STEPS = 2


@register
class SentenceLoss(Configurable):
    """Sequence-level (minimum-risk) training: a trained model learns from its own sampled texts.

    Each source gets one teacher-forced row, with the usual loss, and `num_samples` rows with
    every flag set. A sample's log-probability is weighted by its score less its group's mean.
    The logged `loss` is the teacher-forced rows', and `sentence_score` is the samples' mean.

    >>> model.compile(loss=SentenceLoss())
    >>> model.fit(dataset, callbacks=[RunLength(steps=300)])

    Args:
        weight: How much the sampled sentences count, relative to cross-entropy. With 0, the same
            steps run on cross-entropy alone, as a control.
        num_samples: How many sentences are sampled for each source.
        temperature: Below 1 the samples favour the likely tokens, and above 1 the unlikely ones.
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
        self.weight = check_number("weight", weight, 0)
        self.num_samples = check_number("num_samples", num_samples, 2, MAX_SAMPLES, whole=True)
        if callable(score):
            # It is traced with the step in any case.
            score = getattr(score, "python_function", score)
            _check_saves(score)
        else:
            check_choice("score", score, SCORES)
        self.score, self.feed = score, Sample(temperature, top_k)
        self.temperature, self.top_k = self.feed.temperature, self.feed.top_k

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "score": keras.saving.serialize_keras_object(self.score)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SentenceLoss":
        return cls(**{**config, "score": keras.saving.deserialize_keras_object(config["score"])})


class SentenceObjective(TokenObjective):
    """The objective that a `SentenceLoss` describes. In `evaluate` it is the usual one."""

    def __init__(self, model: TokenModel, loss: SentenceLoss) -> None:
        super().__init__(model)
        self.loss, self.score_name = loss, "sentence_score" if loss.weight else None

    def given_flags(self, x: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.zeros_like(x["decoder_input"])

    def totals(self, batch: Batch, key: tf.Tensor | None) -> tuple[Totals, Callable[[], tf.Tensor]]:
        if key is None or not self.loss.weight:
            return super().totals(batch, key)
        (x, y, weights), model, decoder = batch, self.model, self.model.decoder
        group, width = self.loss.num_samples + 1, tf.shape(y)[1]

        def widen(rows: tf.Tensor) -> tf.Tensor:
            return tf.repeat(tf.pad(rows, [[0, 0], [0, _EXTRA_STEPS]]), group, axis=0)

        def grouped(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [tf.shape(y)[0], group, -1])

        positions = tf.range(width + _EXTRA_STEPS)
        is_sample = tf.tile(tf.range(group) > 0, tf.shape(y)[:1])[:, None]
        flags = tf.cast(is_sample & (positions > 0), tf.int32)
        encoded = model.encode(x, key)
        # The memory is not repeated: attention takes several consecutive rows for each of its own.
        first = [tf.repeat(state, group, axis=0) for state in encoded.first_states]
        encoded = encoded._replace(first_states=first)
        decoded = decoder.unroll(widen(x["decoder_input"]), flags, encoded, key, self.loss.feed)
        # What a step drew is what the next one was fed. Zeros follow the last, as if it had ended.
        drawn = tf.pad(tf.transpose(decoded.fed)[:, 1:], [[0, 0], [0, 1]])
        smoothing = tf.where(is_sample[:, 0], 0.0, model.label_smoothing)
        losses = decoder.cross_entropy(decoded, tf.where(is_sample, drawn, widen(y)), smoothing)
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
            anchor + self.loss.weight * (reward - tf.stop_gradient(reward)),
            score=tf.reduce_sum(row_weights * tf.reduce_mean(scores, 1)),
            scored_rows=tf.reduce_sum(row_weights),
        )
        return totals, lambda: decoder.logits(Decoded(*(x[:width, ::group] for x in decoded)))

    def _score(self, samples: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
        """From `[batch, num_samples, time]` and `[batch, time]` to `[batch, num_samples]`."""
        rows = tf.reshape(samples, [-1, tf.shape(samples)[2]])
        sides = (rows, tf.repeat(references, self.loss.num_samples, axis=0))
        function = self.loss.score if callable(self.loss.score) else SCORES[self.loss.score]
        scores = function(*(tf.where(_ends_so_far(ids) > 0, PADDING_ID, ids) for ids in sides))
        scores = tf.cast(scores, tf.float32)
        if not scores.shape.is_compatible_with([None]):
            raise InputError(f"`score` must give one number a row. Received: {scores.shape}")
        return tf.stop_gradient(tf.reshape(scores, tf.shape(samples)[:2]))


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
