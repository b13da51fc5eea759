"""Learns the two vocabularies, and writes the corpus as the pieces that every system trains on.

python prepare.py MULTI30K_FOLDER DATA_FOLDER
"""

import shutil
import sys
from pathlib import Path

import ss_keras
from ss_keras.tokens.special_tokens import NUM_RESERVED


def main() -> None:
    multi30k, data = map(Path, sys.argv[1:])
    data.mkdir(parents=True, exist_ok=True)
    corpus = ss_keras.Corpus.from_files(multi30k / "train.de", multi30k / "train.en")
    model = ss_keras.Seq2Seq.from_corpus(corpus)
    for language, tokenizer in (("de", model.source_tokenizer), ("en", model.target_tokenizer)):
        (data / f"{language}.model").write_bytes(tokenizer.model)
        # Each system adds its own padding, start, end and unknown tokens.
        vocabulary = tokenizer.pieces[NUM_RESERVED + 1 :]
        (data / f"{language}.vocab").write_text("".join(p + "\n" for p in vocabulary), "utf-8")
        for split in ("train", "valid", "test"):
            text = Path(
                shutil.copyfile(multi30k / f"{split}.{language}", data / f"{split}.{language}")
            )
            lines = text.read_text("utf-8").removesuffix("\n").split("\n")
            rows = tokenizer.tokenize(lines).to_list()
            pieces = "".join(" ".join(tokenizer.pieces[i] for i in row) + "\n" for row in rows)
            (data / f"{split}.pieces.{language}").write_text(pieces, "utf-8")


if __name__ == "__main__":
    main()
