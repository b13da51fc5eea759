"""The Keras side of every model that we train: `compile` and `fit`, handed on to a `TrainStep`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ss_keras import feeding
from ss_keras.errors import InputError, check_number, log
from ss_keras.flags import SamplingFlags
from ss_keras.ops import cpu_tuning, distribute, lora, private_api, user_layers
from ss_keras.training import batch_loop, freezing, planning
from ss_keras.training.optimizer import RunAdam, updaters
from ss_keras.training.run import Run
from ss_keras.training.step import Objective, TrainStep

_NOT_KNOWN = object()


class FeedbackModel(keras.Model):
    """A model that is fed its own output. A subclass holds its layers, and makes its `Objective`.

    Attributes:
        sampling_flags: The layer that draws its flags, and counts its batches.
        step: Its `TrainStep`, once it is compiled.
        run: The `Run` of the `fit` that is under way, or None.
        is_narrow: On a CPU, the two halves of a batch are to run side by side.
        feed: What a flag feeds, in a model of tokens.
        inferred: The parts of its `identity` that were chosen for the machine or the run's length,
            and so may differ at a resume.
    """

    step: TrainStep
    run: Run | None = None
    is_narrow = False
    inferred: tuple[str, ...] = ()
    feed: feeding.Feed = feeding.Argmax()
    train_function: Any
    test_function: Any
    _uses_xla = False
    _last_data: Any = _NOT_KNOWN
    _last_rate: float | None = None  # as `compile` or the last `fit` left it
    _frozen_at_trace = ""

    def __init__(self, sampling_flags: SamplingFlags, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sampling_flags, self.is_distributed = sampling_flags, tf.distribute.has_strategy()

    @functools.cached_property
    def _lora_weights(self) -> lora.LoraWeights:
        """Keras saves and loads private attributes last. As a property, it is not in `layers`."""
        return lora.LoraWeights(lambda: self)

    def make_objective(self, loss: Any) -> Objective:
        """The objective for the `loss` that `compile` was given, which may be None."""
        raise NotImplementedError

    def make_optimizer(self, loss: Any) -> keras.optimizers.Optimizer:
        """The optimizer for that `loss`, where `compile` is given none."""
        return RunAdam()

    def identity(self) -> dict[str, Any]:
        """What must not change within a run, by the names that a checkpoint's refusal gives."""
        config = {k: v for k, v in self.get_config().items() if k not in ("name", "format_version")}
        return {**config, "loss_weights": self.step.loss_weight, "loss": self.loss}

    def earlier_identity(self) -> dict[str, Any]:
        """What a run had for the parts of `identity` that are newer than its checkpoint."""
        return {}

    def check_batches(self, data: Any) -> None:
        """Refuses what belongs in `make_dataset`, where `fit` is given it directly."""

    def adapt_to(self, data: Any) -> None:
        """Told by `fit` what `make_dataset` was given."""

    def use_feed(self, feed: feeding.Feed) -> None:
        self.feed = feed

    def default_length(self, data: Any, num_batches: int) -> planning.Length:
        """That of a `fit` on `make_dataset(data)`, with no `epochs` and no `RunLength`."""
        return planning.Length(epochs=1)

    def pass_number(self) -> int:
        """Names a pass over the data by the batches trained on before it, even after a resume."""
        return abs(self.sampling_flags.counts.batches - getattr(self.run, "batches_to_skip", 0))

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        jit_compile: bool | str = "auto",
        micro_batches: int = 1,
        **kwargs: Any,
    ) -> None:
        check_number("micro_batches", micro_batches, 1, whole=True)
        objective, loss_weight = self.make_objective(loss), _one_weight(kwargs.get("loss_weights"))
        options = {"loss": loss, "jit_compile": jit_compile, "micro_batches": micro_batches}
        self._compile_again = functools.partial(FeedbackModel.compile, self, **options, **kwargs)
        if jit_compile == "auto":
            jit_compile = not kwargs.get("run_eagerly") and user_layers.can_compile(self)
        if jit_compile:
            distribute.outside_strategy(lambda: cpu_tuning.before_compiling(self.compute_dtype))
        with self.distribute_strategy.scope():
            optimizer = self.make_optimizer(loss) if optimizer is None else optimizer
            super().compile(optimizer, loss, jit_compile=jit_compile, **kwargs)
            self.loss = loss  # Given None, Keras would keep the loss of an earlier `compile`.
            self.step = TrainStep(self, objective, int(micro_batches), loss_weight)
        self.build_optimizer()
        self._note_rate()
        if self.is_distributed:
            private_api.skip_symbolic_build(self)  # All is built before `fit`.
            for updater in updaters(self.optimizer):
                private_api.take_summed_gradients(updater)

    def build_optimizer(self) -> None:
        """A model that has to see data before it has weights calls this again once it has."""
        self._frozen_at_compile = freezing.frozen_parts(self)
        if self.built and self.compiled and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [*super().metrics, *(self.step.trackers if hasattr(self, "step") else ())]

    @property
    def jit_compile(self) -> bool:
        return self._uses_xla

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        # Keras's setter would turn XLA off under several replicas.
        self._uses_xla = bool(value)

    def get_compile_config(self) -> dict[str, Any] | None:
        if config := super().get_compile_config():
            config |= {"micro_batches": self.step.micro_batches, "frozen": self._frozen_at_compile}
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config, frozen = dict(config), freezing.frozen_parts(self)
        # The optimizer has state for the weights that were trainable when it was built.
        freezing.freeze_only(self, config.pop("frozen", frozen))
        self.compile(**keras.saving.deserialize_keras_object(config))
        freezing.freeze_only(self, frozen)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: int | str = "auto",
        callbacks: Any = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, on batches from `make_dataset`.

        Without `epochs`, the run lasts as long as a `RunLength` callback says. With neither, it
        lasts as long as the model finds right for the data of `make_dataset`, or else one epoch.
        """
        self.check_batches(x)
        self.check_batches(kwargs.get("validation_data"))
        if not self.compiled:
            raise InputError("Call `compile()` before `fit`.")
        # The dataset shuffles itself, and Keras warns when asked to.
        kwargs.setdefault("shuffle", not isinstance(x, tf.data.Dataset))
        kwargs |= {"epochs": epochs, "verbose": verbose, "callbacks": callbacks}
        with planning.planned_run(self, x, kwargs) as run:
            if verbose != 0:
                log.warning(self.describe_training())
            kwargs |= {"epochs": run.epochs, "callbacks": run.callbacks}
            return super().fit(x, y, batch_size, **kwargs | {"initial_epoch": run.first_epoch})

    def begin_run(self, run: Run) -> None:
        """Takes up a planned run, without the ε or the optimizer that suited an earlier one."""
        self.run = run
        run.cleanup.callback(setattr, self, "run", None)
        run.cleanup.callback(private_api.forget_first_epoch, self)
        run.cleanup.callback(self._note_rate)
        if run.metadata:
            self.adapt_to(run.metadata.data)
        if (feed := feeding.resumed(self.feed, run.stored_identity)) is not self.feed:
            self.use_feed(feed)
            self.train_function = None
        if run.has_schedule:
            run.cleanup.callback(self.sampling_flags.note_left_probability)
        else:
            self.sampling_flags.drop_left_probability()
        data = run.metadata and run.metadata.identity.get("the training data")
        if self._starts_fine_tuning(run, data):
            self._renew_optimizer()
        self._last_data = data

    def _starts_fine_tuning(self, run: Run, data: Any) -> bool:
        """Whether the default optimizer has trained the model in another run than this one."""
        optimizer = self._default_optimizer()
        if optimizer is None or not optimizer.iterations.numpy():
            return False
        if run.stored_identity:  # A resumed run keeps the optimizer that it began with.
            return run.stored_identity.get("epsilon") != optimizer.epsilon
        return not run.first_epoch and data != self._last_data

    def _renew_optimizer(self) -> None:
        """Takes the optimizer that `compile()` would give now, with any rate that has been set."""
        (old,) = updaters(self.optimizer)
        with self.distribute_strategy.scope():
            new = self.make_optimizer(self.loss)
        if new.epsilon != old.epsilon:
            if (rate := float(old.learning_rate.numpy())) != self._last_rate:
                new.learning_rate = rate
            self._compile_again(optimizer=new)

    def _default_optimizer(self) -> RunAdam | None:
        first, *others = updaters(self.optimizer)
        is_ours = isinstance(first, RunAdam) and isinstance(first.learning_rate, keras.Variable)
        return first if is_ours and not others else None

    def _note_rate(self) -> None:
        if optimizer := self._default_optimizer():
            self._last_rate = float(optimizer.learning_rate.numpy())

    def describe_training(self) -> str:
        return (
            f"Training on {distribute.describe_devices(self.distribute_strategy)} in "
            f"{self.dtype_policy.name}, XLA {'on' if self.jit_compile else 'off'}."
            f"{distribute.unused_gpu_hint()}"
        )

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        self.make_train_function()  # A user's own loop comes here without `fit`.
        return self.step.train(data)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self.step.test(data)

    def make_train_function(self, force: bool = False) -> None:
        frozen = freezing.frozen_parts(self)
        if self.train_function is not None and frozen == self._frozen_at_trace and not force:
            return
        self._frozen_at_trace = frozen
        self.step.trace_anew()
        run_batches = batch_loop.over_batches(self, self.train_step)

        def train_function(iterator: Iterator) -> dict[str, Any]:
            if run := self.run:
                for _ in range(run.batches_to_skip):
                    next(iterator)
                run.batches_to_skip = 0
            return run_batches(iterator, run.steps_left if run else math.inf)

        self.train_function = train_function

    def make_predict_function(self, force: bool = False) -> None:
        # Not compiled: XLA would take an id that is out of range for the nearest one.
        uses_xla, self.jit_compile = self.jit_compile, False
        super().make_predict_function(force)
        self.jit_compile = uses_xla

    def make_test_function(self, force: bool = False) -> None:
        # Not compiled: one pass would not repay it.
        if self.test_function is None or force:
            self.test_function = batch_loop.over_batches(self, self.test_step)


def _one_weight(loss_weights: Any) -> float:
    weights = [1.0] if loss_weights is None else keras.tree.flatten(loss_weights)
    if len(weights) != 1:
        raise InputError(f"The model has one loss to weight. Received: {loss_weights=}")
    return float(check_number("loss_weights", weights[0], 0))
