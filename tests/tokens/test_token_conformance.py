import keras
import pytest
from conformance import StepTests, TokenCase
from token_batch import BagEncoder
from toy import randomize

import ss_keras
from ss_keras.tokens.decoder import RNNDecoder
from ss_keras.tokens.sequence_model import SequenceModel


class OwnParts(TokenCase):
    def make(self):
        decoder = RNNDecoder(keras.layers.GRUCell(4), 12, 3, ss_keras.Attention(3, 4))
        return randomize(SequenceModel(BagEncoder(), decoder))


@pytest.mark.parametrize("case", [OwnParts()], ids=["own parts"])
class TestSteps(StepTests):
    pass
