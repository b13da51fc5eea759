"""Text to text in the graph: the one inference path of Python, the command line and an export."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from ss_keras import search, spaces
from ss_keras.architecture import MAX_BEAM_SIZE, MAX_LENGTH
from ss_keras.attention import Memory
from ss_keras.errors import check_number
from ss_keras.loops import scan
from ss_keras.network import Network
from ss_keras.row_parts import MAX_ROWS, Outputs, in_parts
from ss_keras.tensors import swap_time_and_batch
from ss_keras.text_rows import text_rows
from ss_keras.tokenizer import END_ID, PADDING_ID, START_ID, Tokenizer, nfc, valid_utf8

# A row is cut to this before anything else looks at it.
MAX_INPUT_BYTES = 8192
# An output may be this many tokens longer than the length ratio alone would allow.
LENGTH_MARGIN = 10
# A beam is given up when this many more tokens, at no cost, would not make it win.
_LOOKAHEAD = 8
# About how many numbers the rows that run together may hold at once: 256 MiB of them.
_PART_FLOATS = 2**26
_BATCH_CHARACTERS = 16_000
# What Python's `str.strip` removes, as the corpus reader does.
_SPACE = r"[\s\p{Z}\x0b\x1c-\x1f\x85]+"
# Spaces, controls and format characters; the rest of what Unicode calls default ignorable, which is
# mostly fillers and variation selectors; and the blanks of Braille and of musical notation.
_INVISIBLE = (
    r"[\p{Z}\p{Cc}\p{Cf}\x{34f}\x{115f}\x{1160}\x{17b4}\x{17b5}\x{180b}-\x{180f}\x{2065}\x{3164}"
    r"\x{fe00}-\x{fe0f}\x{ffa0}\x{fff0}-\x{fff8}\x{e0000}-\x{e0fff}\x{2800}\x{1d159}]+"
)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The settings that are fixed in a graph. docs/serving.md describes them."""

    beam_size: int
    max_length: int
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_number("beam_size", self.beam_size, 1, MAX_BEAM_SIZE, whole=True)
        check_number("max_length", self.max_length, 2, MAX_LENGTH, whole=True)
        check_number("length_penalty", self.length_penalty, 0, 5)
        # A NumPy number would bring its own dtype into the graph.
        for name, kind in (("beam_size", int), ("max_length", int), ("length_penalty", float)):
            object.__setattr__(self, name, kind(getattr(self, name)))


@dataclasses.dataclass
class _Text:
    ids: tf.Tensor  # [batch, time]: ends with the end token, then padding
    lengths: tf.Tensor  # [batch]: the end token counts
    cut: tf.Tensor  # [batch]


class Signatures:
    """The graphs of a float32 model. No row's result depends on another row, and none raises."""

    def __init__(
        self, network: Network, tokenizers: tuple[Tokenizer, Tokenizer], decoding: Decoding
    ) -> None:
        self._network, self._decoding = network, decoding
        self._source_tokenizer, self._target_tokenizer = tokenizers
        text, translation = (tf.TensorSpec([None], tf.string, n) for n in ("text", "translation"))
        self.functions = {
            name: self._bounded(function, inputs, beams)
            for name, function, inputs, beams in (
                ("serving_default", self._translate, [text], decoding.beam_size),
                ("greedy", self._greedy, [text], 1),
                ("n_best", self._n_best, [text], decoding.beam_size),
                ("score", self._score, [text, translation], 1),
                ("align", self._align, [text], decoding.beam_size),
            )
        }

    def _bounded(self, function: Callable, inputs: list[tf.TensorSpec], beams: int) -> Any:
        """`function` as a `tf.function` that takes any number of rows, and runs those that fit."""
        units, limit = self._network.architecture.units, self._decoding.max_length

        def rows_that_fit(longest_bytes: tf.Tensor) -> tf.Tensor:
            tokens = tf.cast(tf.minimum(longest_bytes + 2, limit), tf.int64)
            # A beam has its logits, their softmax, and its attention to each token. A token has
            # the encoder's gates and states, and the weight that each step gave it.
            beam = 2 * self._target_tokenizer.vocabulary_size + tokens * units
            return tf.cast(_PART_FLOATS // (beams * beam + tokens * (8 * units + limit)), tf.int32)

        def answer(*columns: tf.Tensor) -> Outputs:
            part = tf.function(function, inputs, autograph=False).get_concrete_function()
            return in_parts(part, columns, part.structured_outputs, rows_that_fit)

        return tf.function(answer, inputs, autograph=False)

    def _translate(self, text: tf.Tensor) -> Outputs:
        source = self._read_source(text)
        return self._write(self._best(source, self._decoding.beam_size), source)

    def _greedy(self, text: tf.Tensor) -> Outputs:
        source = self._read_source(text)
        return self._write(self._best(source, 1), source)

    def _n_best(self, text: tf.Tensor) -> Outputs:
        source, size = self._read_source(text), self._decoding.beam_size
        found = self._beams(source, size, num_results=size)
        found = _blank_where(found, tf.equal(source.lengths, 1)[:, None], tf.range(size) > 0)
        batch, _, width = tf.unstack(tf.shape(found.tokens))
        texts = self._spell(tf.reshape(found.tokens, [batch * size, width]))
        outputs = {
            "translations": tf.reshape(texts, [batch, size]),
            "scores": found.scores,
            "truncated": found.truncated | source.cut[:, None],
        }
        return {name: tf.ensure_shape(x, [None, size]) for name, x in outputs.items()}

    def _score(self, text: tf.Tensor, translation: tf.Tensor) -> Outputs:
        source = self._read_source(text)
        target = self._read(translation, self._target_tokenizer)
        log_probabilities, _ = self._force(source, target.ids)
        is_token = tf.not_equal(target.ids, PADDING_ID)
        # Summed in float64, since float32 rounding would depend on the batch's padding.
        terms = tf.cast(tf.where(is_token, log_probabilities, 0.0), tf.float64)
        total = tf.cast(tf.reduce_sum(terms, 1), tf.float32)
        # As in the other signatures, blank text is certain to give a blank translation.
        total = tf.where(tf.equal(source.lengths, 1) & tf.equal(target.lengths, 1), 0.0, total)
        return {
            "log_probability": total,
            "score": total / tf.cast(target.lengths, tf.float32) ** self._decoding.length_penalty,
            "truncated": source.cut | target.cut,
        }

    def _align(self, text: tf.Tensor) -> Outputs:
        source, size = self._read_source(text), self._decoding.max_length
        found = self._best(source, self._decoding.beam_size)
        ids = tf.pad(found.tokens, [[0, 0], [0, 1]])  # at least one step
        is_token = tf.sequence_mask(found.lengths, tf.shape(ids)[1])
        ids = tf.where(is_token, ids, PADDING_ID)
        weights = tf.where(is_token[:, :, None], self._force(source, ids)[1], 0.0)

        def widen(x: tf.Tensor) -> tf.Tensor:
            """Pads to the limit, since a width that followed the batch would tell of other rows."""
            x = x[:, :size]
            padding = [[0, 0], *([0, size - n] for n in tf.unstack(tf.shape(x))[1:])]
            return tf.ensure_shape(tf.pad(x, padding), [None] + [size] * (x.shape.rank - 1))

        def pieces(ids: tf.Tensor, tokenizer: Tokenizer) -> tf.Tensor:
            return tf.gather(["", *tokenizer.pieces[1:]], widen(ids))

        return {
            **self._write(found, source),
            "source_tokens": pieces(source.ids, self._source_tokenizer),
            "source_length": source.lengths,
            "target_tokens": pieces(ids, self._target_tokenizer),
            "target_length": found.lengths,
            "attention": widen(weights),
        }

    def _read_source(self, text: tf.Tensor) -> _Text:
        return self._read(text, self._source_tokenizer, self._network.architecture.rare_spaces)

    def _read(self, text: tf.Tensor, tokenizer: Tokenizer, rare_spaces: str = "") -> _Text:
        cut = tf.strings.length(text) > MAX_INPUT_BYTES
        text = valid_utf8(tf.strings.substr(text, 0, MAX_INPUT_BYTES))
        # The cut may have fallen inside a character.
        text = tf.where(cut, tf.strings.regex_replace(text, "\ufffd$", ""), text)
        for unread in (f"^{_INVISIBLE}$", "^\ufeff", f"^{_SPACE}", f"{_SPACE}$"):
            text = tf.strings.regex_replace(text, unread, "")
        ids = tokenizer.tokenize(nfc(spaces.as_plain(text, rare_spaces)))
        words = tf.cast(ids.row_lengths(), tf.int32)
        kept = tf.minimum(words, self._decoding.max_length - 1)
        positions = tf.range(tf.maximum(tf.reduce_max(kept), 0) + 1)
        padded = tf.pad(ids.to_tensor(), [[0, 0], [0, 1]])[:, : tf.size(positions)]
        padded = tf.where(positions < kept[:, None], padded, PADDING_ID)
        padded = tf.where(tf.equal(positions, kept[:, None]), END_ID, padded)
        return _Text(padded, kept + 1, cut | (kept < words))

    def _start(self, source: _Text) -> tuple[Memory, list[tf.Tensor], tf.Tensor]:
        """The memory, the decoder's first state, and a bias against tokens that are not text."""
        memory, states = self._network._encode(source.ids)
        never = tf.one_hot(
            self._target_tokenizer.unspoken_ids, self._target_tokenizer.vocabulary_size
        )
        bias = tf.reduce_sum(never, 0) * search.NO_SCORE
        return memory, self._network.decoder.search_state(states), bias

    def _search(self, method: Callable, source: _Text, **options: Any) -> search.SearchResult:
        memory, state, bias = self._start(source)

        def step(tokens: tf.Tensor, state: Any, memory: Memory) -> tuple[tf.Tensor, Any]:
            logits, state = self._network.decoder.search_step(tokens, state, memory)
            return logits + bias, state

        limits = tf.fill(tf.shape(source.lengths), self._decoding.max_length)
        if ratio := self._network.architecture.max_length_ratio:
            by_ratio = tf.cast(tf.cast(source.lengths, tf.float32) * ratio, tf.int32)
            limits = tf.minimum(limits, by_ratio + LENGTH_MARGIN)
        return method(
            step,
            state,
            start_id=START_ID,
            end_id=END_ID,
            max_length=tf.where(source.lengths > 1, limits, 1),
            length_penalty=self._decoding.length_penalty,
            memory=memory,
            **options,
        )

    def _beams(self, source: _Text, size: int, num_results: int = 1) -> search.SearchResult:
        # A penalty above 1 asks for long outputs, which may well win late.
        lookahead = _LOOKAHEAD if self._decoding.length_penalty <= 1 else None
        options = {"beam_size": size, "num_results": num_results, "lookahead": lookahead}
        return self._search(search.beam_search, source, **options)

    def _best(self, source: _Text, beam_size: int) -> search.SearchResult:
        if beam_size == 1:
            found = self._search(search.greedy_search, source)
        else:
            found = search.SearchResult(*(x[:, 0] for x in self._beams(source, beam_size)))
        return _blank_where(found, tf.equal(source.lengths, 1))

    def _force(self, source: _Text, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each target token's log-probability, and the attention weights of its step."""
        memory, state, bias = self._start(source)
        decoder = self._network.decoder

        def step(inputs: tuple, state: Any) -> tuple[tuple, Any]:
            previous, token = inputs
            out = decoder._advance(decoder._embed(previous), state, memory)
            chosen = tf.gather(tf.nn.log_softmax(out.logits + bias), token, batch_dims=1)
            return (chosen, out.weights), out.states

        target = tf.transpose(target)
        previous = tf.pad(target[:-1], [[1, 0], [0, 0]], constant_values=START_ID)
        log_probabilities, weights = scan(step, state, (previous, target))
        return swap_time_and_batch(log_probabilities), swap_time_and_batch(weights)

    def _spell(self, tokens: tf.Tensor) -> tf.Tensor:
        # Byte pieces can spell a line break, and one line in must give one line out.
        return tf.strings.regex_replace(self._target_tokenizer.detokenize(tokens), r"[\n\r]", " ")

    def _write(self, found: search.SearchResult, source: _Text) -> Outputs:
        return {
            "translation": self._spell(found.tokens),
            "score": found.scores,
            "truncated": found.truncated | source.cut,
        }


def _blank_where(
    found: search.SearchResult, blank: tf.Tensor, spare: tf.Tensor | bool = False
) -> search.SearchResult:
    """A blank source has one translation, blank and certain. Its `spare` slots are empty."""
    return search.SearchResult(
        tf.where(blank[..., None], END_ID, found.tokens),
        tf.where(blank, 0, found.lengths),
        tf.where(blank, tf.where(spare, search.NO_SCORE, 0.0), found.scores),
        found.truncated & ~blank,
    )


def run_signature(
    signature: Callable[..., Outputs], lines: Iterable[str]
) -> tuple[list[str], list[int]]:
    """The translations of `lines`, made in batches of like length, and the indices of cut ones."""
    rows = [_as_bytes(line) for line in text_rows(lines)]
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    translations, cut, start = [""] * len(rows), [], 0
    while start < len(order):
        size = min(MAX_ROWS, max(8, _BATCH_CHARACTERS // (1 + len(rows[order[start]]))))
        batch, start = order[start : start + size], start + size
        outputs = signature(text=tf.constant([rows[index] for index in batch], tf.string))
        results = zip(
            batch, outputs["translation"].numpy(), outputs["truncated"].numpy(), strict=True
        )
        for index, translation, truncated in results:
            translations[index] = translation.decode()
            cut += [index] * bool(truncated)
    return translations, sorted(cut)


def _as_bytes(line: str | bytes) -> bytes:
    line = line[: MAX_INPUT_BYTES + 1]
    return line if isinstance(line, bytes) else line.encode(errors="surrogatepass")


def warn_of_cuts(cut: list[int], first_line: int = 1) -> None:
    if cut:
        numbers = ", ".join(str(index + first_line) for index in cut[:5]) + ", ..." * bool(cut[5:])
        subject = f"{len(cut)} lines ({numbers}) were" if cut[1:] else f"Line {numbers} was"
        warnings.warn(
            f"{subject} cut: the source or its translation met the length limit.", stacklevel=3
        )
