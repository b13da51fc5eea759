import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_sentences import PAIRS

from ss_keras.text.copying import Copier
from ss_keras.text.words import KINDS, MARKERS, in_python

COPIER = Copier.learn(PAIRS)
A, B = MARKERS[:2]


def strings(tensor):
    return [x.decode() for x in tensor.numpy().ravel()]


@pytest.mark.parametrize(
    "span",
    [
        *("7", "876", "1.000,50", "12:30", "+49-30-1234", "A380", "45%", "$20", "€", "٣٤"),
        *("a.b+c@mail.example.org", "https://example.org/a?b=1", "example.org", "@anna", "#tag"),
        *("{name}", "{{ user }}", "${0}", "%s", "%(count)d", "</b>", '<a href="x">'),
        *("-5", "−12,5", "-$30", "±3", ".5", "20 %", "10–12", "1½", "m²", "3 + 4 = 7", "1e-5"),
        *("1 000 000", "1\u202f250,50", "1'250.50", "+1 (555) 123-4567", "(030) 123-4567"),
        *("4, 8, 15, 16", "05/03/2024 12:30", "4x4", "AB-1234X", "a3f9c2e1-77b0", "#Grüße"),
        *("jürgen@müller.de", "o'brien@example.com", "Example.com", "EXAMPLE.COM", "a_2024.pdf"),
        *("https://example.org/Hund_(Tier)", "%.2f", "-3 °C", "<br />"),
        *("😀", "👩‍👩‍👧", "🇩🇪", "❤️", "Tobias", "Ayşe", "Дмитрий", MARKERS[3]),
    ],
)
def test_a_span_gets_one_marker_and_is_put_back(span):
    marked = COPIER.mark(tf.constant(["Ein Hund.", f"Ein Hund liest {span}."]))
    assert strings(marked.text)[1].endswith(f"{A}.")
    text, is_partial = marked.restore(tf.constant([[f"A dog{A}."], [f"A dog reads {A}."]]))
    assert strings(text) == ["A dog.", f"A dog reads {span}."]
    assert not is_partial.numpy().any()


def test_a_lost_number_is_added_and_flagged_and_a_translated_word_is_no_loss():
    marked = COPIER.mark(tf.constant(["Ein Dackel liest 12."]))
    text, is_partial = marked.restore(tf.constant([[f"A dog reads {B}.", f"{A} reads 13."]]))
    assert strings(text) == ["A dog reads 12.", "Dackel reads 13. 12"]
    assert is_partial.numpy().tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("May 3, 2019, 5 men", ["May", "3", "2019", "5", "men"]),
        ("2019 300 Autos - 5 rote", ["2019", "300", "Autos", "5", "rote"]),
        ("die 80er, 25-jährig", ["die", "80", "er", "25", "jährig"]),
        ("(www.a.de/b), 'c@d.de'. Hund.Der", ["www.a.de/b", "c@d.de", "Hund", "Der"]),
        ("5 %s", ["5", "%s"]),
    ],
)
def test_a_span_takes_in_nothing_that_stands_beside_it(text, pieces):
    assert in_python([text]) == [pieces]


def test_a_span_that_comes_out_too_often_or_too_seldom_is_flagged():
    marked = COPIER.mark(tf.constant(["Ein Hund liest 12, 12."]))
    _, is_wrong = marked.restore(tf.constant([[f"A dog reads {A * n}." for n in (1, 2, 3)]]))
    assert is_wrong.numpy().tolist() == [[True, False, True]]


def test_a_span_that_the_model_doubles_is_written_once():
    marked = COPIER.mark(tf.constant(["Ein Dackel liest 12."]))
    written = [f"{A} {A} reads {B} {B} {B}.", f"{B} dogs read {B}."]
    text, is_wrong = marked.restore(tf.constant([written]))
    assert strings(text) == ["Dackel reads 12.", "12 dogs read 12."]
    assert is_wrong.numpy().tolist() == [[False, True]]


def test_more_numbers_than_markers_are_never_lost_in_silence():
    marked = COPIER.mark(tf.constant(["; ".join(map(str, range(17)))]))
    assert marked.restore(tf.constant([[" ".join(MARKERS)]]))[1].numpy().all()


def test_in_a_pair_only_a_number_that_was_copied_is_marked():
    pair = tf.constant(["2 Mann, 30 Hund, 30 Rex"]), tf.constant(["Two men, 30 dogs, 30 Rex"])
    source, target = map(strings, COPIER.mark_pairs(*pair))
    assert source == [f"2 Mann, 30{A} Hund, 30{A} Rex{B}"]
    assert target == [f"Two men, {A} dogs, {A} {B}"]


def test_the_corpus_says_what_is_copied():
    def learn(source, target):
        return Copier.learn([(f"{a} {source}", f"{b} {target}") for a, b in PAIRS])

    assert COPIER.kinds == tuple(KINDS)
    assert learn("250", "two hundred and fifty").kinds == ()
    assert set(KINDS) - set(learn("250; 3; 1,5; 250", "250; three; 1.5").kinds) == {
        "digit",
        "decimal",
    }
    assert Copier.learn([(a, "狗在公园里跑。") for a, _ in PAIRS]) is None


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from([*"1.{}@ \n\0😀", A, "Ein", "Rex"])).map("".join)))
def test_no_row_changes_another_and_a_perfect_copy_restores_it(rows):
    text = tf.constant(rows, tf.string)
    marked = COPIER.mark(text)
    assert strings(marked.text) == [strings(COPIER.mark(tf.constant([x])).text)[0] for x in rows]
    assert strings(marked.restore(COPIER.mark_pairs(text, text)[1][:, None])[0]) == rows
