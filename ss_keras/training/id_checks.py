"""Refuses ids that are out of range, before a step changes anything.

XLA checks no bounds. So these checks run outside it, on the ids alone, and the step waits for them.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError

_MESSAGE = re.compile(r"\[The batch has the id\] \[(-?\d+)\] \[(.*)\]")
_KEEPS_VALUES = ("Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "StridedSlice")


def in_range(ids: tf.Tensor, size: int, where: str) -> tf.Tensor:
    """A check that each id is from 0 to `size - 1`. `where` names them in the error."""
    return _refuse(_outside(ids, 0, size), size, where)


class TargetCheck:
    """Targets must be ids, but for those that `loss(targets, outputs)` leaves out, such as -100."""

    def __init__(self, loss: Callable | None, ignore_class: int | None = None) -> None:
        self._loss, self._ignore_class = loss, ignore_class
        self._takes = functools.cache(self._tries)

    def __call__(self, y: tf.Tensor, size: int) -> tf.Tensor:
        bad_ids = _outside(y, 0, size)
        if self._ignore_class is not None:
            bad_ids = bad_ids[bad_ids != self._ignore_class]

        def refused(ids: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
            like = tuple(row.numpy().tolist()), y.dtype, size
            return tf.constant([i for i in ids.numpy() if not self._takes(i, *like)], tf.int64)

        def ask_loss() -> tf.Tensor:
            return tf.py_function(refused, [tf.unique(bad_ids)[0], tf.shape(y)[1:]], tf.int64)

        found = tf.cond(tf.size(bad_ids) > 0, ask_loss, lambda: bad_ids) if self._loss else bad_ids
        return _refuse(tf.ensure_shape(found, [None]), size, "among its targets")

    def _tries(self, target: int, row: tuple, dtype: tf.DType, size: int) -> bool:
        """Uncompiled and on a CPU, TensorFlow checks the ids that a loss looks up."""
        assert self._loss
        with tf.device("CPU"):
            try:
                targets = tf.cast(tf.fill([1, *row], target), dtype)
                self._loss(targets, tf.fill([1, row[0], size], 1 / size))
            except tf.errors.InvalidArgumentError:
                return False
        return True


def lookups(forward: Callable[[Any], tf.Tensor], x: Any) -> tuple[tf.Tensor, int]:
    """A check of the ids that `forward(x)` looks up in any table, and the width of its output.

    It traces `forward`, and runs only the part that makes those ids. Call it in a `tf.function`.
    """
    given = tf.nest.flatten(x, expand_composites=True)

    def run(*parts: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope():
            return forward(tf.nest.pack_sequence_as(x, parts, expand_composites=True))

    traced = tf.compat.v1.wrap_function(run, [tf.TensorSpec(y.shape, y.dtype) for y in given])
    found = [_looked_up(op) for op in traced.graph.get_operations() if _reads_table(op)]
    checks = [tf.constant(True)]
    if found:
        all_ids = traced.prune(traced.inputs[: len(given)], [ids for ids, *_ in found])(*given)
        for ids, (_, least, size, name) in zip(all_ids, found, strict=True):
            checks.append(_refuse(_outside(ids, least, size), size, f"for the layer {name}"))
    return tf.reduce_all(checks), traced.outputs[0].shape[-1]


def after(checks: list[tf.Tensor], x: Any) -> Any:
    """`x`, once the checks have passed."""
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(lambda part: None if part is None else tf.identity(part), x)


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    """A graph can raise only TensorFlow's errors."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := _MESSAGE.search(error.message):
            raise InputError(f"The batch has the id {found[1]} {found[2]}") from None
        raise


def _outside(ids: tf.Tensor, least: int, size: int) -> tf.Tensor:
    ids = tf.reshape(tf.cast(ids, tf.int64), [-1])
    return tf.gather(ids, tf.where((ids < least) | (ids >= size))[:, 0])


def _refuse(bad_ids: tf.Tensor, size: int, where: str) -> tf.Tensor:
    rest = (
        f"{where}, where ids go from 0 to {size - 1:,}. Nothing was learned from it. Make the ids "
        "with the vocabulary of the model. To leave a target out, give the loss an `ignore_class`."
    )
    first, is_clean = tf.reduce_sum(bad_ids[:1]), tf.size(bad_ids) == 0
    check = tf.raw_ops.Assert(condition=is_clean, data=["The batch has the id", first, rest])
    with tf.control_dependencies([check]):
        return tf.identity(is_clean)


def _reads_table(op: tf.Operation) -> bool:
    if op.type != "GatherV2" or op.get_attr("batch_dims"):
        return False
    table, _, axis = op.inputs
    return (
        table.shape.rank == 2 and table.shape.is_fully_defined() and not tf.get_static_value(axis)
    )


def _looked_up(op: tf.Operation) -> tuple[tf.Tensor, int, int, str]:
    """The ids, the least that is allowed, the table's rows, and the name of its layer."""
    ids, size, least = op.inputs[1], op.inputs[0].shape[0], 0
    name = op.name.rpartition("/")[0].rpartition("/")[2]
    # Keras adds the size to a negative id. A layer may rely on that, as for relative positions,
    # but in the data such an id is a mistake.
    if ids.op.type == "SelectV2" and any(x is ids.op.inputs[2] for x in ids.op.inputs[1].op.inputs):
        ids = source = ids.op.inputs[2]
        while source.op.type in _KEEPS_VALUES:
            source = source.op.inputs[0]
        least = 0 if source.op.type == "Placeholder" else -size
    return ids, least, size, name
