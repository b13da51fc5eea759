"""Each private name is still there and still does its job, and a missing one stops the run."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from ss_keras.ops import private_api

CALLS = {
    "sublayers": (),
    "seed_states": (),
    "compiled_metrics": (),
    "clear_losses": (),
    "take_summed_gradients": (),
    "skip_symbolic_build": (),
    "forget_first_epoch": (),
    "keep_logged_rate": (),
    "loss_arguments": (),
    "after_each_loss": (print,),
    "dataset_inputs": (),
    "name_resource": ("name",),
    "sentence_statistics": ([], []),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_name_that_is_gone_fails_loudly(name):
    with pytest.raises(RuntimeError, match=r"needs Changed\._\w+, which [\w-]+ \d.*Upgrade"):
        getattr(private_api, name)(type("Changed", (), {})(), *CALLS[name])


@pytest.mark.parametrize(
    ("owner", "caller", "name"),
    [
        (keras.optimizers.SGD, "_backend_update_step", "_all_reduce_sum_gradients"),
        (keras.Model, "fit", "_maybe_symbolic_build"),
        (keras.callbacks.TensorBoard, "_log_epoch_metrics", "_collect_learning_rate"),
    ],
)
def test_keras_still_calls_what_is_replaced(owner, caller, name):
    assert f"self.{name}(" in inspect.getsource(getattr(owner, caller))


def test_masks_layers_and_losses_are_found():
    embedding = keras.layers.Embedding(3, 2, mask_zero=True, activity_regularizer="l2")
    model = keras.Sequential([keras.Sequential([embedding])])
    assert private_api.mask_of(embedding(np.array([[1, 0]]))).numpy().tolist() == [[True, False]]
    assert private_api.mask_of(tf.ones(2)) is None
    assert embedding in private_api.sublayers(model)
    assert model.losses
    private_api.clear_losses(model)
    assert not model.losses


def test_the_graphs_inside_a_loop_a_branch_and_a_call_are_found():
    def nested(x):
        (x,) = tf.while_loop(lambda x: x < 3, lambda x: (x + 1,), (x,))
        return tf.function(tf.negative)(tf.cond(x > 0, lambda: x, lambda: -x))

    graph = tf.function(nested).get_concrete_function(tf.constant(0)).graph
    counts = [len(private_api.inner_graphs(op)) for op in graph.get_operations()]
    assert list(filter(None, counts)) == [1, 2, 1]
    loop = next(op for op in graph.get_operations() if "While" in op.type)
    changed = SimpleNamespace(type=loop.type, get_attr=loop.get_attr, graph=object())
    with pytest.raises(RuntimeError, match="_get_function"):
        private_api.inner_graphs(changed)


def test_seeds_and_compiled_metrics_are_found_whatever_they_are_called():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    assert private_api.seed_states(model) == [model.layers[0].seed_generator.state]
    for metrics in (None, ["mae"]):
        model.compile(loss="mse", metrics=metrics)
        assert private_api.compiled_metrics(model) == model.metrics[1:]


OF_NAMED_TUPLES = {"_replace", "_fields", "_asdict"}  # public, despite the underscore


def test_no_other_module_reaches_a_private_name_where_ruff_cannot_see_it():
    """Through `self`, through a string, or by importing it."""
    for path in Path(private_api.__file__).parents[1].rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        own = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
        stored = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
        own |= {getattr(x, "attr", None) or getattr(x, "id", None) for x in stored}
        used = {x.attr for x in nodes if isinstance(x, ast.Attribute)} - own - OF_NAMED_TUPLES
        used |= {x.name for x in nodes if isinstance(x, ast.alias)}
        for call in (x for x in nodes if isinstance(x, ast.Call)):
            if getattr(call.func, "id", "") in ("getattr", "hasattr", "setattr"):
                used.add(getattr(call.args[1], "value", ""))
        private = {x for x in used if isinstance(x, str) and x[:1] == "_" and x[:2] != "__"}
        assert not private or path.name == "private_api.py", path
