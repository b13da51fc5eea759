"""JoeyNMT's side of the benchmark. It has no export, so it decodes with its search in Python."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import joeynmt_model
import learning
import sentencepiece
import task
import timing
import torch
from joeynmt.model import Model
from joeynmt.search import search


def translator(model: Model, data: Path, beam_size: int) -> task.Translate:
    german, english = (
        sentencepiece.SentencePieceProcessor(str(data / f"{language}.model"))
        for language in ("de", "en")
    )

    @torch.inference_mode()
    def translate(lines: list[str]) -> list[str]:
        model.eval()
        batch = joeynmt_model.make_batch(model, [german.encode(x, out_type=str) for x in lines])
        order = batch.sort_by_src_length()
        ids, *_ = search(model, batch, task.MAX_OUTPUT_LENGTH, beam_size, 1.0, generate_unk=False)
        rows = model.trg_vocab.arrays_to_sentences(ids[order])
        return [english.decode_pieces([p for p in row if p != "</s>"]) for row in rows]

    return translate


def learn(data: Path, folder: Path) -> None:
    model = joeynmt_model.build(data)
    progress = learning.Progress(
        data, translator(model, data, 1), lambda: torch.save(model.state_dict(), folder / "best.pt")
    )
    progress.run(joeynmt_model.training_steps(model, data))
    progress.write(folder)


def export(data: Path, folder: Path) -> None:
    (folder / "export").mkdir()
    shutil.copy(folder / "best.pt", folder / "export")


def train(data: Path, folder: Path) -> Iterator[timing.Report]:
    model = joeynmt_model.build(data)
    parameters = sum(weight.numel() for weight in model.parameters())
    return timing.training_reports(joeynmt_model.training_steps(model, data), parameters)


def load(data: Path, folder: Path) -> task.Translate:
    model = joeynmt_model.build(data)
    model.load_state_dict(torch.load(folder / "export" / "best.pt"))
    return translator(model, data, task.BEAM_SIZE)


if __name__ == "__main__":
    torch.set_num_threads(timing.cores())
    torch.set_flush_denormal(True)  # as TensorFlow does
    torch.manual_seed(0)
    timing.main({"learn": learn, "export": export, "train": train}, load)
