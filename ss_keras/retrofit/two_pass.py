"""Scheduled sampling for a decoder that reads all its inputs at once, such as a Transformer."""

import inspect
import sys
from typing import Any

import keras
import tensorflow as tf

from ss_keras import feeding
from ss_keras.errors import InputError, check_number, check_version
from ss_keras.flags import SamplingFlags
from ss_keras.ops import private_api, randomness, user_layers
from ss_keras.retrofit import arrays
from ss_keras.retrofit.objective import PlainObjective, check_inputs
from ss_keras.training import freezing
from ss_keras.training.model import FeedbackModel

FORMAT_VERSION = 1
_NO_TOKEN = -1
_NEED_NO_SOFTMAX = (feeding.Argmax, feeding.GuardedArgmax)
# Probabilities in bfloat16 add up to 1 no better than this.
_SUM_TOLERANCE = 0.02


@keras.saving.register_keras_serializable("ss_keras")
class TwoPass(FeedbackModel):
    """Trains a parallel decoder, in place, on a mixture of true and predicted tokens.

    A first pass, as in inference and with no gradient, predicts each token from the true ones
    before it. Where a flag is set, that prediction replaces the true input of a second pass, which
    is trained. With no flag set, a step is that of the model's own `fit`.

    >>> trainer = TwoPass(transformer, key="decoder_input")
    >>> trainer.compile("adam", loss)
    >>> trainer.fit(id_batches, epochs=10, callbacks=[ScheduledSampling()])

    Given a KerasHub `CausalLM` or `Seq2SeqLM` and no `key`, it takes text. It then also has
    `make_dataset`, `translate` and `export`, as docs/pretrained.md shows.

    Args:
        model: A Keras model from a dict of inputs to logits or probabilities,
            `[batch, time, vocabulary]`. Its output at each position predicts the next input.
        key: The input that holds the decoder's ids, `[batch, time]`, from the start token on.
        padding_id: The id that pads them, or None. It is never replaced, and never fed.
        seed: Gives the flags, the samples, the model's dropout and the order of arrays.
        **kwargs: Those of any Keras model, such as `name`.
    """

    def __new__(
        cls,
        model: keras.Model,
        key: str = "decoder_input",
        *,
        padding_id: int | None = 0,
        seed: int = 0,
        **kwargs: Any,
    ) -> Any:
        hub = sys.modules.get("keras_hub")  # A model of theirs has imported it.
        takes_text = hub and isinstance(model, hub.models.CausalLM) and key == "decoder_input"
        if takes_text and cls is TwoPass:
            cls = keras.saving.get_registered_object("ss_keras>PretrainedTwoPass")
        return super().__new__(cls)

    def __init__(
        self,
        model: keras.Model,
        key: str = "decoder_input",
        *,
        padding_id: int | None = 0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        _check_model(model, key)
        padding_id = check_number("padding_id", padding_id, 0, whole=True, optional=True)
        flags = SamplingFlags(seed=seed, padding_id=_NO_TOKEN if padding_id is None else padding_id)
        # A cast to half precision would round ids that come as floats.
        super().__init__(flags, **{"dtype": model.dtype_policy, **kwargs, "autocast": False})
        self.model, self.key, self.padding_id = model, key, padding_id
        self.built, self.supports_masking = model.built, True

    def mixed_inputs(self, x: dict[str, Any], key: tf.Tensor | None) -> dict[str, Any]:
        """The inputs of the second pass. Without a `key`, a flag feeds the argmax."""
        x = dict(x)
        is_flagged, truth = tf.not_equal(x.pop("flags"), 0), x[self.key]

        def mix() -> tf.Tensor:
            # The scope drops whatever the pass would add to the model's losses, metrics and state.
            with keras.StatelessScope():
                outputs = self.outputs_for(x, training=False)
            predicted = tf.roll(self._choose(tf.stop_gradient(outputs), key), 1, axis=1)
            if key is not None and isinstance(self.feed, feeding.GuardedArgmax):
                predicted = feeding.hold_back(predicted, feeding.nearby(tf.cast(truth, tf.int32)))
            is_fed = is_flagged & tf.not_equal(predicted, self.sampling_flags.padding_id)
            return tf.where(is_fed, tf.cast(predicted, truth.dtype), truth)

        mixed = tf.cond(tf.reduce_any(is_flagged), mix, lambda: truth)
        return {**x, self.key: tf.ensure_shape(mixed, truth.shape)}

    def _choose(self, outputs: tf.Tensor, key: tf.Tensor | None) -> tf.Tensor:
        """A token for each position, `[batch, time]`, from among those that are not padding."""
        scores = tf.reshape(tf.cast(outputs, tf.float32), [-1, outputs.shape[-1]])
        is_token = tf.not_equal(tf.range(outputs.shape[-1]), self.sampling_flags.padding_id)
        feed: feeding.Feed = feeding.Argmax()
        draws = tf.zeros(tf.shape(scores)[:1])
        chances = tf.where(is_token, scores, scores.dtype.min)  # The argmax needs no softmax.
        if key is not None and type(self.feed) not in _NEED_NO_SOFTMAX:
            feed, draws = self.feed, randomness.uniform(tf.shape(draws), randomness.fold(key, 2))
            adds_up = abs(tf.reduce_sum(scores, -1) - 1) < _SUM_TOLERANCE
            chances = tf.cond(
                tf.reduce_all(adds_up) & (tf.reduce_min(scores) >= 0),  # They are probabilities.
                lambda: tf.linalg.normalize(tf.where(is_token, scores + 1e-30, 0), 1, -1)[0],
                lambda: tf.nn.softmax(chances),
            )
        return tf.reshape(feeding.chosen_tokens(feed, chances, draws), tf.shape(outputs)[:2])

    def outputs_for(self, x: dict[str, Any], training: bool) -> tf.Tensor:
        """One pass. Like Keras's `fit`, it hands `training` only to a `call` that takes it."""
        takes_training = "training" in inspect.signature(self.model.call).parameters
        with user_layers.without_cudnn(self.model):
            outputs = self.model(x, training=training and takes_training)
        shape = outputs.shape if tf.is_tensor(outputs) else tf.TensorShape([])
        if shape.rank != 3 or not shape[-1] or not shape[:2].is_compatible_with(x[self.key].shape):
            raise InputError(
                "The model must give one tensor, [batch, time, vocabulary], for its "
                f"{self.key!r} of {x[self.key].shape}. Received: "
                f"{keras.tree.map_structure(lambda part: part.shape, outputs)}"
            )
        return outputs

    def with_flags(self, x: Any, training: bool, is_trained: tf.Tensor | None = None) -> dict:
        """`x`, with the flags that it holds or else with drawn ones.

        Where `is_trained`, `[batch, time]`, is false, as in a prompt, the next input stays true.
        """
        tokens = tf.cast(x[self.key], tf.int32)
        if is_trained is not None:
            tokens = tf.where(tf.roll(is_trained, 1, 1), tokens, self.sampling_flags.padding_id)
        flags = self.sampling_flags(tf.identity(tokens), x.get("flags"), training=training)
        return {**x, "flags": flags}

    def call(self, inputs: dict[str, Any], training: bool = False) -> tf.Tensor:
        check_inputs(inputs, self.key)
        if training or "flags" in inputs:
            key = self.sampling_flags.step_key() if training else None
            inputs = self.mixed_inputs(self.with_flags(inputs, training), key)
        return self.outputs_for(inputs, training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The outputs keep the mask that the model gave them."""

    def _build_for(self, x: Any) -> None:
        """Builds a subclassed model that has seen no data, from inputs or their specs."""
        if not self.model.built:
            check_inputs(x, self.key)
            symbols = keras.tree.map_structure(
                lambda part: keras.KerasTensor((None, *part.shape[1:]), part.dtype),
                {name: part for name, part in x.items() if name != "flags"},
            )
            with tf.init_scope(), self.distribute_strategy.scope():
                self.model(symbols)
        self.built = True
        with tf.init_scope():
            self.build_optimizer()

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        feed: feeding.Feed | None = None,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        """Keras's `compile`, with what you would give the model's own.

        Args:
            optimizer: By default, Adam with a rate that warms up and then falls over the run.
            loss: Of the targets and the outputs, `[batch, time, vocabulary]`. By default, the one
                that the model was compiled with. Required if the model overrides `compute_loss`
                or `train_step`, since those are not called.
            feed: What a flag feeds: `GuardedArgmax` (the default), `Argmax`, `Sample`,
                `RandomToken`, or a feed of your own that returns `embed(tokens), tokens`.
            jit_compile: XLA is on unless this is False or a layer of the model cannot use it.
            **kwargs: `metrics`, `loss_weights`, `steps_per_execution` and the rest.
        """
        if kwargs.get("micro_batches", 1) != 1:
            raise InputError(
                "TwoPass has no `micro_batches`. Use smaller batches, and give the optimizer "
                "`gradient_accumulation_steps`."
            )
        feed = feeding.checked(feed, feeding.FOR_TEXT)
        if type(feed).__module__ == feeding.__name__:  # A user's may need the real vocabulary.
            feeding.chosen_tokens(feed, tf.fill([1, 2], 0.5), tf.zeros([1]))
        loss = _compiled_loss(self.model) if loss is None else loss
        super().compile(optimizer, loss, jit_compile=jit_compile, **kwargs)
        self.feed = feed

    def make_objective(self, loss: Any) -> PlainObjective:
        return PlainObjective(self, loss)

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> keras.callbacks.History:
        """Keras's `fit`. Arrays are shuffled by the seed, so that a resumed run replays them."""
        if not self.compiled:
            raise InputError("Call `compile()` before `fit`.")
        if isinstance(x, dict):
            x, y, batch_size = self._batches(x, y, batch_size, kwargs), None, None
        if isinstance(x, tf.data.Dataset | keras.utils.PyDataset):
            first = x.element_spec if isinstance(x, tf.data.Dataset) else x[0]
            self._build_for(keras.utils.unpack_x_y_sample_weight(first)[0])
        return super().fit(x, y, batch_size, *args, **kwargs)

    def _batches(self, x: dict, y: Any, size: int | None, options: dict) -> tf.data.Dataset:
        """Takes the options that are about arrays out of `options`."""
        data = arrays.read(x, y, options.pop("sample_weight", None))
        size = check_number("batch_size", 32 if size is None else size, 1, whole=True)
        share = options.pop("validation_split", 0)
        if share and options.get("validation_data") is None:
            data, options["validation_data"] = arrays.split(data, share)
        options["validation_batch_size"] = options.get("validation_batch_size") or size
        seed = self.sampling_flags.seed if options.pop("shuffle", True) else None
        return arrays.batches(data, size, seed, self.pass_number)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        self._build_for(keras.utils.unpack_x_y_sample_weight(data)[0])
        return super().train_step(data)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        self._build_for(keras.utils.unpack_x_y_sample_weight(data)[0])
        return super().test_step(data)

    def identity(self) -> dict[str, Any]:
        return self._settings() | {
            "model": user_layers.description(self.model),
            "feed": self.feed,
            "loss": self.loss,
            "the model's structure": user_layers.structure(self.model),
            "loss_weights": self.step.loss_weight,
        }

    def _settings(self) -> dict[str, Any]:
        return {"key": self.key, "padding_id": self.padding_id, "seed": self.sampling_flags.seed}

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return config and config | {"feed": keras.saving.serialize_keras_object(self.feed)}

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        common = {"name": self.name, "dtype": self.dtype_policy.name}
        return {**common, **self._settings(), "model": model, "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TwoPass":
        config = dict(config)
        check_version("This TwoPass", config.pop("format_version", None), FORMAT_VERSION)
        return cls(**config | {"model": keras.saving.deserialize_keras_object(config["model"])})

    def get_build_config(self) -> dict[str, Any]:
        return {"frozen": freezing.frozen_parts(self)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.built = self.model.built  # Keras has built it from its own config.
        freezing.freeze_only(self, config["frozen"])


def _check_model(model: Any, key: Any) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a keras.Model. Received: {model!r}")
    if not isinstance(key, str) or key == "flags":
        raise InputError(f"`key` must be the name of the decoder's input. Received: {key!r}")
    if any(isinstance(layer, SamplingFlags) for layer in private_api.sublayers(model)):
        raise InputError("This model draws its own flags, so train it without TwoPass.")


def _compiled_loss(model: keras.Model) -> Any:
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise InputError(
                f"TwoPass does not call {type(model).__name__}.{method}, so `compile` needs a "
                "`loss` of the targets and the outputs that computes the same. A layer can add "
                "other terms with `add_loss`."
            )
    return getattr(model, "loss", None)
