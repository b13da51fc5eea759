"""Trains on fixed batches and flags under the process's strategy, and saves what came of it.

python distributed.py REPLICAS OUTPUT
"""

import sys

import numpy as np
import tensorflow as tf


def fit(strategy, last_phase=False):
    import keras
    from toy import toy_corpus, toy_model

    import ss_keras

    corpus = toy_corpus(30)
    with strategy.scope():
        model = toy_model(corpus)
        # SGD shows a wrong scale of the gradient, which Adam would hide.
        sgd = [keras.optimizers.SGD(rate, global_clipnorm=1.0) for rate in (0.5, 0.2)]
        shares = keras.optimizers.OptimizerMap(sgd[0], {".*embeddings": sgd[1]})
        model.encoder.bridge_kernel.regularizer = keras.regularizers.L2(0.01)
        model.compile(keras.optimizers.MultiOptimizer(shares))

    def flag(x, y, weights):
        return {**x, "flags": x["decoder_input"] % 2}, y, weights

    dataset = model.make_dataset(corpus, batch_size=6).map(flag)
    schedule = ss_keras.schedules.Linear(0.0, length=1000, unit="tokens")
    history = model.fit(
        dataset, epochs=2, callbacks=[ss_keras.ScheduledSampling(schedule)], verbose=0
    ).history
    found = {
        "weights": np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights]),
        "counts": model.sampling_flags.counts,
        "loss": history["loss"],
        "probability": history["teacher_forcing_probability"],
        "evaluate": model.evaluate(dataset, verbose=0),
        "is_compiled": model.step.compiled_gradients._jit_compile,
    }
    model.sampling_flags.teacher_forcing_probability.assign(0.5)
    draw = tf.function(lambda: model.sampling_flags(tf.ones([1, 64], tf.int32), training=True))
    flags = tf.function(lambda: strategy.gather(strategy.run(draw.python_function), 0))()
    if last_phase:
        model.compile(loss=ss_keras.SentenceLoss(num_samples=2))
        logs = model.fit(dataset.take(1), verbose=0).history
        assert model.step.compiled_gradients._jit_compile
        assert 0 < logs["sentence_score"][0] < 1
        first, second = model.decoder.output_bias.value.values
        assert np.isfinite(first).all()
        np.testing.assert_array_equal(first, second)
    return found | {"flags": flags.numpy()}


if __name__ == "__main__":
    devices = [tf.config.LogicalDeviceConfiguration()] * int(sys.argv[1])
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    from ss_keras.cli import app
    from ss_keras.ops import distribute

    if sys.argv[2] in ("train", "compare"):
        app.main(sys.argv[2:])
    strategy = distribute.choose_strategy()
    np.savez(sys.argv[2], **fit(strategy, last_phase=not distribute.has_workers(strategy)))
