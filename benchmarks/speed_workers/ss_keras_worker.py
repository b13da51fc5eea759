"""Our side of the benchmark, through `fit` and through the export's `serving_default`."""

import functools
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import keras
import learning
import roofline
import task
import tensorflow as tf
import timing

import ss_keras
from ss_keras import saved_model, schedules


def read_corpus(data: Path) -> ss_keras.Corpus:
    return ss_keras.Corpus.from_files(data / "train.de", data / "train.en")


def build(data: Path, **options: Any) -> ss_keras.Seq2Seq:
    return ss_keras.Seq2Seq.from_corpus(
        read_corpus(data),
        source_vocabulary=data / "de.model",
        target_vocabulary=data / "en.model",
        embedding_dim=task.EMBEDDING_DIM,
        units=task.UNITS,
        label_smoothing=task.LABEL_SMOOTHING,
        **options,
    )


def learn(data: Path, folder: Path) -> None:
    model = build(data)
    model.compile()
    dataset = model.make_dataset(read_corpus(data), batch_tokens=task.BATCH_TOKENS)
    progress = learning.Progress(
        data,
        functools.partial(model.translate, beam_size=1),
        lambda: model.save(folder / "best.keras"),
    )

    class Check(keras.callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            # Exact at the end of an epoch, and in proportion within one.
            self.steps += 1
            tokens = self.steps * progress.epoch_tokens // len(dataset)
            model.stop_training = progress.add(tokens - progress.tokens)

    callbacks = [ss_keras.ScheduledSampling(learning.epsilon), Check()]
    model.fit(dataset, epochs=task.PLANNED_EPOCHS, callbacks=callbacks, verbose=0)
    progress.write(folder)


def export(data: Path, folder: Path) -> None:
    model = keras.saving.load_model(folder / "best.keras", compile=False)
    model.export(folder / "export", beam_size=task.BEAM_SIZE)


class InTurn(keras.callbacks.Callback):
    """Times steps that come in pairs, one with sampling and one teacher-forced, in either order."""

    def __init__(self) -> None:
        super().__init__()
        self.steps, self.seconds = 0, {task.EPSILON: 0.0, 1.0: 0.0}

    def epsilon(self, _: float = 0) -> float:
        return task.EPSILON if self.steps % 4 in (0, 3) else 1.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.last = perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = perf_counter()
        self.seconds[self.epsilon()] += now - self.last
        self.steps, self.last = self.steps + 1, now


def fit_in_turn(model: ss_keras.Seq2Seq, dataset: tf.data.Dataset, count: int) -> dict:
    """The seconds for each ε, over the same `count` batches. Drift touches both alike."""
    twice = tf.data.Dataset.choose_from_datasets([dataset] * 2, tf.data.Dataset.range(2).repeat())
    clock = InTurn()
    callbacks = [ss_keras.ScheduledSampling(clock.epsilon), clock]
    model.fit(twice, steps_per_epoch=2 * count, callbacks=callbacks, verbose=0)
    return clock.seconds


def only(dataset: tf.data.Dataset, indices: list[int]) -> tf.data.Dataset:
    chosen = dataset.enumerate().filter(
        lambda index, _: tf.reduce_any(index == tf.constant(indices, tf.int64))
    )
    return chosen.map(lambda _, batch: batch).with_options(dataset.options())


def train(data: Path, folder: Path, dtype: str = "float32") -> Iterator[timing.Report]:
    model = build(data, dtype=dtype)
    model.compile()
    # The order follows the batches a model has seen, so one that never trains keeps it the same.
    idle = ss_keras.Seq2Seq(model.source_tokenizer, model.target_tokenizer)
    dataset = idle.make_dataset(read_corpus(data), batch_tokens=task.BATCH_TOKENS)
    tokens, first_of_shape = [], {}
    for index, (x, target, weights) in enumerate(dataset.as_numpy_iterator()):
        tokens.append(int(weights.sum()))
        first_of_shape.setdefault((x["source"].shape, target.shape), index)
    firsts = list(first_of_shape.values())
    sampling = ss_keras.ScheduledSampling(schedules.Constant(task.EPSILON))
    model.fit(only(dataset, firsts), steps_per_epoch=len(firsts), callbacks=[sampling], verbose=0)
    yield {
        "parameters": sum(int(tf.size(weight)) for weight in model.trainable_weights),
        "warm_up_tokens": sum(tokens[index] for index in firsts),
        "flops_per_token": roofline.flops_per_target_token(model, data),
    }
    fit_in_turn(model, only(dataset, firsts), len(firsts))
    timed = sum(tokens[: timing.TIMED_BATCHES])
    while True:
        seconds = fit_in_turn(model, dataset, timing.TIMED_BATCHES)
        yield {
            "tokens_per_second": timed / seconds[task.EPSILON],
            "teacher_forced_tokens_per_second": timed / seconds[1.0],
            "tokens_per_batch": timed / timing.TIMED_BATCHES,
        }


def matmul(data: Path, folder: Path) -> Iterator[timing.Report]:
    while True:
        yield {"flops_per_second": roofline.matmul_peak()}


def load(data: Path, folder: Path) -> task.Translate:
    loaded = saved_model.load(str(folder / "export"))

    def translate(lines: list[str]) -> list[str]:
        outputs = loaded.signatures["serving_default"](text=tf.constant(lines))
        return [text.decode() for text in outputs["translation"].numpy()]

    return translate


if __name__ == "__main__":
    commands = {
        "learn": learn,
        "export": export,
        "train": train,
        "train_bfloat16": functools.partial(train, dtype="mixed_bfloat16"),
        "matmul": matmul,
    }
    timing.main(commands, load)
