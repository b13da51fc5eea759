import pytest
import tensorflow as tf
from conformance import StepTests, TokenCase, WholeModelTests
from token_batch import VARIANTS, make
from toy import toy_corpus


class Text(TokenCase):
    lines = ("eins zwei", "", "acht sieben drei eins")

    def __init__(self, variant):
        self.variant = variant

    def make(self):
        return make(self.variant, max_length=8)

    def dataset(self, model):
        return model.make_dataset(toy_corpus(12), batch_size=4)

    def in_python(self, model):
        return [line.encode() for line in model.translate(self.lines)]

    def served(self, signature):
        return signature(text=tf.constant(self.lines))["translation"].numpy().tolist()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Text(name), id=name, marks=pytest.mark.slow if name == "deep-gru" else ())
        for name in VARIANTS
    ],
)
class TestSteps(StepTests):
    pass


# In the first tier, the checkpoint's tests resume this model, and those of serving export it.
WHOLE = ("default", "deep-lstm-dot", "paddle")


@pytest.mark.slow
@pytest.mark.parametrize("case", [Text(name) for name in WHOLE], ids=WHOLE)
class TestWholeModel(WholeModelTests):
    pass
