"""Refuses a loss that would read the cell's logits as probabilities, or the reverse.

Keras clips such a loss's input to [0, 1], or takes a second softmax, and says nothing, and the
model learns badly. Whether a softmax lies between the cell and the loss is read from the graph of
the training step, which is the one place where any kind of model shows it.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from ss_keras.cell import LOGITS_NAME, PROBABILITIES_NAME, ScheduledSamplingCell
from ss_keras.errors import InputError
from ss_keras.ops import graphs, private_api

# Logits that pass only through these operations are still logits: moved, masked or scaled.
_KEEPS_LOGITS = {
    *("Identity", "Cast", "EnsureShape", "CheckNumerics", "Reshape", "Transpose", "Squeeze"),
    *("ExpandDims", "StridedSlice", "Slice", "GatherV2", "GatherNd", "ReverseV2", "Pad", "PadV2"),
    *("Pack", "Unpack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "LogSoftmax"),
    *("AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "Sum", "Mean"),
    *("TensorListStack", "TensorListGetItem", "TensorListSetItem"),
}
_CLIPS = {"Maximum", "Minimum", "ClipByValue"}
_SOFTMAXES = {
    *("Softmax", "LogSoftmax"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
}
# Keras's losses over probabilities that have no `from_logits` argument.
_ONLY_PROBABILITIES = (
    keras.losses.kl_divergence,
    keras.losses.categorical_generalized_cross_entropy,
)


def reads_probabilities(loss: Any) -> bool:
    """Whether a loss, in any spelling that `compile` takes, declares that it reads them."""
    return _from_logits(loss) is False


def _from_logits(loss: Any) -> bool | None:
    """What a loss declares, if anything."""
    loss = keras.losses.get(loss)
    if hasattr(loss, "from_logits"):
        return bool(loss.from_logits)
    function = getattr(loss, "fn", loss)  # Keras wraps a function in a Loss.
    argument = inspect.signature(function).parameters.get("from_logits")
    if argument is None:
        return False if function in _ONLY_PROBABILITIES else None
    given = {} if function is loss else private_api.loss_arguments(loss)
    return bool(given.get("from_logits", argument.default))


def guard(model: keras.Model) -> None:
    """Has each of a compiled model's losses checked when it is called, so before any update."""
    private_api.after_each_loss(model, functools.partial(check, model))


@tf.autograph.experimental.do_not_convert
def check(model: keras.Model, loss: Any, outputs: Any, value: tf.Tensor) -> None:
    """Raises if `loss`, to compute `value`, took a cell's `outputs` for what they are not."""
    if tf.is_symbolic_tensor(outputs):
        is_misread = _come_from(LOGITS_NAME, outputs) and (
            reads_probabilities(loss) or _applies({"Log"}, value, outputs)
        )
        is_softmax_twice = _come_from(PROBABILITIES_NAME, outputs) and (
            bool(_from_logits(loss)) or _applies(_SOFTMAXES, value, outputs)
        )
    else:
        is_misread = reads_probabilities(loss) and _look_like_logits(outputs, model)
        is_softmax_twice = bool(_from_logits(loss)) and _look_like_probabilities(outputs, model)
    if is_softmax_twice:
        raise InputError(
            "The cell gives probabilities, as its Dense layer did, but the loss reads them as "
            "logits. Compile with `from_logits=False`."
        )
    if is_misread:
        raise InputError(
            "The ScheduledSamplingCell gives logits, but the loss reads them as probabilities. "
            "Compile with keras.losses.SparseCategoricalCrossentropy(from_logits=True), or give "
            "your own loss `from_logits=True`."
        )


def _come_from(name: str, outputs: tf.Tensor) -> bool:
    sources = graphs.sources([outputs], _KEEPS_LOGITS)
    return any(x.op.name.rpartition("/")[2].startswith(name) for x in sources)


def _applies(kinds: Collection[str], value: tf.Tensor, outputs: tf.Tensor) -> bool:
    """A function of the user's declares nothing, but its logarithm or its softmax shows."""
    if not tf.is_symbolic_tensor(value):
        return False
    arguments = [
        x.op.inputs[0] for x in graphs.sources([value], stop=outputs) if x.op.type in kinds
    ]
    return any(
        x is outputs for x in graphs.sources(arguments, _KEEPS_LOGITS | _CLIPS, stop=outputs)
    )


def _look_like_logits(outputs: Any, model: keras.Model) -> bool:
    """An eager step leaves no graph, but it has values, and no probability is negative."""
    cells = (x for x in private_api.sublayers(model) if isinstance(x, ScheduledSamplingCell))
    return (
        isinstance(outputs, tf.Tensor)
        and any(outputs.shape[-1:] == [cell.vocabulary_size] for cell in cells)
        and bool(tf.reduce_any(outputs < 0))
    )


def _look_like_probabilities(outputs: Any, model: keras.Model) -> bool:
    layers = private_api.sublayers(model)
    return (
        isinstance(outputs, tf.Tensor)
        and any(getattr(layer, "gives_probabilities", False) for layer in layers)
        and bool(tf.reduce_all(outputs >= 0))
        and bool(tf.reduce_all(abs(tf.reduce_sum(tf.cast(outputs, tf.float32), -1) - 1) < 0.02))
    )
