"""`Seq2Seq`: the model from text to text, which builds its parts and holds its vocabularies."""

import base64
import zlib
from collections.abc import Iterable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from ss_keras.errors import MAX_SEED, InputError, check_number, log, plain
from ss_keras.text import batching, corpus_defaults, migrations, presets, training_defaults
from ss_keras.text.architecture import Architecture
from ss_keras.text.parts import text_parts
from ss_keras.text.sentences import Splitter
from ss_keras.text.signatures import CompiledOnceItPays, TextSignatures
from ss_keras.text.text_rules import TextRules
from ss_keras.tokens import text_kind, translating
from ss_keras.tokens.corpus import Corpus, check_corpus
from ss_keras.tokens.decoding import Decoding
from ss_keras.tokens.sequence_model import SequenceModel
from ss_keras.tokens.text_rows import text_rows
from ss_keras.tokens.tokenizer import Tokenizer
from ss_keras.training import default_schedule, id_checks, metadata
from ss_keras.training.batches import Source
from ss_keras.training.default_schedule import Default
from ss_keras.training.planning import Length
from ss_keras.training.run import Run
from ss_keras.training.served_model import layer_arguments

_ORIGIN = ("target_kind", "first_corpus")


@keras.saving.register_keras_serializable("ss_keras")
class Seq2Seq(SequenceModel, corpus_defaults.FromCorpus):
    """A recurrent encoder and decoder with attention, trained through `ScheduledSamplingCell`.

    >>> model = Seq2Seq.from_corpus(corpus)
    >>> model.compile()
    >>> model.fit(model.make_dataset(corpus), callbacks=[ScheduledSampling()])
    >>> model.translate(["Ein Hund rennt."])

    Args:
        source_tokenizer: A `Tokenizer`. `from_corpus` learns both.
        target_tokenizer: The same one, or another.
        preset: `"default"`, `"small_corpus"`, `"phonemes"`, or PaddlePaddle's `"paddle"`.
        seed: Fixes the first weights, the order of the data, dropout and the flags.
        **options: Changes to the preset, such as `units`, `embedding_dim`, `cell_type`,
            `num_encoder_layers`, `attention` and `dropout`; and Keras's `dtype` and `name`.

    Attributes:
        splitter: From `from_corpus`, if the pairs are single sentences: it lets the model translate
            a line of several. Set it to None to have each line read whole.
    """

    format_version = 3
    splitter: Splitter | None = None
    text_rules = TextRules()
    # What `make_dataset` and `fit` choose their defaults by.
    target_kind = "subwords"
    first_corpus: str | None = None  # the summary of the pairs that it was first trained on
    _adapted_to: Any = None
    _is_evaluating = False

    def __init__(
        self,
        source_tokenizer: Tokenizer,
        target_tokenizer: Tokenizer,
        *,
        preset: str = "default",
        seed: int = 0,
        **options: Any,
    ) -> None:
        layer = layer_arguments(options, name="seq2seq")
        a = Architecture.create(preset, **options)
        seed = check_number("seed", seed, 0, MAX_SEED, whole=True)
        sizes = (source_tokenizer.vocabulary_size, target_tokenizer.vocabulary_size)
        with keras.name_scope(layer["name"]):  # It is part of each weight's path.
            parts = text_parts(a, *sizes, seed, layer.get("dtype"))
        super().__init__(*parts, seed=seed, label_smoothing=a.label_smoothing, **layer)
        self.source_tokenizer, self.target_tokenizer = source_tokenizer, target_tokenizer
        self.architecture = self.options = a
        self.is_narrow = a.is_narrow

    @property
    def _tokenizers(self) -> tuple[Tokenizer, Tokenizer]:
        return self.source_tokenizer, self.target_tokenizer

    def make_dataset(
        self,
        corpus: Corpus,
        *,
        batch_tokens: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
    ) -> tf.data.Dataset:
        """Batches for `fit` and `evaluate`: `({"source", "decoder_input"}, target, weights)`.

        They come in at most six shapes, so some rows are only padding.

        Args:
            corpus: The pairs. Those longer than the model's `max_length` are skipped and reported.
            batch_tokens: About how many target tokens a batch holds, over all replicas. By default
                the preset's (usually 1,100) for each replica, fewer for a small corpus, and more
                for a large one on a GPU.
            batch_size: A number of pairs instead. By default a tenth of a corpus of up to 200
                words, and 32 to fine-tune on under 800 pairs or with the `paddle` preset.
            shuffle: Shuffles the whole corpus, in an order that follows from the model's seed and
                from how many batches it has been trained on. Some pairs then get a made-up name,
                number or stem on both sides, except in `evaluate`.

        Returns:
            A `tf.data.Dataset`. `"source"` is int32 `[batch, positions]`. `"decoder_input"` and
            the target are int32 `[batch, time]`, and the float32 weights are 0 on their padding.
        """
        check_corpus(corpus)
        tokens = check_number("batch_tokens", batch_tokens, 1, whole=True, optional=True)
        rows = check_number("batch_size", batch_size, 1, whole=True, optional=True)
        if tokens and rows:
            raise InputError("Give `batch_tokens` or `batch_size`, not both.")
        infers = not (tokens or rows or self._keeps_earlier_batches)
        batches = self.batches(
            corpus, tokens, self._defaults(corpus).batch_size if infers else rows
        )
        asked = {"batch_tokens": tokens, "batch_size": rows, "shuffle": plain(shuffle)}
        return self.as_dataset(batches, corpus, **asked)

    @property
    def _keeps_earlier_batches(self) -> bool:
        """A trained model of an earlier release does, so that its run resumes exactly."""
        return self.is_trained and not self.first_corpus

    def batches(self, corpus: Corpus, batch_tokens: int | None, batch_size: int | None) -> Source:
        """The batches of `make_dataset`. With no size given, they are the preset's."""
        a, replicas = self.architecture, self.distribute_strategy.num_replicas_in_sync
        rows = None if batch_tokens else batch_size or a.usual_batch_size
        sizes = a.max_length, a.usual_batch_tokens, batch_tokens, rows, replicas
        rules, weights = (
            self.text_rules,
            None if self._keeps_earlier_batches else self.count_params(),
        )
        batches = batching.Batches(
            corpus, self._tokenizers, *sizes, a.rare_spaces, rules.copier, weights
        )
        return batches.source(rules.augment(corpus, self._tokenizers))

    def pass_number(self) -> int:
        return -1 if self._is_evaluating and self.text_rules.augments else super().pass_number()

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`. A dataset from `make_dataset` gives it only the real pairs."""
        self._is_evaluating = True
        try:
            return super().evaluate(x, *args, **kwargs)
        finally:
            self._is_evaluating = False

    def _defaults(self, corpus: Corpus) -> training_defaults.TrainingDefaults:
        if self.is_trained and corpus.summary != self.first_corpus:
            return training_defaults.for_fine_tuning(corpus)
        preset = presets.preset_named(self.architecture.preset)
        defaults = training_defaults.for_new_model(corpus, preset, self.target_kind)
        return defaults._replace(epochs=preset.run.get("epochs", defaults.epochs))

    def default_length(self, data: Any, num_batches: int) -> Length:
        return Length(epochs=self._defaults(data).epochs)

    def default_schedule(self, run: Run) -> Default | None:
        if earlier := migrations.earlier_schedule(run.stored_identity):
            return earlier
        # A few pairs that fine-tune a trained model are not all that it knows.
        made = run.metadata
        if not made or (self.is_trained and getattr(made.data, "summary", "") != self.first_corpus):
            return None
        _, floor, start = training_defaults.sampling(made.size).values()
        return default_schedule.falling(f"{made.size:,} pairs", floor, start)

    def adapt_to(self, data: Any) -> None:
        """A model that is fine-tuned on paragraphs is then given them whole."""
        if isinstance(data, Corpus) and not self.is_trained:
            self.first_corpus = data.summary
        if self.splitter and isinstance(data, Corpus) and data.summary != self._adapted_to:
            self._adapted_to = data.summary
            sources = [source for source, _ in data.sample(text_kind.SAMPLE_PAIRS)]
            if self.splitter.source.share_with_several(sources) > 0.5:
                log.warning("Most sources hold several sentences, so lines are no longer split.")
                self.splitter = None

    def default_recipe(self) -> dict[str, Any]:
        return self.architecture.optimizer_arguments(is_sentence_level=False)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        for name in ("splitter", *_ORIGIN):  # A training step does not read them.
            del identity[name]
        for name in ("source_tokenizer", "target_tokenizer"):
            identity[name] = f"checksum {zlib.crc32(identity[name].encode()):08x}"
        return identity | {"text_rules": self.text_rules.augments}

    def earlier_identity(self) -> dict[str, Any]:
        return migrations.EARLIER_OPTIONS

    def translate(
        self, lines: Iterable[str], *, beam_size: int | None = None, length_penalty: float = 1.0
    ) -> list[str]:
        """One translation for each line. Warns if a line was cut, or seems partly untranslated.

        Args:
            lines: Raw text: a list, an array, a pandas Series or a `tf.data.Dataset` of strings.
            beam_size: 1 is greedy search. By default the model's own, which is 5 (`paddle`: 3).
            length_penalty: A translation's log-probability is divided by its length to this power.

        Returns:
            A list of strings, in the order of `lines`.
        """
        return translating.texts(self._results("serving_default", beam_size, length_penalty, lines))

    def translate_with_scores(
        self, lines: Iterable[str], *, beam_size: int | None = None, length_penalty: float = 1.0
    ) -> list[dict[str, Any]]:
        """What the export's `serving_default` gives.

        Args:
            lines: As in `translate`.
            beam_size: As in `translate`.
            length_penalty: As in `translate`.

        Returns:
            A dict for each line: its `translation`, that one's `score`, and `truncated`.
        """
        return self._results("serving_default", beam_size, length_penalty, lines)

    def n_best(
        self, lines: Iterable[str], *, beam_size: int | None = None, length_penalty: float = 1.0
    ) -> list[dict[str, Any]]:
        """Several distinct translations of each line, best first.

        Args:
            lines: As in `translate`.
            beam_size: The most translations of a line. By default the model's own.
            length_penalty: As in `translate`.

        Returns:
            A dict for each line, of three lists: `translations`, `scores` and `truncated`.
        """
        return self._results("n_best", beam_size, length_penalty, lines)

    def score_pairs(
        self, lines: Iterable[str], translations: Iterable[str], *, length_penalty: float = 1.0
    ) -> list[dict[str, Any]]:
        """How probable the model finds translations that you give it.

        Args:
            lines: As in `translate`.
            translations: One for each line.
            length_penalty: As in `translate`.

        Returns:
            A dict for each pair: its `log_probability`, its `score`, and `truncated`.
        """
        return self._results("score", None, length_penalty, lines, text_rows(translations))

    def align(
        self, lines: Iterable[str], *, beam_size: int | None = None, length_penalty: float = 1.0
    ) -> list[dict[str, Any]]:
        """Translates, and says where in the source each token of the translation looked.

        Args:
            lines: As in `translate`.
            beam_size: As in `translate`.
            length_penalty: As in `translate`.

        Returns:
            For each line, the dict of `translate_with_scores` with two lists, `source_tokens` and
            `target_tokens`, and `attention`: float32 `[target tokens, source tokens]`.
        """
        return self._results("align", beam_size, length_penalty, lines)

    def _results(self, name: str, beam_size: Any, penalty: float, *columns: Any) -> list[dict]:
        found = translating.results(self.signature(name, beam_size, penalty), *columns)
        # NaN weights give no other sign, and a look at them all would slow every call.
        is_odd = name != "serving_default" or any(
            row["truncated"] or not row["translation"] for row in found
        )
        if is_odd:
            self.check_weights()
        return found

    def make_signatures(
        self,
        beam_size: int | None = None,
        length_penalty: float = 1.0,
        max_length: int | None = None,
        xla: bool = False,
    ) -> TextSignatures:
        """What the model exports, with the arguments of `export`. Nothing is traced yet."""
        decoding = Decoding.of(self.architecture, beam_size, length_penalty, max_length)
        parts = self.inference.model(), self._tokenizers, self.architecture
        return TextSignatures(*parts, decoding, self.splitter, self.text_rules, xla)

    def signature(self, name: str, beam_size: int | None, length_penalty: float = 1.0) -> Any:
        """One of the export's signatures, on today's weights. It is traced once."""
        decoding = Decoding.of(self.architecture, beam_size, length_penalty)
        key = name, decoding, self.splitter, self.text_rules

        def trace(xla: bool) -> Any:
            return self.inference.traced(
                (key, xla),
                lambda _: self.make_signatures(beam_size, length_penalty, xla=xla).functions[name],
            )

        if name != "serving_default" or decoding.beam_size == 1:
            return trace(False)
        return CompiledOnceItPays(trace, self.inference.counters[key])

    def check_source(self, x: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        return [id_checks.in_range(x["source"], self.encoder.vocabulary_size, "in source")]

    def check_batches(self, data: Any) -> None:
        if isinstance(data, Corpus):
            raise InputError(
                "`fit` and `evaluate` take batches: pass `model.make_dataset(corpus)`."
            )

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Translates strings, or gives the teacher-forced logits of pairs.

        Args:
            x: Strings, as for `translate`; `make_dataset(corpus)`; or your own batches of ids.
            *args: Those of Keras's `predict`.
            **kwargs: Those of Keras's `predict`.

        Returns:
            An array of strings `[lines]`, or float32 logits `[pairs, time, vocabulary]`.
        """
        if _holds_text(x):
            return np.array(self.translate(x), dtype=object)
        made = metadata.metadata_of(x)
        if made and made.is_whole:
            x, cut = self._in_order(made.data)
            if len(cut):
                raise InputError(
                    f"Pair {cut[0] + 1} has more than {self.architecture.max_length} tokens on a "
                    "side, so there can be no row for each pair. Leave such pairs out."
                )
        elif made or isinstance(x, Corpus):
            raise InputError(
                "`predict` takes strings, or `make_dataset(corpus)` itself, for which it gives one "
                "row for each pair. A dataset that is made from that has lost the pairs' order."
            )
        return super().predict(x, *args, **kwargs)

    def _in_order(self, corpus: Corpus) -> tuple[tf.data.Dataset, np.ndarray]:
        a = self.architecture
        return batching.in_order(
            corpus, self._tokenizers, a.max_length, a.rare_spaces, self.text_rules.copier
        )

    def pairs_in_order(self, pairs: Corpus) -> tf.data.Dataset:
        return self._in_order(pairs)[0]

    def check_pairs(self, pairs: Any) -> None:
        check_corpus(pairs)

    def generate_texts(self, sources: Any, beam_size: int | None) -> list[str]:
        """`translate`, with no warning."""
        found = translating.results(self.signature("serving_default", beam_size), sources)
        return [row["translation"] for row in found]

    def get_config(self) -> dict[str, Any]:
        source, target = (base64.b64encode(t.model).decode() for t in self._tokenizers)
        return {
            **super().get_config(),
            "source_tokenizer": source,
            "target_tokenizer": target,
            "splitter": self.splitter and self.splitter.to_json(),
            "text_rules": self.text_rules.to_json(),
            **{name: getattr(self, name) for name in _ORIGIN},
        }

    @classmethod
    def from_parts(cls, config: dict[str, Any], version: int) -> Self:
        config = migrations.model_config(config, version)
        splitter = config.pop("splitter", None)
        rules = TextRules.from_json(config.pop("text_rules"))
        origin = {name: config.pop(name, getattr(cls, name)) for name in _ORIGIN}
        models = [config.pop(f"{side}_tokenizer") for side in ("source", "target")]
        tokenizers = {model: Tokenizer(base64.b64decode(model)) for model in set(models)}
        model = cls(tokenizers[models[0]], tokenizers[models[1]], **config)
        model.splitter = splitter and Splitter.from_json(splitter)
        model.target_kind, model.first_corpus = origin.values()
        model.text_rules = rules
        return model


def _holds_text(x: Any) -> bool:
    """Batches of ids are dicts, so anything else is for `translate` to take or to refuse."""
    if isinstance(x, tf.data.Dataset):
        return getattr(x.element_spec, "dtype", None) == tf.string
    if isinstance(x, tuple) and x and isinstance(x[0], dict):
        return False
    return isinstance(x, str | bytes | list | tuple) or hasattr(x, "shape")
