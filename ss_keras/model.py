"""`Seq2Seq`: the network together with its vocabularies."""

import base64
import dataclasses
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from ss_keras import batching, distribute, freezing, migrations, origin, saved_model, text_kind
from ss_keras.architecture import Architecture
from ss_keras.corpus import Corpus
from ss_keras.errors import InputError, check_number, check_version
from ss_keras.network import Network
from ss_keras.presets import preset_named
from ss_keras.scalars import plain
from ss_keras.signatures import LENGTH_MARGIN, Decoding, Signatures, run_signature, warn_of_cuts
from ss_keras.spaces import rare_spaces
from ss_keras.tokenizer import Tokenizer
from ss_keras.trainer import Trainer
from ss_keras.vocabulary import make_tokenizer

FORMAT_VERSION = 2
# Vocabularies are learned from a sample, so that memory does not follow the corpus.
_VOCABULARY_SAMPLE = 100_000
_LAYER_ARGUMENTS = ("name", "dtype", "trainable")
# Of two kinds of vocabulary, the later one serves both sides.
_SHARED_KINDS = ("symbols", "characters", "subwords")

_log = logging.getLogger("ss_keras")


@keras.saving.register_keras_serializable("ss_keras")
class Seq2Seq(Trainer):
    """A recurrent encoder and decoder with attention, trained through `ScheduledSamplingCell`.

    >>> model = Seq2Seq.from_corpus(corpus)
    >>> model.compile()
    >>> model.fit(model.make_dataset(corpus), epochs=12, callbacks=[ScheduledSampling()])
    >>> model.translate(["Ein Hund rennt."])

    Args:
        source_tokenizer: A `Tokenizer`. `from_corpus` learns both.
        target_tokenizer: The same one, or another.
        preset: `"default"`, `"small_corpus"`, `"phonemes"`, or PaddlePaddle's `"paddle"`.
        seed: Fixes the first weights, the order of the data, dropout and the flags.
        **options: Changes to the preset, such as `units`, `embedding_dim`, `cell_type`,
            `num_encoder_layers`, `attention` and `dropout`; and Keras's `dtype` and `name`.
    """

    def __init__(
        self,
        source_tokenizer: Tokenizer,
        target_tokenizer: Tokenizer,
        *,
        preset: str = "default",
        seed: int = 0,
        **options: Any,
    ) -> None:
        options.setdefault("name", "seq2seq")
        layer = {name: options.pop(name) for name in _LAYER_ARGUMENTS if name in options}
        sizes = (source_tokenizer.vocabulary_size, target_tokenizer.vocabulary_size)
        super().__init__(sizes, Architecture.create(preset, **options), *plain(seed), **layer)
        self.source_tokenizer, self.target_tokenizer = source_tokenizer, target_tokenizer
        self._inference = _Inference(self)

    @classmethod
    def from_corpus(
        cls,
        corpus: Corpus,
        *,
        source_vocabulary: str | os.PathLike[str] | None = None,
        target_vocabulary: str | os.PathLike[str] | None = None,
        shared_vocabulary: bool = False,
        vocabulary_size: int | None = None,
        placeholders: Sequence[str] = (),
        **options: Any,
    ) -> Self:
        """A new model, with vocabularies learned from `corpus`.

        Args:
            corpus: The training pairs.
            source_vocabulary: `"subwords"`, `"characters"`, `"symbols"` (separated by spaces),
                or the path of your own SentencePiece model. By default the preset's. That is
                subwords, or else letters or symbols for a corpus of words or short phrases.
            target_vocabulary: Likewise.
            shared_vocabulary: Learns one vocabulary from both sides.
            vocabulary_size: The most ids a side. By default it follows the size of the corpus.
            placeholders: Strings such as `"{name}"` that stay one token.
            **options: The arguments of `Seq2Seq`.
        """
        _check_corpus(corpus)
        # Refuses a wrong option before the slow part.
        network = {k: options[k] for k in options.keys() - {"seed", *_LAYER_ARGUMENTS}}
        preset = preset_named(Architecture.create(**network).preset)
        sample = corpus._sample(_VOCABULARY_SAMPLE)
        sources, targets = map(list, zip(*sample, strict=True))
        kinds: Any = source_vocabulary, target_vocabulary
        if None in kinds:
            usual = preset.source_vocabulary, preset.target_vocabulary
            if preset.follows_data and not vocabulary_size:
                usual = _fitting_kinds(corpus, kinds, shared_vocabulary)
            kinds = tuple(u if k is None else k for k, u in zip(kinds, usual, strict=True))
        source_vocabulary, target_vocabulary = kinds
        options.setdefault("rare_spaces", rare_spaces(sources))
        (size,) = plain(vocabulary_size)
        rest = (len(corpus), size, placeholders)
        if not shared_vocabulary:
            source = make_tokenizer(source_vocabulary, sources, *rest)
            target = make_tokenizer(target_vocabulary, targets, *rest)
        elif source_vocabulary == target_vocabulary:
            source = target = make_tokenizer(source_vocabulary, sources + targets, *rest)
        else:
            raise InputError(
                "A shared vocabulary needs the same `source_vocabulary` and `target_vocabulary`. "
                f"Received: {source_vocabulary!r} and {target_vocabulary!r}"
            )
        if "max_length_ratio" not in options and options.get("preset") != "paddle":
            every = 1 + len(sources) // 10_000
            options["max_length_ratio"] = _length_ratio(
                source.tokenize(sources[::every]), target.tokenize(targets[::every])
            )
        return cls(source, target, **options)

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
                the preset's, which is usually 1,100, and fewer for a small corpus.
            batch_size: A number of pairs instead. The `paddle` preset's default is 32.
            shuffle: Shuffles the whole corpus, in an order that follows from the model's seed and
                from how many batches it has been trained on.
        """
        _check_corpus(corpus)
        for name, value in (("batch_tokens", batch_tokens), ("batch_size", batch_size)):
            if value is not None:
                check_number(name, value, 1, whole=True)
        if batch_tokens and batch_size:
            raise InputError("Give `batch_tokens` or `batch_size`, not both.")
        made = origin.Origin(corpus, *plain(batch_tokens, batch_size, shuffle))
        a = self.architecture
        batches = batching.Batches(
            corpus,
            self._tokenizers,
            a.max_length,
            made.batch_tokens,
            None if batch_tokens else made.batch_size or a.usual_batch_size,
            self.distribute_strategy.num_replicas_in_sync,
            a.usual_batch_tokens,
            a.rare_spaces,
        )
        return origin.attach(
            batches.dataset(self.seed if shuffle else None, self._pass_number), made
        )

    def translate(
        self, lines: Iterable[str], *, beam_size: int | None = None, length_penalty: float = 1.0
    ) -> list[str]:
        """One translation for each line. Warns if a line or its translation was cut.

        Args:
            lines: Raw text.
            beam_size: 1 is greedy search. By default the model's own, which is 5 (`paddle`: 3).
            length_penalty: A translation's log-probability is divided by its length to this power.
        """
        translations, cut = run_signature(self._signature(beam_size, length_penalty), lines)
        # NaN weights give no other sign, and a look at them all would slow every call.
        if (cut or "" in translations) and not self._is_finite():
            raise InputError("Some of the model's weights are NaN or infinite. Train it again.")
        warn_of_cuts(cut)
        return translations

    def _decoding(
        self, beam_size: int | None, length_penalty: float = 1.0, max_length: int | None = None
    ) -> Decoding:
        a = self.architecture
        return Decoding(
            a.beam_size if beam_size is None else beam_size,
            a.max_length if max_length is None else max_length,
            length_penalty,
        )

    def _signature(self, beam_size: int | None, length_penalty: float = 1.0) -> Any:
        return self._inference.signature(self._decoding(beam_size, length_penalty))

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Translations for strings, and teacher-forced logits for pairs or for batches of ids."""
        if _holds_text(x):
            return np.array(self.translate(x), dtype=object)
        if made := origin.own_note(x, origin.Origin):
            x, cut = self._in_order(made.corpus)
            if len(cut):
                raise InputError(
                    f"Pair {cut[0] + 1} has more than {self.architecture.max_length} tokens on a "
                    "side, so there can be no row for each pair. Leave such pairs out."
                )
        elif isinstance(x, Corpus) or origin.any_note(x, origin.Origin) is not None:
            raise InputError(
                "`predict` takes strings, or `make_dataset(corpus)` itself, for which it gives one "
                "row for each pair. A dataset that is made from that has lost the pairs' order."
            )
        return super().predict(x, *args, **kwargs)

    def _in_order(self, corpus: Corpus) -> tuple[tf.data.Dataset, np.ndarray]:
        a = self.architecture
        return batching.in_order(corpus, self._tokenizers, a.max_length, a.rare_spaces)

    def _pair_losses(self, corpus: Corpus) -> list[float]:
        """The teacher-forced loss of each pair, summed over its tokens."""
        losses = self._inference.losses
        return distribute.outside_strategy(lambda: losses(self._in_order(corpus)[0]))

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        *,
        beam_size: int | None = None,
        length_penalty: float = 1.0,
        max_length: int | None = None,
    ) -> None:
        """Writes a SavedModel that takes strings and returns strings.

        It is written aside and verified, and only then replaces an export at `filepath`. To put
        one where a server is watching, use `ss_keras.publish`.

        Args:
            filepath: The folder to write.
            format: Only `"tf_saved_model"`: the others cannot hold the tokenizers.
            verbose: Prints where it was written.
            beam_size: As in `translate`. It is also how many translations `n_best` returns.
            length_penalty: As in `translate`.
            max_length: The most tokens in a source or a translation. By default the model's own.
        """
        if format != "tf_saved_model":
            raise InputError(f"`format` must be 'tf_saved_model'. Received: {format!r}")
        decoding = self._decoding(beam_size, length_penalty, max_length)
        distribute.outside_strategy(
            lambda: saved_model.write(
                os.fspath(filepath), self._inference.network(), self._tokenizers, decoding
            )
        )
        if verbose:
            print(f"Saved the export at {filepath}")

    def get_config(self) -> dict[str, Any]:
        source, target = (base64.b64encode(t.model).decode() for t in self._tokenizers)
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "trainable": self.trainable,
            "frozen": freezing.frozen_parts(self),
            "dtype": self.dtype_policy.name,
            "seed": self.seed,
            **dataclasses.asdict(self.architecture),
            "source_tokenizer": source,
            "target_tokenizer": target,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        check_version("The model", config.get("format_version"), FORMAT_VERSION)
        config = dict(migrations.model_config(config))
        del config["format_version"]
        frozen = config.pop("frozen", None)
        models = [config.pop(f"{side}_tokenizer") for side in ("source", "target")]
        tokenizers = {model: Tokenizer(base64.b64decode(model)) for model in set(models)}
        model = cls(tokenizers[models[0]], tokenizers[models[1]], **config)
        if frozen is not None:
            freezing.freeze_only(model, frozen)
        return model


class _Inference:
    """A model's traced signatures. It is no Keras object, so none of this is saved."""

    def __init__(self, model: Seq2Seq) -> None:
        self._model = model
        self._copy: Network | None = None
        self._signatures: dict[Decoding, Any] = {}
        self._row_losses: Any = None

    def network(self) -> Network:
        """The model itself or, if it is distributed or of mixed precision, a plain float32 copy."""
        model = self._model
        if model.compute_dtype == "float32" and model._distribute_strategy is None:
            return model
        if self._copy is None:
            sizes = (model.encoder.vocabulary_size, model.decoder.vocabulary_size)
            self._copy = Network(sizes, model.architecture, model.seed, dtype="float32")
        self._copy.set_weights(model.get_weights())
        return self._copy

    def losses(self, batches: tf.data.Dataset) -> list[float]:
        network = self.network()
        if self._row_losses is None:
            spec = tf.TensorSpec([None, None], tf.int32)
            inputs = [{"source": spec, "decoder_input": spec}, spec]
            self._row_losses = tf.function(network._row_losses, inputs, autograph=False)
        return [loss for batch in batches for loss in self._row_losses(*batch).numpy().tolist()]

    def signature(self, decoding: Decoding) -> Any:
        network = distribute.outside_strategy(self.network)
        if decoding not in self._signatures:
            functions = Signatures(network, self._model._tokenizers, decoding).functions
            self._signatures[decoding] = distribute.outside_strategy(
                functions["serving_default"].get_concrete_function
            )
        return self._signatures[decoding]


def _fitting_kinds(corpus: Corpus, given: tuple[Any, Any], is_shared: bool) -> tuple[Any, Any]:
    """The vocabularies that suit the text, on each side for which none is `given`."""
    kinds = text_kind.fitting_vocabularies(corpus._sample(text_kind.SAMPLE_PAIRS), len(corpus))
    if is_shared:
        kinds = (given[0] or given[1] or max(kinds, key=_SHARED_KINDS.index),) * 2
    source, target = given[0] or kinds[0], given[1] or kinds[1]
    _log.log(
        logging.INFO if set(kinds) == {"subwords"} else logging.WARNING,
        f"The vocabularies follow the text: {source} for the source, and {target} for the target.",
    )
    return source, target


def _holds_text(x: Any) -> bool:
    """Batches of ids are dicts, so anything else is for `translate` to take or to refuse."""
    if isinstance(x, tf.data.Dataset):
        return getattr(x.element_spec, "dtype", None) == tf.string
    if isinstance(x, tuple) and x and isinstance(x[0], dict):
        return False
    return isinstance(x, str | bytes | list | tuple) or hasattr(x, "shape")


def _check_corpus(corpus: Any) -> None:
    if not isinstance(corpus, Corpus):
        raise InputError(
            "`corpus` must be a Corpus, such as Corpus.from_files(...) or Corpus.from_lists(...). "
            f"Received: {type(corpus).__name__}"
        )


def _length_ratio(sources: tf.RaggedTensor, targets: tf.RaggedTensor) -> float:
    """A limit on output length that nearly every pair meets with room to spare."""
    source, target = (ids.row_lengths().numpy() + 1 for ids in (sources, targets))
    needed = np.quantile((target - LENGTH_MARGIN) / source, 0.999)
    return math.ceil(10 * max(1.25 * needed, 2 * target.sum() / source.sum(), 1)) / 10
