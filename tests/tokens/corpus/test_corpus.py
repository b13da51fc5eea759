"""Aligned files, Python objects, and what a `Corpus` does once it is read."""

import copy
import gc
import gzip
import io
import os
import pickle
import random
import tracemalloc
import unicodedata
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ss_keras.errors import InputError
from ss_keras.tokens.corpus import MAX_LINE_CHARACTERS, Corpus, read_lines

PAIRS = [("Tür", "door"), ("NULL", "NA"), ("Ein Hund.", "A dog.")]
SOURCE = "Tür\nNULL\nEin Hund.\n"
TARGET = "door\nNA\nA dog.\n"


@pytest.fixture
def read(tmp_path):
    def read(source, target=TARGET, **options):
        paths = tmp_path / "a.de", tmp_path / "a.en"
        for path, content in zip(paths, (source, target), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Corpus.from_files(*paths, **options)

    return read


def numbered(count):
    return Corpus.from_lists((f"s{i}" for i in range(count)), (f"t{i}" for i in range(count)))


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + SOURCE,
        SOURCE.replace("\n", "\r\n"),
        SOURCE.replace("\n", " \t\n"),
        SOURCE.rstrip(),
        SOURCE + "\n \n",
        unicodedata.normalize("NFD", SOURCE),
        SOURCE.encode("utf-16"),
    ],
)
def test_a_messy_file_reads_as_the_clean_one(read, source, caplog):
    corpus = read(source)
    assert list(corpus) == PAIRS
    assert corpus.fingerprint == read(SOURCE).fingerprint
    assert corpus.skipped == {}
    assert not caplog.records


@pytest.mark.parametrize("character", "\u2028\u2029\x85\f\v\r\t\x1c\0")
def test_only_a_line_feed_ends_a_line(read, character):
    assert list(read(f"ein{character}Hund\nc\n", "x\ny\n")) == [
        (f"ein{character}Hund", "x"),
        ("c", "y"),
    ]


def test_skipped_pairs_are_counted_and_reported_once(read, caplog):
    longest = "x" * MAX_LINE_CHARACTERS
    corpus = read(f"a\n\n\nd\n{longest * 20}\n{longest}\r\n\n", "1\n2\n\n\n5\n6\n\n\n")
    assert list(corpus) == [("a", "1"), (longest, "6")]
    assert corpus.skipped == {
        "one side is blank": 2,
        "both sides are blank": 1,
        "over 10,000 characters": 1,
    }
    [message] = caplog.messages
    assert "2 rows (one side is blank, first at line 2)" in message


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\n", TARGET, r"a\.de has 2 lines and .*a\.en has 3"),
        ("a\nb\n\n", TARGET, r"has 2 lines and .* has 3"),
        ("", "", "no usable pair"),
        (SOURCE.replace("\n", "\r"), TARGET, r"a\.de .*carriage return"),
        ("abc\r" * 9000, TARGET, "carriage return"),
        (b"a\n" * 9000 + b"T\xfcr\n", "b\n" * 9001, r"a\.de, line 9001: .*UTF-8.*`encoding`"),
        (SOURCE.encode("utf-16")[:-1], TARGET, r"line 3: .*not UTF-16"),
        ("a\nb\nc".encode("utf-16-le"), TARGET, r"line 1: .*`encoding`"),
    ],
    ids=["short", "padded", "empty", "cr", "long-cr", "latin-1", "cut-utf-16", "utf-16-no-bom"],
)
def test_bad_files_are_refused_by_cause(read, source, target, message):
    with pytest.raises(InputError, match=message):
        read(source, target)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252", "cp850", "utf_7"])
def test_a_named_encoding(read, encoding):
    assert list(read(SOURCE.encode(encoding), TARGET.encode(encoding), encoding=encoding)) == PAIRS


@pytest.mark.parametrize("encoding", ["klingon", "base64", "utf-16"])
def test_a_wrong_encoding(read, encoding):
    with pytest.raises(InputError, match="`encoding`"):
        read(SOURCE, encoding=encoding)


def test_gzip_and_unreadable_paths(tmp_path):
    packed = gzip.compress(SOURCE.encode())
    for name, content in ("a.GZ", packed), ("cut.gz", packed[:-9]), ("plain.gz", b"text\n"):
        (tmp_path / name).write_bytes(content)
    target = tmp_path / "target"
    target.write_text(TARGET)
    assert list(Corpus.from_files(tmp_path / "a.GZ", target)) == PAIRS
    for name, cause in (
        ("cut.gz", "ended"),
        ("plain.gz", "gzip"),
        ("a.*", "No such"),
        (".", "folder"),
    ):
        with pytest.raises(InputError, match=cause):
            Corpus.from_files(tmp_path / name, target)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, b"a\tb\n")
    os.close(writer)
    corpus = Corpus.from_table(f"/dev/fd/{reader}")
    os.close(reader)
    assert list(corpus) == list(corpus) == [("a", "b")]


def test_read_lines_gives_one_string_for_each_line():
    stream = io.BytesIO(f"\ufeff a\r\n\nb\u2028c\rd\n{'é' * 99_999}\n\nend".encode())
    lines = list(read_lines(stream, "input"))
    assert lines == [" a", "", "b\u2028c\rd", "é" * MAX_LINE_CHARACTERS, "", "end"]
    assert {type(line) for line in lines} == {str}
    assert not stream.closed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_overrides_the_named_encoding(encoding):
    stream = io.BytesIO("\ufeffTür\r\n上\n".encode(encoding))
    assert list(read_lines(stream, "input", "cp1252")) == ["Tür", "上"]


def test_read_lines_does_not_wait_for_more_input():
    reader, writer = os.pipe()
    with open(reader, "rb") as stream, open(writer, "wb", buffering=0) as keyboard:
        lines = read_lines(stream, "input")
        for text in "a", "", "b":
            keyboard.write(f"{text}\n".encode())
            assert next(lines) == text


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text(), st.text())))
def test_any_text_comes_back_clean(pairs):
    pairs = [*pairs, ("ÿ\n\0", "\U0001f600")]
    cleaned = [
        tuple(unicodedata.normalize("NFC", side.removeprefix("\ufeff").strip()) for side in pair)
        for pair in pairs
    ]
    assert list(Corpus.from_lists(*zip(*pairs, strict=True))) == list(filter(all, cleaned))


def test_lists_with_missing_values_and_bytes():
    corpus = Corpus.from_lists(["Tür".encode(), None, "c"], ["door", "b", float("nan")])
    assert list(corpus) == PAIRS[:1]
    assert sum(corpus.skipped.values()) == 2


@pytest.mark.parametrize(
    ("sources", "targets", "message"),
    [
        ("ab", ["a", "b"], "`sources` takes a list"),
        (["a"], {"a"}, "`targets` takes a list"),
        (["a"], ["a", "b", "c"], "has 1 items and `targets` has 3"),
        (["a", ["b"]], ["a", "b"], "Row 2: the source must be a string"),
        (["a"], [b"\xff"], "Row 1: the target is not UTF-8"),
        (["a", "\ud800"], ["a", "b"], "row 2: .*surrogate"),
    ],
)
def test_bad_lists(sources, targets, message):
    with pytest.raises(InputError, match=message):
        Corpus.from_lists(sources, targets)


def test_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame([*PAIRS, ("x", pandas.NA)], columns=["de", "en"], index=[9, 7, 5, 3])
    assert list(Corpus.from_dataframe(frame)) == PAIRS
    with pytest.raises(InputError, match=r"has 3 columns.*'Tür'.*source_column"):
        Corpus.from_dataframe(frame.reset_index())
    corpus = Corpus.from_dataframe(frame.reset_index(), source_column="DE", target_column=3)
    assert list(corpus) == PAIRS
    assert sum(corpus.skipped.values()) == 1
    frame = pandas.DataFrame({"output": ["ran", "go"], "verb": ["run", "go"], "tag": ["PST", None]})
    corpus = Corpus.from_dataframe(frame, source_column=["verb", np.int64(3)])
    assert list(corpus) == [("run PST", "ran"), ("go", "go")]
    assert list(Corpus.from_dataframe(frame[["output", "verb"]])) == [("run", "ran"), ("go", "go")]


def test_tf_dataset():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((SOURCE.splitlines(), TARGET.splitlines()))
    assert list(Corpus.from_dataset(dataset)) == PAIRS
    assert list(Corpus.from_dataset(dataset.batch(2))) == PAIRS
    with pytest.raises(InputError, match="infinite"):
        Corpus.from_dataset(dataset.repeat())
    for wrong in tf.data.Dataset.range(3), dataset.batch(1).batch(1), PAIRS:
        with pytest.raises(InputError, match=r"\(source, target\) strings"):
            Corpus.from_dataset(wrong)


def test_iterators_are_independent_and_outlive_the_corpus():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        corpus = numbered(600)
        first, second = iter(corpus), iter(copy.deepcopy(corpus))
        del corpus
        next(second)
        sources = [(a[0], b[0]) for a, b in zip(first, second, strict=False)]
        del first, second
        gc.collect()
    assert sources == [(f"s{i}", f"s{i + 1}") for i in range(599)]
    assert not [warning for warning in caught if warning.category is ResourceWarning]


@pytest.mark.parametrize(("last_line", "limit"), [(0, 1_000_000), (30_000_000, 10_000_000)])
def test_memory_grows_with_neither_the_corpus_nor_a_line(tmp_path, last_line, limit):
    path = tmp_path / "big.tsv"
    path.write_text("".join(f"{i:0300}\tb\n" for i in range(5_000)) + "x" * last_line)
    tracemalloc.start()
    try:
        train, _ = Corpus.from_table(path).hold_out(10)
        train.sample(10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(train) == 4_990
    assert peak < limit


def test_the_fingerprint_sees_order_and_boundaries():
    lists = (["ab", "x"], ["c", "y"]), (["a", "x"], ["bc", "y"]), (["x", "ab"], ["y", "c"])
    assert len({Corpus.from_lists(*sides).fingerprint for sides in lists}) == 3


def test_sample():
    corpus = numbered(1000)
    assert corpus.sample(1000) == corpus.sample(5000) == list(corpus)
    sample = corpus.sample(400, seed=1)
    assert sample == corpus.sample(400, seed=1) != corpus.sample(400, seed=2)
    assert len(set(sample) & set(corpus)) == 400
    quarters = Counter(int(source[1:]) // 250 for source, _ in sample)
    assert all(70 < quarters[quarter] < 130 for quarter in range(4))


def test_hold_out_keeps_the_rows_of_a_source_together():
    corpus = Corpus.from_lists([str(i % 400) for i in range(800)], map(str, range(800)))
    train, valid = corpus.hold_out(100)
    assert (len(train), len(valid), len(valid.references())) == (600, 200, 100)
    assert not train.references().keys() & valid.references().keys()
    assert sorted([*train, *valid]) == sorted(corpus)
    assert 30 < sum(int(source) < 200 for source in valid.references()) < 70
    assert list(valid) == list(corpus.hold_out(100)[1]) != list(corpus.hold_out(100, seed=1)[1])


@pytest.mark.parametrize("count", [0, 0.5, 2, 3])
def test_hold_out_leaves_no_part_empty(count):
    with pytest.raises(InputError):
        Corpus.from_lists(["a", "a", "b"], ["1", "2", "3"]).hold_out(count)


def test_references():
    references = Corpus.from_lists(["b", "a", "b"], ["1", "2", "3"]).references()
    assert list(references.items()) == [("b", ["1", "3"]), ("a", ["2"])]


def test_pickling():
    corpus = Corpus.from_lists(["Tür", ""], ["door", "x"])
    copied = pickle.loads(pickle.dumps(corpus))
    assert list(copied) == PAIRS[:1]
    assert (copied.fingerprint, copied.skipped) == (corpus.fingerprint, corpus.skipped)


def test_numpy_integers_are_counts_and_seeds():
    corpus, three, one = numbered(10), np.int64(3), np.int32(1)
    assert corpus.sample(three, one) == corpus.sample(3, 1)
    assert list(corpus.hold_out(three, one)[1]) == list(corpus.hold_out(3, 1)[1])


def sentences(count):
    """Sources, and targets of about twice their length."""
    draw = random.Random(0)
    sizes = [draw.randint(10, 80) for _ in range(count)]
    return ["s" * n for n in sizes], ["t" * round(n * draw.uniform(1.7, 2.3)) for n in sizes]


@pytest.mark.parametrize(
    ("source_blanks", "target_blanks", "message"),
    [
        ([3], [12], r"line 3 of .*a\.de and line 12 of .*a\.en"),
        ([390], [2], r"line 2 of .*a\.en and line 390 of .*a\.de"),
        ([3, 4], [20, 21], r"line 4 of .*a\.de and line 20 of .*a\.en"),
    ],
)
def test_lines_that_blanks_have_shifted_are_refused(read, source_blanks, target_blanks, message):
    sides = sentences(400)
    for side, blanks in zip(sides, (source_blanks, target_blanks), strict=True):
        for number in blanks:
            side.insert(number - 1, "")
    with pytest.raises(InputError, match=message):
        read(*map("\n".join, sides))
    with pytest.raises(InputError, match="show a shift"):
        Corpus.from_lists(*sides)


@pytest.mark.parametrize("related", [True, False])
def test_missing_translations_are_not_a_shift(related):
    sources, targets = sentences(1000)
    if not related:
        targets.reverse()
    sources[::20] = targets[9::20] = [""] * 50
    assert len(Corpus.from_lists(sources, targets)) == 900
