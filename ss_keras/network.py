"""The layers of a `Seq2Seq`, and its passes over token ids."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ss_keras import randomness
from ss_keras.architecture import Architecture
from ss_keras.attention import Attention, Memory
from ss_keras.cell import Noise, ScheduledSamplingCell
from ss_keras.encoder import Encoder
from ss_keras.feeding import Feed, is_ours
from ss_keras.loops import scan
from ss_keras.loss import Decoded, cross_entropy
from ss_keras.recurrent import make_cell
from ss_keras.sampling import SamplingFlags
from ss_keras.tensors import swap_time_and_batch
from ss_keras.tokenizer import PADDING_ID


class Network(keras.Model):
    """An encoder, and a `ScheduledSamplingCell` that attends to it.

    Weights are saved under their attribute names, so those are part of the `.keras` format.
    """

    def __init__(
        self, sizes: tuple[int, int], architecture: Architecture, seed: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.seed = architecture, seed
        a, dtype = architecture, self.dtype_policy
        self.sampling_flags = SamplingFlags(seed=seed, padding_id=PADDING_ID, name="sampling_flags")
        self.encoder = Encoder(sizes[0], a, dtype=dtype, name="encoder")
        cells = [make_cell(a, dtype=dtype) for _ in range(a.num_decoder_layers)]
        self.decoder = ScheduledSamplingCell(
            keras.layers.StackedRNNCells(cells, dtype=dtype) if cells[1:] else cells[0],
            sizes[1],
            a.embedding_dim,
            Attention(
                units=a.units if a.paddle else max(1, a.units // 2),
                memory_dim=2 * a.units,
                kind=a.attention,
                context_dim=None if a.paddle else a.units,
                dtype=dtype,
            ),
            attend="before" if a.paddle else "after",
            tie_embeddings=not a.paddle,
            dtype=dtype,
            name="decoder",
        )
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        self.encoder.build()
        self.decoder.build()
        # The model's seed decides the first weights, whatever else the process has drawn.
        for index, weight in enumerate(w for w in self.trainable_weights if len(w.shape) == 2):
            seed = (self.seed * 1000 + index) % 2**31
            if weight.name == "recurrent_kernel":
                weight.assign(keras.initializers.Orthogonal(seed=seed)(weight.shape))
            else:
                weight.assign(keras.initializers.GlorotUniform(seed=seed)(weight.shape))

    def call(self, inputs: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Float32 logits `[batch, time, vocabulary]` for a batch from `make_dataset`."""
        return self._logits(self._decode(*self._draw(inputs, training)))

    @property
    def _is_trained(self) -> bool:
        """The bias starts at zero. The count of batches would not do: fine-tuning resets it."""
        return bool(self.decoder.output_bias.numpy().any())

    def _is_finite(self) -> bool:
        return all(np.isfinite(weight.numpy()).all() for weight in self.weights)

    def _draw(
        self, inputs: dict[str, tf.Tensor], training: bool
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor | None]:
        """The inputs with their flags, and the key for dropout."""
        key = randomness.fold(self.sampling_flags._step_key(), 1) if training else None
        x = {name: tf.cast(inputs[name], tf.int32) for name in ("source", "decoder_input")}
        flags = self.sampling_flags(x["decoder_input"], inputs.get("flags"), training=training)
        return {**x, "flags": flags}, key

    def _encode(
        self, source: tf.Tensor, key: tf.Tensor | None = None, defer: bool = False
    ) -> tuple[Memory, list[tf.Tensor]]:
        states, first_states = self.encoder(source, key=key, defer=defer)
        return self.decoder.prepare_memory(states, tf.not_equal(source, PADDING_ID)), first_states

    def _decode(
        self,
        x: dict[str, tf.Tensor],
        key: tf.Tensor | None,
        defer: bool = False,
        feed: Feed | None = None,
        group: int = 1,
    ) -> Decoded:
        """Runs the cell over a batch, in which each source has `group` consecutive rows."""
        memory, first_states = self._encode(x["source"], key, defer)
        if group > 1:
            first_states = [tf.repeat(state, group, axis=0) for state in first_states]
        tokens, flags = tf.transpose(x["decoder_input"]), tf.transpose(x["flags"])
        noise = () if key is None else self._noise(tokens, randomness.fold(key, -1))

        def step(inputs: tuple, states: list[tf.Tensor]) -> tuple[Decoded, list[tf.Tensor]]:
            token, flag, noise = inputs
            out = self.decoder._step(
                token, flag, states, memory, noise or None, frozen_logits=True, feed=feed
            )
            normalizer = tf.stop_gradient(out.log_normalizer)
            return Decoded(out.features, out.states[0], normalizer, out.fed), out.states

        softmax, *states = self.decoder.start_state(first_states)
        # In half precision, the largest probabilities would tie.
        states = [tf.cast(softmax, tf.float32), *states]
        defer = defer and is_ours(feed or self.decoder.feed)
        decoded = scan(step, states, (tokens, flags, noise), defer)
        return decoded._replace(probabilities=tf.stop_gradient(decoded.probabilities))

    def _noise(self, tokens: tf.Tensor, key: tf.Tensor) -> Noise:
        def mask(width: int, rate: float, stream: int) -> tf.Tensor:
            shape = [*tf.unstack(tf.shape(tokens)), width]
            drawn = randomness.dropout_mask(
                shape, rate, randomness.fold(key, stream), self.compute_dtype
            )
            return tf.ensure_shape(drawn, [*tokens.shape, width])

        a = self.architecture
        draws = randomness.uniform(tf.shape(tokens), randomness.fold(key, 2))
        return Noise(
            tf.ensure_shape(draws, tokens.shape),
            mask(a.embedding_dim, a.target_dropout, 0),
            mask(self.decoder._output_table.shape[1], a.output_dropout, 1),
        )

    def _logits(self, decoded: Decoded) -> tf.Tensor:
        return self.decoder._logits(swap_time_and_batch(decoded.features))

    def _row_losses(self, x: dict[str, tf.Tensor], targets: tf.Tensor) -> tf.Tensor:
        decoded = self._decode({**x, "flags": tf.zeros_like(targets)}, key=None)
        losses = tf.where(targets != PADDING_ID, self._cross_entropy(decoded, targets), 0.0)
        return tf.reduce_sum(losses, 1)

    def _cross_entropy(
        self, decoded: Decoded, targets: tf.Tensor, smoothing: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The loss of each token, `[batch, time]`. `smoothing` may be given for each row."""
        table, bias = self.decoder._output_table.value, self.decoder.output_bias.value
        smoothing = self.architecture.label_smoothing if smoothing is None else smoothing
        return tf.transpose(cross_entropy(decoded, table, bias, tf.transpose(targets), smoothing))
