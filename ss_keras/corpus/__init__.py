"""Reading and checking pairs of sentences."""

from ss_keras.corpus.corpus import Corpus
from ss_keras.corpus.lines import MAX_LINE_CHARACTERS, read_lines

__all__ = ["MAX_LINE_CHARACTERS", "Corpus", "read_lines"]
