"""Builds the encoder and the decoder that an `Architecture` describes."""

from typing import Any

import keras

from ss_keras.layers.attention import Attention
from ss_keras.layers.rnn_cells import GRUCell, LSTMCell, RecurrentCell
from ss_keras.text.architecture import Architecture
from ss_keras.text.rnn_encoder import RNNEncoder
from ss_keras.tokens.decoder import CoverageDecoder, RNNDecoder, draw_matrices


def text_parts(
    a: Architecture, source_size: int, target_size: int, seed: int, dtype: Any
) -> tuple[RNNEncoder, RNNDecoder]:
    """The sizes are those of the vocabularies. `seed` alone decides the first weights."""

    def make_cell() -> RecurrentCell:
        if a.cell_type == "lstm":
            return LSTMCell(a.units, dtype=dtype)
        return GRUCell(a.units, a.reset_after, dtype=dtype)

    encoder = RNNEncoder(
        (source_size, a.embedding_dim),
        make_cell,
        a.num_encoder_layers,
        a.num_decoder_layers,
        (a.source_dropout, a.encoder_dropout),
        a.residual,
        a.normalize,
        a.bridge,
        a.attends_to_words,
        dtype=dtype,
        name="encoder",
    )
    keys, context = (max(1, a.units // 2), a.units) if a.narrow_attention else (a.units, None)
    cells = [make_cell() for _ in range(a.num_decoder_layers)]
    width = 2 * a.units + (a.embedding_dim if a.attends_to_words else 0)
    decoder = (CoverageDecoder if a.coverage else RNNDecoder)(
        keras.layers.StackedRNNCells(cells, dtype=dtype) if cells[1:] else cells[0],
        target_size,
        a.embedding_dim,
        Attention(keys, width, a.attention, context, dtype=dtype),
        a.attend,
        a.tie_embeddings,
        dropouts=(a.target_dropout, a.output_dropout),
        dtype=dtype,
        name="decoder",
    )
    encoder.build()
    decoder.build()
    draw_matrices(encoder.weights + decoder.weights, seed)
    return encoder, decoder
