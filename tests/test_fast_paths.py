"""The loop's own gradient, the halves of a batch, and the choice of XLA's kernels."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from toy import randomize

from ss_keras import xla
from ss_keras.architecture import Architecture
from ss_keras.loops import scan
from ss_keras.tensors import constant, lookup, outer_products, project, transposed
from ss_keras.trainer import Trainer


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("traced", [False, True])
def test_the_loops_gradient_is_that_of_an_unrolled_tape(length, traced):
    rng = np.random.default_rng(0)
    weights = [keras.Variable(rng.normal(size=s), dtype="float32") for s in [(3, 3), (5, 3), (3,)]]
    kernel, table, bias = weights
    first, xs = (tf.constant(rng.normal(size=s), tf.float32) for s in [(2, 3), (length, 2, 3)])
    ids = tf.constant(rng.integers(5, size=(length, 2)))

    def step(inputs, state):
        # A weight used twice, a state given out as it came, and one tensor in several places.
        mixed = project(state[0], kernel) + project(inputs[0], kernel, transpose=True)
        new = tf.tanh(mixed + lookup(inputs[1], table) * state[1] + constant(bias))
        return (new, new, state[0], inputs[1]), [new, new]

    def unrolled():
        state, outputs = [first, first], []
        for time in range(length):
            output, state = step((xs[time], ids[time]), state)
            outputs.append(output)
        return [tf.stack(column) for column in zip(*outputs, strict=True)]

    def gradients(run):
        with tf.GradientTape() as tape:
            tape.watch([first, xs])
            *outputs, _ = run()
            loss = sum(tf.reduce_sum(tf.sin(n * x)) for n, x in enumerate(outputs, 1))
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, [first, xs, *weights]))]

    def ours():
        return gradients(lambda: scan(step, [first, first], (xs, ids), defer=True))

    found = tf.function(ours, autograph=False)() if traced else ours()
    for actual, expected in zip(found, gradients(unrolled), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_halves_side_by_side_give_the_update_of_the_whole_batch():
    ids = np.array([[5, 9, 7, 2], [8, 2, 0, 0], [6, 4, 2, 0]], "int32")
    x = {"source": ids, "decoder_input": np.roll(ids, 1, 1), "flags": ids % 2}
    results = []
    for options in ({}, {"run_eagerly": True}):
        architecture = Architecture.create(embedding_dim=5, units=6, dropout=0)
        model = randomize(Trainer((11, 11), architecture, seed=0))
        model.compile(keras.optimizers.SGD(1.0), **options)
        assert model._takes_halves == (not options)
        results.append([model.train_on_batch(x, ids), *model.get_weights()])
    for halves, whole in zip(*results, strict=True):
        np.testing.assert_allclose(halves, whole, atol=2e-5)


FLAG = "--xla_cpu_experimental_ynn_fusion_type"


@pytest.mark.parametrize(
    ("theirs", "asks"), [(None, True), ("--a=1", True), (f"{FLAG}=dot", False), ("file", False)]
)
def test_the_users_xla_flags_win_and_are_left_as_they_were(theirs, asks, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {} if theirs is None else {"XLA_FLAGS": theirs})
    monkeypatch.setattr(xla.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(
        tf, "function", lambda *_, **__: lambda _: seen.append(os.environ["XLA_FLAGS"].split())
    )
    xla.prefer_onednn.__wrapped__()
    assert seen == [[*(theirs or "").split(), f"{FLAG}=reduce"]] * asks
    assert os.environ.get("XLA_FLAGS") == theirs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_transposed_products_are_the_plain_ones(dtype, jit_compile):
    # Small whole numbers, which bfloat16 holds exactly.
    xs, ys = np.split(np.random.default_rng(0).integers(-3, 4, (7, 8)), [3], axis=1)
    both = tf.function(lambda x, y: (transposed(x), outer_products(x, y)), jit_compile=jit_compile)
    found = both(tf.cast(xs, dtype), tf.cast(ys, dtype))
    for result, expected in zip(found, (xs.T, xs.T @ ys), strict=True):
        np.testing.assert_array_equal(tf.cast(result, tf.float32), expected)
