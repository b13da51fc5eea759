"""What a `fit` takes over from an earlier one: ε, the optimizer and the frozen parts."""

import keras
import numpy as np
import pytest
from toy import assert_same_weights, toy_corpus, toy_model

import ss_keras
from ss_keras.schedules import Constant
from ss_keras.tokens.optimizers import FINE_TUNING

FIRST, OTHER = toy_corpus(4), toy_corpus(4, seed=1)
TRAINING, TUNING = keras.config.epsilon(), FINE_TUNING["epsilon"]


def fit(model, corpus, *callbacks, **options):
    dataset = model.make_dataset(corpus, batch_size=4)
    model.fit(dataset, callbacks=list(callbacks), verbose=0, **{"epochs": 1, **options})
    return model


def new(optimizer=None):
    model = toy_model(toy_corpus(20))
    model.compile(optimizer, run_eagerly=True)
    return model


def sampling():
    return ss_keras.ScheduledSampling(Constant(0.0))


def sampled_in_a_fit(model):
    before = model.sampling_flags.counts.sampled_tokens
    return fit(model, FIRST).sampling_flags.counts.sampled_tokens - before


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(new(), FIRST, sampling(), ss_keras.Checkpoint(folder)).save(folder / "model.keras")
    return folder


@pytest.fixture
def load(folder):
    return lambda: keras.saving.load_model(folder / "model.keras")


def test_without_the_callback_a_fit_is_teacher_forced_unless_epsilon_is_assigned(load):
    model = load()
    assert not sampled_in_a_fit(model)
    assert not sampled_in_a_fit(fit(model, FIRST, sampling()))
    model.sampling_flags.teacher_forcing_probability.assign(0.0)
    assert sampled_in_a_fit(model) == sampled_in_a_fit(model) > 0


def test_a_loaded_model_is_fine_tuned_as_if_it_were_compiled(load):
    compiled = load()
    compiled.compile(run_eagerly=True)
    assert_same_weights(fit(load(), OTHER), fit(compiled, OTHER))


def test_a_rate_that_is_set_after_loading_is_kept(load):
    model = load()
    model.optimizer.learning_rate = 0.25
    optimizer = fit(model, OTHER).optimizer
    assert (optimizer.epsilon, float(optimizer.learning_rate)) == (TUNING, 0.25)


def test_a_run_that_goes_on_keeps_its_optimizer_until_the_data_changes(load, folder):
    extended = fit(load(), FIRST, sampling(), ss_keras.Checkpoint(folder), epochs=2)
    for model in (extended, fit(load(), FIRST, initial_epoch=1, epochs=2)):
        assert (model.optimizer.epsilon, int(model.optimizer.iterations)) == (TRAINING, 2)
    assert fit(model, FIRST).optimizer.epsilon == TRAINING
    assert fit(model, OTHER).optimizer.epsilon == TUNING


def test_fine_tuning_without_compile_resumes(load, tmp_path):
    for epochs in (1, 2):
        optimizer = fit(load(), OTHER, ss_keras.Checkpoint(tmp_path), epochs=epochs).optimizer
        assert (optimizer.epsilon, int(optimizer.iterations)) == (TUNING, epochs)


def test_an_optimizer_that_was_chosen_stays():
    chosen = keras.optimizers.Adam()
    assert fit(fit(new(chosen), FIRST), OTHER).optimizer is chosen


@pytest.mark.filterwarnings("ignore:A layer's `trainable` state")
def test_a_part_that_is_frozen_between_two_fits_stays_as_it_is():
    model = toy_model(FIRST)
    model.compile("sgd", jit_compile=False)
    before = fit(model, FIRST).encoder.bridge_kernel.numpy()
    model.encoder.trainable = False
    np.testing.assert_array_equal(fit(model, FIRST).encoder.bridge_kernel, before)


def test_a_schedule_that_the_datasets_flags_would_override_is_refused():
    model = new()
    flagged = ss_keras.append_flags(model.make_dataset(FIRST), Constant(1.0))
    with pytest.raises(ss_keras.InputError, match="would change nothing"):
        model.fit(flagged, callbacks=[sampling()], verbose=0)
