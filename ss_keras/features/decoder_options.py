"""The options of an `EncoderDecoder`, and the decoder that they describe."""

import dataclasses
from typing import Any

from ss_keras.cell import ScheduledSamplingCell
from ss_keras.errors import MAX_BEAM_SIZE, MAX_LENGTH, InputError, check_choice, check_number
from ss_keras.layers import attention, wrapped_cell
from ss_keras.layers.rnn_cells import GRUCell, LSTMCell
from ss_keras.tokens.decoder import AlignedDecoder, RNNDecoder, draw_matrices

_CELLS = {"gru": GRUCell, "lstm": LSTMCell}


@dataclasses.dataclass(frozen=True)
class DecoderOptions:
    """`EncoderDecoder` describes each."""

    aligned: bool
    beam_size: int
    units: int = 256
    embedding_dim: int = 128
    cell_type: str = "gru"
    attention: str = "additive"
    dropout: float = 0.15
    label_smoothing: float = 0.1
    max_length: int = 250
    max_source_length: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.aligned, bool):
            raise InputError(f"`aligned` must be True or False. Received: {self.aligned!r}")
        check_choice("cell_type", self.cell_type, _CELLS)
        check_choice("attention", self.attention, attention.KINDS)
        for name in ("units", "embedding_dim"):
            check_number(name, getattr(self, name), 1, whole=True)
        for name in ("dropout", "label_smoothing"):
            check_number(name, getattr(self, name), 0, below=1)
        check_number("beam_size", self.beam_size, 1, MAX_BEAM_SIZE, whole=True)
        check_number("max_length", self.max_length, 2, MAX_LENGTH, whole=True)
        check_number("max_source_length", self.max_source_length, 1, whole=True, optional=True)


def check_cell(cell: Any) -> None:
    wrapped_cell.check(cell)
    if isinstance(cell, ScheduledSamplingCell):
        raise InputError(
            "`cell` must be the recurrent cell alone, such as keras.layers.GRUCell(64)."
        )


def make_decoder(
    options: DecoderOptions, cell: Any, sizes: tuple[int, int], seed: int, dtype: Any
) -> RNNDecoder:
    """`sizes` are the width of the encoder's states and the number of ids.

    `seed` alone decides the first weights, but for those of a `cell` that is given.
    """
    (width, vocabulary_size), units, given = sizes, options.units, cell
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
