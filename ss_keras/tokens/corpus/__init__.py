"""Reading and checking pairs of sentences."""

from ss_keras.tokens.corpus.corpus import Corpus, check_corpus
from ss_keras.tokens.corpus.lines import MAX_LINE_CHARACTERS, read_lines

__all__ = ["MAX_LINE_CHARACTERS", "Corpus", "check_corpus", "read_lines"]
