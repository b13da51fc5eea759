"""Text to token ids and back, inside the graph."""

import functools
import reprlib
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tensorflow as tf
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from ss_keras.errors import InputError
from ss_keras.ops.strings import nfc, text_ops, valid_utf8
from ss_keras.tokens import learn_vocabulary
from ss_keras.tokens.special_tokens import (
    END_ID,
    ESCAPES,
    NUM_RESERVED,
    PADDING_ID,
    SPACE_MARK,
    START_ID,
    UNKNOWN_PIECE,
)


def _with_rules(model: bytes) -> bytes:
    """Gives a model without normalisation rules one that changes nothing.

    tensorflow-text prints a line whenever it loads a model with none, at any log level.
    """
    proto = ModelProto.FromString(model)
    if proto.normalizer_spec.precompiled_charsmap:
        return model
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        # The ångström sign, which NFC never leaves, before a noncharacter, which no text holds.
        rules.write_text("212B FFFF\tC5 FFFF\n")
        sentencepiece.set_min_log_level(2)
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=str(rules))
    spec = ModelProto.FromString(compiled.serialized_model_proto()).normalizer_spec
    proto.normalizer_spec.precompiled_charsmap = spec.precompiled_charsmap
    return proto.SerializeToString()


def _as_strings(text: Any) -> tf.Tensor | tf.RaggedTensor:
    if isinstance(text, tf.RaggedTensor) and text.dtype == tf.string:
        return text
    try:
        return tf.convert_to_tensor(text, tf.string)
    except (TypeError, ValueError) as error:
        raise InputError(
            "`text` must be a string, or a list, an array or a tensor that holds only strings. "
            f"Received: {reprlib.repr(text)}"
        ) from error


def _as_ids(given: Any) -> tf.Tensor:
    """Int32 `[time]` or `[batch, time]`, with padding after the shorter rows."""
    wanted = "`ids` must be one row of token ids, or a batch of rows, [batch, time]."
    ids = given
    try:
        if not (tf.is_tensor(ids) or isinstance(ids, list | tuple)):
            ids = np.asarray(ids)
            ids = ids.tolist() if ids.dtype == object else ids
        if isinstance(ids, list | tuple):
            rows = [tf.cast(row, tf.int32) for row in ids]
            ids = tf.ragged.stack(rows) if rows else tf.zeros([0, 0])
        ids = tf.cast(ids.to_tensor() if isinstance(ids, tf.RaggedTensor) else ids, tf.int32)
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise InputError(f"{wanted} Received: {reprlib.repr(given)}") from error
    if ids.shape.rank not in (1, 2, None):
        raise InputError(
            f"{wanted} Received the shape {ids.shape}. Of a beam's results, take `tokens[:, 0]`."
        )
    return ids


class Tokenizer:
    """A SentencePiece model that runs in the graph.

    A vocabulary from `learn` or `Seq2Seq.from_corpus` puts text in Unicode NFC first. Any other
    model applies only its own normalisation.

    Args:
        model: A serialised SentencePiece model: the bytes of a `.model` file.

    Attributes:
        pieces: The text of each id. Ids 0, 1 and 2 are padding, start and end.
        vocabulary_size: The number of ids.
    """

    def __init__(self, model: bytes) -> None:
        if not isinstance(model, bytes):
            raise InputError(
                f"`model` must be the bytes of a SentencePiece model file. Received: {model!r}"
            )
        try:
            processor = sentencepiece.SentencePieceProcessor()
            processor.LoadFromSerializedProto(model)
        except RuntimeError as error:
            raise InputError("The vocabulary is not a SentencePiece model.") from error
        self.model = model
        ids = range(processor.get_piece_size())
        self.pieces = ["<pad>", "<s>", "</s>", *processor.id_to_piece(list(ids))]
        self.vocabulary_size = len(self.pieces)
        self._is_learned = processor.id_to_piece(processor.unk_id()) == UNKNOWN_PIECE
        self.byte_ids = tuple(i + NUM_RESERVED for i in ids if processor.is_byte(i))
        self._lossless = bool(self.byte_ids)
        self.is_spaced = processor.normalize("a").startswith(SPACE_MARK)
        never = (
            i
            for i in ids
            if processor.is_control(i) or (self._lossless and processor.is_unknown(i))
        )
        self.suppressed_ids = (PADDING_ID, START_ID, *(i + NUM_RESERVED for i in never))

    @classmethod
    def learn(
        cls,
        texts: Iterable[str],
        kind: str = "subwords",
        *,
        vocabulary_size: int | None = None,
        placeholders: Sequence[str] = (),
    ) -> "Tokenizer":
        """Learns a vocabulary. What it has no piece for, it spells in bytes.

        >>> Tokenizer.learn(["one two", "two three"], kind="symbols").pieces[-3:]
        ['▁two', '▁one', '▁three']

        Args:
            texts: The training texts: a list, an array or a Series of strings.
            kind: `"subwords"`, `"characters"`, or `"symbols"` that are separated by spaces.
            vocabulary_size: The most ids. By default it follows the number of texts.
            placeholders: Strings such as `"{name}"` that stay one token.

        Returns:
            A `Tokenizer`.
        """
        return cls(learn_vocabulary.from_texts(texts, kind, vocabulary_size, placeholders))

    @functools.cached_property
    def resource(self) -> Any:
        """The tensorflow-text tokenizer, which an export has to track."""
        with tf.init_scope():
            return text_ops().SentencepieceTokenizer(_with_rules(self.model))

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle makes its own resource."""
        return {name: value for name, value in vars(self).items() if name != "resource"}

    def tokenize(self, text: tf.Tensor | Sequence[str] | str) -> tf.RaggedTensor:
        """Cuts text into token ids, with no start or end token.

        Args:
            text: Strings `[batch]` in a list, an array, a Series or a tensor; or one string.

        Returns:
            Ragged int32 `[batch, None]`. One string gives one row, as a plain tensor.
        """
        text = _as_strings(text)
        if text.shape.rank == 0:
            return self.tokenize(text[None])[0]
        text = nfc(valid_utf8(text)) if self._is_learned else valid_utf8(text)
        for plain, escaped in ESCAPES if self._lossless else ():
            text = tf.strings.regex_replace(text, plain, escaped)
        ids = self.resource.tokenize(text)
        return ids.with_flat_values(ids.flat_values + NUM_RESERVED)

    def detokenize(self, ids: tf.Tensor | tf.RaggedTensor | Sequence) -> tf.Tensor:
        """Turns token ids back into text. Each row stops at its first end token.

        Args:
            ids: `[batch, time]`, in rows that may differ in length; or one row, `[time]`.

        Returns:
            Valid UTF-8 strings `[batch]`, as a tensor. One row gives one string.
        """
        ids = _as_ids(ids)
        if ids.shape.rank == 1:
            return self.detokenize(ids[None])[0]
        if tf.executing_eagerly() and (largest := int(tf.reduce_max(ids))) >= self.vocabulary_size:
            raise InputError(
                f"This vocabulary's ids are below {self.vocabulary_size}, so {largest} comes from "
                "another. Use the tokenizer that made the ids."
            )
        before_end = tf.equal(tf.cumsum(tf.cast(tf.equal(ids, END_ID), tf.int32), axis=1), 0)
        keep = before_end & (ids >= NUM_RESERVED)
        pieces = tf.RaggedTensor.from_row_lengths(
            tf.boolean_mask(ids, keep) - NUM_RESERVED,
            tf.math.count_nonzero(keep, axis=1),
            validate=False,
        )
        if not self._lossless:
            return valid_utf8(self.resource.detokenize(pieces))
        # SentencePiece drops every space before the first character, so an "A" stands in front.
        guard = tf.fill([tf.shape(ids)[0], 1], self.pieces.index("<0x41>") - NUM_RESERVED)
        text = valid_utf8(self.resource.detokenize(tf.concat([guard, pieces], 1)))
        # An unseen symbol is spelled in bytes, together with the mark for its space.
        text = tf.strings.regex_replace(text, SPACE_MARK, " ")
        text = tf.strings.regex_replace(text, "^A ?" if self.is_spaced else "^A", "")
        for plain, escaped in reversed(ESCAPES):
            text = tf.strings.regex_replace(text, escaped, plain)
        return text
