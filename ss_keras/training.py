"""A resumable run, from its settings to the best model in its folder."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import keras

from ss_keras import checkpoint, distribute, run_folder, schedules, storage
from ss_keras.architecture import DROPOUTS
from ss_keras.callbacks import ScheduledSampling, default_schedule
from ss_keras.corpus import Corpus
from ss_keras.model import Seq2Seq
from ss_keras.optimizer import default_optimizer
from ss_keras.progress import ProgressBar
from ss_keras.recording import Recorder
from ss_keras.run_length import RunLength
from ss_keras.settings import ADJUSTABLE, DEFAULT_EPOCHS, PRECISIONS, SHAPE, VOCABULARY, Settings

# A run that is measured in steps or minutes never gets this far.
_ENDLESS_EPOCHS = 10**9

_log = logging.getLogger("ss_keras")


def train(
    settings: Settings, folder: Path, data: tuple[Corpus, Corpus], began: float
) -> dict[str, Any]:
    """Starts or resumes the run, and returns the metrics of its best model.

    `began` is when the clock of `settings.minutes` started, by `time.monotonic`.
    """
    corpus, valid = data
    schedule = make_schedule(settings)
    manifest = run_folder.describe(settings, corpus, valid)
    run_folder.check_is_free(folder)
    with contextlib.ExitStack() as stack:
        strategy = stack.enter_context(distribute.job())
        is_chief = distribute.is_chief(strategy)
        if is_chief:
            stack.enter_context(storage.locking(folder / run_folder.LOCK))
        resumes = run_folder.resumes(folder, manifest)
        _log.info(f"{len(corpus):,} pairs to train on, and {len(valid):,} to validate on.")
        with strategy.scope():
            if resumes:
                model = storage.load_model(folder / checkpoint.FILE_NAME)
            else:
                model = _new_model(settings, corpus)
            _compile(model, settings)
        dataset = model.make_dataset(corpus, **settings.given("batch_tokens", "batch_size"))
        if is_chief:
            run_folder.write_manifest(folder, manifest)
        size = sum(weight.numpy().size for weight in model.trainable_weights)
        _log.info(f"{size:,} parameters, and {len(dataset):,} batches in an epoch.")
        _log.info(model._describe_run())
        length = RunLength(settings.steps, settings.minutes)
        length.seconds_before = time.monotonic() - began
        recorder = Recorder(valid, folder, settings)
        callbacks: list[keras.callbacks.Callback] = [
            length,
            ScheduledSampling(schedule),
            recorder,
            checkpoint.Checkpoint(folder, settings.checkpoint_minutes),
            *([ProgressBar()] if is_chief else []),
        ]
        by_epochs = not (settings.steps or settings.minutes)
        epochs = (settings.epochs or DEFAULT_EPOCHS) if by_epochs else _ENDLESS_EPOCHS
        model.fit(dataset, epochs=epochs, callbacks=callbacks, verbose=0)
        if settings.patience and recorder.wait >= settings.patience:
            _log.info(
                f"Stopped early: {recorder.wait} scores brought no better {settings.monitor}."
            )
        return recorder.best_row()


def make_schedule(settings: Settings) -> schedules.Schedule:
    kind = settings.schedule
    if kind == "none":
        return schedules.Constant(1.0)
    if settings.decay_a is not None:
        return schedules.from_paddle(kind or "linear", settings.decay_a, settings.decay_b or 0)
    config = (schedules.Linear() if kind else default_schedule()).get_config()
    floor = config["floor"] if settings.floor is None else settings.floor
    start = config["start"] if settings.decay_start is None else settings.decay_start
    if kind == "constant":
        return schedules.Constant(floor)
    curves = {"exponential": schedules.Exponential, "inverse_sigmoid": schedules.InverseSigmoid}
    return curves.get(kind or "", schedules.Linear)(floor, start=start)


def _new_model(settings: Settings, corpus: Corpus) -> Seq2Seq:
    options = settings.given("seed", *SHAPE, *ADJUSTABLE, *VOCABULARY)
    options["dtype"] = PRECISIONS[settings.precision]
    if not settings.init_from:
        return Seq2Seq.from_corpus(corpus, placeholders=options.pop("placeholder", ()), **options)
    if "dropout" in options:
        options |= dict.fromkeys(DROPOUTS, options.pop("dropout"))
    model = storage.load_model(run_folder.model_path(settings.init_from), **options)
    # Schedules over batches and tokens start again.
    counts = model.sampling_flags._counts
    counts.assign(keras.ops.zeros(counts.shape, counts.dtype))
    return model


def _compile(model: Seq2Seq, settings: Settings) -> None:
    changes = settings.given("learning_rate")
    if settings.averaging:
        changes |= {"use_ema": True, "ema_momentum": settings.averaging}
    model.compile(
        default_optimizer(model.architecture, **changes),
        jit_compile=settings.xla,
        micro_batches=settings.micro_batches,
    )
