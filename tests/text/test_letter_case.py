import pytest
import tensorflow as tf
from toy_sentences import PAIRS

from ss_keras.text.letter_case import Recaser

SOURCES = [source for source, _ in PAIRS]
SOURCES += ["Ein Junge sieht die Straße."] * 4 + ["Eine junge Frau sieht Übungen."] * 3


def recased(sources, *rows):
    return [x.decode() for x in Recaser.learn(sources)(tf.constant(rows)).numpy()]


@pytest.mark.parametrize("change", [str.upper, str.lower, str.title])
def test_a_row_in_a_rare_case_gets_the_usual_one(change):
    row = "Ein Junge sieht die Straße. Eine junge Frau sieht 3 Übungen im Garten."
    assert recased(SOURCES, change(row), "Ein Hund RENNT im park.", "") == [
        row,
        "Ein Hund RENNT im park.",
        "",
    ]


def test_addresses_and_placeholders_keep_their_case():
    row = "EIN HUND LIEST {userName} UND https://example.org/aB"
    assert recased(SOURCES, row) == ["Ein Hund liest {userName} Und https://example.org/aB"]


def test_a_name_in_title_case_keeps_its_capitals():
    targets = [target for _, target in PAIRS]
    assert recased(targets, "The Dog Reads McEwan") == ["The dog reads McEwan"]


def test_a_case_that_the_corpus_has_reaches_the_model():
    rows = ["EIN HUND RENNT.", "ein hund rennt."]
    sources = [change(x) for x in SOURCES for change in (str, str.upper, str.lower)]
    assert recased(sources, *rows) == rows


def test_a_corpus_in_one_case_reads_any():
    assert recased(["hello", "world"], "Hello", "NEW") == ["hello", "new"]
    assert recased(["HELLO", "WORLD"], "Hello", "new") == ["HELLO", "NEW"]
    assert Recaser.learn(["狗在跑。", "猫在睡。"]) is None
