"""How a model copes with what people send: numbers, names, capitals and missing stops.

    python benchmarks/real_text.py run/model.keras test.de test.en

The files are Multi30k's, German to English. Each probe changes its sources in one way.
"""

import argparse
import itertools
import random
import re
import statistics
import string
from collections.abc import Callable
from pathlib import Path

import keras

import ss_keras

NAMES = """
Sebastian Katharina Tobias Annika Wolfgang Ursula Matthias Franziska Jürgen Heike Lukas Svenja
Mehmet Ayşe Giovanni Francesca Pierre Amélie Dmitri Natascha Hiroshi Yuki Priya Rajesh Kwame Amara
Olivia Noah Emma Liam Sophie Jonas Mia Finn Lea Ben Zoe Ida Ole Uwe Agnieszka Krzysztof Björn
Siobhan Xavier Quentin Gudrun Friedrich Hildegard Konstantin Valentina Mohammed Fatima Chen Thiago
"""
SURNAMES = "Schmidt Hoffmann Kowalski Nguyen Okafor Yilmaz Rossi Lindqvist Petrov Tanaka Dubois"
_SUBJECT = r"^Eine? (?:Mann|Frau|Junge|Mädchen|Person|Kind)\b"
_OBJECT = r"(?<=[a-zß] )eine[mnr]? (?:Mann|Frau|Jungen|Mädchen|Kind|Hund)\b"
_COUNT = r"\b(?:[Zz]wei|[Dd]rei|[Vv]ier|[Ff]ünf|[Mm]ehrere)\b"
_END = r"\.$"


def makers(rng: random.Random) -> dict[str, tuple[Callable[[], str], list[tuple[str, str]]]]:
    """For each kind of span, what makes one, and the patterns whose match gives way to it."""

    def word() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9)))

    def number() -> str:
        return str(rng.randrange(10, 10 ** rng.randint(2, 6)))

    def code() -> str:
        a, b = rng.randint(10, 23), rng.randint(10, 59)
        return rng.choice([f"{a}:{b}", f"{a},{b}", f"{a}.03.20{b}", f"0{a}-{b}{a}{b}", f"B{a}{b}"])

    def address() -> str:
        return rng.choice([f"{word()}@{word()}.de", f"https://{word()}.com/{word()}?id={number()}"])

    def name() -> str:
        return rng.choice(NAMES.split()) + rng.choice(["", "", f" {rng.choice(SURNAMES.split())}"])

    people = [(_SUBJECT, "{}"), (_OBJECT, "{}"), (f"({_SUBJECT})", r"\g<1> namens {}")]
    return {
        "Numbers": (number, [(_COUNT, "{}"), (_END, " mit der Nummer {}.")]),
        "Times, dates and codes": (code, [(_END, " um {}."), ("^", "{}: ")]),
        "Addresses": (address, [(_END, " auf {}."), (_END, ", siehe {}")]),
        "Placeholders": (lambda: rng.choice([f"{{{word()}}}", "{0}", "%s"]), people),
        "Emoji": (lambda: chr(rng.randrange(0x1F600, 0x1F640)), [(_END, " {}."), (_END, ". {}")]),
        "Names": (name, people),
    }


def spans(model: ss_keras.Seq2Seq, sources: list[str], count: int) -> dict[str, float]:
    rng, found = random.Random(0), {}
    for kind, (make, places) in makers(rng).items():
        rows, wanted = [], []
        for pattern, form in itertools.islice(itertools.cycle(places), count):
            source = rng.choice([x for x in sources if re.search(pattern, x)])
            wanted.append(make())
            rows.append(re.sub(pattern, form.format(wanted[-1]), source, count=1))
        results = model.translate_with_scores(rows)
        flags = [
            result["truncated"]
            for span, result in zip(wanted, results, strict=True)
            if re.search(rf"(?<!\w){re.escape(span)}(?!\w)", result["translation"])
        ]
        found[f"{kind} that come out unchanged, %"] = 100 * len(flags) / count
        found[f"{kind}: the same, in a row that is not flagged, %"] = (
            100 * flags.count(False) / count
        )
    return found


def lost_sentences(model: ss_keras.Seq2Seq, sources: list[str], alone: list[str]) -> float:
    """A sentence is lost if under half the words that only its own translation has are there."""
    rows = [f"{a.rstrip('.')} {b}" for a, b in zip(sources[::2], sources[1::2], strict=False)]

    def is_lost(result: dict, first: str, second: str) -> bool:
        texts = (result["translation"], first, second)
        both, a, b = (set(re.findall(r"\w+", text.lower())) for text in texts)
        is_half_gone = any(len(own & both) < len(own) / 2 for own in (a - b, b - a))
        return is_half_gone and not result["truncated"]

    results = model.translate_with_scores(rows)
    return 100 * statistics.fmean(map(is_lost, results, alone[::2], alone[1::2]))


def measure(
    model: ss_keras.Seq2Seq, sources: list[str], targets: list[str], count: int = 300
) -> dict[str, float]:
    def bleu_without_case(rows: list[str]) -> float:
        texts = [result["translation"] for result in model.translate_with_scores(rows)]
        return ss_keras.score(texts, targets, lowercase=True).bleu

    results = model.translate_with_scores(sources)
    alone = [result["translation"] for result in results]
    usual = ss_keras.score(alone, targets, lowercase=True).bleu
    cases = {"capitals": str.upper, "lower case": str.lower, "Title Case": str.title}
    return {
        "BLEU": ss_keras.score(alone, targets).bleu,
        **spans(model, sources, count),
        **{
            f"BLEU lost in {name}": usual - bleu_without_case(list(map(change, sources)))
            for name, change in cases.items()
        },
        "Two sentences with no stop: one is lost and not flagged, %": lost_sentences(
            model, sources, alone
        ),
        "Single sentences that are flagged, %": 100
        * statistics.fmean(result["truncated"] for result in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs=2)
    args = parser.parse_args()
    model = keras.saving.load_model(args.model, compile=False)
    sources, targets = (path.read_text("utf-8").splitlines() for path in args.files)
    print("| Measure | Result |\n|---|---|")
    for name, value in measure(model, sources, targets).items():
        print(f"| {name} | {value:.1f} |", flush=True)


if __name__ == "__main__":
    main()
