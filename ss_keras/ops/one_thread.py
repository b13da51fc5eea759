"""Runs a loop of small operations on one thread of the CPU, where scheduling them is the cost."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ss_keras.ops import graphs, private_api
from ss_keras.ops.weights import ReadBefore

_EXECUTOR, _CPU = "SINGLE_THREADED_EXECUTOR", "/device:CPU:0"


def on_any_thread(function: Callable) -> Any:
    """A plain `tf.function`, which is traced and saved once for all the graphs that call it."""
    return tf.function(function, autograph=False)


def on_one_thread(function: Callable) -> Any:
    """A `tf.function` whose operations run in turn. Each may still share its work among threads.

    `function` must reach its weights through `ops.weights`, since they may be on another device.
    It may hold loops, but no branch and no call of a `tf.function`: either would wait for another
    thread, for ever if all of them do.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        @tf.function(autograph=False, experimental_attributes=private_api.NOT_INLINED)
        def pinned() -> Any:
            with tf.device(_CPU):
                return function(*args, **kwargs)

        with ReadBefore().in_place(), tf.experimental.function_executor_type(_EXECUTOR):
            graph = pinned.get_concrete_function()
        config = graphs.without_grappler(tf.compat.v1.ConfigProto())
        with tf.device(_CPU):
            outputs = tf.raw_ops.PartitionedCall(
                f=graph,
                args=graph.captured_inputs,
                Tout=[x.dtype for x in graph.outputs],
                config_proto=config.SerializeToString(),
                executor_type=_EXECUTOR,
            )
        for output, made in zip(outputs, graph.outputs, strict=True):
            output.set_shape(made.shape)
        return tf.nest.pack_sequence_as(graph.structured_outputs, outputs)

    return on_any_thread(call)
