import json

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_sentences import PAIRS, paragraphs

from ss_keras.text.sentences import Language, Splitter

SOURCES = [source for source, _ in PAIRS]
OTHERS = ["Ein Hund rennt entspr. Regeln.", "Das Kind sieht ein Haus, eine Frau und das Meer."]
GERMAN = Language.learn([*SOURCES, *OTHERS * 2, *["A St Art"] * 5])


def split(language, *rows):
    texts, owners = language.split(tf.constant(rows, tf.string))
    return [[x.decode() for x in texts.numpy()[owners.numpy() == i]] for i in range(len(rows))]


@pytest.mark.parametrize(
    "marked",
    [
        "Ein Hund rennt. |Eine Frau liest ein Buch.",
        "Ein Mann kocht. |Zwei Kinder spielen im Garten. |Katzen schlafen",
        "Wer rennt? |Peter! |ein Hund?  |Drüben.\n|Gut.",
        "Ein Hund, z. B. Rex, oder z.B. Bello.",
        "Prof. Dr. Müller kommt am 3. Mai bzw. am 4. 6. 2020 zum XX. Parteitag.",
        "J. A. Smith liest Art. 5 in St. Gallen, Hauptstr. 12 einschl. der Fußnoten.",
        "Ein Hund rennt entspr. Regeln für 3.50 Euro zu example.com.",
        "Er trägt die Nr. 5. |Ein Hund rennt usw. |Eine Frau liest.",
        "Ein Hund rennt.\u200b |Eine Frau ruft Hallo! und liest.\x85|Ein Mann kocht.",
        "Es ist fast. |Kinder zahlen evtl. Geld inkl. Steuern.",
        "Das war 1999. |Niemand kam.",
        "1. Ein Hund rennt. |2. Eine Frau liest. 🐕",
        "„Halt!“ ruft Peter. |„Warum?“ |Niemand weiß es (leider). |Schade... oder nicht",
        "« Il court. » |Elle lit.",
        "ein hund rennt. |eine frau liest. |2 Kinder singen.",
        "Ein Hund rennt.|Eine Frau ruft System.Out auf.",
        "Ein Titel\n\n|Text, der\numbrochen ist.",
        "犬が走る。|「止まれ！」と彼は言った。|“谁？”|“是。”",
        "कुत्ता दौड़ता है। |महिला पढ़ती है।",
        "개가 뛴다. |여자가 읽는다.",
        "Ein Hund rennt im Park |Eine Frau liest am Meer 😀 |Das Kind singt im Haus",
        "Ein Hund rennt.😀 |Katzen schlafen! 🐈🐈 |Mäuse tanzen",
        "Guten Morgen\n|Katzen schlafen,\nMäuse tanzen",
        "Ein Hund rennt im Wiesengrund. |3 Katzen schlafen.",
        "Ein Mann liest Das Kapital.",
        "Ein Mann sieht\nein Haus",
        ". . . ! ?",
        "",
    ],
)
def test_a_row_is_split_where_a_sentence_ends(marked):
    row = marked.replace("|", "")
    assert split(GERMAN, "Am 3.", row, "Mai")[1] == marked.split("|")


def test_a_stored_splitter_still_needs_a_stop():
    fields = json.loads(Splitter(GERMAN, GERMAN).to_json())
    stored = Splitter.from_json(json.dumps([side[:3] for side in fields]))
    row = "Ein Hund rennt im Park Eine Frau liest.😀 Ein Mann kocht\nDas Kind singt."
    assert split(stored.source, row) == [[row]]


def test_a_corpus_without_capitals_is_split_before_small_letters():
    language = Language.learn([x.lower().replace(".", " .") for x in SOURCES])
    assert split(language, "ein hund im garten . dr . who kocht am 3 . mai .") == [
        ["ein hund im garten . ", "dr . who kocht am 3 . mai ."]
    ]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from([*".?。 \n\0ÿ»3", "Ein", "rennt"])).map("".join)))
def test_nothing_is_lost_and_no_row_changes_another(rows):
    found = split(GERMAN, *rows)
    assert list(map("".join, found)) == rows
    assert found == [split(GERMAN, row)[0] for row in rows]


@pytest.mark.parametrize(
    ("pairs", "splits"),
    [
        (PAIRS, True),
        (PAIRS * 2 + paragraphs(4, 2), True),
        (PAIRS * 2 + paragraphs(7, 2), False),
        (paragraphs(50, 8), False),
        ([(a.lower(), b) for a, b in paragraphs(50, 8)], False),
        ([(f"Dr. Weber sagt z. B. am 3. Mai: {a}", b) for a, b in PAIRS], True),
        *(([(tag + a, b) for a, b in PAIRS], False) for tag in ("<2en> ", "en ", "To English: ")),
        ([(a.rstrip("."), b) for a, b in PAIRS], False),
        ([(a, "positive") for a, _ in PAIRS], False),
        ([("St. Gallen.", "Saint Gall, a Swiss town")] * 9, False),
    ],
)
def test_only_a_corpus_of_single_sentences_gets_a_splitter(pairs, splits):
    assert (Splitter.infer(pairs) is not None) == splits
