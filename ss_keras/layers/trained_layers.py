"""A user's trained embedding, recurrent layers and dense layer, taken one step at a time."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.layers import wrapped_cell
from ss_keras.ops import private_api

# These give one step what they would give it as part of a sequence.
_STEPWISE = (
    *(keras.layers.Dropout, keras.layers.Dense, keras.layers.Activation),
    *(keras.layers.LayerNormalization, keras.layers.RMSNormalization),
)
_OUTPUTS = (keras.activations.linear, keras.activations.softmax, keras.activations.log_softmax)


@keras.saving.register_keras_serializable("ss_keras")
class TrainedLayers(keras.layers.Layer):
    """The RNN cell that `ScheduledSamplingCell.from_layers` wraps. It has no weights of its own.

    Its states are those of each recurrent layer in turn. With `mask_zero`, they are followed by the
    previous output of each layer that repeats it on padding, and by one that says whether to skip
    padding at all. Keras hands no mask to a layer that is given an `initial_state`, so that last
    one is 1 from `get_initial_state` and 0 from `start_state`.

    Args:
        embedding: A built `Embedding`.
        stack: The built layers between that and `dense`, from the bottom up.
        dense: A built `Dense`, which may be in a `TimeDistributed`.
    """

    def __init__(self, embedding: Any, stack: Sequence[Any], dense: Any, **kwargs: Any) -> None:
        _check(embedding, stack, dense)
        # Where the layers differ, float32 carries all their values unchanged.
        policies = {_inner(x).dtype_policy.name for x in (embedding, *stack, dense)}
        policy = policies.pop() if len(policies) == 1 else "float32"
        super().__init__(**{"dtype": policy, **kwargs})
        self.embedding, self.stack, self.dense = embedding, list(stack), dense
        self.vocabulary_size = _inner(dense).units
        self.gives_probabilities = _inner(dense).activation is keras.activations.softmax
        # A mask goes up the stack as far as Keras takes it. Bare cells share one RNN layer's.
        passes = [wrapped_cell.is_cell(x) or x.supports_masking for x in stack]
        self._masked = tuple(embedding.mask_zero and all(passes[:n]) for n in range(len(stack)))
        given = [size for layer in stack for size in _state_sizes(layer)]
        repeating = [_inner(layer) for n, layer in enumerate(stack) if self._repeats(n)]
        switch = [1] if embedding.mask_zero else []
        self.num_given_states = len(given)
        self.state_size = (*given, *map(wrapped_cell.output_size, repeating), *switch)
        self.built = True

    def _repeats(self, index: int) -> bool:
        layer = self.stack[index]
        is_zeroed = getattr(layer, "zero_output_for_mask", False)
        return self._masked[index] and bool(_state_sizes(layer)) and not is_zeroed

    def embed(self, tokens: tf.Tensor) -> tf.Tensor:
        """The embeddings of ids, or their mixture by float weights `[batch, vocabulary]`."""
        is_mixture = tokens.dtype.is_floating
        ids = tf.range(self.vocabulary_size) if is_mixture else tokens
        words = tf.identity(tf.cast(self.embedding(ids), self.compute_dtype))  # without the mask
        return tf.matmul(tf.cast(tokens, words.dtype), words) if is_mixture else words

    def logits(self, features: tf.Tensor) -> tf.Tensor:
        """What the dense layer gives before any softmax, as float32."""
        outputs = _inner(self.dense)(features)
        outputs = private_api.logits_of(outputs) if self.gives_probabilities else outputs
        return tf.cast(outputs, tf.float32)

    def call(
        self,
        inputs: tf.Tensor,
        states: Sequence[tf.Tensor],
        training: bool = False,
        is_padding: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        given, repeated = iter(states), iter(states[self.num_given_states :])
        x, new_states, new_outputs = inputs, [], []
        switch = [states[-1]] if self.embedding.mask_zero else []
        for index, layer in enumerate(self.stack):
            if not (before := [next(given) for _ in _state_sizes(layer)]):
                # As a sequence of one step, since its `axis` counts time.
                x = tf.cast(layer(x[:, None], training=training)[:, 0], inputs.dtype)
                continue
            x, new = wrapped_cell.call(_inner(layer), x, before, training)
            previous = next(repeated) if self._repeats(index) else tf.zeros_like(x)
            if self._masked[index] and is_padding is not None:
                pairs = zip([previous, *before], [x, *new], strict=True)
                skips = is_padding[:, None] & (switch[0] > 0)
                x, *new = (tf.where(skips, *pair) for pair in pairs)
            new_states += new
            if self._repeats(index):
                new_outputs.append(x)
        return x, [*new_states, *new_outputs, *switch]

    def get_initial_state(self, batch_size: Any = None) -> list[tf.Tensor]:
        states, dtype = [], self.compute_dtype
        for layer in self.stack:
            states += wrapped_cell.initial_states(_inner(layer), batch_size, dtype)
        states += [tf.zeros([batch_size, size], dtype) for size in self.state_size[len(states) :]]
        if self.embedding.mask_zero:
            states[-1] += 1
        return states

    def check_built(self) -> None:
        """Each layer must take what the one below gives. A load builds them after `__init__`."""
        for layer in (self.embedding, *self.stack, self.dense):
            if not (layer.built and _inner(layer).built):
                raise InputError(
                    f"The layer {layer.name!r} is not built, so it has no weights to share. Call "
                    "its model on a batch first, or load it."
                )
        try:
            with tf.init_scope():
                word = self.embed(tf.zeros([1], tf.int32))
                self.logits(self(word, self.get_initial_state(1), training=False)[0])
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise InputError(
                "The layers do not fit one onto the other. The recurrent layer must read only the "
                "embedding, and the dense layer only the recurrent one. For a decoder with "
                "anything else between them, such as attention, use ss_keras.TwoPass."
            ) from error

    def get_config(self) -> dict[str, Any]:
        parts = {"embedding": self.embedding, "stack": list(self.stack), "dense": self.dense}
        return {**super().get_config(), **keras.tree.map_structure(_shared_config, parts)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TrainedLayers":
        parts = {name: config[name] for name in ("embedding", "stack", "dense")}
        return cls(**config | keras.saving.deserialize_keras_object(parts))


def _shared_config(layer: keras.layers.Layer) -> dict[str, Any]:
    """Keras marks a layer as shared when it meets it again, by when it has copied this config."""
    return {**keras.saving.serialize_keras_object(layer), "shared_object_id": id(layer)}


def _inner(layer: Any) -> Any:
    """What takes one step of `layer`."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return layer.layer
    return layer.cell if isinstance(layer, keras.layers.RNN) else layer


def _state_sizes(layer: Any) -> list[int]:
    return wrapped_cell.state_sizes(_inner(layer))


def _check(embedding: Any, stack: Sequence[Any], dense: Any) -> None:
    if not isinstance(embedding, keras.layers.Embedding):
        raise InputError(f"`embedding` must be a keras.layers.Embedding. Received: {embedding!r}")
    if not isinstance(_inner(dense), keras.layers.Dense):
        raise InputError(f"`dense` must be a keras.layers.Dense. Received: {dense!r}")
    for layer in stack:
        _check_in_stack(layer)
    if not any(map(_state_sizes, stack)):
        raise InputError(f"`rnn` must hold a recurrent layer or a cell. Received: {stack!r}")
    for layer in (embedding, *stack, dense):
        if layer.activity_regularizer or _inner(layer).activity_regularizer:
            raise InputError(
                f"The layer {layer.name!r} has an `activity_regularizer`, whose loss cannot leave "
                "a loop over time. Set it to None, or use ss_keras.TwoPass."
            )
    if (activation := _inner(dense).activation) not in _OUTPUTS:
        raise InputError(
            "`dense` must give logits or a softmax. Its activation is "
            f"{getattr(activation, '__name__', activation)!r}."
        )
    if embedding.input_dim < _inner(dense).units:
        raise InputError(
            f"`dense` predicts {_inner(dense).units} tokens, but `embedding` has only "
            f"{embedding.input_dim}, so it cannot be fed them all. Is it the encoder's?"
        )


def _check_in_stack(layer: Any) -> None:
    if isinstance(layer, keras.layers.Bidirectional) or getattr(layer, "go_backwards", False):
        raise InputError(
            f"The layer {layer.name!r} reads the sequence backwards, so it needs tokens that a "
            "decoder has not yet given. Pass the decoder's forward layers."
        )
    if getattr(layer, "stateful", False):
        raise InputError(
            f"The layer {layer.name!r} is stateful, and the cell would not carry its states from "
            "batch to batch. Make it again with stateful=False, and copy its weights."
        )
    inner = _inner(layer)
    is_stepwise = type(inner) in _STEPWISE and getattr(inner, "noise_shape", None) is None
    last_axis = 2 if inner is layer else 1
    is_over_features = keras.tree.flatten(getattr(inner, "axis", -1)) in ([-1], [last_axis])
    if not (wrapped_cell.is_cell(inner) or (is_stepwise and is_over_features)):
        raise InputError(
            "`rnn` must be an LSTM, a GRU, a SimpleRNN, an RNN or a cell, or a list of those. The "
            f"list may also hold {', '.join(kind.__name__ for kind in _STEPWISE)}, each over the "
            f"last axis alone. Received: {layer!r}"
        )
