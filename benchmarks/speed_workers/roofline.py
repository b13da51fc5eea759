"""The arithmetic that our training step needs, and the most that this machine can do."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import task
import tensorflow as tf

import ss_keras

SIDE, REPEATS = 2048, 4


def flops_per_target_token(model: ss_keras.Seq2Seq, data: Path) -> float:
    """The matrix products of a training step, on real tokens alone."""
    sources, targets = (np.array(task.lengths(data, language)) for language in ("de", "en"))
    per_source, per_target, per_pair = sources.sum(), targets.sum(), sources @ targets
    in_encoder = {"embeddings": 0, "bridge_kernel": len(sources)}
    # The decoder's embeddings count because they are its output layer too.
    in_decoder = {"key_kernel": per_source, "value_kernel": per_source, "score_kernel": per_pair}
    products = per_pair * model.decoder.attention.output_size
    for layer, uses, usual in (
        (model.encoder, in_encoder, per_source),
        (model.decoder, in_decoder, per_target),
    ):
        matrices = (weight for weight in layer.trainable_weights if len(weight.shape) == 2)
        products += sum(np.prod(w.shape) * uses.get(w.name, usual) for w in matrices)
    # A multiplication and an addition; and the gradient takes two products for each forward one.
    return float(2 * 3 * products / per_target)


def matmul_peak() -> float:
    """The best float32 FLOP/s of NumPy, TensorFlow and XLA on one large product."""
    array = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    tensor, compiled = tf.constant(array), tf.function(tf.matmul, jit_compile=True)

    def seconds(product: Callable[[], object]) -> float:
        start = perf_counter()
        product()
        return perf_counter() - start

    products = (
        lambda: tf.matmul(tensor, tensor),
        lambda: compiled(tensor, tensor),
        lambda: array @ array,
    )
    return 2 * SIDE**3 / min(seconds(product) for product in products for _ in range(REPEATS))
