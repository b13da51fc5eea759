"""Text to token ids and back, inside the graph."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tensorflow as tf
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from ss_keras.errors import InputError

# These come before the SentencePiece ids, so any model will do and no text can spell them.
PADDING_ID, START_ID, END_ID = 0, 1, 2
NUM_RESERVED = 3

# SentencePiece writes a space as U+2581, so a real U+2581 is spelled with noncharacters.
SPACE_MARK = "\u2581"
ESCAPES = (("\ufdd0", "\ufdd0\ufdd1"), (SPACE_MARK, "\ufdd0\ufdd2"))


def text_ops() -> Any:
    """Imported on first use: the bare cell needs no tensorflow-text."""
    import tensorflow_text

    return tensorflow_text


def valid_utf8(text: tf.Tensor) -> tf.Tensor:
    """Replaces each malformed sequence with U+FFFD."""
    return tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace")


def _with_rules(model: bytes) -> bytes:
    """Gives a model without normalisation rules one that changes nothing.

    tensorflow-text prints a line whenever it loads a model with none, at any log level.
    """
    proto = ModelProto.FromString(model)
    if proto.normalizer_spec.precompiled_charsmap:
        return model
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text("212B\tC5\n")  # the ångström sign to Å, which NFC has done already
        sentencepiece.set_min_log_level(2)
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=str(rules))
    spec = ModelProto.FromString(compiled.serialized_model_proto()).normalizer_spec
    proto.normalizer_spec.precompiled_charsmap = spec.precompiled_charsmap
    return proto.SerializeToString()


class Tokenizer:
    """A SentencePiece model that runs in the graph.

    Args:
        model: A serialised SentencePiece model: the bytes of a `.model` file.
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
        self._lossless = any(map(processor.is_byte, ids))
        self._strips_first_space = processor.normalize("a").startswith(SPACE_MARK)
        never = (
            i
            for i in ids
            if processor.is_control(i) or (self._lossless and processor.is_unknown(i))
        )
        self.unspoken_ids = (PADDING_ID, START_ID, *(i + NUM_RESERVED for i in never))

    @functools.cached_property
    def _resource(self) -> Any:
        """The tensorflow-text tokenizer, which an export has to track."""
        with tf.init_scope():
            return text_ops().SentencepieceTokenizer(_with_rules(self.model))

    def tokenize(self, text: tf.Tensor | list[str]) -> tf.RaggedTensor:
        """Strings `[batch]` to int32 ids `[batch, None]`, without start or end tokens."""
        text = text_ops().normalize_utf8(valid_utf8(text), "NFC")
        for plain, escaped in ESCAPES if self._lossless else ():
            text = tf.strings.regex_replace(text, plain, escaped)
        ids = self._resource.tokenize(text)
        return ids.with_flat_values(ids.flat_values + NUM_RESERVED)

    def detokenize(self, ids: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
        """Ids `[batch, time]` to valid UTF-8 strings, each up to its first end token."""
        ids = ids.to_tensor() if isinstance(ids, tf.RaggedTensor) else ids
        ids = tf.cast(ids, tf.int32)
        before_end = tf.equal(tf.cumsum(tf.cast(tf.equal(ids, END_ID), tf.int32), axis=1), 0)
        keep = before_end & (ids >= NUM_RESERVED)
        pieces = tf.RaggedTensor.from_row_lengths(
            tf.boolean_mask(ids, keep) - NUM_RESERVED,
            tf.math.count_nonzero(keep, axis=1),
            validate=False,
        )
        if not self._lossless:
            return valid_utf8(self._resource.detokenize(pieces))
        # SentencePiece drops every space before the first character, so an "A" stands in front.
        guard = tf.fill([tf.shape(ids)[0], 1], self.pieces.index("<0x41>") - NUM_RESERVED)
        text = valid_utf8(self._resource.detokenize(tf.concat([guard, pieces], 1)))
        # An unseen symbol is spelled in bytes, together with the mark for its space.
        text = tf.strings.regex_replace(text, SPACE_MARK, " ")
        text = tf.strings.regex_replace(text, "^A ?" if self._strips_first_space else "^A", "")
        for plain, escaped in reversed(ESCAPES):
            text = tf.strings.regex_replace(text, escaped, plain)
        return text
