"""What every system is asked to do. Each environment imports it, so it needs only sacreBLEU."""

from collections.abc import Callable
from pathlib import Path

import sacrebleu

EMBEDDING_DIM, UNITS = 128, 256
LABEL_SMOOTHING = 0.1
BATCH_TOKENS = 1100
EPSILON = 0.75
BEAM_SIZE = 5
MAX_OUTPUT_LENGTH = 60
GOAL_BLEU = 35.0
PLANNED_EPOCHS = 7

Translate = Callable[[list[str]], list[str]]


def read_lines(path: Path) -> list[str]:
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def lengths(data: Path, language: str) -> list[int]:
    """The real tokens of each training sentence: its pieces and the end token."""
    return [line.count(" ") + 2 for line in read_lines(data / f"train.pieces.{language}")]


def bleu(translations: list[str], references: Path) -> sacrebleu.metrics.BLEUScore:
    return sacrebleu.corpus_bleu(translations, [read_lines(references)])


def in_sorted_batches(translate: Translate, lines: list[str], size: int) -> list[str]:
    """Translates lines of like length together, and restores their order."""
    order = sorted(range(len(lines)), key=lambda i: len(lines[i]))
    translations: dict[int, str] = {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        translations.update(zip(batch, translate([lines[i] for i in batch]), strict=True))
    return [translations[i] for i in range(len(lines))]
