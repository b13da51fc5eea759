"""Refuses a loss that would read the cell's logits as probabilities.

Keras clips such a loss's input to [0, 1] and says nothing, and the model learns badly. Whether a
softmax lies between the cell and the loss is read from the graph of the training step, which is
the one place where any kind of model shows it.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from ss_keras.cell import LOGITS_NAME, ScheduledSamplingCell
from ss_keras.errors import InputError

# Logits that pass only through these operations are still logits: moved, masked or scaled.
_KEEPS_LOGITS = {
    *("Identity", "Cast", "EnsureShape", "CheckNumerics", "Reshape", "Transpose", "Squeeze"),
    *("ExpandDims", "StridedSlice", "Slice", "GatherV2", "GatherNd", "ReverseV2", "Pad", "PadV2"),
    *("Pack", "Unpack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "LogSoftmax"),
    *("AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "Sum", "Mean"),
    *("TensorListStack", "TensorListGetItem", "TensorListSetItem"),
}
_CLIPS = {"Maximum", "Minimum", "ClipByValue"}
# The attributes in which a loop or a branch keeps the graphs that it runs.
_BODIES = ("_body_graph", "_true_graph", "_false_graph")
# Keras's losses over probabilities that have no `from_logits` argument.
_ONLY_PROBABILITIES = (
    keras.losses.kl_divergence,
    keras.losses.categorical_generalized_cross_entropy,
)


def reads_probabilities(loss: Any) -> bool:
    """Whether a loss, in any spelling that `compile` takes, declares that it reads them."""
    loss = keras.losses.get(loss)
    if hasattr(loss, "from_logits"):
        return not loss.from_logits
    function = getattr(loss, "fn", loss)  # Keras wraps a function in a Loss.
    argument = inspect.signature(function).parameters.get("from_logits")
    if argument is None:
        return function in _ONLY_PROBABILITIES
    return not getattr(loss, "_fn_kwargs", {}).get("from_logits", argument.default)


def guard(model: keras.Model) -> None:
    """Has each of a compiled model's losses checked when it is called, so before any update."""
    losses = model._compile_loss
    if losses is None or "_call_loss" in vars(losses):
        return
    call_loss = losses._call_loss

    def checked(loss: Any, targets: Any, outputs: Any, *args: Any) -> tf.Tensor:
        value = call_loss(loss, targets, outputs, *args)
        check(loss, outputs, value, model)
        return value

    losses._call_loss = checked
    model.make_train_function(force=True)  # An earlier `fit` may have traced the step.


@tf.autograph.experimental.do_not_convert
def check(loss: Any, outputs: Any, value: tf.Tensor, model: keras.Model) -> None:
    """Raises if `loss`, to compute `value`, read a cell's logits in `outputs` as probabilities."""
    if tf.is_symbolic_tensor(outputs):
        is_misread = _are_logits(outputs) and (
            reads_probabilities(loss) or _takes_logarithm(value, outputs)
        )
    else:
        is_misread = reads_probabilities(loss) and _look_like_logits(outputs, model)
    if is_misread:
        raise InputError(
            "The ScheduledSamplingCell gives logits, but the loss reads them as probabilities. "
            "Compile with keras.losses.SparseCategoricalCrossentropy(from_logits=True), or give "
            "your own loss `from_logits=True`."
        )


def _are_logits(outputs: tf.Tensor) -> bool:
    return any(
        x.op.name.rpartition("/")[2].startswith(LOGITS_NAME)
        for x in _sources([outputs], _KEEPS_LOGITS)
    )


def _takes_logarithm(value: tf.Tensor, outputs: tf.Tensor) -> bool:
    """A function of the user's declares nothing, but no loss over logits takes their logarithm."""
    if not tf.is_symbolic_tensor(value):
        return False
    arguments = [x.op.inputs[0] for x in _sources([value], stop=outputs) if x.op.type == "Log"]
    return any(x is outputs for x in _sources(arguments, _KEEPS_LOGITS | _CLIPS, stop=outputs))


def _look_like_logits(outputs: Any, model: keras.Model) -> bool:
    """An eager step leaves no graph, but it has values, and no probability is negative."""
    cells = (x for x in model._flatten_layers() if isinstance(x, ScheduledSamplingCell))
    return (
        isinstance(outputs, tf.Tensor)
        and any(outputs.shape[-1:] == [cell.vocabulary_size] for cell in cells)
        and bool(tf.reduce_any(outputs < 0))
    )


def _sources(
    tensors: list[tf.Tensor], through: Collection[str] | None = None, stop: tf.Tensor | None = None
) -> Iterator[tf.Tensor]:
    """`tensors` and what they are computed from, `through` these operations only, up to `stop`."""
    waiting, seen = list(tensors), set()
    while waiting:
        x = waiting.pop()
        if x.ref() in seen:
            continue
        seen.add(x.ref())
        yield x
        if x is stop:
            continue
        if through is None or x.op.type in through:
            waiting += x.op.inputs
        else:
            waiting += _one_level_over(x)


def _one_level_over(x: tf.Tensor) -> list[tf.Tensor]:
    """The same tensor inside the loop, branch or function that gave it, or outside its own."""
    if x.op.type == "Placeholder":
        captures = getattr(x.graph, "captures", ())
        return [outer for outer, inner in captures if inner is x and tf.is_symbolic_tensor(outer)]
    bodies = [getattr(x.op, name) for name in _BODIES if hasattr(x.op, name)]
    if x.op.type.endswith("PartitionedCall"):
        bodies.append(x.graph._get_function(x.op.get_attr("f").name).graph)
    return [body.outputs[x.value_index] for body in bodies]
