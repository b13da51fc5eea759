"""Scheduled sampling for Keras 3, from two text files to a model in TF Serving."""

import os

# A training step on a CPU frees and takes back tens of megabytes. TensorFlow's pooling allocator
# spares it the page faults, and has to be asked for before the first tensor is made.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

from ss_keras import feeding, plots, schedules
from ss_keras.attention import Attention
from ss_keras.cell import ScheduledSamplingCell
from ss_keras.checkpoint import Checkpoint
from ss_keras.comparison import compare
from ss_keras.corpus import Corpus
from ss_keras.dataset_flags import append_flags
from ss_keras.diagnosis import diagnose
from ss_keras.errors import InputError
from ss_keras.model import Seq2Seq
from ss_keras.publishing import publish
from ss_keras.run_length import RunLength
from ss_keras.sampling import SamplingFlags
from ss_keras.scheduled_sampling import ScheduledSampling
from ss_keras.scoring import score
from ss_keras.search import beam_search, greedy_search
from ss_keras.sentence_loss import SentenceLoss
from ss_keras.tokenizer import Tokenizer
from ss_keras.translation_score import TranslationScore

__all__ = [
    "Attention",
    "Checkpoint",
    "Corpus",
    "InputError",
    "RunLength",
    "SamplingFlags",
    "ScheduledSampling",
    "ScheduledSamplingCell",
    "SentenceLoss",
    "Seq2Seq",
    "Tokenizer",
    "TranslationScore",
    "append_flags",
    "beam_search",
    "compare",
    "diagnose",
    "feeding",
    "greedy_search",
    "plots",
    "publish",
    "schedules",
    "score",
]
