"""TSV, CSV and JSON, as people and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ss_keras.errors import InputError
from ss_keras.tokens.corpus import Corpus

PAIRS = [("Tür, zu", "door"), ("NULL", "NA")]
TSV = "Tür, zu\tdoor\nNULL\tNA\n"
CSV = '"Tür, zu",door\nNULL,NA\n'
WITH_ID = "id\tde\ten\n1\tTür, zu\tdoor\n2\tNULL\tNA\n"
JSONL = '{"de": "Tür, zu", "en": "door"}\n{"en": "NA", "de": "NULL"}\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, text, **options):
        content = text if isinstance(text, bytes) else text.encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return Corpus.from_table(folder / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", TSV),
        ("a.txt", "\n" + TSV.replace("\n", "\t\n\t\t\n")),
        ("a.csv", ',"Tür, zu",,door,\n,NULL,,NA,\n'),
        (
            "a.txt",
            ("German\tEnglish\r\n" + CSV.replace(",d", "\td").replace(",N", "\tN")).encode(
                "utf-16"
            ),
        ),
        ("a.tsv", ("\ufeff" + TSV).encode("utf-16-be")),
        ("a.tsv", '"de"\t"en"\n"Tür, zu"\t"door"\n"NULL"\t"NA"\n'),
        ("a.tsv", "sep=\t\n" + TSV),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.jsonl.XZ", lzma.compress(JSONL.encode())),
        ("a[1]*.tsv", TSV),
        ("a.json", json.dumps([{"de": de, "en": en} for de, en in PAIRS], indent=2)),
        ("a.json", json.dumps([{"target": en, "source": de} for de, en in PAIRS])),
        ("a.json", json.dumps(PAIRS).encode("utf-16")),
        ("a.json", JSONL),
        ("a.tsv", "My words\n\nword\tpronunciation\n" + TSV),
        ("a.tsv", "sourceText\tTarget (en-US)\tnotes\n" + TSV),
        ("a.tsv", "".join(f"\ufeffde\ten\n{row}\n" for row in TSV.splitlines())),
        ("a.CSV.gz", CSV),
        ("a.csv", "\ufeffGerman,English\r\n" + CSV.replace("\n", "\r\n").rstrip()),
        ("a.csv", "Words,\n,\nsource,target\n" + CSV),
        ("a.csv", "Words, 2024, final\nde;en\nTür, zu;door\nNULL;NA\n"),
        ("a.csv", "Tür, zu;door\nNULL;NA\n"),
        ("a.csv", "Tür, zu|door\nNULL|NA\n"),
        ("a.csv", "Tür, zu ||| door\nNULL ||| NA\n"),
        ("a.csv", "de|en\nTür, zu|door\nNULL|NA\n"),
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
        ("a.tsv", WITH_ID, {"source_column": ["de"], "target_column": np.int64(3)}),
        ("a.tsv", TSV.replace("\n", "\tde\ten\n"), {"source_column": 1, "target_column": 2}),
        ("a.csv", "\ufeffde,en\n" + CSV, {"encoding": "cp1252"}),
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


@pytest.mark.parametrize("title", ["", "Phrases{} second draft\n"])
@pytest.mark.parametrize("prose", [",", ";"])
@pytest.mark.parametrize("separator", ["|", " | ", "^", "~", ":", "§"])
def test_punctuation_in_every_row_is_not_taken_for_the_separator(read, separator, prose, title):
    pairs = [(f"Ja{prose} um {hour} Uhr.", f"At {hour} then.") for hour in range(12)]
    rows = "".join(separator.join(pair) + "\n" for pair in pairs)
    with pytest.raises(InputError, match=r"splits as well.*sep="):
        read("a.csv", title.format(prose) + rows)
    assert list(read("a.csv", f"sep={separator.strip()}\n{rows}")) == pairs


def test_pipes_win_where_commas_are_ragged(read):
    pairs = [("Ja, gut.", "Yes, fine."), ("Nein, danke.", "No thanks."), ("Du, hallo.", "Hi.")]
    assert list(read("a.csv", "\n".join(map("|".join, pairs)))) == pairs


SENTENCES = [(f"Der Zug kommt um {n}.", f"The train is due at {n}.") for n in range(3)]
WORDS = [(f"{a}{b}t", f"{a}{b}ts") for a in "bchmr" for b in "aiou"]


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (("article", "highlights"), SENTENCES),
        (("Noisy line", "Clean line"), SENTENCES),
        (("english", "twi"), WORDS),
        (("Singular", "Plural"), WORDS),
        (("one_thing", "two_things"), WORDS),
        (("written", "spoken"), [(word, " ".join(word.upper())) for word, _ in WORDS]),
        (("informal", "formal"), [(f"a {x}", f"the {y}") for x, y in WORDS]),
        (("latin", "hanzi"), [(word, "猫") for word, _ in WORDS]),
    ],
)
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_header_of_unusual_names_never_becomes_a_pair(read, name, separator, names, pairs):
    text = "".join(separator.join(row) + "\n" for row in [names, *pairs])
    with pytest.raises(InputError, match=f"line 1 .'{names[0]}'.*`header=True`.*`header=False`"):
        read(name, text)
    with pytest.raises(InputError, match=r"line 2 .* could be a header"):
        read(name, f"A title{separator}\n{text}")
    assert list(read(name, text, header=True)) == pairs
    assert list(read(name, text, header=False)) == [names, *pairs]
    assert list(read(name, text.partition("\n")[2])) == pairs


def test_no_header(read):
    assert list(read("a.csv", "de,en\n" + CSV, header=False)) == [("de", "en"), *PAIRS]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.txt", CSV, {}, "have one cell"),
        ("a.csv", "a^b\n" * 20 + "a, b^c\n", {}, r"as well at commas as at \^.*sep=\^"),
        ("a.csv", "one\ntwo; three\nfour\nfive\n", {}, "have one cell"),
        ("a.csv", "a,b,\n" * 300 + "a,b,c\n", {}, "line 301 has 3 cells"),
        ("a.jsonl", JSONL * 150 + '{"de": "a", "en": "b", "x": "c"}', {}, "line 301, has 3 col"),
        ("a.csv", "a, b;c\n", {}, "commas as at semicolons.*sep="),
        ("a.csv", CSV + "Ja, gut,fine\n", {}, "line 3 has 3 cells.*shifted"),
        ("a.tsv", "de\ten\n1\ta\tb\n", {}, "line 2 has 3 cells"),
        ("a.csv", CSV + '"open,x\nb,c\n', {}, "line 3: a quoted cell"),
        ("a.csv", CSV + "de,en\n", {}, "line 3 looks like a header.*`header=False`"),
        ("a.tsv", WITH_ID, {"source_column": "fr"}, "no columns named 'fr'.*'id', 'de', 'en'"),
        ("a.tsv", TSV, {"source_column": "de", "header": False}, "no header"),
        ("a.tsv", TSV, {"source_column": 0}, "from 1 to 2"),
        ("a.tsv", TSV, {"target_column": 3}, "from 1 to 2"),
        ("a.tsv", TSV, {"source_column": 1, "target_column": 1}, "both source and target"),
        ("a.tsv", WITH_ID, {"source_column": "1,2", "target_column": 2}, "both source and target"),
        ("a.tsv", WITH_ID, {"target_column": "2,3"}, "target is one column"),
        ("a.tsv", WITH_ID, {"target_column": 3}, "has 3 columns"),
        ("a.json", '{"Hund": "dog", "Katze": "cat"}', {}, "one object.*a record for each pair"),
        ("a.json", '{"a": "b", "c": "d", "e": "f"}', {"source_column": 1}, "one object"),
        ("a.json", '{\n "Hund": "dog",\n "Katze": "cat"\n}', {}, "a record for each pair"),
        ("a.json", '{"de": ["Hund"], "en": ["dog"]}', {}, "a record for each pair"),
        ("a.json", '[\n["a", "b"],\n["c", "d"', {}, "line 3: .*cut short"),
        ("a.json", '[["a", "b"]]\n[["c", "d"]]', {}, "more after the array"),
        ("a.tsv", "de\ten\n", {}, "no usable pair"),
        ("a.jsonl", JSONL + '{"de": \n', {}, "line 3: .*JSON"),
        ("a.jsonl", JSONL + '["a", "b"]\n', {}, "line 3: .*mixes"),
        ("a.jsonl", JSONL + '{"de": ["a"], "en": "b"}\n', {}, "line 3: expected text"),
        ("a.jsonl", JSONL + '{"de": "\\ud800", "en": "b"}\n', {}, "line 3: .*surrogate"),
        ("a.jsonl", '{"de": "a"}\n' * 2, {}, "needs two columns"),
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


# A cell with both a separator and a line break can be, byte for byte, two rows with stray quotes.
TEXTS = st.text('ab,;" \t\u2028', max_size=6) | st.text('ab" \n', max_size=6)
CELLS = TEXTS.map("x{}y".format)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(read, pairs, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("source", "target"), *pairs])
    assert list(read("a.tsv" if separator == "\t" else "a.csv", text.getvalue())) == pairs


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Ja, gut;Yes, fine;n\nNein, danke;No, thanks\nHallo, du;Hi, you\n", "as well"),
        ("a.tsv", "Hund\tdog\rKatze\tcat\n", "carriage return"),
        ("a.xlsx", "PK", "spreadsheet"),
        ("a.parquet", b"PAR1\x15\xff", "Parquet.*from_dataframe"),
        ("a.tmx", "<tmx>\n\t<tu>\n", "TMX.*TSV or CSV"),
        ("a.xml", '<?xml version="1.0"?>\n\t<a>\tb</a>\n', "XML.*TSV or CSV"),
        ("a.tar.gz", "", "archive"),
        ("a.csv", 'Hund,dog\n"Hallo,Hello\nJa,Yes\nTschüss",Bye\n', "line 2: .*joins"),
        ("a.csv", 'Hund, dog\n"Hallo, Hello\nTschüss", Bye\n', "line 2: .*joins"),
        ("a.csv", 'Hund;dog\nHallo;"Hello\nZwölf Zoll;12"\n', "line 2: .*joins"),
        ("a.csv", 'Hund,dog\n"Hallo,Hello\nZwölf Zoll,12"\nJa,Yes\n', "line 2: .*joins"),
        ("a.tsv", '"ein ""Ja"""\t"a ""yes"""\n12 Zoll\t12"\n', "line 2: a quotation mark is text"),
        ("a.csv", f"a,b\n{'x' * 1_000_000},c\n", "line 2: .*over 1,000,000"),
    ],
    ids=lambda value: value[:20],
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


FORMS = "sing\tsang\tV;PST\nsing\tsings\tV;3;SG\nsheep\tsheep\t\n"


def as_file(extension, names, rows):
    if extension == "jsonl":
        return "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    return "".join(",".join(row) + "\n" for row in [names, *rows])


def test_a_third_column_is_refused_with_the_first_row_and_the_flags(read):
    with pytest.raises(InputError, match=r"'sing', 'sang', 'V;PST'.*`source_column=1` and `targ"):
        read("a.tsv", FORMS)


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "names",
    [
        "id de en",
        "instruction input output",
        "context question answer",
        "word tags target",
        "source text summary",
        "src_lang tgt_lang de en",
        "question_id answer_id text",
        "source_lang target_lang source_text target_text",
        "source target source_text target_text",
    ],
)
def test_names_that_leave_a_doubt_are_refused(read, extension, names):
    names = names.split()
    rows = [[f"{letter}{i}" for i in range(len(names))] for letter in "ab"]
    with pytest.raises(InputError, match=f"has {len(names)} columns.*'{names[0]}'.*'a0'"):
        read(f"a.{extension}", as_file(extension, names, rows))


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("names", "source", "target"),
    [
        ("completion prompt", 1, 0),
        ("Target Source", 1, 0),
        ("summary text", 1, 0),
        ("en de", 0, 1),
        ("answer id question", 2, 0),
        ("target_text input_text score", 1, 0),
        ("context src src_lang tgt", 1, 3),
    ],
)
def test_names_that_give_the_roles_decide_in_any_order(read, extension, names, source, target):
    rows = [[f"{letter}{i}" for i in range(len(names.split()))] for letter in "ab"]
    corpus = read(f"a.{extension}", as_file(extension, names.split(), rows))
    assert list(corpus) == [(row[source], row[target]) for row in rows]


@pytest.mark.parametrize(
    ("header", "source", "target"),
    [
        ("", ["1,3"], "2"),
        ("", ["1", "3"], None),
        ("", np.array([1, 3]), 2),
        ("Verbs\nlemma\tform\ttags\n", "Lemma, tags", "form"),
        ("lemma\tform\ttags\n", ("lemma", 3), 2),
    ],
)
def test_a_source_of_several_columns(read, header, source, target):
    corpus = read("a.tsv", header + FORMS, source_column=source, target_column=target)
    assert list(corpus) == [("sing V;PST", "sang"), ("sing V;3;SG", "sings"), ("sheep", "sheep")]


def test_a_source_of_several_keys(read):
    text = '{"task": "Add", "input": "1 2", "output": "3"}\n{"task": "Greet", "output": "Hi"}'
    assert list(read("a.jsonl", text, source_column="task,input")) == [
        ("Add 1 2", "3"),
        ("Greet", "Hi"),
    ]


def test_a_column_whose_name_has_a_comma_wins(read):
    corpus = read("a.tsv", "a\tb\ta,b\tc\n1\t2\t3\t4\n", source_column="a,b", target_column="c")
    assert list(corpus) == [("3", "4")]


@pytest.mark.parametrize(
    "text",
    [
        '"Hi\tx\n"a" b\t"c"\n',
        'Ja\t"Yes."\nNein\tNo\n',
        'Ja, gut\t"Yes, fine."\n',
        '"Wo?" "Da."\t"Where?""There."\n',
        '"Wo?" "Da."\tx\n"Ja", sagte er.\ty\nz\t"Where?""There."\n',
        '"Komm her,\t"Come here,\nsofort."\tat once."\n',
        '"Komm her\tCome here\nsofort"\tat once\n',
        'Ja\tYes\nKomm her\t"Come here\nsofort"\tat once\n',
    ],
)
def test_quotation_marks_in_tsv_are_text_unless_a_program_would_write_them(read, text):
    assert list(read("a.tsv", text)) == [tuple(row.split("\t")) for row in text.splitlines()]


@pytest.mark.parametrize(
    ("row", "pair"),
    [
        ('"ein ""Ja"""\tyes', ('ein "Ja"', "yes")),
        ('Er kam.\t"He came.\r\nShe left."', ("Er kam.", "He came.\nShe left.")),
        ('"Ja, gut"\t"Yes; fine"', ("Ja, gut", "Yes; fine")),
        ('"a\tb"\tc', ("a\tb", "c")),
    ],
)
def test_a_quoted_tsv_cell_is_found_anywhere_in_the_file(read, row, pair):
    assert list(read("a.tsv", "Hund\tdog\n" * 300 + row))[300:] == [pair]


def test_a_cell_of_prose_may_span_lines(read, caplog):
    corpus = read("a.csv", 'de,en\n"Ja, Tom\nkomm",come\nHallo,"Dear Tom,\nhello"\n')
    assert list(corpus) == [("Ja, Tom\nkomm", "come"), ("Hallo", "Dear Tom,\nhello")]
    assert not caplog.records


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_the_limit_is_on_the_two_sides(read, extension):
    rows = [("猫" * 10_000, "😀" * 10_000, "x" * 200_000), ("猫" * 10_001, "b", "")]
    corpus = read(f"a.{extension}", as_file(extension, ["source", "target", "notes"], rows))
    assert list(corpus) == [rows[0][:2]]
    assert corpus.skipped == {"over 10,000 characters": 1}


def test_a_json_array_is_not_held_whole(read):
    pairs = [(f"{i:0500}", "é],") for i in range(6_000)]
    content = json.dumps(pairs).encode()
    tracemalloc.start()
    try:
        corpus = read("a.json", content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(corpus) == pairs
    assert peak < len(content) / 2


def test_a_zip_file_is_read_as_the_one_file_in_it(read):
    def packed(*names):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(name, CSV)
        return content.getvalue()

    assert list(read("a.zip", packed("d/", "__MACOSX/d/._a.csv", "d/a.csv"))) == PAIRS
    with pytest.raises(InputError, match="holds 2 files"):
        read("a.zip", packed("test.csv", "train.csv"))
    with pytest.raises(InputError, match="not a zip file"):
        read("a.zip", packed("a.csv")[:-30])
