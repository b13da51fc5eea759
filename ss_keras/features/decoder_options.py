"""The options of an `EncoderDecoder`, and the decoder that they describe."""

from typing import Any, Literal

from ss_keras.cell import ScheduledSamplingCell
from ss_keras.errors import InputError
from ss_keras.layers import attention, wrapped_cell
from ss_keras.layers.rnn_cells import GRUCell, LSTMCell
from ss_keras.options import BeamSize, Count, MaxLength, Rate, checked_options
from ss_keras.tokens.decoder import AlignedDecoder, RNNDecoder, draw_matrices

_CELLS = {"gru": GRUCell, "lstm": LSTMCell}


@checked_options
class DecoderOptions:
    """`EncoderDecoder` describes each."""

    aligned: bool
    beam_size: BeamSize
    units: Count = 256
    embedding_dim: Count = 128
    cell_type: Literal["gru", "lstm"] = "gru"
    attention: Literal["additive", "dot"] = "additive"
    dropout: Rate = 0.15
    label_smoothing: Rate = 0.1
    max_length: MaxLength = 250
    max_source_length: Count | None = None


def check_cell(cell: Any) -> None:
    wrapped_cell.check(cell)
    if isinstance(cell, ScheduledSamplingCell):
        raise InputError(
            "`cell` must be the recurrent cell alone, such as keras.layers.GRUCell(64)."
        )


def make_decoder(
    options: DecoderOptions, cell: Any, width: int, vocabulary_size: int, seed: int, dtype: Any
) -> RNNDecoder:
    """For encoder states of this `width`. `seed` draws all weights but those of a given `cell`."""
    units, given = options.units, cell
    cell = given or _CELLS[options.cell_type](units, dtype=dtype, name="recurrent")
    attends = None
    if not options.aligned:
        attends = attention.Attention(
            max(1, units // 2), width, options.attention, units, dtype=dtype
        )
    fed = options.embedding_dim + (units if attends else width)
    if not cell.built:
        cell.build((None, fed))
        cell.built = True
    elif (kernel := getattr(cell, "kernel", None)) is not None and kernel.shape[0] != fed:
        raise InputError(
            f"`cell` is built for inputs of width {kernel.shape[0]}, and would be fed {fed}: an "
            "embedding beside what it reads of the encoder. Pass one that is not built."
        )
    decoder = (RNNDecoder if attends else AlignedDecoder)(
        *(cell, vocabulary_size, options.embedding_dim, attends, "after", True),
        dropouts=(options.dropout, options.dropout),
        dtype=dtype,
        name="decoder",
    )
    decoder.build()
    kept = set(map(id, given.weights if given else []))
    draw_matrices([weight for weight in decoder.weights if id(weight) not in kept], seed)
    return decoder
