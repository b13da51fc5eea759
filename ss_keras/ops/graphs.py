"""Finds what a tensor of a traced graph is computed from, and has a graph run as traced."""

from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from ss_keras.ops import private_api


def without_grappler(config: Any) -> Any:
    """Turns TensorFlow's graph optimizer off in a `ConfigProto`, and returns that."""
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def sources(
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
    return [body.outputs[x.value_index] for body in private_api.inner_graphs(x.op)]
