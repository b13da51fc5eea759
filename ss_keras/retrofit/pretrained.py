"""What `TwoPass` becomes for a KerasHub language model: text in and text out."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ss_keras.errors import MAX_LENGTH, InputError, check_number, plain
from ss_keras.ops import distribute, lora, user_layers
from ss_keras.retrofit import hub_models, pairs
from ss_keras.retrofit.hub_text import HubText
from ss_keras.retrofit.signatures import PretrainedSignatures
from ss_keras.retrofit.two_pass import TwoPass
from ss_keras.tokens import diagnosis, translating
from ss_keras.tokens.corpus import Corpus, check_corpus
from ss_keras.tokens.decoding import Decoding
from ss_keras.tokens.targets import IDS
from ss_keras.training.optimizer import RunAdam
from ss_keras.training.planning import Length
from ss_keras.training.served_model import ServedModel

# Over a model's width, this gives the usual rates: 1e-4 for GPT-2, and 2e-5 at a width of 4,096.
_RATE_TIMES_WIDTH = 0.08
_LORA_RATE_FACTOR = 10
_MAX_RATE = 3e-3
_UNTRAINED_MAX_LENGTH = 256


@keras.saving.register_keras_serializable("ss_keras")
class PretrainedTwoPass(TwoPass, ServedModel):
    """`TwoPass(model)` gives this for a `CausalLM` or a `Seq2SeqLM`. docs/pretrained.md has more.

    Only a target's tokens stand under `key`, so a prompt is never replaced and has no loss.
    """

    aligned, is_trained = False, True

    def __init__(self, model: keras.Model, *args: Any, **kwargs: Any) -> None:
        kind = hub_models.kind_of(model)
        kwargs["padding_id"] = None  # Its batches are padded with -1.
        super().__init__(model, *args, **kwargs)
        self._kind, self.target_tokenizer = kind, HubText(model.preprocessor.tokenizer)
        self.longest_target = 0  # in the pairs that it has been trained on
        self._longest_of: dict[str, int] = {}  # by the summary of each corpus

    def _language_model(self, of: Any = None) -> hub_models.Causal:
        """A float32 copy has no vocabulary, so it reads with this model's."""
        return self._kind((of or self).model, self.model.preprocessor)

    def outputs_for(self, x: dict[str, Any], training: bool) -> tf.Tensor:
        return self._language_model().logits(x["source"], x[self.key], training)

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """`TwoPass.compile`. By default, the loss is the mean cross-entropy of a target token."""
        default = keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        )
        super().compile(optimizer, default if loss is None else loss, **kwargs)

    def make_optimizer(self, loss: Any) -> RunAdam:
        rate = _RATE_TIMES_WIDTH / self.model.backbone.token_embedding.output_dim
        rate *= _LORA_RATE_FACTOR if lora.adapted_layers(self.model) else 1
        return RunAdam(learning_rate=min(rate, _MAX_RATE), global_clipnorm=1)

    def default_length(self, data: Any, num_batches: int) -> Length:
        return Length(epochs=3)

    def make_dataset(
        self, corpus: Corpus, *, batch_size: int = 16, shuffle: bool = True
    ) -> tf.data.Dataset:
        """Batches for `fit` and `evaluate`.

        Args:
            corpus: The pairs. Those that are too long for the model are skipped and reported.
            batch_size: The most pairs in a batch, over all replicas.
            shuffle: Shuffles in an order that a resumed run replays.

        Returns:
            A `tf.data.Dataset` of `({"source", "decoder_input"}, target, weights)`.
        """
        check_corpus(corpus)
        batch_size = check_number("batch_size", batch_size, 1, whole=True)
        model, replicas = self._language_model(), self.distribute_strategy.num_replicas_in_sync
        ids = pairs.encode(corpus, self.target_tokenizer, model)
        self._longest_of[corpus.summary] = max(len(target) for _, target in ids)
        batches = pairs.batches(ids, model, batch_size, replicas)
        return self.as_dataset(batches, corpus, batch_size=batch_size, shuffle=plain(shuffle))

    def check_batches(self, data: Any) -> None:
        if isinstance(data, Corpus):
            raise InputError("`fit` and `evaluate` take batches: pass `make_dataset(corpus)`.")

    def check_pairs(self, pairs: Any) -> None:
        check_corpus(pairs)

    def adapt_to(self, data: Any) -> None:
        longest = self._longest_of.get(getattr(data, "summary", ""), 0)
        self.longest_target = max(self.longest_target, longest)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam_size: int = 1,
        length_penalty: float = 1.0,
        max_length: int | None = None,
    ) -> list[str]:
        """What the model writes for each line, without the line itself. Warns if one was cut.

        Args:
            lines: Raw text: a list, an array, a pandas Series or a `tf.data.Dataset` of strings.
            beam_size: 1 is greedy search.
            length_penalty: A text's log-probability is divided by its length to this power.
            max_length: The most tokens to write. By default, about twice the longest target that
                it has been trained on.

        Returns:
            A list of strings, in the order of `lines`.
        """
        found = self._results(lines, beam_size, length_penalty, max_length)
        if any(row["truncated"] for row in found):
            self.check_weights()
        return translating.texts(found)

    def generate_texts(self, sources: Any, beam_size: int | None) -> list[str]:
        return [row["translation"] for row in self._results(sources, beam_size)]

    def _results(self, lines: Any, *options: Any) -> list[dict[str, Any]]:
        model, decoding = self._language_model(), self._decoding(*options)
        key = decoding, model.max_source, model.room(0)
        function = self.inference.traced(key, lambda x: self._signatures(x, decoding).translate)
        return translating.results(function, lines)

    def _decoding(self, beam_size: Any, penalty: float = 1.0, max_length: Any = None) -> Decoding:
        usual = 2 * self.longest_target + 10 if self.longest_target else _UNTRAINED_MAX_LENGTH
        defaults = Decoding(beam_size=1, max_length=min(usual, MAX_LENGTH))
        return Decoding.of(defaults, beam_size, penalty, max_length)

    def _signatures(self, copy: Any, decoding: Decoding) -> PretrainedSignatures:
        return PretrainedSignatures(self._language_model(copy), self.target_tokenizer, decoding)

    def make_signatures(
        self,
        beam_size: int | None = None,
        length_penalty: float = 1.0,
        max_length: int | None = None,
    ) -> PretrainedSignatures:
        decoding = self._decoding(beam_size, length_penalty, max_length)
        return self._signatures(self.inference.model(), decoding)

    def pair_losses(self, corpus: Corpus) -> list[float]:
        """The teacher-forced loss of each pair, in an order that follows from `corpus` alone."""
        logits_of = self._logits_function()

        def losses() -> Iterable[float]:
            for x, y, weights in self.make_dataset(corpus, shuffle=False):
                logits = logits_of(x["source"], x[self.key])
                by_token = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
                yield from tf.reduce_sum(by_token * weights, 1).numpy().tolist()

        return distribute.outside_strategy(lambda: list(losses()))

    def _logits_function(self) -> Any:
        def make(copy: Any) -> Any:
            def logits(source: tf.Tensor, fed: tf.Tensor) -> tf.Tensor:
                return tf.cast(self._language_model(copy).logits(source, fed, False), tf.float32)

            return tf.function(logits, [IDS, IDS], autograph=False)

        return self.inference.traced("logits", make)

    def diagnosis(self, data: Any, max_count: int) -> dict[str, Any]:
        logits_of, search = self._logits_function(), self.make_signatures().best_ids
        specials = self.model.preprocessor.tokenizer.special_token_ids
        run = tf.function(lambda x: search(x, x[:, 0] < 0)["tokens"], [IDS], autograph=False)

        def forced(x: dict, fed: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
            logits = np.array(logits_of(x["source"], fed))
            best = logits.argmax(-1)
            np.put_along_axis(logits, targets[:, :, None], -np.inf, -1)
            logits[:, :, specials] = -np.inf
            return [best, logits.argmax(-1).astype(np.int32)]

        def free(x: dict, fed: np.ndarray) -> np.ndarray:
            padding = [(0, 0), (0, fed.shape[1])]
            tokens = np.pad(run(x["source"]), padding, constant_values=hub_models.PADDING)
            return tokens[:, : fed.shape[1]]

        return diagnosis.diagnose_tokens(self, data, max_count, diagnosis.Predictor(forced, free))

    def identity(self) -> dict[str, Any]:
        """A tokenizer's config lists its special tokens in another order in each process."""
        return super().identity() | {
            "model": user_layers.description(self.model.backbone),
            "the model's structure": user_layers.structure(self.model.backbone),
        }

    def get_config(self) -> dict[str, Any]:
        config, layers = super().get_config(), lora.adapted_layers(self.model)
        config["model"].pop("compile_config", None)  # It would build a second optimizer.
        adapted = layers and [layers[0].lora_rank, sorted({layer.name for layer in layers})]
        return config | {"lora": adapted, "longest_target": self.longest_target}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        adapted, longest = config.pop("lora"), config.pop("longest_target")
        trainer: Any = super().from_config(config)
        trainer.longest_target = longest
        if adapted:  # A backbone's own config leaves LoRA out.
            trainer.model.backbone.enable_lora(*adapted)
        return trainer
