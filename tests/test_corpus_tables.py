"""TSV, CSV and JSON Lines, as people and spreadsheets save them."""

import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ss_keras.corpus import Corpus
from ss_keras.errors import InputError

PAIRS = [("Tür, zu", "door"), ("NULL", "NA")]
TSV = "Tür, zu\tdoor\nNULL\tNA\n"
CSV = '"Tür, zu",door\nNULL,NA\n'
WITH_ID = "id\tde\ten\n1\tTür, zu\tdoor\n2\tNULL\tNA\n"
JSONL = '{"de": "Tür, zu", "en": "door"}\n{"en": "NA", "de": "NULL"}\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, text, **options):
        content = text.encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return Corpus.from_table(folder / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", TSV),
        ("a.txt", "\n" + TSV.replace("\n", "\tCC-BY\n\t\t\n")),
        ("a.tsv", TSV.replace("\n", "\tde\ten\n")),
        ("a.tsv", "My words\n\nword\tpronunciation\n" + TSV),
        ("a.tsv", "sourceText\tTarget (en-US)\tnotes\n" + TSV),
        ("a.tsv", "".join(f"\ufeffde\ten\n{row}\n" for row in TSV.splitlines())),
        ("a.CSV.gz", CSV),
        ("a.csv", "\ufeffGerman,English\r\n" + CSV.replace("\n", "\r\n").rstrip()),
        ("a.csv", "Words,\n,\nsource,target\n" + CSV),
        ("a.csv", "Words, 2024, final\nde;en\nTür, zu;door\nNULL;NA\n"),
        ("a.csv", "Tür, zu;door\nNULL;NA\n"),
        ("a.csv", "sep=|\nTür, zu|door\nNULL|NA\n"),
        ("a.csv", '"Tür, zu"\t"door"\n"NULL"\t"NA"\n'),
        ("a.jsonl", JSONL),
        ("a.jsonl", '{"en": "lost"}\n\n' + JSONL),
        ("a.jsonl", '["de", "en"]\n["Tür, zu", "door"]\n["x", null]\n["NULL", "NA"]\n'),
        ("a.jsonl", JSONL.replace("{", '{"id": 1, "translation": {').replace("}", "}}")),
        ("a.jsonl", JSONL.replace('"de"', '"src"').replace('"en"', '"id": 1, "tgt"')),
    ],
)
def test_the_same_pairs_however_saved(read, name, text):
    assert list(read(name, text)) == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.tsv", WITH_ID, {"source_column": "DE", "target_column": "En"}),
        ("a.tsv", WITH_ID, {"source_column": "2", "target_column": 3}),
        ("a.tsv", "Title\nleft\tright\n" + TSV, {"header": True}),
        ("a.tsv", "Made by\tme\nleft\tright\n" + TSV, {"source_column": "left"}),
        ("a.csv", "Made by,me\nde,en\n" + CSV, {"header": True}),
        ("a.tsv", "door\tTür, zu\nNA\tNULL\n", {"source_column": 2}),
        ("a.jsonl", JSONL.replace("{", '{"n": [1], '), {"source_column": 2, "target_column": "EN"}),
    ],
)
def test_options(read, name, text, options):
    assert list(read(name, text, **options)) == PAIRS


@pytest.mark.parametrize(
    "row",
    [("SOURCE", "S AO R S"), ("German", "Deutsch"), ("word", "Wort"), ("Text.", "It."), ("1", "a")],
)
def test_row_one_is_data_unless_it_is_a_header(read, row):
    assert list(read("a.tsv", "\t".join(row) + "\n" + TSV)) == [row, *PAIRS]


def test_no_header(read):
    assert list(read("a.csv", "de,en\n" + CSV, header=False)) == [("de", "en"), *PAIRS]


def test_tsv_has_no_quoting(read, caplog):
    assert list(read("a.tsv", '"Hi\tx\n"a" b\t"c"\n')) == [('"Hi', "x"), ('"a" b', '"c"')]
    assert not caplog.records
    assert list(read("a.tsv", TSV + '"a ""b"""\tc\n'))[-1] == ('"a ""b"""', "c")
    assert "line 3 looks quoted by a spreadsheet" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.txt", CSV, {}, "has no tabs"),
        ("a.csv", "a|b\n" * 20 + "a, b|c\n", {}, "no commas or semicolons"),
        ("a.csv", "a, b;c\n", {}, "commas as at semicolons.*sep="),
        ("a.csv", CSV + "Ja, gut,fine\n", {}, "line 3 has 3 cells.*shifted"),
        ("a.tsv", "de\ten\n1\ta\tb\n", {}, "line 2 has 3 cells"),
        ("a.csv", CSV + '"open,x\nb,c\n', {}, "line 3: a quoted cell"),
        ("a.csv", CSV + "de,en\n", {}, "line 3 looks like a header.*--no-header"),
        ("a.tsv", WITH_ID, {}, "Column 1 .* id column.*--source-column"),
        ("a.csv", ",left,right\n0,a,b\n1,c,d\n", {}, "Column 1 .* id column"),
        ("a.csv", "s-1,a,b\ns-2,c,d\n", {}, "Column 1 .* id column"),
        ("a.tsv", "target\tsource\n" + TSV, {}, "calls source and target"),
        ("a.tsv", WITH_ID, {"source_column": "fr"}, "no columns named 'fr'.*'id', 'de', 'en'"),
        ("a.tsv", TSV, {"source_column": "de", "header": False}, "no header"),
        ("a.tsv", TSV, {"source_column": 0}, "from 1 to 2"),
        ("a.tsv", TSV, {"target_column": 3}, "from 1 to 2"),
        ("a.tsv", TSV, {"source_column": 1, "target_column": 1}, "both source and target"),
        ("a.tsv", "de\ten\n", {}, "no usable pair"),
        ("a.jsonl", JSONL + '{"de": \n', {}, "line 3: .*JSON"),
        ("a.jsonl", JSONL + '["a", "b"]\n', {}, "line 3: .*mixes"),
        ("a.jsonl", JSONL + '{"de": ["a"], "en": "b"}\n', {}, "line 3: expected text"),
        ("a.jsonl", JSONL + '{"de": "\\ud800", "en": "b"}\n', {}, "line 3: .*surrogate"),
        ("a.jsonl", '{"de": "a"}\n', {}, "needs two columns"),
    ],
)
def test_ambiguous_or_broken_tables_are_refused_by_cause(read, name, text, options, message):
    with pytest.raises(InputError, match=message):
        read(name, text, **options)


def test_every_skipped_row_is_counted(read):
    corpus = read("a.tsv", f"Title\nde\ten\n{TSV}\nalone\nx\t\n{'y' * 20_000}\tz\n\n\t\n")
    assert list(corpus) == PAIRS
    assert corpus.skipped == {
        "above the header": 1,
        "both sides are blank": 1,
        "too few cells": 1,
        "one side is blank": 1,
        "over 10,000 characters": 1,
    }


@pytest.mark.parametrize("row", ['"{}",b', '"{}\nx,y",b', '"x\n{}",b', 'a,"x\n{}\ny,z"'])
def test_a_long_line_in_a_quoted_cell_skips_just_its_row(read, row):
    corpus = read("a.csv", f"de,en\n{row.format('x' * 200_000)}\n{CSV}")
    assert list(corpus) == PAIRS
    assert corpus.skipped == {"over 10,000 characters": 1}


def test_a_lone_carriage_return_does_not_end_a_csv_row(read):
    assert list(read("a.csv", "a\rb,c\n" + CSV)) == [("a\rb", "c"), *PAIRS]


CELLS = st.text('ab,;" \t\n\u2028', max_size=6).map("x{}y".format)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;"))
def test_what_the_csv_module_writes_comes_back(read, pairs, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("source", "target"), *pairs])
    assert list(read("a.csv", text.getvalue())) == pairs


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.tsv", 'Hund\tdog\n"Ja, gut"\t"Yes, fine"\n', "line 2 looks quoted"),
        ("a.tsv", 'Hund\tdog\nEr kam.\t"He came.\nShe left."\n', "line 2 looks quoted"),
        ("a.csv", 'Hund,dog\n"Hallo,Hello\nJa,Yes\nTschüss",Bye\n', "lines 2 to 4 are read as one"),
    ],
)
def test_doubtful_quoting_gets_a_warning(read, caplog, name, text, warning):
    read(name, text)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Ja, gut;Yes, fine;n\nNein, danke;No, thanks\nHallo, du;Hi, you\n", "as well"),
        ("a.tsv", "Hund\tdog\rKatze\tcat\n", "carriage return"),
        ("a.xlsx", "PK", "spreadsheet"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(name, text)


@pytest.mark.parametrize("side", ["source", "target"])
def test_naming_one_column_finds_the_other_by_its_role(read, side):
    corpus = read("a.csv", "domain,source,target\nnews,Hund,dog\n", **{f"{side}_column": side})
    assert list(corpus) == [("Hund", "dog")]


def test_a_header_may_name_a_word_of_the_list(read):
    corpus = read("a.tsv", "word\tpronunciation\nword\tW ER D\nwork\tW ER K\nworm\tW ER M\n")
    assert [source for source, _ in corpus] == ["word", "work", "worm"]
