"""OpenNMT-tf's side of the benchmark. It decodes through its SavedModel."""

from collections.abc import Callable, Iterator
from pathlib import Path

import learning
import opennmt_model
import task
import tensorflow as tf
import timing


def best_texts(signature: Callable, lines: list[str]) -> list[str]:
    texts = signature(text=tf.constant(lines))["text"].numpy()
    return [x.decode().replace(" ", "").replace("\u2581", " ").strip() for x in texts[:, 0]]


def learn(data: Path, folder: Path) -> None:
    model = opennmt_model.build(data, folder, opennmt_model.RISING_SAMPLING)
    greedy = opennmt_model.build(data, folder, raw_text=True)
    serve = greedy.serve_function()

    def translate(lines: list[str]) -> list[str]:
        greedy.set_weights(model.get_weights())
        return best_texts(lambda **features: serve(features), lines)

    checkpoint = tf.train.Checkpoint(model=model)
    progress = learning.Progress(data, translate, lambda: checkpoint.write(str(folder / "best")))
    progress.run(opennmt_model.training_steps(model, data))
    progress.write(folder)


def export(data: Path, folder: Path) -> None:
    model = opennmt_model.build(data, folder, beam_size=task.BEAM_SIZE, raw_text=True)
    status = tf.train.Checkpoint(model=model).read(str(folder / "best"))
    status.assert_nontrivial_match().expect_partial()
    model.export(str(folder / "export"))


def train(data: Path, folder: Path) -> Iterator[timing.Report]:
    model = opennmt_model.build(data, folder, opennmt_model.CONSTANT_SAMPLING)
    return timing.training_reports(opennmt_model.training_steps(model, data), model.count_params())


def load(data: Path, folder: Path) -> task.Translate:
    loaded = tf.saved_model.load(str(folder / "export"))
    return lambda lines: best_texts(loaded.signatures["serving_default"], lines)


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(timing.cores())
    tf.config.threading.set_inter_op_parallelism_threads(timing.cores())
    timing.main({"learn": learn, "export": export, "train": train}, load)
