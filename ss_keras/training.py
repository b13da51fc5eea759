"""A resumable run, from its settings to the best model in its folder."""

import contextlib
import logging
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ss_keras import checkpoint, distribute, recipes, run_folder, storage
from ss_keras.corpus import Corpus
from ss_keras.defaults import Defaults
from ss_keras.errors import InputError
from ss_keras.model import Seq2Seq
from ss_keras.progress import ProgressBar
from ss_keras.recording import Recorder
from ss_keras.run_length import RunLength
from ss_keras.scheduled_sampling import ScheduledSampling
from ss_keras.settings import SHAPE, Settings, flag

# A run that is measured in steps or minutes never gets this far.
_ENDLESS_EPOCHS = 10**9

_log = logging.getLogger("ss_keras")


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
    sampling = ScheduledSampling(recipes.schedule(settings))
    manifest = run_folder.describe(settings, defaults, corpus, valid, folder)
    run_folder.check_is_free(folder)
    with contextlib.ExitStack() as stack:
        strategy = stack.enter_context(distribute.job())
        is_chief = distribute.is_chief(strategy)
        if is_chief:
            stack.enter_context(storage.locking(folder / run_folder.LOCK))
        resumes = run_folder.resumes(folder, settings, manifest)
        _log.info(f"{len(corpus):,} pairs to train on, and {len(valid):,} to validate on.")
        with strategy.scope():
            if resumes:
                if settings.init_from and not settings.init_from.exists():
                    _log.warning(f"{settings.init_from} is gone. The run's checkpoint is enough.")
                model = storage.load_model(folder / checkpoint.FILE_NAME)
            else:
                model = recipes.new_model(settings, defaults, corpus)
            recipes.compile_model(model, settings, defaults)
        dataset = model.make_dataset(corpus, **settings.given("batch_tokens", "batch_size"))
        if is_chief:
            run_folder.write_manifest(folder, manifest)
        size = sum(weight.numpy().size for weight in model.trainable_weights)
        _log.info(f"{size:,} parameters, and {len(dataset):,} batches in an epoch.")
        _log.info(_describe_choices(asked, settings, defaults))
        _log.info(model._describe_run())

        def fit(epochs: int, recorder: Recorder, *callbacks: keras.callbacks.Callback) -> None:
            bar = [ProgressBar()] if is_chief else []
            try:
                model.fit(dataset, epochs=epochs, callbacks=[*callbacks, recorder, *bar], verbose=0)
            except tf.errors.ResourceExhaustedError as error:
                if reason := storage.disk_trouble(error.message):
                    raise OSError(f"Cannot write in {folder}: {reason}") from error
                raise MemoryError(
                    "The device ran out of memory. Raise --micro-batches, and the run resumes. Or "
                    "lower --batch-tokens, with another --output."
                ) from error
            if settings.patience and recorder.wait >= settings.patience:
                _log.info(
                    f"Stopped early: {recorder.wait} scores brought no better {settings.monitor}."
                )

        length = RunLength(steps=settings.steps, minutes=settings.minutes)
        length.seconds_before = time.monotonic() - began
        recorder = Recorder(valid, folder, settings, defaults, _record_of_last_phase(folder))
        saving = _PausingCheckpoint(folder, settings.checkpoint_minutes, pause_after)
        if settings.sentence_steps:
            saving._subject = "The first phase"
        fit(settings.epochs or _ENDLESS_EPOCHS, recorder, length, sampling, saving)

        if settings.sentence_steps:
            _log.info(f"The last phase: {settings.sentence_steps:,} steps on sampled sentences.")
            with strategy.scope():
                recipes.compile_model(model, settings, defaults, last_phase=True)
            phase_folder = run_folder.last_phase(folder, length.step)
            for outdated in folder.glob(run_folder.LAST_PHASE.format("*")) if is_chief else ():
                if outdated != phase_folder:
                    shutil.rmtree(outdated)
            phase = RunLength(steps=settings.sentence_steps, minutes=settings.minutes)
            phase.seconds_before = max(length.seconds, time.monotonic() - began)
            record = recorder._get_state()
            recorder = Recorder(valid, folder, settings, defaults, record, after_step=length.step)
            saving = checkpoint.Checkpoint(phase_folder, settings.checkpoint_minutes)
            fit(_ENDLESS_EPOCHS, recorder, phase, saving)
            if phase._steps_left and phase._is_over:
                _log.warning(
                    f"The time ran out after {phase.step:,} of the last phase's "
                    f"{settings.sentence_steps:,} steps. Allow more --minutes."
                )
        best = recorder.best_row()
        _check_best_model(model, folder, best["step"], is_at_hand=best["step"] == recorder._step)
        return Trained(model, best)


def _describe_choices(asked: Settings, settings: Settings, defaults: Defaults) -> str:
    """What the defaults chose, as the options that would change it."""
    chosen = settings.given("epochs", "validate_every", "batch_size", "monitor")
    chosen |= {name: value for name, value in defaults.model.items() if name in SHAPE}
    words = " ".join(f"{flag(k)} {value}" for k, value in chosen.items() if not asked.given(k))
    if defaults.optimizer and not settings.learning_rate:
        rate = defaults.optimizer["learning_rate"]
        words += f", and the optimizer for fine-tuning, with a learning rate of {rate:g}"
    return f"Chosen for this run: {words.removeprefix(', and ') or 'only the usual defaults'}."


def _check_best_model(model: Seq2Seq, folder: Path, step: int, is_at_hand: bool) -> None:
    """Writes the best model again if its file is lost or damaged, and `model` is that one."""
    path, strategy, is_whole = folder / run_folder.MODEL, model.distribute_strategy, True
    if distribute.is_chief(strategy):
        try:
            with storage.opening(path):
                pass
        except InputError:
            is_whole = False
    if not distribute.greatest(strategy, [not is_whole])[0]:
        return
    lost = f"{path}, the best model, from step {step:,}, is missing or damaged."
    if not is_at_hand:
        raise InputError(f"{lost} {run_folder.what_is_left(folder)}")
    storage.save_model(model, path)
    _log.warning(f"{lost} It has been written again from the checkpoint.")


def _record_of_last_phase(folder: Path) -> dict[str, Any] | None:
    """If a last phase has followed the checkpoint, it holds the later record of the run."""
    state = checkpoint.read_state(folder)
    state = state and checkpoint.read_state(run_folder.last_phase(folder, state["step"]))
    return state["callbacks"]["Recorder_0"]["own"] if state else None


class _PausingCheckpoint(checkpoint.Checkpoint):
    def __init__(self, folder: Path, every_minutes: float, pause_after: float) -> None:
        super().__init__(folder, every_minutes)
        self._pause_after = pause_after

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._run._share() > self._pause_after:
            self._save()
            self._stop_on(self._signal)
            raise Paused
