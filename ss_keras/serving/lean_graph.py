"""Makes a saved graph quick to load.

A server copies and rewrites the graph many times for each signature. That takes time in proportion
to its nodes, and the rewriting makes our queued work no faster.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from ss_keras.ops import private_api
from ss_keras.ops.graphs import without_grappler
from ss_keras.serving.export_format import GRAPH

gfile = tf.io.gfile


def make_lean(path: str) -> None:
    """Changes the graph of the SavedModel at `path`, but not what it computes."""
    with gfile.GFile(gfile.join(path, GRAPH), "rb") as file:
        saved = saved_model_pb2.SavedModel.FromString(file.read())
    graph, look_up = saved.meta_graphs[0].graph_def, functools.cache(tf.Graph().op_def_for_type)
    functions = {x.signature.name: x for x in graph.library.function}
    exposed = saved.meta_graphs[0].object_graph_def.concrete_functions
    for function in functions.values():
        _share_constants(function)
        _drop_unused(function, lambda op: op in functions or look_up(op).is_stateful)
        private_api.leave_as_traced(function, is_exposed=function.signature.name in exposed)
    for node in itertools.chain(graph.node, *(x.node_def for x in functions.values())):
        if node.op.endswith("PartitionedCall"):  # Each call would have its function rewritten.
            stored = node.attr["config_proto"]
            config = without_grappler(tf.compat.v1.ConfigProto.FromString(stored.s))
            stored.s = config.SerializeToString(deterministic=True)
    with gfile.GFile(gfile.join(path, GRAPH), "wb") as file:
        file.write(saved.SerializeToString(deterministic=True))
    gfile.remove(gfile.join(path, "fingerprint.pb"))  # It is optional, and no longer true.


def _share_constants(function: Any) -> None:
    first: dict[tuple, str] = {}
    same = {
        f"{node.name}:output:0": first.setdefault(
            (node.attr["value"].SerializeToString(), node.device, *node.input), node.name
        )
        for node in function.node_def
        if node.op == "Const"
    }
    for node in function.node_def:
        node.input[:] = [f"{same[x]}:output:0" if x in same else x for x in node.input]


def _drop_unused(function: Any, has_effects: Callable[[str], bool]) -> None:
    nodes = {node.name: node for node in function.node_def}
    waiting = [*function.ret.values(), *function.control_ret.values()]
    waiting += [name for name, node in nodes.items() if has_effects(node.op)]
    while waiting:
        if node := nodes.pop(waiting.pop().lstrip("^").partition(":")[0], None):
            waiting += node.input
    for index in reversed(range(len(function.node_def))):
        if function.node_def[index].name in nodes:
            del function.node_def[index]
