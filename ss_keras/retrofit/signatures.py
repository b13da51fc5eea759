"""Text to text through a pretrained model: the one inference path of Python and of an export."""

import dataclasses
from typing import Any

import tensorflow as tf

from ss_keras import search
from ss_keras.ops.strings import nfc
from ss_keras.retrofit.hub_models import PADDING, Causal, lengths_of
from ss_keras.retrofit.hub_text import HubText
from ss_keras.serving.queues import Queues
from ss_keras.serving.row_parts import Outputs, in_parts
from ss_keras.tokens import text_requests
from ss_keras.tokens.decoding import PART_FLOATS, Decoding

_TEXT = tf.TensorSpec([None], tf.string, "text")


class PretrainedSignatures:
    """No row's result depends on another row, and none raises."""

    def __init__(self, model: Causal, text: HubText, decoding: Decoding) -> None:
        self._model, self._text, self.decoding = model, text, decoding
        self.weights = model.model.backbone.weights
        self.translate = tf.function(self._translate, [_TEXT], autograph=False)

    def served(self, queues: Queues) -> dict[str, Any]:
        name, most = "serving_default", text_requests.BATCH_BYTES
        return {name: queues.queued(name, self.translate, text_requests.checked, max_bytes=most)}

    def resources(self) -> list[Any]:
        return self._text.resources()

    def examples(self) -> dict[str, tf.Tensor]:
        return {"text": tf.constant(["one two three"])}

    def manifest(self) -> dict[str, Any]:
        limit = {"max_input_bytes": text_requests.MAX_INPUT_BYTES}
        return {
            "kind": "pretrained",
            "decoding": dataclasses.asdict(self.decoding) | limit,
            "model": type(self._model.model).__name__,
        }

    def _translate(self, text: tf.Tensor) -> Outputs:
        text, is_cut = text_requests.readable(text)
        text = nfc(text_requests.stripped(text))
        source, lacks_words = self._read(text)
        found = self.best_ids(source, tf.equal(text, ""))
        translation = tf.strings.strip(self._text.detokenize(found["tokens"]))
        is_lost = tf.equal(translation, "") & tf.not_equal(text, "")
        return {
            "translation": translation,
            "score": found["score"],
            "truncated": found["truncated"] | is_cut | lacks_words | is_lost,
        }

    def _read(self, text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The sources, and whether a part of each was left out."""
        model, words = self._model, self._text.tokenize(text)
        specials = len(model.before) + len(model.after)
        ids = tf.ragged.boolean_mask(words, words >= 0)
        lengths = tf.cast(ids.row_lengths(), tf.int32)
        kept = tf.where(lengths + specials > model.max_source, model.cut_source - specials, lengths)
        before, after = (
            tf.tile(tf.constant([x], tf.int32), [tf.size(text), 1])
            for x in (model.before, model.after)
        )
        ids = tf.RaggedTensor.from_tensor(ids.to_tensor(), tf.cast(kept, tf.int64))
        source = tf.concat([before, ids, after], 1).to_tensor(PADDING)
        return source, ids.row_lengths() < words.row_lengths()

    def best_ids(self, source: tf.Tensor, is_blank: tf.Tensor) -> Outputs:
        """The best `tokens` for each source, padded, with their `score` and `truncated`."""
        model, decoding = self._model, self.decoding
        embedding = model.model.backbone.token_embedding
        cache_per_token = 2 * model.model.backbone.num_layers * embedding.output_dim

        def width_of(source: tf.Tensor) -> tf.Tensor:
            steps = -(-tf.maximum(lengths_of(source), 1) // model.source_step)
            return tf.minimum(steps * model.source_step, model.max_source)

        def rows_that_fit(width: tf.Tensor) -> tf.Tensor:
            beam = (width + decoding.max_length) * cache_per_token + 2 * embedding.input_dim
            return PART_FLOATS // decoding.beam_size // beam

        def part(source: tf.Tensor, is_blank: tf.Tensor) -> Outputs:
            found = self._search(source[:, : width_of(source)[0]], is_blank)
            is_token = tf.sequence_mask(tf.where(is_blank, 0, found.lengths), decoding.max_length)
            padding = [[0, 0], [0, decoding.max_length - tf.shape(found.tokens)[1]]]
            return {
                "tokens": tf.where(is_token, tf.pad(found.tokens, padding), PADDING),
                "score": tf.where(is_blank, 0.0, found.scores),
                "truncated": found.truncated & ~is_blank,
            }

        outputs = {
            "tokens": tf.TensorSpec([None, decoding.max_length], tf.int32),
            "score": tf.TensorSpec([None], tf.float32),
            "truncated": tf.TensorSpec([None], tf.bool),
        }
        source = tf.pad(source, [[0, 0], [0, model.source_step]], constant_values=PADDING)
        return in_parts(part, [source, is_blank], outputs, rows_that_fit, width_of(source))

    def _search(self, source: tf.Tensor, is_blank: tf.Tensor) -> search.SearchResult:
        model, decoding, end_id = self._model, self.decoding, self._model.tokenizer.end_token_id
        other_end = getattr(model.tokenizer, "end_token2_id", None)

        def step(tokens: tf.Tensor, state: tuple) -> tuple[tf.Tensor, tuple]:
            first, caches = state  # A search has one start token, and each row needs its own.
            logits, caches = model.step(tf.where(tokens == PADDING, first, tokens), caches)
            if other_end is not None:  # Either one ends a text, as in `generate`.
                ids = tf.range(logits.shape[-1])
                either = tf.maximum(logits[:, end_id, None], logits[:, other_end, None])
                logits = tf.where(ids == other_end, logits.dtype.min, logits)
                logits = tf.where(ids == end_id, either, logits)
            return logits, (first, caches)

        limits = tf.minimum(model.room(lengths_of(source)), decoding.max_length)
        options: dict[str, Any] = {
            "start_id": PADDING,
            "end_id": end_id,
            "max_length": tf.where(is_blank, 1, limits),
            "length_penalty": decoding.length_penalty,
        }
        state = model.start(source)
        if decoding.beam_size == 1:
            return search.greedy_search(step, state, **options)
        found = search.beam_search(step, state, beam_size=decoding.beam_size, **options)
        return search.SearchResult(*(x[:, 0] for x in found))
