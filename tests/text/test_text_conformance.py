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


@pytest.mark.parametrize("case", [Text(name) for name in VARIANTS], ids=list(VARIANTS))
class TestSteps(StepTests):
    pass


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Text("default"), id="default"),
        *(pytest.param(Text(x), id=x, marks=pytest.mark.slow) for x in ("deep-lstm-dot", "paddle")),
    ],
)
class TestWholeModel(WholeModelTests):
    pass
