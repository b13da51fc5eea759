"""The settings of `ss-keras train`. It imports no TensorFlow, so that mistakes are told at once."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from ss_keras.errors import MAX_SAMPLES, MAX_SEED, InputError, check_choice, local_path
from ss_keras.options import PRECISIONS, Count, Positive, Rate, checked_options
from ss_keras.text.architecture import Architecture
from ss_keras.text.presets import PRESETS
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.optimizers import FINE_TUNING
from ss_keras.tokens.scoring import MONITORS

CHOICES: dict[str, Any] = {
    "schedule": ("none", "constant", "linear", "exponential", "inverse_sigmoid"),
    "monitor": MONITORS,
    "precision": PRECISIONS,
    "feed": ("guarded_argmax", "argmax", "sample", "mixture", "random", "word_dropout"),
    "sentence_score": ("overlap", "edit_distance"),
}
LENGTHS = ("epochs", "steps", "minutes")
ALTERNATIVES = (LENGTHS, ("batch_tokens", "batch_size"))

_SEQUENCE_LEVEL = "Sequence-level (minimum-risk) training"
_VOCABULARY_RULE = "subwords for sentences, and otherwise characters or symbols"


def _option(group: str, help: str, default: Any = None, shown: Any = None) -> Any:
    """`shown` is what `--help` gives as the default, where None stands for a later choice."""
    help += "" if shown is None else f" Default: {shown}."
    return dataclasses.field(default=default, metadata={"group": group, "help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _first(options: dict[str, Any]) -> str:
    return flag(next(iter(options)))


def as_choice(typed: str) -> str:
    return typed.lower().replace("-", "_")


def _choice(typed: str, field: ValidationInfo) -> str:
    """`Architecture` checks the choices that are not in `CHOICES`."""
    choice = as_choice(typed)
    if field.field_name == "precision":
        choice = choice.removeprefix("mixed_")  # as Keras names it
    if field.field_name in CHOICES:
        check_choice(field.field_name, choice, CHOICES[field.field_name])
    return choice


def _texts(given: Any) -> list[str] | None:
    return [given] if isinstance(given, str) else list(given or ()) or None


_Choice = Annotated[str, AfterValidator(_choice)]
_Texts = Annotated[list[str] | None, BeforeValidator(_texts)]
_Path = Annotated[Path, Field(strict=False)]
_NotNegative = Annotated[float, Field(ge=0)]
_Temperature = Annotated[float, Field(ge=0.01)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs:
    """Where pairs come from."""

    source: _Path | None = _option("Data", "A file of source texts, one on each line.")
    target: _Path | None = _option("Data", "A file of their targets, line for line.")
    pairs: _Path | None = _option("Data", "Or one table of both: TSV, CSV, JSON or JSON Lines.")
    source_column: _Texts = _option(
        "Data",
        "The table's source column, by name or by number from 1. 1,3 joins two.",
        shown="the first of two, unless the names say otherwise",
    )
    target_column: str | None = _option("Data", "The table's target column.", shown="the other")
    header: bool | None = _option(
        "Data",
        "Whether the table's first row is a header.",
        shown="only if it holds common column names",
    )
    encoding: str = _option(
        "Data", "The files' text encoding, unless a byte-order mark gives it.", "utf-8"
    )

    def read(self, prefix: str = "", paths: tuple | None = None) -> Corpus:
        names = [prefix + name for name in ("source", "target", "pairs")]
        source, target, pairs = paths or (getattr(self, name) for name in names)
        if source and target and not pairs:
            is_table_option = self.source_column or self.target_column or self.header is not None
            if is_table_option and not (self.pairs or getattr(self, "valid_pairs", None)):
                raise InputError("Columns and --header are for a table, given with --pairs.")
            return Corpus.from_files(source, target, encoding=self.encoding)
        if pairs and not (source or target):
            return Corpus.from_table(
                pairs,
                source_column=self.source_column or None,
                target_column=self.target_column,
                header=self.header,
                encoding=self.encoding,
            )
        raise InputError("Give either {} and {}, or {}.".format(*map(flag, names)))


@checked_options
class Settings(Pairs):
    """One run. Each field is an option of the command, and a key of its TOML file."""

    valid_source: _Path | None = _option(
        "Data", "Validation sources.", shown="one training source in 20 is held out"
    )
    valid_target: _Path | None = _option("Data", "Their targets.")
    valid_pairs: _Path | None = _option("Data", "Or a table of validation pairs.")

    output: _Path | None = _option(
        "Run", "The folder for the model and its checkpoints. If it holds this run, that resumes."
    )
    epochs: Count | None = _option(
        "Run",
        "How many passes over the data to train for.",
        shown="by the corpus: 12 for 29,000 sentences, and more for fewer",
    )
    steps: Count | None = _option("Run", "Or how many batches.")
    minutes: Positive | None = _option("Run", "Or how many minutes the whole command may take.")
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = _option(
        "Run", "Fixes the first weights and every random draw.", 0
    )
    validate_every: Count | None = _option(
        "Run", "How many batches between validations.", shown="an epoch, or 125 on little text"
    )
    monitor: _Choice | None = _option(
        "Run",
        f"The validation score that picks the best model: {', '.join(MONITORS)}.",
        shown="bleu for sentences, and otherwise an error rate",
    )
    patience: Count | None = _option(
        "Run", "Stop after this many validations without a better score.", shown="never stop early"
    )
    checkpoint_minutes: _NotNegative = _option(
        "Run", "Minutes between checkpoints in an epoch.", 3.0
    )

    schedule: _Choice | None = _option(
        "Sampling",
        "How ε changes over the run. ε is the probability that the decoder is fed the true "
        "previous token, and not its own prediction. One of none (teacher forcing: ε stays at 1), "
        f"{', '.join(CHOICES['schedule'][1:])}.",
        shown="linear, after a start with teacher forcing. The fewer the pairs, the sooner and the "
        "further ε falls",
    )
    floor: Annotated[float, Field(ge=0, le=1)] | None = _option(
        "Sampling",
        "The value that ε falls to.",
        shown="by the corpus, or 0.75 if you give --schedule",
    )
    decay_start: Rate | None = _option(
        "Sampling",
        "The share of the run, from 0 to 1, before ε starts to fall.",
        shown="by the corpus, or 0 if you give --schedule",
    )
    decay_a: float | None = _option(
        "Sampling",
        "For a schedule as PaddlePaddle writes it, in place of --floor and --decay-start: its "
        "decay_a, which is a linear schedule's last ε.",
    )
    decay_b: float | None = _option(
        "Sampling", "PaddlePaddle's decay_b: the more target tokens, the slower ε falls."
    )
    feed: _Choice | None = _option(
        "Sampling",
        "What replaces a true token: argmax (the likeliest token), guarded_argmax (the same, "
        "unless it would shift the reference), sample (a draw from the softmax) or mixture (the "
        "mean embedding under it). random (any token) and word_dropout (zeros) only add noise, as "
        "baselines.",
        shown="guarded_argmax",
    )
    feed_temperature: _Temperature | None = _option(
        "Sampling", "The softmax's temperature, for --feed sample or mixture.", shown=1
    )

    sentence_steps: Annotated[int, Field(ge=0)] | None = _option(
        _SEQUENCE_LEVEL,
        "After the epochs, train for this many batches on whole sentences that the model samples, "
        "weighted by their scores (minimum-risk training).",
        shown="400 for a new model of 2,000 to 10,000 long sentences with no length, preset or "
        "--schedule, and otherwise 0",
    )
    sentence_weight: _NotNegative | None = _option(
        _SEQUENCE_LEVEL,
        "How much the sampled sentences count, relative to cross-entropy. With 0, the same steps "
        "run on cross-entropy alone, as a baseline.",
        shown=100,
    )
    sentence_samples: Annotated[int, Field(ge=2, le=MAX_SAMPLES)] | None = _option(
        _SEQUENCE_LEVEL, "How many sentences to sample for each source.", shown=4
    )
    sentence_temperature: _Temperature | None = _option(
        _SEQUENCE_LEVEL, "The softmax's temperature when they are sampled.", shown=1
    )
    sentence_score: _Choice | None = _option(
        _SEQUENCE_LEVEL,
        "How they are scored: overlap (shared n-grams, as in BLEU) or edit_distance.",
        shown="overlap",
    )
    sentence_learning_rate: Positive | None = _option(
        _SEQUENCE_LEVEL,
        "The learning rate of these steps.",
        shown="a tenth of --learning-rate or of the preset's, or a fifth with Muon",
    )

    init_from: _Path | None = _option(
        "Model", "Fine-tune the model in this run folder or .keras file.", shown="a new model"
    )
    preset: _Choice | None = _option(
        "Model",
        f"Other defaults for the model and its training: {', '.join(PRESETS)}. Your options win.",
        shown="default",
    )
    embedding_dim: int | None = _option(
        "Model", "The width of the embeddings.", shown="64 to 128, by the corpus"
    )
    units: int | None = _option(
        "Model", "The width of the recurrent cells.", shown="64 to 256, by the corpus"
    )
    cell_type: _Choice | None = _option("Model", "gru or lstm.", shown=Architecture.cell_type)
    num_encoder_layers: int | None = _option(
        "Model", "How many bidirectional encoder layers.", shown=Architecture.num_encoder_layers
    )
    num_decoder_layers: int | None = _option(
        "Model", "How many decoder layers.", shown=Architecture.num_decoder_layers
    )
    attention: _Choice | None = _option("Model", "additive or dot.", shown=Architecture.attention)
    dropout: float | None = _option(
        "Model",
        "One dropout rate for the whole model.",
        shown="by the layer and the corpus, and less in a short run",
    )
    label_smoothing: float | None = _option(
        "Model",
        "The share of each target's probability that is spread over all tokens.",
        shown=Architecture.label_smoothing,
    )
    max_length: int | None = _option(
        "Model",
        "The most tokens in a source or a target. Longer training pairs are skipped.",
        shown=Architecture.max_length,
    )

    source_vocabulary: str | None = _option(
        "Vocabulary",
        "How sources are cut into tokens: subwords, characters, symbols (at spaces), or by a "
        "SentencePiece file.",
        shown=_VOCABULARY_RULE,
    )
    target_vocabulary: str | None = _option(
        "Vocabulary", "The same choice, for the targets.", shown=_VOCABULARY_RULE
    )
    shared_vocabulary: bool | None = _option(
        "Vocabulary", "Learn one vocabulary for both sides.", shown="one for each"
    )
    vocabulary_size: int | None = _option(
        "Vocabulary", "The most tokens in a vocabulary.", shown="by the corpus's size, up to 32,000"
    )
    placeholder: _Texts = _option(
        "Vocabulary", "Text that stays one token, such as {name}. Repeat it for several."
    )
    text_rules: bool | None = _option(
        "Vocabulary",
        "Learn to copy numbers, names and stems, to read any letter case, and to flag a "
        "translation that lacks a part.",
        shown="yes",
    )

    learning_rate: Positive | None = _option(
        "Optimizer",
        "The peak learning rate.",
        shown=f"{Architecture.usual_learning_rate}, or {FINE_TUNING['learning_rate']} to fine-tune",
    )
    batch_tokens: Count | None = _option(
        "Optimizer",
        "How many target tokens a batch holds, over all devices.",
        shown=f"{Architecture.usual_batch_tokens:,} for each device, or fewer on little text",
    )
    batch_size: Count | None = _option("Optimizer", "Or how many pairs.")
    micro_batches: Count = _option(
        "Optimizer", "Save memory by accumulating each batch's gradient over this many parts.", 1
    )
    averaging: Rate | None = _option(
        "Optimizer",
        "Validate and save a moving average of the weights, with this momentum, such as 0.99.",
        shown="no average",
    )
    precision: _Choice | None = _option(
        "Optimizer",
        "float32, or mixed precision in bfloat16 or float16.",
        shown="bfloat16 for sentences, on a processor with instructions for it, or else float32",
    )
    xla: bool = _option(
        "Optimizer",
        "Compile the training step with XLA. A run of a few hundred steps is quicker without it.",
        True,
    )

    def __post_init__(self) -> None:
        if self.output:
            local_path("output", self.output)
        for names in ALTERNATIVES:
            if len(given := self.given(*names)) > 1:
                raise InputError(f"Give only one of {' and '.join(map(flag, given))}.")
        if self.init_from and (fixed := self.given(*SHAPE, *VOCABULARY)):
            raise InputError(f"{_first(fixed)} is fixed by the model in --init-from.")
        Architecture.create(**self.given(*SHAPE, *ADJUSTABLE))
        self._check_schedule()
        if self.feed_temperature and self.feed not in ("sample", "mixture"):
            raise InputError("--feed-temperature is for --feed sample or mixture.")
        if self.sentence_steps is None and (idle := self.given(*SEQUENCE_LEVEL)):
            raise InputError(f"{_first(idle)} needs --sentence-steps.")
        for name in () if self.sentence_steps else SEQUENCE_LEVEL:
            object.__setattr__(self, name, None)

    def _check_schedule(self) -> None:
        curve, paddle = self.given("floor", "decay_start"), self.given("decay_a", "decay_b")
        if self.schedule == "none" and (idle := self.given(*NEEDS_A_SCHEDULE)):
            raise InputError(f"--schedule none takes no {_first(idle)}.")
        if curve and paddle:
            raise InputError("Give --floor and --decay-start, or --decay-a and --decay-b.")
        if self.schedule == "constant":
            if self.decay_start is not None or list(paddle) == ["decay_b"]:
                raise InputError("--schedule constant takes its ε from --floor or --decay-a.")
        elif len(paddle) == 1:
            raise InputError("Give --decay-a and --decay-b together.")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def read_data(self) -> tuple[Corpus, Corpus | None]:
        """The training pairs, and the validation pairs if any were given."""
        has_valid = self.given("valid_source", "valid_target", "valid_pairs")
        return self.read(), self.read("valid_") if has_valid else None


DATA, SAMPLING, SEQUENCE_LEVEL, _MODEL, VOCABULARY = (
    tuple(field.name for field in dataclasses.fields(Settings) if field.metadata["group"] == group)
    for group in ("Data", "Sampling", _SEQUENCE_LEVEL, "Model", "Vocabulary")
)
# What fine-tuning can change. It cannot change the model's shape or its vocabulary.
ADJUSTABLE = ("dropout", "label_smoothing", "max_length")
SHAPE = tuple(name for name in _MODEL if name not in (*ADJUSTABLE, "init_from"))
NEEDS_A_SCHEDULE = tuple(name for name in SAMPLING if name != "schedule")
