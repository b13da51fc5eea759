"""Scheduled sampling for Keras 3, from two text files to a model in TF Serving."""

import os
import re
import sys

__version__ = "0.3.0"


def _is_the_command() -> bool:
    """Whether Python was started on `-m ss_keras`, or on the `ss-keras` script."""
    words = [*sys.orig_argv[1:], "", ""]
    while re.fullmatch(r"-[bBEIOPqsSuv]+|-[XW].*", words[0]):  # Python's own options
        del words[: 2 if words[0] in ("-X", "-W") else 1]
    return words[:2] == ["-m", "ss_keras"] or os.path.basename(words[0]) == "ss-keras"


def _check_backend() -> None:
    # Keras's own import would fail on a backend that is not installed, and not say why.
    if "keras" in sys.modules or not (backend := os.environ.get("KERAS_BACKEND")):
        import keras

        backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"ss_keras needs Keras's TensorFlow backend, and this process has {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras is first imported."
        )


# These imports register the classes that `keras.saving.load_model` needs, and take seconds. The
# command imports what it uses later, so that it can answer `--help` and mistakes at once.
if not _is_the_command():
    _check_backend()
    from ss_keras import feeding, plots, schedules
    from ss_keras.callbacks.checkpoint import Checkpoint
    from ss_keras.callbacks.run_length import RunLength
    from ss_keras.callbacks.scheduled_sampling import ScheduledSampling
    from ss_keras.cell import ScheduledSamplingCell
    from ss_keras.errors import InputError
    from ss_keras.features.encoder_decoder import EncoderDecoder
    from ss_keras.flags import SamplingFlags
    from ss_keras.forecasting.forecaster import Forecaster
    from ss_keras.layers.attention import Attention
    from ss_keras.ops.cpu_tuning import tune_for_cpu
    from ss_keras.retrofit.two_pass import TwoPass
    from ss_keras.runs.compare.comparison import compare
    from ss_keras.search import beam_search, greedy_search
    from ss_keras.serving.publishing import publish
    from ss_keras.text.seq2seq import Seq2Seq
    from ss_keras.tokens.corpus import Corpus
    from ss_keras.tokens.diagnosis import diagnose
    from ss_keras.tokens.scoring import score
    from ss_keras.tokens.sentence_loss import SentenceLoss
    from ss_keras.tokens.tokenizer import Tokenizer
    from ss_keras.tokens.translation_score import TranslationScore
    from ss_keras.training.dataset_flags import append_flags
    from ss_keras.value_cell import ScheduledSamplingValueCell

__all__ = [
    "Attention", "Checkpoint", "Corpus",
    "EncoderDecoder", "Forecaster", "InputError", "RunLength", "SamplingFlags",
    "ScheduledSampling", "ScheduledSamplingCell", "ScheduledSamplingValueCell", "SentenceLoss",
    "Seq2Seq", "Tokenizer", "TranslationScore", "TwoPass", "append_flags", "beam_search",
    "compare", "diagnose", "feeding", "greedy_search", "plots", "publish", "schedules", "score",
    "tune_for_cpu",
]  # fmt: skip
