"""Scores agree with sacreBLEU, and with error rates that are counted by hand."""

import pytest
import sacrebleu

from ss_keras.errors import InputError
from ss_keras.scoring import score

TRANSLATIONS = ["A dog runs over the green grass.", "two men sit on a bench."]
REFERENCES = ["A dog runs across the green grass.", "Two men sit on a long bench."]


def test_one_reference_equals_sacrebleu():
    scores = score(TRANSLATIONS, REFERENCES)
    bleu, chrf = sacrebleu.BLEU(), sacrebleu.CHRF()
    assert scores.bleu == bleu.corpus_score(TRANSLATIONS, [REFERENCES]).score
    assert scores.chrf == chrf.corpus_score(TRANSLATIONS, [REFERENCES]).score
    assert scores.bleu_signature == str(bleu.get_signature())
    assert scores.chrf_signature == str(chrf.get_signature())
    assert scores.length_ratio == pytest.approx(15 / 16)


def test_rows_may_differ_in_their_number_of_references():
    scores = score(TRANSLATIONS, [[REFERENCES[0], "A dog.", TRANSLATIONS[0]], TRANSLATIONS[1]])
    assert (scores.bleu, scores.chrf) == pytest.approx((100, 100))
    assert (scores.word_error_rate, scores.symbol_error_rate) == (0, 0)
    assert "nrefs:var" in scores.bleu_signature


def test_error_rates_use_the_nearest_reference():
    scores = score(
        ["R  EH D", "K AE T", "", "AH"],
        [["R IY D", "R EH D"], ["K AE T S", "D AO G"], "AY", ["EY", "AH N"]],
    )
    assert scores.word_error_rate == 75
    assert scores.symbol_error_rate == pytest.approx(100 * (0 + 1 + 1 + 1) / (3 + 4 + 1 + 2))


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("Tom每天早上都去公园跑步。", "zh"),
        ("私は毎朝公園を走ります。", "char"),
        ("ฉันวิ่งในสวนทุกเช้า", "char"),
    ],
)
def test_text_without_spaces(reference, tokenizer):
    assert score([reference], [reference]).bleu == pytest.approx(100)
    scores = score([reference[:-1]], [reference])
    assert f"tok:{tokenizer}" in scores.bleu_signature
    assert 80 < scores.bleu < 100
    assert scores.symbol_error_rate == pytest.approx(100 / len(reference))


@pytest.mark.parametrize("reference", ["The sign says 北京 in red.", "나는 매일 아침 달린다."])
def test_text_with_spaces_keeps_the_default_tokenizer(reference):
    assert "tok:13a" in score([reference], [reference]).bleu_signature


def test_lowercase_applies_to_every_score():
    scores = score([text.upper() for text in REFERENCES], REFERENCES, lowercase=True)
    assert (scores.bleu, scores.chrf, scores.word_error_rate) == pytest.approx((100, 100, 0))


def test_tokenised_text_gets_no_warning(caplog):
    texts = ["a dog runs ."] * 101
    assert "tok:none" in score(texts, texts, tokenize="none").bleu_signature
    score(texts, texts)
    assert not caplog.records


def test_blank_translations_score_zero():
    scores = score(["", ""], REFERENCES)
    assert (scores.bleu, scores.chrf, scores.length_ratio) == (0, 0, 0)
    assert (scores.word_error_rate, scores.symbol_error_rate) == (100, 100)


@pytest.mark.parametrize(
    ("translations", "references", "options", "message"),
    [
        (TRANSLATIONS, REFERENCES[:1], {}, "has 2 rows and `references` has 1"),
        (TRANSLATIONS, [REFERENCES], {}, "transposed"),
        ("ab", ["a", "b"], {}, "`translations` takes a list"),
        (["a", "b"], "ab", {}, "`references` takes a list"),
        ([b"a"], ["a"], {}, r"`translations\[0\]` must be a string"),
        (["a"], [[]], {}, r"`references\[0\]` is empty"),
        ([], [], {}, "nothing to score"),
        (["a"], ["a"], {"tokenize": "flores200"}, "download"),
    ],
)
def test_mistakes(translations, references, options, message):
    with pytest.raises(InputError, match=message):
        score(translations, references, **options)
