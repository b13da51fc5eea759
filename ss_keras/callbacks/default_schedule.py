"""The schedule that `ScheduledSampling()` takes when it is given none. docs/study.md says why."""

from typing import NamedTuple

import keras

from ss_keras import schedules
from ss_keras.features.encoder_decoder import EncoderDecoder
from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.ops import private_api
from ss_keras.text.presets import LATE_SCHEDULE, LITTLE_TEXT_PAIRS, LITTLE_TEXT_SCHEDULE
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.tokens.corpus import Corpus
from ss_keras.training.run import Run
from ss_keras.value_cell import ScheduledSamplingValueCell


class Default(NamedTuple):
    use: str
    schedule: schedules.Schedule
    course: str

    def describe(self) -> str:
        return (
            f"The default schedule for {self.use}: ε, the probability of feeding the truth, "
            f"{self.course}."
        )


VALUES = Default(
    "real values",
    schedules.Linear(0.0, initial=0.5, length=0.6, unit="run"),
    "falls from 0.5 to 0 over the first 60% of the run",
)
# Errors have little time to add up, and on noisy series the schedule above loses.
_FEW_STEPS = 5
SHORT_FORECAST = Default(
    f"a forecast in up to {_FEW_STEPS} steps", schedules.Constant(0.75), "is 0.75 throughout"
)
# The previous label nearly gives the next away, so it is seldom the true one.
FRAMES = Default("frame labels", schedules.Constant(0.25), "is 0.25 throughout")
LITTLE_TEXT = Default(
    f"a new model on up to {LITTLE_TEXT_PAIRS} pairs",
    schedules.Constant(LITTLE_TEXT_SCHEDULE["floor"]),
    "is 0.25 throughout",
)
TOKENS = Default(
    "tokens",
    schedules.Linear(LATE_SCHEDULE["floor"], start=LATE_SCHEDULE["decay_start"]),
    "is 1 for the first 60% of the run, and then falls to 0.85",
)


def choose(model: keras.Model, run: Run) -> Default:
    for layer in private_api.sublayers(model):
        if isinstance(layer, ForecastNetwork) and layer.options.decoder_steps <= _FEW_STEPS:
            return SHORT_FORECAST
        if isinstance(layer, ScheduledSamplingValueCell):
            return VALUES
        if isinstance(layer, EncoderDecoder) and layer.aligned:
            return FRAMES
    return LITTLE_TEXT if isinstance(model, Seq2Seq) and _has_little_text(model, run) else TOKENS


def _has_little_text(model: Seq2Seq, run: Run) -> bool:
    if not (run.origin and isinstance(run.origin.data, Corpus)):
        return False
    if run.origin.size > LITTLE_TEXT_PAIRS:
        return False
    if run.stored_identity:  # A resumed run keeps the schedule that it began with.
        return run.stored_identity["schedule"] == repr(LITTLE_TEXT.schedule)
    # A few pairs that fine-tune a trained model are not all that it knows. One that a first `fit`
    # has left on this schedule goes on with it.
    left_at = float(model.sampling_flags.teacher_forcing_probability)
    return not model.is_trained or left_at == LITTLE_TEXT.schedule(0)
