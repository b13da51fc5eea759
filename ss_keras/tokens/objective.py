"""The usual objective of a model of tokens: the loss of each true next token."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.tokens.interfaces import TokenModel
from ss_keras.tokens.special_tokens import PADDING_ID
from ss_keras.training import id_checks, loss_guard
from ss_keras.training.step import Batch, Totals


class TokenObjective:
    """Cross-entropy with the model's label smoothing, or the user's `loss(targets, logits)`."""

    score_name: str | None = None

    def __init__(self, model: TokenModel, loss: Any = None) -> None:
        self.model, loss = model, None if loss is None else keras.losses.get(loss)
        if loss is not None and loss_guard.reads_probabilities(loss):
            raise InputError(
                "The model gives logits. Leave `loss` out, or pass "
                "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )
        self._loss = loss.call if isinstance(loss, keras.losses.Loss) else loss
        self._check_targets = id_checks.TargetCheck(self._loss, getattr(loss, "ignore_class", None))

    def read(self, data: Any, training: bool) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if y is None or not isinstance(x, dict) or not {"source", "decoder_input"} <= x.keys():
            raise InputError(
                "A batch is ({'source': ids, 'decoder_input': ids}, target ids), with optional "
                "weights. `model.make_dataset` makes them."
            )
        x, y = id_checks.after(self._id_checks(x, tf.convert_to_tensor(y)), (x, y))
        y = tf.cast(y, tf.int32)
        x = with_flags(
            self.model, {**x, "flags": self.given_flags(x) if training else None}, training
        )
        is_token = tf.cast(tf.not_equal(y, PADDING_ID), tf.float32)
        if weights is None:
            return Batch(x, y, is_token)
        weights = tf.cast(weights, tf.float32)
        return Batch(x, y, is_token * (weights[:, None] if weights.shape.rank == 1 else weights))

    def _id_checks(self, x: dict[str, tf.Tensor], y: tf.Tensor) -> list[tf.Tensor]:
        model, size = self.model, self.model.decoder.vocabulary_size
        checks = [
            self._check_targets(y, size),
            id_checks.in_range(x["decoder_input"], size, "in decoder_input"),
        ]
        checks += model.check_source(x)
        return checks

    def given_flags(self, x: dict[str, tf.Tensor]) -> tf.Tensor | None:
        """The flags of a training batch, or None to have them drawn."""
        return x.get("flags")

    def totals(self, batch: Batch, key: tf.Tensor | None) -> tuple[Totals, Callable[[], tf.Tensor]]:
        (x, y, weights), model, decoder = batch, self.model, self.model.decoder
        encoded = model.encode(x, key)
        decoded = decoder.unroll(x["decoder_input"], x["flags"], encoded, key)
        if self._loss is None:
            losses = decoder.cross_entropy(decoded, y, model.label_smoothing)
        else:
            logits = decoder.logits(decoded)
            losses = self._loss(y, logits)
            loss_guard.check(model, self._loss, logits, losses)
            if losses.shape.rank != 2:
                raise InputError(f"`loss` must give [batch, time]. Received: {losses.shape}")
        return Totals(tf.reduce_sum(losses * weights)), lambda: decoder.logits(decoded)

    def example(self) -> tuple[tf.Tensor, tf.Tensor]:
        # A model that has seen no features has no decoder yet.
        part = getattr(self.model, "target_tokenizer", None) or self.model.decoder
        return tf.zeros([1, 1], tf.int32), tf.zeros([1, 1, part.vocabulary_size])


def with_flags(model: TokenModel, inputs: dict[str, Any], training: bool) -> dict[str, tf.Tensor]:
    """The inputs, with the flags that they hold or else with drawn ones."""
    x = {**model.read_source(inputs), "decoder_input": tf.cast(inputs["decoder_input"], tf.int32)}
    flags = model.sampling_flags(x["decoder_input"], inputs.get("flags"), training=training)
    return {**x, "flags": flags}
