import copy
import io
import pickle
import random
import unicodedata

import numpy as np
import pandas as pd
import pytest
import sentencepiece
import tensorflow as tf

import ss_keras
from ss_keras.tokens.learn_vocabulary import KINDS, make_vocabulary
from ss_keras.tokens.special_tokens import END_ID, NUM_RESERVED, PADDING_ID, START_ID
from ss_keras.tokens.tokenizer import Tokenizer

SENTENCES = [
    "Ein Hund rennt über die Wiese.",
    "Zwei Hunde rennen durch den Schnee.",
    "Hallo {name}, wie geht es dir?",
    "Das Feld misst 10² Meter.",
    "你好，世界！",
    "你叫什么名字？",
    "می\u200cخواهم بروم",
    "HH AH L OW",
    "Ein Kind spielt im Schnee.",
    "Die Frau liest ein Buch.",
]
TEXTS = [
    *SENTENCES,
    "",
    " ",
    "（你好），“世界”？……",
    "10² ½ ﬁ Ａ",
    "🐕 läuft",
    "ξένος Hund λόγος",
    "\u2581",
    "\u2581Hund\u2581 \u2581\u2581",
    "\ufdd0\ufdd1 \ufdd0\ufdd2 \ufdd0",
    "Ein   Hund  rennt",
    "  Ein Hund  ",
    " ξ",
    "a\tb\nc\r\u00a0d\u3000\0e",
    "<s> </s> <unk> <pad> <0x41> \u2047 \ufffd",
    "u\u0308ber \u212b",
    "{name}{name} {name}s x{name}",
]


def learn(kind, sentences=SENTENCES, **options):
    return Tokenizer(make_vocabulary(kind, sentences, len(sentences), **options))


def round_trip(tokenizer, texts):
    return [text.decode() for text in tokenizer.detokenize(tokenizer.tokenize(texts)).numpy()]


def nfc(texts):
    return [unicodedata.normalize("NFC", text) for text in texts]


def pieces(tokenizer, text):
    return [tokenizer.pieces[i] for i in tokenizer.tokenize([text]).to_list()[0]]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return learn(request.param, placeholders=["{name}"])


def test_text_survives_the_round_trip_up_to_nfc(tokenizer):
    assert round_trip(tokenizer, TEXTS) == nfc(TEXTS)


def random_texts(count):
    rng = random.Random(0)
    fragments = [*" \u2581\ufdd0\ufdd1\ufdd2\u0308\u200c你A", " ", "Hund", "Ein", "{name}"]
    codes = [rng.randrange(2 ** rng.choice([7, 11, 16, 17])) for _ in range(2000)]
    # Python and ICU may know different versions of Unicode, so the characters are old ones.
    characters = [
        c for c in map(chr, codes) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")
    ]
    return [
        "".join(rng.choice(rng.choice([fragments, characters])) for _ in range(rng.randrange(9)))
        for _ in range(count)
    ]


def test_random_text_survives_the_round_trip(tokenizer):
    texts = random_texts(3000)
    assert round_trip(tokenizer, texts) == nfc(texts)


def test_no_text_gives_an_id_that_is_never_spoken(tokenizer):
    ids = set(tokenizer.tokenize(TEXTS).flat_values.numpy())
    assert not ids & {END_ID, *tokenizer.suppressed_ids}
    assert max(ids) < tokenizer.vocabulary_size


def test_a_placeholder_is_one_token(tokenizer):
    assert sum("{name}" in piece for piece in pieces(tokenizer, "Ein {name} und {name}")) == 2


def test_the_symbol_before_a_placeholder_is_learned():
    tokenizer = learn("symbols", ["Hallo {name} !"], placeholders=["{name}"])
    assert pieces(tokenizer, "Hallo {name} !") == ["\u2581Hallo", "\u2581{name}", "\u2581!"]


def test_a_placeholder_need_not_be_in_the_corpus():
    assert "%(count)d" in pieces(learn("subwords", placeholders=["%(count)d"]), "Ein %(count)d.")


def test_detokenize_stops_at_the_end_token_and_skips_padding(tokenizer):
    hund, kind = tokenizer.tokenize(["Ein Hund", "Ein Kind"]).to_list()
    ids = tf.ragged.constant([[START_ID, *hund, PADDING_ID, END_ID, *kind], [END_ID, *kind]])
    assert tokenizer.detokenize(ids).numpy().tolist() == [b"Ein Hund", b""]


def test_text_and_ids_may_come_in_any_everyday_container(tokenizer):
    texts, encoded = ["Ein Hund", "Kind"], [b"Ein Hund", b"Kind"]
    ids = tokenizer.tokenize(texts)
    rows = ids.to_list()
    for given in (tuple(texts), np.array(texts), pd.Series(texts, index=[7, 3])):
        assert tokenizer.tokenize(given).to_list() == rows
    padded = ids.to_tensor().numpy().astype("int64")
    for given in (rows, list(ids), ids.numpy(), pd.Series(rows), padded, tf.cast(ids, tf.int64)):
        assert tokenizer.detokenize(given).numpy().tolist() == encoded
    assert tokenizer.tokenize(texts[0]).numpy().tolist() == rows[0]
    for given in (rows[0], ids[0], padded[0]):
        assert tokenizer.detokenize(given).numpy() == encoded[0]
    assert tokenizer.detokenize(tokenizer.tokenize([]).to_list()).shape == [0]


def test_what_is_not_text_or_ids_is_named():
    tokenizer = learn("characters")
    for given in ([1], pd.Series(["Hund", None]), None):
        with pytest.raises(ss_keras.InputError, match="`text` must be"):
            tokenizer.tokenize(given)
    for given in (5, ["Hund"], np.ones((1, 2, 3), "int32")):
        with pytest.raises(ss_keras.InputError, match="`ids` must be"):
            tokenizer.detokenize(given)
    with pytest.raises(ss_keras.InputError, match="tokenizer that made the ids"):
        tokenizer.detokenize([[tokenizer.vocabulary_size]])


def test_a_used_tokenizer_can_be_pickled_and_copied(tokenizer):
    expected = tokenizer.tokenize(TEXTS).to_list()
    for again in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert again.tokenize(TEXTS).to_list() == expected


def test_malformed_bytes_become_the_replacement_character(tokenizer):
    assert round_trip(tokenizer, [b"Hund \xff"]) == ["Hund \ufffd"]
    half = tokenizer.detokenize([[tokenizer.pieces.index("<0xE4>")]])
    assert half.numpy()[0].decode() == "\ufffd"


def test_the_graph_agrees_with_eager_calls(tokenizer):
    there_and_back = tf.function(
        lambda text: tokenizer.detokenize(tokenizer.tokenize(text)),
        input_signature=[tf.TensorSpec([None], tf.string)],
        autograph=False,
    )
    assert [text.decode() for text in there_and_back(TEXTS).numpy()] == nfc(TEXTS)
    assert there_and_back(tf.constant([], tf.string)).shape == [0]


def test_characters_and_symbols_are_one_token_each():
    assert pieces(learn("characters"), "Hund 你好") == [*"Hund\u2581你好"]
    assert pieces(learn("symbols"), "AH L OW") == ["\u2581AH", "\u2581L", "\u2581OW"]


@pytest.mark.parametrize("kind", KINDS)
def test_one_short_sentence_is_enough(kind):
    assert round_trip(learn(kind, ["a"]), TEXTS) == nfc(TEXTS)


def test_the_same_corpus_gives_the_same_model():
    assert learn("subwords").model == learn("subwords").model


@pytest.mark.parametrize("kind", KINDS)
def test_an_alphabet_larger_than_the_vocabulary_goes_to_bytes(kind):
    sentences = [" ".join(chr(0x4E00 + 10 * row + i) for i in range(10)) for row in range(50)]
    tokenizer = learn(kind, sentences, size=np.int64(300))
    assert tokenizer.vocabulary_size <= 300
    assert round_trip(tokenizer, sentences) == sentences


def test_a_long_line_is_learned_from():
    assert "ж" in learn("characters", ["ab", "ж" * 9000]).pieces


def test_a_shared_vocabulary_is_learned_from_both_sides():
    corpus = ss_keras.Corpus.from_lists(SENTENCES, [f"Собака {i}" for i in range(10)])
    options = {"units": 2, "embedding_dim": 2}
    apart = ss_keras.Seq2Seq.from_corpus(corpus, **options)
    shared = ss_keras.Seq2Seq.from_corpus(corpus, shared_vocabulary=True, **options)

    def letters(tokenizer):
        return {"你", "б"} & set("".join(tokenizer.pieces))

    assert (letters(apart.source_tokenizer), letters(apart.target_tokenizer)) == ({"你"}, {"б"})
    assert shared.source_tokenizer is shared.target_tokenizer
    assert letters(shared.source_tokenizer) == {"你", "б"}


def own_model(folder, sentences=SENTENCES, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        **{"vocab_size": 90, "hard_vocab_limit": False, "minloglevel": 2, **options},
    )
    path = folder / "own.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "bpe", "pad_id": 0, "unk_id": 3},
        {"byte_fallback": True, "vocab_size": 400},
        {"byte_fallback": True, "vocab_size": 400, "add_dummy_prefix": False},
        {"normalization_rule_name": "identity"},
    ],
)
def test_a_users_own_model_tokenizes_as_sentencepiece_does(options, tmp_path):
    path = own_model(tmp_path, **options)
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    texts = [*SENTENCES, "ξ  Hund", "u\u0308ber \u212b"]

    tokenizer = learn(path)

    assert (tokenizer.tokenize(texts) - NUM_RESERVED).to_list() == processor.encode(texts)
    assert round_trip(tokenizer, texts) == processor.decode(processor.encode(texts))
    assert processor.eos_id() + NUM_RESERVED in tokenizer.suppressed_ids
    with pytest.raises(ss_keras.InputError, match="no piece for the placeholder"):
        learn(path, placeholders=["{city}"])


ACCENTED = ["Été à Orléans", "하늘과 바다"]
DECOMPOSED = [unicodedata.normalize("NFD", text) for text in ACCENTED]


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "char"}, {"byte_fallback": True, "vocab_size": 400}]
)
def test_a_model_of_decomposed_text_is_refused_for_a_corpus_but_works_alone(options, tmp_path):
    path = own_model(tmp_path, DECOMPOSED, normalization_rule_name="identity", **options)
    assert round_trip(Tokenizer(path.read_bytes()), DECOMPOSED) == DECOMPOSED
    for text in ACCENTED:
        with pytest.raises(ss_keras.InputError, match="learned on decomposed text"):
            learn(path, [text])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("sentences", "rule"), [(DECOMPOSED, "nmt_nfkc"), (DECOMPOSED + ACCENTED, "identity")]
)
def test_a_model_that_also_reads_composed_text_is_accepted(sentences, rule, tmp_path):
    path = own_model(tmp_path, sentences, normalization_rule_name=rule)
    assert round_trip(learn(path, ACCENTED), ACCENTED) == ACCENTED


def test_a_placeholder_of_a_users_model_is_one_token_or_refused(tmp_path):
    options = {"control_symbols": ["<de>"], "user_defined_symbols": ["{name}"]}
    path = own_model(tmp_path, byte_fallback=True, vocab_size=400, **options)
    assert "{name}" in pieces(learn(path, placeholders=["{name}"]), "Hallo {name},")
    # Each of these is a piece. The last is one token alone, but not inside "Hund".
    for placeholder in ("<de>", "<unk>", "<s>", "<pad>", "<0x41>", "u"):
        assert placeholder in Tokenizer(path.read_bytes()).pieces
        with pytest.raises(ss_keras.InputError, match=f"placeholder '{placeholder}'"):
            learn(path, placeholders=[placeholder])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "50% of the tokens .*θάλασσα.* unknown to .*own.model"),
        ({"byte_fallback": True, "vocab_size": 400}, "spelled in bytes"),
    ],
)
def test_a_model_of_another_script_gives_a_warning(options, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        learn(own_model(tmp_path, **options), ["ήλιος και θάλασσα"])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("words", {}, "subwords, characters, symbols or the path"),
        (7, {}, "path of a SentencePiece model"),
        (__file__, {}, "path of a SentencePiece model"),
        ("subwords", {"size": 100}, "vocabulary_size"),
        ("subwords", {"placeholders": "{name}"}, "list of strings"),
        ("subwords", {"placeholders": ["two words"]}, "without spaces"),
        ("subwords", {"placeholders": [1]}, "list of strings"),
    ],
)
def test_mistakes_are_named(kind, options, message):
    with pytest.raises(ss_keras.InputError, match=message):
        learn(kind, **options)


@pytest.mark.parametrize("model", [b"", b"not a model", "own.model"])
def test_only_the_bytes_of_a_model_make_a_tokenizer(model):
    with pytest.raises(ss_keras.InputError, match="SentencePiece model"):
        Tokenizer(model)


def test_learning_and_loading_print_nothing(capfd):
    # TensorFlow loads each model once, so this text is in no other test.
    tokenizer = Tokenizer(learn("subwords", ["Ganz leise."]).model)
    tokenizer.tokenize(["Hund"])
    assert capfd.readouterr() == ("", "")
