"""The share of word forms that a model with the defaults gets right, in six languages.

    python benchmarks/word_forms.py inflection low

The folder has the files of CoNLL-SIGMORPHON 2018, task 1, as `LANGUAGE-train-SIZE.tsv` and
`LANGUAGE-test.tsv`. `low` is 100 rows, and `medium` 1,000.
"""

import argparse
import statistics
from pathlib import Path

from study_text import LANGUAGES

import ss_keras


def accuracy(folder: Path, language: str, size: str) -> float:
    train, test = (
        ss_keras.Corpus.from_table(
            folder / f"{language}-{part}.tsv", source_column=[1, 3], target_column=2
        )
        for part in (f"train-{size}", "test")
    )
    model = ss_keras.Seq2Seq.from_corpus(train)
    model.compile()
    model.fit(model.make_dataset(train), callbacks=[ss_keras.ScheduledSampling()], verbose=0)
    sources, targets = zip(*test, strict=True)
    return 100 * statistics.fmean(map(str.__eq__, model.translate(sources), targets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("size", choices=("low", "medium"))
    args = parser.parse_args()
    ss_keras.tune_for_cpu()
    found = []
    for language in LANGUAGES:
        found.append(accuracy(args.folder, language, args.size))
        print(f"| {language} | {found[-1]:.1f} |", flush=True)
    print(f"| mean | {statistics.fmean(found):.1f} |")


if __name__ == "__main__":
    main()
