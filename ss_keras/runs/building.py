"""Builds the objects that a run's settings name."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from ss_keras import feeding, schedules
from ss_keras.options import PRECISIONS
from ss_keras.runs import run_folder
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import ADJUSTABLE, SHAPE, VOCABULARY, Settings
from ss_keras.text import migrations
from ss_keras.text.architecture import DROPOUTS, Architecture
from ss_keras.text.loading import load_model
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.text.training_defaults import merge_options
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.sentence_loss import SentenceLoss
from ss_keras.training.optimizer import RunAdam

_MODEL_OPTIONS = ("seed", *SHAPE, *ADJUSTABLE, *VOCABULARY)
_FEEDS: dict[str, Any] = {
    "guarded_argmax": feeding.GuardedArgmax,
    "argmax": feeding.Argmax,
    "sample": feeding.Sample,
    "mixture": feeding.Mixture,
    "random": feeding.RandomToken,
    "word_dropout": feeding.WordDropout,
}
_LOSS_ARGUMENTS = {
    "sentence_weight": "weight",
    "sentence_samples": "num_samples",
    "sentence_temperature": "temperature",
    "sentence_score": "score",
}


def schedule(settings: Settings) -> schedules.Schedule:
    """The schedule of settings that `Defaults.fill` has completed."""
    kind = settings.schedule
    if kind == "none":
        return schedules.Constant(1.0)
    if settings.decay_a is not None:
        return schedules.from_paddle(kind or "linear", settings.decay_a, settings.decay_b or 0)
    config = schedules.Linear().get_config()
    floor = config["floor"] if settings.floor is None else settings.floor
    start = config["start"] if settings.decay_start is None else settings.decay_start
    if kind == "constant":
        return schedules.Constant(floor)
    curves = {"exponential": schedules.Exponential, "inverse_sigmoid": schedules.InverseSigmoid}
    return curves.get(kind or "", schedules.Linear)(floor, start=start)


def new_model(settings: Settings, defaults: Defaults, corpus: Corpus) -> Seq2Seq:
    options, _ = merge_options(defaults.model, settings.given(*_MODEL_OPTIONS))
    options["dtype"] = PRECISIONS[settings.precision or defaults.precision]
    if settings.init_from:
        model = run_folder.open_model(settings.init_from, **options)
        model.sampling_flags.reset_counts()  # Schedules over batches and tokens start again.
        return model
    # The run's recorded defaults hold, so `from_corpus` is left nothing to infer.
    preset = Architecture.create(options.get("preset", "default"))
    for name in ("embedding_dim", "units", "usual_optimizer", *DROPOUTS):
        options.setdefault(name, getattr(preset, name))
    if not defaults.has_text_rules:
        options = migrations.EARLIER_OPTIONS | options
    return Seq2Seq.from_corpus(corpus, placeholders=options.pop("placeholder", ()), **options)


def resumed_model(settings: Settings, defaults: Defaults, checkpoint: Path) -> Seq2Seq:
    """The stored model, with the dropout that suits the run's length as it is now."""
    options, inferred = merge_options(defaults.model, settings.given(*_MODEL_OPTIONS))
    model = load_model(checkpoint, **{name: options[name] for name in inferred})
    model.inferred = inferred
    return model


def dataset(model: Seq2Seq, settings: Settings, corpus: Corpus) -> tf.data.Dataset:
    """`make_dataset`, with the run's recorded batch size and no inferred one."""
    sizes = {"batch_tokens": settings.batch_tokens, "batch_size": settings.batch_size}
    return model.as_dataset(model.batches(corpus, **sizes), corpus, **sizes, shuffle=True)


def compile_model(model: Seq2Seq, settings: Settings, defaults: Defaults) -> None:
    changes = defaults.optimizer_changes(settings)
    if settings.averaging:
        changes |= {"use_ema": True, "ema_momentum": settings.averaging}
    optimizer = RunAdam(**model.architecture.optimizer_arguments(False, **changes))
    feed = _FEEDS[settings.feed or defaults.feed](*settings.given("feed_temperature").values())
    model.compile(
        optimizer, feed=feed, jit_compile=settings.xla, micro_batches=settings.micro_batches
    )


def compile_sequence_level(model: Seq2Seq, settings: Settings) -> None:
    arguments = model.architecture.optimizer_arguments(True, **settings.given("learning_rate"))
    arguments["learning_rate"] = settings.sentence_learning_rate or arguments["learning_rate"]
    given = settings.given(*_LOSS_ARGUMENTS)
    loss = SentenceLoss(**{_LOSS_ARGUMENTS[name]: value for name, value in given.items()})
    model.compile(
        RunAdam(**arguments), loss, jit_compile=settings.xla, micro_batches=settings.micro_batches
    )
