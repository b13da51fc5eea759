"""Runs a model for inference: in float32, on one device, and traced once."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from ss_keras.ops import lora, private_api, user_layers
from ss_keras.ops.distribute import outside_strategy

T = TypeVar("T")
_MIXED = ("mixed_float16", "mixed_bfloat16")


class Inference:
    """A model's inference graphs. It is no Keras object, so it is not saved with the model."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._copy: Any = None
        self._functions: dict[Hashable, Any] = {}
        self.counters: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)

    def model(self) -> keras.Model:
        """The model itself or, if it is distributed or of mixed precision, a plain float32 copy."""
        if self._is_plain:
            return self._model
        return outside_strategy(self._refreshed_copy)

    @functools.cached_property
    def _is_plain(self) -> bool:
        policies = (layer.dtype_policy.name for layer in private_api.sublayers(self._model))
        is_mixed = self._model.compute_dtype != "float32" or any(x in _MIXED for x in policies)
        return not (is_mixed or self._model.is_distributed)

    def _refreshed_copy(self) -> Any:
        if self._copy is None:
            # A subclass with no config of its own may not take the arguments of its parent's.
            marks = {"get_config", "format_version"}
            kind: Any = next(x for x in type(self._model).__mro__ if marks & vars(x).keys())
            config = keras.tree.map_structure(_widened, self._model.get_config())
            saved = {"class_name": kind.__name__, "config": {**config, "dtype": "float32"}}
            # The config is that of layers which are running already, so its code is trusted.
            classes = [*map(type, private_api.sublayers(self._model)), kind]
            # A layer that makes others in its `__init__` gives them the global policy.
            policy = keras.config.dtype_policy()
            keras.config.set_dtype_policy("float32")
            try:
                self._copy = keras.saving.deserialize_keras_object(
                    saved, {x.__name__: x for x in classes}, safe_mode=False
                )
            finally:
                keras.config.set_dtype_policy(policy)
        if len(lora.adapted_layers(self._copy)) < len(lora.adapted_layers(self._model)):
            lora.enable_like(self._model, self._copy)
            vars(self).pop("_assign_weights", None)
        if self._model.is_distributed:
            self._copy.set_weights(self._model.get_weights())
        else:
            self._assign_weights()
        if encoder := getattr(self._model, "encoder", None):
            user_layers.copy_adapted(encoder, self._copy.encoder)
        return self._copy

    @functools.cached_property
    def _assign_weights(self) -> Callable[[], None]:
        """One graph, since `set_weights` would take as long as a sentence's translation."""

        def assign() -> None:
            for copied, weight in zip(self._copy.weights, self._model.weights, strict=True):
                copied.value.assign(tf.cast(weight.value, copied.dtype), read_value=False)

        return tf.function(assign, autograph=False)

    def traced(self, key: Hashable, make: Callable[[Any], Any], on_copy: bool = True) -> Any:
        """The graph of the `tf.function` that `make(model)` gives, on the current weights."""
        model = self.model() if on_copy else self._model
        key = key, user_layers.adapted_constants(model), len(lora.adapted_layers(model))
        if key not in self._functions:
            self._functions[key] = outside_strategy(make(model).get_concrete_function)
        return self._functions[key]


def in_batches(
    answer: Callable[[list[int]], Iterable[T]],
    lengths: Sequence[int],
    rows_that_fit: Callable[[int], int],
    may_pad: bool = True,
) -> list[T]:
    """The result of each row, in order. They are answered in batches of rows of similar length.

    Args:
        answer: From the indices of some rows to the result of each.
        lengths: That of each row.
        rows_that_fit: How many rows a batch may have, given the length of its longest.
        may_pad: If false, the rows of a batch have one length.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    found: dict[int, T] = {}

    def run() -> None:
        while len(found) < len(order):
            longest = lengths[order[len(found)]]
            batch = order[len(found) : len(found) + max(1, rows_that_fit(longest))]
            batch = [index for index in batch if may_pad or lengths[index] == longest]
            found.update(zip(batch, answer(batch), strict=True))

    outside_strategy(run)
    return [found[index] for index in range(len(order))]


def _widened(value: Any) -> Any:
    return "float32" if isinstance(value, str) and value in _MIXED else value
