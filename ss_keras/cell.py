"""The scheduled-sampling step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ss_keras import feeding
from ss_keras.attention import Attention, Memory
from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.scalars import plain
from ss_keras.tensors import constant, lookup, project, rms_normalize, softmax

# The name of the operation that gives the logits, by which they can be found in a graph.
LOGITS_NAME = "ss_keras_logits"
# From here on, a half-precision float may stand for several whole numbers.
_FIRST_INEXACT = {tf.bfloat16: 2**8, tf.float16: 2**11}


class Noise(NamedTuple):
    """The randomness of one step, drawn before the loop."""

    draws: tf.Tensor  # [batch]: uniform numbers for the feed
    word: tf.Tensor | float = 1.0  # two dropout masks
    features: tf.Tensor | float = 1.0


class Step(NamedTuple):
    """What one step computes."""

    logits: tf.Tensor  # [batch, vocabulary], float32
    features: tf.Tensor  # [batch, features]: what the logits are a linear map of
    weights: tf.Tensor | None  # [batch, positions]: the attention weights
    states: list[tf.Tensor]
    fed: tf.Tensor | None = None  # [batch]: the token that was fed
    log_normalizer: tf.Tensor | None = None  # [batch]: log Σ exp(logits)


@keras.saving.register_keras_serializable("ss_keras")
class ScheduledSamplingCell(keras.layers.Layer):
    """A decoder cell that is fed either the true previous token or its own.

    Its input at each step is int32 `[batch, 2]`: the true previous token, and a flag that is 0 to
    feed that token and 1 to feed the argmax of the previous softmax. Other integers, and floats,
    are cast as an `Embedding` casts them. Its output is the logits.
    Its states are the previous softmax, the wrapped cell's states and, if it attends after the
    wrapped cell, the previous context.

    >>> cell = ScheduledSamplingCell(keras.layers.GRUCell(64), 1000, 32)
    >>> inputs = keras.ops.stack([tokens, SamplingFlags()(tokens)], axis=-1)
    >>> logits = keras.layers.RNN(cell, return_sequences=True)(inputs)

    Args:
        cell: Any Keras RNN cell. If it has dropout, the masks are drawn anew at each step.
        vocabulary_size: The number of token ids.
        embedding_dim: The width of their embeddings.
        attention: An `Attention` layer. The memory is then given through `bind`.
        attend: `"before"` the wrapped cell, from its previous state, as in Bahdanau et al.;
            or `"after"` it, with the context given to the output and to the next step.
        tie_embeddings: Projects [output; context; word] to `embedding_dim`, normalises it and
            multiplies by the embedding table. Otherwise the logits are one dense layer.
        feed: What a flag feeds in training, from `ss_keras.feeding`. By default, and always
            outside training, it is the argmax.
    """

    def __init__(
        self,
        cell: keras.layers.Layer,
        vocabulary_size: int,
        embedding_dim: int,
        attention: Attention | None = None,
        attend: str = "before",
        tie_embeddings: bool = False,
        feed: feeding.Feed | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        is_cell = isinstance(cell, keras.layers.Layer) and hasattr(cell, "state_size")
        if not is_cell or isinstance(cell, keras.layers.RNN):
            raise InputError(f"`cell` must be an RNN cell, such as GRUCell. Received: {cell!r}")
        if not isinstance(attention, Attention | None):
            raise InputError(f"`attention` must be an ss_keras.Attention. Received: {attention!r}")
        vocabulary_size, embedding_dim, tie_embeddings = plain(
            vocabulary_size, embedding_dim, tie_embeddings
        )
        check_number("vocabulary_size", vocabulary_size, 2, whole=True)
        check_number("embedding_dim", embedding_dim, 1, whole=True)
        check_choice("attend", attend, ("before", "after"))
        self.cell, self.attention, self.attend = cell, attention, attend
        self.vocabulary_size, self.embedding_dim = vocabulary_size, embedding_dim
        self.tie_embeddings = tie_embeddings
        self.feed = feeding.checked(feed)
        # A stock RNN layer has no place for randomness that is drawn before its loop.
        self._seeds = None if type(self.feed) is feeding.Argmax else keras.random.SeedGenerator()
        self._context_dim = attention.output_size if attention else 0
        self._carries_context = attention is not None and attend == "after"
        self._cell_sizes = tuple(plain(*keras.tree.flatten(cell.state_size)))
        carried = [self._context_dim] if self._carries_context else []
        self.state_size = [vocabulary_size, *self._cell_sizes, *carried]
        self.output_size = vocabulary_size

    def build(self, input_shape: tuple | None = None) -> None:
        if not self.cell.built:
            self.cell.build((None, self._context_dim + self.embedding_dim))
            self.cell.built = True
        if self.attention is not None and not self.attention.built:
            width = (
                self._cell_output_dim if self._carries_context else self._query(self._cell_sizes)
            )
            self.attention.build((None, width))
        self.embeddings = self.add_weight(
            (self.vocabulary_size, self.embedding_dim), name="embeddings"
        )
        width = self._cell_output_dim + self._context_dim * self._carries_context
        if self.tie_embeddings:
            shape = (width + self.embedding_dim, self.embedding_dim)
            self.readout_kernel = self.add_weight(shape, name="readout_kernel")
            self.readout_gain = self.add_weight(shape[1:], "ones", name="readout_gain")
        else:
            self.output_kernel = self.add_weight(
                (self.vocabulary_size, width), name="output_kernel"
            )
        self.output_bias = self.add_weight((self.vocabulary_size,), "zeros", name="output_bias")

    @property
    def _cell_output_dim(self) -> int:
        return getattr(self.cell, "output_size", None) or self._cell_sizes[0]

    def _query(self, cell_states: Sequence) -> Any:
        """Picks the top layer's hidden state from the wrapped cell's flat states."""
        top = getattr(self.cell, "cells", [self.cell])[-1]
        return cell_states[-len(keras.tree.flatten(top.state_size))]

    @property
    def _output_table(self) -> keras.Variable:
        """The `[vocabulary, features]` matrix that turns features into logits."""
        return self.embeddings if self.tie_embeddings else self.output_kernel

    def _embed(self, tokens: tf.Tensor) -> tf.Tensor:
        """The embeddings of ids, or their mixture by float weights `[batch, vocabulary]`."""
        tokens = tf.convert_to_tensor(tokens)
        if tokens.dtype.is_floating:
            words = project(tf.cast(tokens, self.compute_dtype), self.embeddings)
        else:
            words = tf.cast(lookup(tokens, self.embeddings), self.compute_dtype)
        return words * self.embedding_dim**0.5 if self.tie_embeddings else words

    def _logits(self, features: tf.Tensor, frozen: bool = False) -> tf.Tensor:
        products = project(features, self._output_table, transpose=True, frozen=frozen)
        bias = constant(self.output_bias.value, tf.float32)
        bias = tf.stop_gradient(bias) if frozen else bias
        return tf.add(tf.cast(products, tf.float32), bias, name=LOGITS_NAME)

    def _step(
        self,
        token: tf.Tensor,
        flag: tf.Tensor,
        states: Sequence[tf.Tensor],
        memory: Memory | None = None,
        noise: Noise | None = None,
        training: bool = False,
        frozen_logits: bool = False,
        feed: feeding.Feed | None = None,
    ) -> Step:
        """One step of scheduled sampling, from the true previous token and its flag.

        A caller that takes its gradient through the features asks for `frozen_logits`. Without
        `noise` the argmax is fed, and with it `feed` or the cell's own.
        """
        feed = feeding.Argmax() if noise is None else feed or self.feed
        probabilities, recurrent = tf.cast(states[0], tf.float32), states[1:]
        own_word, own_token = feed(probabilities, self._embed, noise and noise.draws)
        feed_own = tf.not_equal(flag, 0)
        word = tf.where(feed_own[:, None], own_word, self._embed(token))
        frozen_logits &= not feed.has_gradient
        step = self._advance(word, recurrent, memory, noise, training, frozen_logits)
        probabilities, log_normalizer = softmax(step.logits)
        probabilities = probabilities if feed.has_gradient else tf.stop_gradient(probabilities)
        return step._replace(
            states=[tf.cast(probabilities, states[0].dtype), *step.states],
            fed=tf.where(feed_own, tf.cast(own_token, token.dtype), token),
            log_normalizer=log_normalizer,
        )

    def _advance(
        self,
        word: tf.Tensor,
        states: Sequence[tf.Tensor],
        memory: Memory | None,
        noise: Noise | None = None,
        training: bool = False,
        frozen_logits: bool = False,
    ) -> Step:
        """The rest of the step, once the word is chosen. `states` holds no softmax."""
        if (memory is None) != (self.attention is None):
            raise InputError(
                "A cell takes a memory if and only if it has `attention`. "
                "In an RNN layer, use `keras.layers.RNN(cell.bind(memory))`."
            )
        word = word if noise is None else word * noise.word
        cell_states = list(states[: len(self._cell_sizes)])
        context, weights = list(states[len(self._cell_sizes) :]), None
        if self.attention is not None and memory is not None and self.attend == "before":
            attended, weights = self.attention._attend(self._query(cell_states), memory)
            context = [attended]
        output, cell_states = self._call_cell(
            tf.concat([*context, word], -1), cell_states, training
        )
        context = []
        if self.attention is not None and memory is not None and self.attend == "after":
            attended, weights = self.attention._attend(output, memory)
            context = [attended]
        if self.tie_embeddings:
            features = project(tf.concat([output, *context, word], -1), self.readout_kernel)
            features = rms_normalize(features, self.readout_gain)
        else:
            features = tf.concat([output, *context], -1)
        features = features if noise is None else features * noise.features
        return Step(
            self._logits(features, frozen_logits), features, weights, [*cell_states, *context]
        )

    def _call_cell(
        self, inputs: tf.Tensor, states: list[tf.Tensor], training: bool
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if keras.tree.is_nested(self.cell.state_size):
            states = list(keras.tree.pack_sequence_as(self.cell.state_size, states))
        extra = {"training": training} if self.cell._call_has_training_arg else {}
        output, states = self.cell(inputs, states, **extra)
        # An RNN layer resets only its own cell's dropout masks. Ours would outlive their graph.
        for layer in self.cell._flatten_layers():
            if hasattr(layer, "reset_dropout_mask"):
                layer.reset_dropout_mask()
                layer.reset_recurrent_dropout_mask()
        # The wrapped cell may have another dtype policy than ours.
        output, *states = (tf.cast(x, inputs.dtype) for x in keras.tree.flatten([output, states]))
        return output, states

    def call(
        self,
        inputs: tf.Tensor,
        states: Sequence[tf.Tensor],
        training: bool = False,
        memory: Memory | None = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if inputs.shape[-1] != 2:
            raise InputError(
                "The cell takes integers [batch, time, 2]: each token stacked with its flag. "
                f"Received a step of {inputs.dtype.name} {inputs.shape}."
            )
        token, flag = tf.unstack(self._as_ids(inputs, training), axis=-1)
        noise = None
        if training and self._seeds is not None:
            noise = Noise(keras.random.uniform(tf.shape(token), dtype="float32", seed=self._seeds))
        step = self._step(token, flag, states, memory, noise, training)
        return tf.cast(step.logits, self.compute_dtype), step.states

    def _as_ids(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Casts to int32, unless half precision may have rounded one id to another."""
        inputs = tf.convert_to_tensor(inputs)
        ids, limit = tf.cast(inputs, tf.int32), _FIRST_INEXACT.get(inputs.dtype)
        if limit is None or self.vocabulary_size <= limit:
            return ids
        message = (
            f"The token ids reached the cell as {inputs.dtype.name}, which rounds those above "
            f'{limit}. Give them to the model as integers, with dtype="int32" on its input.'
        )
        if training or tf.executing_eagerly():
            raise InputError(message)
        # To load or export a subclassed model, Keras traces it on floats that it never runs.
        with tf.control_dependencies([tf.debugging.assert_less(ids, limit, message)]):
            return tf.identity(ids)

    def get_initial_state(self, batch_size: Any = None) -> list[tf.Tensor]:
        states = [tf.zeros([batch_size, size], self.compute_dtype) for size in self.state_size]
        if hasattr(self.cell, "get_initial_state"):
            own = keras.tree.flatten(self.cell.get_initial_state(batch_size=batch_size))
            states[1 : 1 + len(own)] = [tf.cast(state, self.compute_dtype) for state in own]
        return states

    def start_state(self, cell_states: Any) -> list[Any]:
        """The `initial_state` for an RNN layer, from the wrapped cell's first state or states."""
        cell_states = [
            keras.ops.cast(state, self.compute_dtype) for state in keras.tree.flatten(cell_states)
        ]
        if len(cell_states) != len(self._cell_sizes):
            raise InputError(
                f"The wrapped cell has {len(self._cell_sizes)} states. Received: {len(cell_states)}"
            )
        if any(keras.ops.ndim(state) in (0, 1) for state in cell_states):
            raise InputError(
                "Each state needs a row for each sequence, [batch, units]. "
                f"Received: {[tuple(state.shape) for state in cell_states]}"
            )
        column = keras.ops.zeros_like(cell_states[0][:, :1])
        sizes = [self.vocabulary_size, *self.state_size[1 + len(cell_states) :]]
        previous, *context = (keras.ops.repeat(column, size, axis=1) for size in sizes)
        return [previous, *cell_states, *context]

    def prepare_memory(self, memory: tf.Tensor, mask: tf.Tensor | None = None) -> Memory:
        """Turns `[batch, positions, memory_dim]` into the `memory` of a search.

        `mask` is `[batch, positions]`, and false on padding. By default it is the mask that Keras
        has attached to `memory`, if there is one.
        """
        if self.attention is None:
            raise InputError("This cell has no `attention`, so it cannot read a memory.")
        if isinstance(memory, keras.KerasTensor):
            raise InputError(
                "A memory cannot be bound in the Functional API. Bind it in the `call` method of "
                "a layer or a model."
            )
        if not self.built:
            self.build()
        return self.attention._prepare(memory, mask)

    def bind(self, memory: tf.Tensor, mask: tf.Tensor | None = None) -> "_BoundCell":
        """This cell with one batch's memory, for `keras.layers.RNN` inside a `call` method.

        >>> keras.layers.RNN(self.cell.bind(regions), return_sequences=True)(inputs)
        """
        return _BoundCell(self, self.prepare_memory(memory, mask))

    def search_step(
        self, tokens: tf.Tensor, states: Sequence[tf.Tensor], memory: Memory | None = None
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The step function for `greedy_search` and `beam_search`. Start it from `search_state`."""
        if not isinstance(memory, Memory | None):
            raise InputError("A search's `memory` must come from `cell.prepare_memory(memory)`.")
        step = self._advance(self._embed(self._as_ids(tokens)), states, memory)
        return step.logits, step.states

    def search_state(self, cell_states: Any) -> list[tf.Tensor]:
        """`start_state` without the softmax: a search chooses the tokens itself."""
        if not self.built:
            self.build()
        return self.start_state(cell_states)[1:]

    def get_config(self) -> dict[str, Any]:
        names = ("vocabulary_size", "embedding_dim", "attend", "tie_embeddings")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "cell": keras.saving.serialize_keras_object(self.cell),
            "attention": keras.saving.serialize_keras_object(self.attention),
            "feed": keras.saving.serialize_keras_object(self.feed),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScheduledSamplingCell":
        layers = {
            n: keras.saving.deserialize_keras_object(config[n])
            for n in ("cell", "attention", "feed")
        }
        return cls(**{**config, **layers})


class _BoundCell:
    """A cell and one batch's memory. It is no layer, so nothing tracks or saves the memory.

    As a state, the memory would be copied to the gradient tape at every step.
    """

    def __init__(self, cell: ScheduledSamplingCell, memory: Memory) -> None:
        self._cell, self._memory = cell, memory
        self.state_size, self.output_size = list(cell.state_size), cell.output_size
        self.get_initial_state, self.compute_dtype = cell.get_initial_state, cell.compute_dtype

    def call(self, inputs: tf.Tensor, states: Sequence[tf.Tensor]) -> Any:
        # Keras hands `training` down to the cell from the layers that enclose it.
        return self._cell(inputs, states, memory=self._memory)

    __call__ = call
