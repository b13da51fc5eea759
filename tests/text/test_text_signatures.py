import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import WORDS, randomize, toy_model

from ss_keras import InputError
from ss_keras.search import NO_SCORE
from ss_keras.serving.row_parts import MAX_ROWS
from ss_keras.text.architecture import Architecture
from ss_keras.text.signatures import MAX_INPUT_BYTES, CompiledOnceItPays, Decoding, TextSignatures

NAMES = ["serving_default", "greedy", "n_best", "score", "align"]
LIMIT, BEAM = 12, 3
SENTENCES = ["eins zwei drei", "fünf", "acht acht sieben vier"]
HOSTILE = [
    b"",
    b" \t\r\n",
    b"eins \xff\xfe \xc3",
    b"\xed\xa0\x80",
    b"zwei\x00drei",
    "\N{DOG} \ufdd0 \u2581".encode(),
    b"<s> </s> <pad> <unk> <0x0A>",
    ("e" + "\u0301\u0323" * 3000).encode(),
    b"eins " * 1_000_000,
]


def caller(model, decoding):
    functions = model.make_signatures(**vars(decoding)).functions

    def call(name, text, translation=None):
        columns = [text, text if translation is None else translation][: 1 + (name == "score")]
        outputs = functions[name](*(tf.constant(column, tf.string) for column in columns))
        return {key: value.numpy() for key, value in outputs.items()}

    return call


@pytest.fixture(scope="module")
def call(trained):
    return caller(trained, Decoding(beam_size=BEAM, max_length=LIMIT, length_penalty=0.5))


@pytest.fixture(scope="module")
def call_untrained(corpus):
    """Its outputs are mostly stray bytes, and every weight reacts to padding."""
    subwords = {"source_vocabulary": "subwords", "target_vocabulary": "subwords"}
    model = toy_model(corpus, **subwords, rare_spaces="\t\u00a0")
    return caller(randomize(model), Decoding(beam_size=BEAM, max_length=LIMIT))


def assert_sound(outputs, rows):
    for output in outputs.values():
        assert len(output) == rows
        if output.dtype == np.float32:
            assert np.isfinite(output).all()
        if output.dtype == object:
            assert not any(set(text.decode()) & set("\r\n") for text in output.flat)


def assert_same_row(batch, row, alone):
    for key, output in alone.items():
        assert batch[key].shape[1:] == output.shape[1:]
        if output.dtype == np.float32:
            np.testing.assert_allclose(batch[key][row], output[0], rtol=0, atol=1e-4)
        else:
            np.testing.assert_array_equal(batch[key][row], output[0])


@pytest.mark.parametrize("name", NAMES)
def test_hostile_rows_are_answered_as_they_are_alone(call_untrained, name):
    rows = HOSTILE + [sentence.encode() for sentence in SENTENCES]
    together = call_untrained(name, rows)
    assert_sound(together, len(rows))
    for index, row in enumerate(rows):
        assert_same_row(together, index, call_untrained(name, [row]))


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_batch_has_empty_outputs_of_the_usual_shape(call_untrained, name):
    usual = call_untrained(name, SENTENCES)
    shapes = {key: output.shape for key, output in call_untrained(name, []).items()}
    assert shapes == {key: (0, *output.shape[1:]) for key, output in usual.items()}


ROWS = st.binary(max_size=40) | st.builds(
    b" ".join, st.lists(st.sampled_from(list(WORDS)).map(str.encode) | st.binary(max_size=3))
)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(pairs=st.lists(st.tuples(ROWS, ROWS), min_size=2, max_size=4))
def test_arbitrary_bytes_raise_nothing_and_change_no_other_row(call_untrained, name, pairs):
    together = call_untrained(name, *zip(*pairs, strict=True))
    assert_sound(together, len(pairs))
    for index, (text, translation) in enumerate(pairs):
        assert_same_row(together, index, call_untrained(name, [text], [translation]))


def test_blank_text_has_one_blank_translation(call_untrained):
    blanks = ["", " \t\n", "\u00a0\u3000", " \u2060\t\u200d \x00\ufe0f"]
    blanks += "\xad\x7f\x9c\u034f\u061c\u115f\u180e\u202e\u2800\u3164\uffa0\U000e0041\U000e0100"
    for name in ("serving_default", "greedy", "align"):
        outputs = call_untrained(name, blanks)
        assert list(outputs["translation"]) == [b""] * len(blanks)
        assert not outputs["score"].any()
        assert not outputs["truncated"].any()
    assert not call_untrained("score", blanks)["score"].any()
    assert call_untrained("n_best", [""])["scores"].tolist() == [[0, NO_SCORE, NO_SCORE]]


def test_a_blank_line_that_is_cut_inside_a_character_stays_blank(call_untrained):
    assert list(call_untrained("greedy", ["\u200b" * MAX_INPUT_BYTES])["translation"]) == [b""]


def test_joiners_and_selectors_in_real_text_stay(call_untrained):
    plain = ["ab", "ab", "\u2764"]
    joined = ["a\u200db", "a\u200cb", "\u2764\ufe0f"]
    without, kept = (call_untrained("align", rows)["source_length"] for rows in (plain, joined))
    assert (kept >= without + 3).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_rare_space_in_a_source_is_a_plain_one(call_untrained, name):
    rows = ["eins zwei", "eins\u00a0zwei", "eins \t zwei"]
    outputs = call_untrained(name, rows, ["one"] * 3)
    for row in (1, 2):
        assert_same_row(outputs, row, call_untrained(name, rows[:1], ["one"]))


def test_other_spaces_and_those_of_a_target_are_read_as_they_are(call_untrained):
    sources = ["eins zwei", "eins\u3000zwei", "eins zwei"]
    usual, *others = call_untrained("score", sources, ["a b", "a b", "a\u00a0b"])["score"]
    assert all(abs(score - usual) > 1e-3 for score in others)


def test_fewer_rows_run_at_once_for_a_wide_beam_a_large_vocabulary_or_long_rows():
    def rows_at_once(beam_size, vocabulary_size, words):
        class Counting(TextSignatures):
            def _translate(self, text):
                return {"rows": tf.fill(tf.shape(text), tf.size(text)), "truncated": text == ""}

        model = SimpleNamespace(
            **dict.fromkeys(("encoder", "decoder"), SimpleNamespace(weights=[]))
        )
        options, decoding = (
            Architecture(max_length=1024),
            Decoding(beam_size=beam_size, max_length=1024),
        )
        tokenizers = [SimpleNamespace(vocabulary_size=vocabulary_size, suppressed_ids=())] * 2
        functions = Counting(model, tokenizers, options, decoding).functions
        return (
            functions["serving_default"](tf.constant(["ab " * words] * 300))["rows"].numpy().max()
        )

    assert rows_at_once(5, 8000, 20) == rows_at_once(1, 100_000, 5) == MAX_ROWS
    assert 1 < rows_at_once(64, 100_000, 5) <= 5
    assert 1 < rows_at_once(64, 100, 1000) <= 5
    assert rows_at_once(64, 1_000_000, 5) == 1


def test_single_rows_turn_to_xla_only_once_there_have_been_many(trained, monkeypatch):
    compiled, compile_ = [], TextSignatures._compiled
    monkeypatch.setattr(TextSignatures, "_compiled", lambda *x: compiled.append(x) or compile_(*x))
    monkeypatch.setattr(CompiledOnceItPays, "CALLS", 5)
    lines = [*SENTENCES, "", "eins " * 40]

    def one_by_one():
        return [trained.translate_with_scores([x], length_penalty=0.75)[0] for x in lines]

    plain = one_by_one()
    assert not compiled
    assert one_by_one() == [{**x, "score": pytest.approx(x["score"], abs=1e-4)} for x in plain]
    assert len(compiled) == 1


def test_text_cannot_spell_a_reserved_token(call):
    aligned = call("align", ["<s> </s> <pad>"])
    *tokens, last = aligned["source_tokens"][0, : aligned["source_length"][0]]
    assert last == b"</s>"
    assert not set(tokens) & {b"<s>", b"</s>", b""}


def test_the_source_is_cut_at_the_stated_limits(call):
    fits = "eins".ljust(MAX_INPUT_BYTES)
    outputs = call("greedy", [fits, fits + "zwei"])
    assert list(outputs["truncated"]) == [False, True]
    assert list(outputs["translation"]) == [b"one", b"one"]

    scored = call("score", ["eins " * (LIMIT - 1), "eins " * LIMIT], ["one", "one"])
    assert list(scored["truncated"]) == [False, True]
    assert scored["score"][0] == pytest.approx(scored["score"][1], abs=1e-5)
    assert call("score", ["eins"], ["one " * LIMIT])["truncated"][0]


def test_an_output_that_meets_its_limit_is_marked(call_untrained):
    aligned = call_untrained("align", SENTENCES)
    ended = [b"</s>" in list(tokens) for tokens in aligned["target_tokens"]]
    assert not all(ended)
    assert list(~aligned["truncated"]) == ended


def test_the_signatures_agree_with_each_other(call, trained):
    best, several = call("serving_default", SENTENCES), call("n_best", SENTENCES)
    translations = [text.decode() for text in best["translation"]]
    assert translations == trained.translate(SENTENCES, beam_size=BEAM, length_penalty=0.5)
    assert list(several["translations"][:, 0]) == list(best["translation"])
    assert (np.diff(several["scores"]) < 0).all()
    np.testing.assert_allclose(several["scores"][:, 0], best["score"], atol=1e-4)

    for found in (best, call("greedy", SENTENCES)):
        scored = call("score", SENTENCES, found["translation"])
        lengths = np.array([len(text.split()) + 1 for text in found["translation"]])
        np.testing.assert_allclose(scored["score"], found["score"], atol=1e-4)
        np.testing.assert_allclose(
            scored["log_probability"], found["score"] * lengths**0.5, atol=1e-4
        )
    wrong = call("score", SENTENCES, translations[1:] + translations[:1])
    assert (wrong["score"] < best["score"]).all()


def test_align_gives_a_distribution_over_the_source_for_each_target_token(call):
    aligned = call("align", SENTENCES)
    assert list(aligned["translation"]) == list(call("serving_default", SENTENCES)["translation"])
    assert aligned["attention"].shape == (len(SENTENCES), LIMIT, LIMIT)
    for row, sentence in enumerate(SENTENCES):
        for side, text in (("source", sentence), ("target", aligned["translation"][row].decode())):
            expected = ["\u2581" + word for word in text.split()] + ["</s>"]
            tokens = [token.decode() for token in aligned[f"{side}_tokens"][row]]
            assert tokens == expected + [""] * (LIMIT - len(expected))
            assert aligned[f"{side}_length"][row] == len(expected)
        sources, targets = aligned["source_length"][row], aligned["target_length"][row]
        weights = aligned["attention"][row]
        np.testing.assert_allclose(weights[:targets, :sources].sum(1), 1, atol=1e-5)
        assert not weights[targets:].any()
        assert not weights[:, sources:].any()


def test_translate_keeps_the_order_of_lines_and_names_those_that_were_cut(trained):
    options = {"beam_size": BEAM, "length_penalty": 0.5}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".* cut at ")
        alone = [trained.translate([sentence], **options)[0] for sentence in SENTENCES]
    with pytest.warns(UserWarning, match="Line 151 was cut"):
        together = trained.translate([*SENTENCES * 50, "eins " * 100], **options)
    assert together[:-1] == alone * 50
    with pytest.raises(InputError, match="not one string"):
        trained.translate("eins", **options)


@pytest.mark.parametrize(
    "setting", [{"beam_size": 0}, {"beam_size": 65}, {"max_length": 1}, {"length_penalty": np.nan}]
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Decoding(**{"beam_size": 2, "max_length": 10, **setting})


def test_the_float32_copy_of_a_mixed_model_follows_its_weights(corpus):
    model = toy_model(corpus, dtype="mixed_bfloat16")
    for seed in (0, 1):
        copy = randomize(model, seed).inference.model()
        assert copy.compute_dtype == "float32"
        for pair in zip(copy.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_array_equal(*pair)
