"""How a `Seq2Seq` compiles, and takes a step on one device or many."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from ss_keras import distribute, feeding, freezing, origin, parts, randomness, xla
from ss_keras.averaging import showing_averages
from ss_keras.dataset_flags import FlagCount
from ss_keras.errors import InputError, check_number
from ss_keras.logits import check, reads_probabilities
from ss_keras.loss import Decoded, Totals
from ss_keras.network import Network
from ss_keras.optimizer import default_optimizer, updaters
from ss_keras.presets import FINE_TUNING
from ss_keras.run_length import RunLength
from ss_keras.sentence_loss import SentenceLoss
from ss_keras.tokenizer import PADDING_ID

_WIDE = 512


class Trainer(Network):
    """Keras's `fit` and `evaluate` over a step that stays compiled under any strategy."""

    _run_length: RunLength | None = None
    _batches_to_skip = 0
    _loss_weight = 1.0
    _sentence_loss: SentenceLoss | None = None
    _score_trackers: tuple[keras.metrics.Mean, ...] = ()
    train_function: Any
    test_function: Any

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        feed: feeding.Feed | None = None,
        jit_compile: bool | str = "auto",
        micro_batches: int = 1,
        **kwargs: Any,
    ) -> None:
        """Keras's `compile`, with defaults that train well.

        Args:
            optimizer: By default, the preset's recipe. A model that is trained already gets a
                gentler one, which suits fine-tuning.
            loss: By default, cross-entropy with the model's label smoothing. Your own takes
                `(targets, logits)` and gives a loss for each token. Either is averaged over the
                batch's real tokens. A `SentenceLoss` makes `fit` the sentence-level last phase.
            feed: What a flag feeds, from `ss_keras.feeding`. By default, the argmax.
            jit_compile: XLA is on unless this is False, on a CPU and under a strategy too.
            micro_batches: Accumulates each batch's gradient over this many parts, to save memory.
            **kwargs: `metrics`, `loss_weights`, `steps_per_execution` and the rest.
        """
        check_number("micro_batches", micro_batches, 1, whole=True)
        last_phase = isinstance(loss, SentenceLoss)
        self._token_loss = None if last_phase else _per_token(loss)
        self._sentence_loss = loss if last_phase else None
        self.decoder.feed = feeding.checked(feed)
        self._micro_batches = int(micro_batches)
        self._loss_weight = _one_weight(kwargs.get("loss_weights"))
        self._frozen_at_compile = freezing.frozen_parts(self)
        if jit_compile == "auto":
            jit_compile = not kwargs.get("run_eagerly")
        if jit_compile and self.compute_dtype == "float32":
            distribute.outside_strategy(xla.prefer_onednn)
        with self.distribute_strategy.scope():
            if optimizer is None:
                optimizer = self._default_optimizer(last_phase)
            trackers = [keras.metrics.Mean("sentence_score")] if last_phase and loss.weight else []
            # Past Keras's tracking, which would keep the metric after another `compile`.
            object.__setattr__(self, "_score_trackers", tuple(trackers))
            super().compile(optimizer, loss, jit_compile=jit_compile, **kwargs)
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
        # Keras clips each replica's gradient and then sums. `train_step` sums first.
        for updater in updaters(self.optimizer):
            updater._all_reduce_sum_gradients = list

    def _default_optimizer(self, last_phase: bool) -> keras.optimizers.Optimizer:
        if last_phase or not self._is_trained:
            return default_optimizer(self.architecture, last_phase=last_phase)
        logging.getLogger("ss_keras").warning(
            "The model is trained already, so it gets the optimizer for fine-tuning, which wants "
            "batches of 32 pairs or more."
        )
        return default_optimizer(self.architecture, **FINE_TUNING)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [*super().metrics, *self._score_trackers]

    @property
    def jit_compile(self) -> bool:
        return bool(self._jit_compile)

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        # Keras's setter would turn XLA off under several replicas.
        self._jit_compile = value

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        feed = keras.saving.serialize_keras_object(self.decoder.feed)
        if not config:
            return config
        own = {"feed": feed, "micro_batches": self._micro_batches}
        return {**config, **own, "frozen": self._frozen_at_compile}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config, frozen = dict(config), freezing.frozen_parts(self)
        # The optimizer has state for the weights that were trainable when it was built.
        freezing.freeze_only(self, config.pop("frozen", frozen))
        self.compile(**keras.saving.deserialize_keras_object(config))
        freezing.freeze_only(self, frozen)

    def fit(self, x: Any = None, *args: Any, callbacks: Any = None, **kwargs: Any) -> Any:
        """Keras's `fit`, on batches from `make_dataset`."""
        if len(args) > 4:
            raise InputError("Pass `callbacks`, and the arguments after it, by name.")
        for data in (x, kwargs.get("validation_data")):
            if not isinstance(data, tf.data.Dataset) and hasattr(data, "_fingerprint"):
                raise InputError("`fit` takes batches: pass `model.make_dataset(corpus)`.")
        self._assert_compile_called("fit")
        callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
        run = next((x for x in callbacks if isinstance(x, RunLength)), None) or RunLength()
        count = origin.any_note(x, FlagCount)
        callbacks += [own for own in (run, count) if own and own not in callbacks]
        callbacks = sorted(showing_averages(self, callbacks, run.cleanup), key=_rank)
        run.callbacks, run.origin = callbacks, origin.own_note(x, origin.Origin)
        run.fixed_epoch_steps = kwargs.get("steps_per_epoch") is not None
        if kwargs.get("verbose", "auto") != 0:
            print(self._describe_run(), file=sys.stderr)
        # The dataset shuffles itself, and Keras warns when asked to.
        kwargs.setdefault("shuffle", not isinstance(x, tf.data.Dataset))
        try:
            with run.cleanup:
                return super().fit(x, *args, callbacks=callbacks, **kwargs)
        finally:
            self._run_length, self._batches_to_skip, self._initial_epoch = None, 0, None

    def _describe_run(self) -> str:
        return (
            f"Training on {distribute.describe_devices(self.distribute_strategy)} in "
            f"{self.dtype_policy.name}, XLA {'on' if self.jit_compile else 'off'}."
        )

    def _pass_number(self) -> int:
        """Names a pass over the data by the batches trained on before it, even after a resume."""
        return abs(self.sampling_flags.counts.batches - self._batches_to_skip)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras averages a first batch over the replicas here, which fails. All else is built."""
        if self._compile_metrics is not None and not self._compile_metrics.built:
            with self.distribute_strategy.scope():
                logits = tf.zeros([1, 1, self.decoder.vocabulary_size])
                self._compile_metrics.build(tf.zeros([1, 1], tf.int32), logits)

    def _loss_sum(
        self, x: dict, y: tf.Tensor, weights: tf.Tensor, key: tf.Tensor | None, defer: bool = False
    ) -> tuple[Totals, tf.Tensor | tuple]:
        """The batch's sums, and the logits if a metric wants them."""
        self._clear_losses()
        if key is not None and self._sentence_loss and self._sentence_loss.weight:
            totals, decoded = self._sentence_loss._totals(self, x, y, weights, key)
        else:
            decoded = self._decode(x, key, defer)
            totals = Totals(tf.reduce_sum(self._token_losses(decoded, y) * weights))
        loss = totals.loss if self._loss_weight == 1 else totals.loss * self._loss_weight
        # The sum is divided by the batch's tokens, so each part and replica adds its share.
        for penalty in self.losses:
            loss += tf.reduce_sum(tf.cast(penalty, tf.float32)) * tf.reduce_sum(weights)
        self._clear_losses()
        totals = totals._replace(loss=loss)
        return totals, () if self._compile_metrics is None else self._logits(decoded)

    def _token_losses(self, decoded: Decoded, y: tf.Tensor) -> tf.Tensor:
        if self._token_loss is None:
            return self._cross_entropy(decoded, y)
        logits = self._logits(decoded)
        losses = self._token_loss(y, logits)
        check(self._token_loss, logits, losses, self)
        if losses.shape.rank != 2:
            raise InputError(f"`loss` must give [batch, time]. Received: {losses.shape}")
        return losses

    def _gradients(
        self, x: dict, y: tf.Tensor, weights: tf.Tensor, key: tf.Tensor, scale: tf.Tensor
    ) -> tuple[Totals, list[tf.Tensor], tf.Tensor | tuple]:
        """The forward pass and its gradient: the one function that XLA compiles for each shape."""
        with tf.GradientTape() as tape:
            totals, logits = self._loss_sum(x, y, weights, key, defer=True)
            scaled = totals.loss * scale
        gradients = tape.gradient(scaled, self.trainable_weights)
        return totals, [tf.convert_to_tensor(gradient) for gradient in gradients], logits

    def _apply(self, gradients: list[tf.Tensor]) -> None:
        self.optimizer.apply(gradients, self.trainable_weights)

    def train_step(self, data: tuple) -> dict[str, tf.Tensor]:
        self.make_train_function()  # A user's own loop comes here without `fit`.
        x, y, weights = _unpack(data)
        if self._sentence_loss:
            x = {**x, "flags": tf.zeros_like(y)}
        x, key = self._draw(x, training=True)
        replicas = tf.distribute.get_replica_context()
        num_tokens = replicas.all_reduce("SUM", tf.reduce_sum(weights))
        scale = self.optimizer.scale_loss(tf.math.divide_no_nan(1.0, num_tokens))

        def run(index: tf.Tensor | int, x: dict, y: tf.Tensor, weights: tf.Tensor) -> list:
            totals, gradients, logits = self._compiled_gradients(
                x, y, weights, randomness.fold(key, index), scale
            )
            self._update_metrics(totals.loss, y, logits, weights)
            for tracker in self._score_trackers:
                mean = tf.math.divide_no_nan(totals.score, totals.sources)
                tracker.update_state(mean, totals.sources)
            return gradients

        batch = (x, y, weights)
        if self._micro_batches > 1:
            shapes = [weight.shape for weight in self.trainable_weights]
            gradients = parts.in_turn(run, batch, self._micro_batches, shapes)
        elif self._takes_halves:
            gradients = parts.at_once(run, batch, 2)
        else:
            gradients = run(0, *batch)
        self._compiled_apply(replicas.all_reduce("SUM", gradients))
        return self.get_metrics_result()

    @property
    def _takes_halves(self) -> bool:
        """One step of a narrow model cannot keep two cores busy, but its halves side by side can.

        It does not ask how many cores there are, so that they do not decide the dropout masks.
        """
        on_cpu = self._distribute_strategy is None and not tf.config.list_logical_devices("GPU")
        return on_cpu and self.jit_compile and self.architecture.units < _WIDE

    def test_step(self, data: tuple) -> dict[str, tf.Tensor]:
        x, y, weights = _unpack(data)
        x, _ = self._draw({**x, "flags": None}, training=False)
        totals, logits = self._loss_sum(x, y, weights, key=None)
        self._update_metrics(totals.loss, y, logits, weights)
        return {k: v for k, v in self.get_metrics_result().items() if k != "sentence_score"}

    def _update_metrics(self, loss: tf.Tensor, y: tf.Tensor, logits: Any, weights: Any) -> None:
        num_tokens = tf.reduce_sum(weights)
        self._loss_tracker.update_state(tf.math.divide_no_nan(loss, num_tokens), num_tokens)
        if self._compile_metrics is not None:
            # With the mask, unweighted metrics leave the padding out as well.
            logits._keras_mask = weights != 0
            self._compile_metrics.update_state(y, logits, weights)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        # The update is compiled apart, so once and not for each shape. Under a strategy it
        # crosses replicas, which a compiled function cannot.
        alone = self._distribute_strategy is None
        self._compiled_gradients = self._function(self._gradients, self.jit_compile)
        self._compiled_apply = (
            self._function(self._apply, self.jit_compile) if alone else self._apply
        )
        run_batches = self._over_batches(self.train_step)

        def train_function(iterator: Iterator) -> dict[str, tf.Tensor]:
            for _ in range(self._batches_to_skip):
                next(iterator)
            self._batches_to_skip = 0
            return run_batches(
                iterator, self._run_length._steps_left if self._run_length else math.inf
            )

        self.train_function = train_function

    def make_test_function(self, force: bool = False) -> None:
        # Not compiled: one pass would not repay it.
        if self.test_function is None or force:
            self.test_function = self._over_batches(self.test_step)

    def _function(self, function: Callable, jit_compile: bool = False) -> Callable:
        if self.run_eagerly:
            return function
        return tf.function(
            function, jit_compile=jit_compile, reduce_retracing=True, autograph=False
        )

    def _over_batches(self, step: Callable) -> Callable:
        """Runs `steps_per_execution` batches. Keras's own version fails under a strategy."""
        strategy = self.distribute_strategy

        def on_replicas(data: tuple) -> dict[str, tf.Tensor]:
            logs = strategy.run(
                tf.autograph.experimental.do_not_convert(lambda d: step(d)), (data,)
            )
            if self._distribute_strategy is None:
                return logs
            logs, overall = strategy.experimental_local_results(logs)[0], self.get_metrics_result()
            return {name: overall.get(name, value) for name, value in logs.items()}

        one_batch: Any = self._function(on_replicas)
        shapes: set[str] = set()
        needs_trace = self._distribute_strategy is None and not self.run_eagerly

        def run_batches(iterator: Iterator, most: float = math.inf) -> dict[str, tf.Tensor]:
            nonlocal needs_trace
            if needs_trace and isinstance(iterator, tf.data.Iterator):
                # For all of the dataset's shapes. TensorFlow would first trace one batch's own.
                one_batch.get_concrete_function(iterator.element_spec)
                needs_trace = False
            logs = None
            for _, data in zip(range(int(min(self.steps_per_execution, most))), iterator):  # noqa: B905
                logs = one_batch(data)
                tensors = tf.nest.flatten(data, expand_composites=True)
                if (shape := str([getattr(x, "shape", None) for x in tensors])) not in shapes:
                    shapes.add(shape)
                    xla.release_memory()
            if logs is None:
                raise StopIteration
            return logs

        return run_batches


def _rank(callback: keras.callbacks.Callback) -> float:
    """What others read comes first, and what saves a run for a resume comes last."""
    return getattr(callback, "_rank", int(isinstance(callback, keras.callbacks.BackupAndRestore)))


def _one_weight(loss_weights: Any) -> float:
    weights = [1.0] if loss_weights is None else keras.tree.flatten(loss_weights)
    if len(weights) != 1:
        raise InputError(f"The model has one loss to weight. Received: {loss_weights=}")
    check_number("loss_weights", weights[0], 0)
    return float(weights[0])


def _unpack(data: tuple) -> tuple[dict, tf.Tensor, tf.Tensor]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    if y is None or not isinstance(x, dict) or not {"source", "decoder_input"} <= x.keys():
        raise InputError(
            "A batch is ({'source': ids, 'decoder_input': ids}, target ids), with optional "
            "weights. `model.make_dataset(corpus)` makes them."
        )
    y = tf.cast(y, tf.int32)
    is_token = tf.cast(tf.not_equal(y, PADDING_ID), tf.float32)
    if weights is None:
        return x, y, is_token
    weights = tf.cast(weights, tf.float32)
    return x, y, is_token * (weights[:, None] if weights.shape.rank == 1 else weights)


def _per_token(loss: Any) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None:
    if loss is None:
        return None
    loss = keras.losses.get(loss)
    if reads_probabilities(loss):
        raise InputError(
            "The model gives logits. Leave `loss` out, or pass "
            "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
        )
    return loss.call if isinstance(loss, keras.losses.Loss) else loss
