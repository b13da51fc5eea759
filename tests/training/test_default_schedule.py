"""The schedule that is taken when none is given, in Python and by the command."""

import dataclasses

import keras
import pytest
from conformance import default_schedule_of
from toy import toy_corpus, toy_model

import ss_keras
from ss_keras.runs import building
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import Settings
from ss_keras.schedules import Constant, Linear
from ss_keras.text.presets import LITTLE_TEXT_PAIRS

QUARTER, LATE = repr(Constant(0.25)), repr(Linear(0.85, start=0.6))


def of_the_command(defaults, **options):
    return repr(building.schedule(defaults.fill(Settings(**options))))


@pytest.mark.parametrize(
    ("pairs", "expected"), [(LITTLE_TEXT_PAIRS, QUARTER), (LITTLE_TEXT_PAIRS + 1, LATE)]
)
def test_python_and_the_command_choose_alike_by_the_pairs_that_are_trained_on(pairs, expected):
    corpus = toy_corpus(pairs)
    model = toy_model(corpus)
    assert default_schedule_of(model, model.make_dataset(corpus).prefetch(1)) == expected
    assert of_the_command(Defaults.infer(Settings(), corpus)) == expected
    assert of_the_command(Defaults.infer(Settings(), corpus, holds_out=True)) == QUARTER


def test_a_mixed_dataset_counts_the_pairs_of_all_its_parts():
    model = toy_model(corpus := toy_corpus(LITTLE_TEXT_PAIRS - 10))
    many, few = model.make_dataset(corpus), model.make_dataset(toy_corpus(20))
    assert (
        default_schedule_of(model, many.concatenate(few))
        == default_schedule_of(model, few.concatenate(many))
        == LATE
    )
    assert default_schedule_of(model, few.concatenate(few)) == QUARTER


def test_a_loop_of_your_own_need_not_say_how_verbose_it_is():
    model = compiled(toy_corpus(20))
    callback = ss_keras.ScheduledSampling()
    keras.callbacks.CallbackList([callback], model=model, epochs=2, steps=3).on_train_begin()
    assert repr(callback.schedule) == LATE


def test_a_model_with_no_data_gets_the_late_one():
    assert default_schedule_of(toy_model(toy_corpus(20))) == LATE


def test_a_few_pairs_that_fine_tune_a_model_get_the_late_one(trained):
    few = toy_corpus(20)
    assert default_schedule_of(trained, trained.make_dataset(few)) == LATE
    assert of_the_command(Defaults.infer(Settings(init_from="old"), few)) == LATE


def test_an_option_means_the_same_on_little_text_and_a_stored_run_keeps_its_default():
    defaults = Defaults.infer(Settings(), toy_corpus(20))
    assert of_the_command(defaults, feed="word_dropout") == QUARTER
    assert of_the_command(defaults, floor=0.9) == repr(Linear(0.9, start=0.6))
    assert of_the_command(defaults, decay_start=0.2) == repr(Linear(0.85, start=0.2))
    assert of_the_command(defaults, schedule="none") == repr(Constant(1.0))
    stored = {k: v for k, v in dataclasses.asdict(defaults).items() if k != "whole_sampling"}
    assert of_the_command(Defaults(**stored)) == LATE


def fit(model, corpus, *callbacks, **options):
    dataset = model.make_dataset(corpus, batch_size=20)
    options = {"epochs": 1, "verbose": 0, **options}
    history = model.fit(dataset, callbacks=list(callbacks), **options).history
    return history["teacher_forcing_probability"]


def compiled(corpus):
    model = toy_model(corpus)
    model.compile(run_eagerly=True)
    return model


def test_fit_says_what_it_chose_and_a_second_fit_goes_on_with_it(caplog):
    model = compiled(corpus := toy_corpus(20))
    assert fit(model, corpus, ss_keras.ScheduledSampling()) == [0.25]
    assert "default schedule" not in caplog.text
    assert fit(model, corpus, ss_keras.ScheduledSampling(), verbose=2) == [0.25]
    assert "the probability of feeding the truth, is 0.25 throughout" in caplog.text


@pytest.mark.parametrize(("first", "last"), [(None, 0.25), (Linear(0.85, start=0.6), 0.925)])
def test_a_checkpoint_resumes_with_the_default_that_it_began_with(tmp_path, first, last):
    """A program of 0.1.0 had the late one on any corpus."""
    model = compiled(corpus := toy_corpus(20))
    for schedule, epochs in ((first, 1), (None, 5)):
        callbacks = ss_keras.ScheduledSampling(schedule), ss_keras.Checkpoint(tmp_path)
        found = fit(model, corpus, *callbacks, epochs=epochs)
    assert len(found) == 4
    assert found[-1] == pytest.approx(last, abs=0.04)
