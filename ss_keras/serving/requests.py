"""Checks a request inside the graph. A server feeds any shape, whatever the signature says."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def checked(
    specs: Sequence[tf.TensorSpec],
    inputs: Sequence[tf.Tensor],
    max_rows: int,
    too_many: str = "",
    axis_names: Sequence[str] = (),
) -> list[tf.Tensor]:
    """`inputs`, once each has the shape of its spec and all have the same number of rows.

    Args:
        specs: The signature's named inputs, with the rows first.
        inputs: What was fed for them.
        max_rows: The most rows of a request.
        too_many: Why there may be no more.
        axis_names: What a message calls the axes after the rows, such as "steps".
    """
    rules, rows = {}, []
    for spec, x in zip(specs, inputs, strict=True):
        # `tf.shape` would trust the signature. The -1s stand for axes that are not there.
        shape = tf.concat([tf.raw_ops.Shape(input=x), [-1] * (spec.shape.rank + 1)], 0)
        wanted = enumerate([*spec.shape, -1])
        fits = [shape[i] >= 0 if size is None else tf.equal(shape[i], size) for i, size in wanted]
        rules[f"`{spec.name}` must be {_describe(spec, axis_names)}."] = fits
        rows.append(shape[0])
    names = " and ".join(f"`{spec.name}`" for spec in specs)
    inputs = asserted(rules, inputs)
    rules = {
        f"{names} must have the same number of rows.": tf.equal(rows, rows[0]),
        f"{too_many} Send at most {max_rows:,} rows.".strip(): rows[0] <= max_rows,
    }
    with tf.control_dependencies(inputs):  # A wrong shape is the first thing to tell.
        return asserted(rules, inputs)


def _describe(spec: tf.TensorSpec, axis_names: Sequence[str]) -> str:
    if spec.dtype == tf.string:
        return 'a flat list of strings, such as ["a", "b"]'
    axes = itertools.zip_longest(spec.shape[1:], axis_names, fillvalue="")
    sizes = [f"{size or ''} {name}".strip() or "length" for size, name in axes]
    return f"[{', '.join(['rows', *sizes])}]"


def asserted(rules: dict[str, Any], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`tensors`, once each rule holds. Otherwise the graph raises that rule's message."""
    checks = [
        tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[message])
        for message, holds in rules.items()
    ]
    with tf.control_dependencies(checks):
        return [tf.identity(x) for x in tensors]
