"""Finds out whether an encoder gives a padded row what it gives that row alone."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.features import custom_encoder
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.ops import private_api
from ss_keras.ops.distribute import outside_strategy

# A stride's effect depends on the remainder of a length, so neighbouring lengths are tried too.
_NEIGHBOURS = _SPREAD = 4
_BATCHES_TRIED = 2


class PaddingProbe:
    """What is known of one encoder. It is no Keras object, so it is not saved with the model.

    Attributes:
        is_read: Whether padding has changed the states of any rows that were tried.
    """

    def __init__(self, encoder: keras.layers.Layer, spec: FeatureSpec) -> None:
        self._encoder, self.spec, self.is_read = encoder, spec, False
        self._lengths_tried: set[int] = set()

    def allows(self, rows: Sequence[np.ndarray]) -> bool:
        """Whether `rows` may be padded."""
        lengths = set(map(len, rows))
        if len(lengths) > 1 and not self.is_read and not lengths <= self._lengths_tried:
            self.is_read = outside_strategy(lambda: _reads_padding(self._encoder, self.spec, rows))
            self._lengths_tried |= lengths
        return not self.is_read

    def check_batches(self, data: tf.data.Dataset) -> None:
        """Tries the first batches that a user has padded."""
        rows = []
        for batch in data.take(_BATCHES_TRIED).as_numpy_iterator():
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            source, lengths = x["source"], x["source_length"]
            if (lengths < source.shape[1]).any() and self.spec.shape[0] is None:
                rows += [source[0], *(row[:n] for row, n in zip(source, lengths, strict=True) if n)]
        if rows and not self.allows(rows):
            remedy = "and these batches are padded. Use `make_dataset`, which pads none for it."
            raise self.error(rows, remedy)

    def error(self, rows: Sequence[np.ndarray], remedy: str) -> InputError:
        layer = outside_strategy(lambda: _first_reader(self._encoder, self.spec, rows))
        return InputError(f"Padding changes what the encoder's {layer} gives, {remedy}")


def _reads_padding(
    encoder: keras.layers.Layer, spec: FeatureSpec, rows: Sequence[np.ndarray]
) -> bool:
    """Whether padding changes the states of some of `rows`, with these or with trained weights."""
    by_length = {len(row): row for row in rows}
    *lengths, longest = sorted(by_length)
    tried = {*lengths[:_NEIGHBOURS], *lengths[:: -(1 + len(lengths) // _SPREAD)]}
    is_exact = all(x.compute_dtype == "float32" for x in private_api.sublayers(encoder))
    with tf.device("CPU"):  # A GPU rounds differently for each shape.
        states = _states_function(encoder, spec)
        for length in tried:
            batches = (spec.stack([by_length[length]], size) for size in (length, longest))
            try:
                alone, padded = (states(x, tf.constant([length])).numpy() for x in batches)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                continue  # A faulty row, which the training step refuses.
            allowed = (1e-4 if is_exact else 0.04) * np.abs(alone).max(initial=0)
            if alone.shape != padded.shape or (np.abs(alone - padded) > allowed).any():
                return True
    return False


def _first_reader(
    encoder: keras.layers.Layer, spec: FeatureSpec, rows: Sequence[np.ndarray]
) -> str:
    """The layer of a `Sequential` from which on padding is read, or else the encoder itself."""
    chain = encoder.layers if isinstance(encoder, keras.Sequential) else [encoder]
    starts = (chain[:end] for end in range(1, len(chain)))
    layer = next((x for x in starts if _reads_padding(_Chain(x), spec, rows)), chain)[-1]
    return f"{type(layer).__name__} {layer.name!r}"


def _states_function(encoder: keras.layers.Layer, spec: FeatureSpec) -> Callable:
    # A bias that starts at zero would keep the padding at zero, and so hide it.
    rng = np.random.default_rng(0)
    zeros = [x for x in encoder.trainable_weights if not x.numpy().any()]
    trained = [(x, rng.uniform(0.1, 0.5, x.shape)) for x in zeros]

    def states(features: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(trained):
            states, mask = custom_encoder.encode(encoder, features, lengths, training=False)
        return tf.cast(states, tf.float32)[mask]

    return tf.function(states, [spec.tensor(), tf.TensorSpec([None], tf.int32)], autograph=False)


class _Chain(keras.layers.Layer):
    def __init__(self, chain: list[keras.layers.Layer]) -> None:
        super().__init__(autocast=False, name="chain")
        self.chain, self.built = chain, True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.chain:
            x = layer(x)
        return x
