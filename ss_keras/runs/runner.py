"""A resumable run, from its settings to the best model in its folder."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from ss_keras.callbacks import checkpoint, checkpoint_file
from ss_keras.callbacks.scheduled_sampling import ScheduledSampling
from ss_keras.errors import InputError, log
from ss_keras.ops import distribute, files
from ss_keras.runs import building, run_folder
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.metrics_log import Recorder
from ss_keras.runs.progress_bar import ProgressBar
from ss_keras.runs.settings import SHAPE, Settings, flag
from ss_keras.runs.time_limit import PhaseLength
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.tokens.corpus import Corpus
from ss_keras.training import keras_file


class Trained(NamedTuple):
    model: Seq2Seq  # as the last step left it
    best: dict[str, Any]  # the metrics of the model in the folder


class Paused(Exception):
    """The run has reached `pause_after`, and is saved there."""


def train(
    settings: Settings,
    defaults: Defaults,
    folder: Path,
    data: tuple[Corpus, Corpus],
    began: float,
    pause_after: float = 1.0,
) -> Trained:
    """Starts or resumes the run.

    Args:
        settings: What to train.
        defaults: What stands in where the settings are silent.
        folder: The run folder.
        data: The training and the validation pairs.
        began: When the clock of `settings.minutes` started, by `time.monotonic`.
        pause_after: Raises `Paused` once more than this share of the epochs is done.
    """
    corpus, valid = data
    asked, settings = settings, defaults.fill(settings)
    sampling = ScheduledSampling(building.schedule(settings))
    manifest = run_folder.describe(settings, defaults, corpus, valid, folder)
    run_folder.check_is_free(folder)
    with contextlib.ExitStack() as stack:
        strategy = stack.enter_context(distribute.job())
        is_chief = distribute.is_chief(strategy)
        if is_chief:
            stack.enter_context(files.locking(folder / run_folder.LOCK))
        resumes = run_folder.resumes(folder, settings, manifest)
        log.info(f"{len(corpus):,} pairs to train on, and {len(valid):,} to validate on.")
        with strategy.scope():
            if resumes:
                if settings.init_from and not settings.init_from.exists():
                    log.warning(f"{settings.init_from} is gone. The run's checkpoint is enough.")
                saved = folder / checkpoint_file.FILE_NAME
                model = building.resumed_model(settings, defaults, saved)
            else:
                model = building.new_model(settings, defaults, corpus)
            building.compile_model(model, settings, defaults)
        dataset = building.dataset(model, settings, corpus)
        if is_chief:
            run_folder.write_manifest(folder, manifest)
        size = sum(weight.numpy().size for weight in model.trainable_weights)
        log.info(f"{size:,} parameters, and {len(dataset):,} batches in an epoch.")
        log.info(_describe_choices(asked, settings, defaults))
        log.info(model.describe_training())

        def fit(epochs: int | None, recorder: Recorder, *callbacks: Any) -> None:
            bar = [ProgressBar()] if is_chief else []
            try:
                model.fit(dataset, epochs=epochs, callbacks=[*callbacks, recorder, *bar], verbose=0)
            except tf.errors.ResourceExhaustedError as error:
                if reason := files.disk_trouble(error.message):
                    raise OSError(f"Cannot write in {folder}: {reason}") from error
                raise MemoryError(
                    "The device ran out of memory. Raise --micro-batches, and the run resumes. Or "
                    "lower --batch-tokens, with another --output."
                ) from error
            except keras_file.DivergedError as error:
                raise type(error)(f"{error} To start from a file, give --init-from.") from error
            if settings.patience and recorder.wait >= settings.patience:
                log.info(
                    f"Stopped early: {recorder.wait} scores brought no better {settings.monitor}."
                )

        recorder = Recorder(valid, folder, settings, defaults, _later_record(folder))
        limits = settings.given("steps", "minutes")
        length = PhaseLength(recorder, time.monotonic() - began, settings.sentence_steps, **limits)
        saving = _PausingCheckpoint(folder, settings.checkpoint_minutes, pause_after)
        if settings.sentence_steps:
            saving.subject = "The cross-entropy training"
        fit(settings.epochs, recorder, length, sampling, saving)

        if settings.sentence_steps:
            log.info(f"Sequence-level training, for {settings.sentence_steps:,} steps.")
            with strategy.scope():
                building.compile_sequence_level(model, settings)
            phase_folder = folder / run_folder.SEQUENCE_LEVEL.format(length.run.step)
            for outdated in folder.glob(run_folder.SEQUENCE_LEVEL.format("*")):
                if is_chief and outdated != phase_folder:
                    shutil.rmtree(outdated)
            record, first = recorder.get_state(), length.run
            recorder = Recorder(valid, folder, settings, defaults, record, after_step=first.step)
            seconds = max(first.seconds, time.monotonic() - began)
            phase = PhaseLength(recorder, seconds, 0, **limits | {"steps": settings.sentence_steps})
            saving = checkpoint.Checkpoint(phase_folder, settings.checkpoint_minutes)
            fit(None, recorder, phase, saving)
            if phase.run.steps_left and phase.run.is_over:
                log.warning(
                    f"The time ran out after {phase.run.step:,} of the "
                    f"{settings.sentence_steps:,} sequence-level steps. Allow more --minutes."
                )
        best = recorder.best_row()
        _check_best_model(model, folder, best["step"], best["step"] == recorder.total_step)
        return Trained(model, best)


def _describe_choices(asked: Settings, settings: Settings, defaults: Defaults) -> str:
    """What the defaults chose, as the options that would change it."""
    training = ("epochs", "validate_every", "batch_size", "monitor")
    chosen = settings.given(*training, "schedule", "floor", "decay_start", "precision")
    chosen |= {k: value for k, value in defaults.model.items() if k in (*SHAPE, "dropout")}
    words = " ".join(f"{flag(k)} {value}" for k, value in chosen.items() if not asked.given(k))
    if settings.sentence_steps == defaults.preset.get("sentence_steps", 0):
        words += f" --sentence-steps {settings.sentence_steps}"
    if "epsilon" in (optimizer := defaults.optimizer_changes(settings)):
        rate = optimizer["learning_rate"]
        words += f", and the optimizer for fine-tuning, with a learning rate of {rate:g}"
    return f"Chosen for this run: {words.removeprefix(', and ') or 'nothing beyond your options'}."


def _check_best_model(model: Seq2Seq, folder: Path, step: int, is_at_hand: bool) -> None:
    """Writes the best model again if its file is lost or damaged, and `model` is that one."""
    path, strategy, is_whole = folder / run_folder.MODEL, model.distribute_strategy, True
    if distribute.is_chief(strategy):
        try:
            with keras_file.opening(path):
                pass
        except InputError:
            is_whole = False
    if not distribute.greatest(strategy, [not is_whole])[0]:
        return
    lost = f"{path}, the best model, from step {step:,}, is missing or damaged."
    if not is_at_hand:
        raise InputError(f"{lost} {run_folder.what_is_left(folder)}")
    keras_file.save_model(model, path)
    log.warning(f"{lost} It has been written again from the checkpoint.")


def _later_record(folder: Path) -> dict[str, Any] | None:
    """The `Recorder`'s state in any sequence-level training that has followed the checkpoint."""
    if state := checkpoint_file.read_state(folder):
        state = checkpoint_file.read_state(folder / run_folder.SEQUENCE_LEVEL.format(state["step"]))
    return state["callbacks"][f"{Recorder.state_key}_0"]["own"] if state else None


class _PausingCheckpoint(checkpoint.Checkpoint):
    def __init__(self, folder: Path, every_minutes: float, pause_after: float) -> None:
        super().__init__(folder, every_minutes)
        self._pause_after = pause_after

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.run.share() > self._pause_after:
            self.save()
            raise Paused
