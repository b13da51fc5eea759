"""JoeyNMT's attentional GRU at our widths, its batches and its training step."""

import random
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import learning
import task
import torch
from joeynmt.attention import BahdanauAttention
from joeynmt.batch import Batch
from joeynmt.model import Model, build_model
from joeynmt.vocabulary import Vocabulary

PEAK_RATE = 3e-3
SPECIALS = SimpleNamespace(
    unk_token="<unk>",
    pad_token="<pad>",
    bos_token="<s>",
    eos_token="</s>",
    sep_token=None,
    unk_id=0,
    pad_id=1,
    bos_id=2,
    eos_id=3,
    lang_tags=[],
)

Pieces = list[list[str]]


def build(data: Path) -> Model:
    embeddings = {"embedding_dim": task.EMBEDDING_DIM, "scale": True, "dropout": 0.2}
    both = {"type": "recurrent", "rnn_type": "gru", "hidden_size": task.UNITS, "num_layers": 1}
    config = {
        "init_rnn_orthogonal": True,
        "encoder": {**both, "embeddings": embeddings, "bidirectional": True},
        # Like ours, it does not feed the attention's output back.
        "decoder": {
            **both,
            "embeddings": embeddings,
            "attention": "bahdanau",
            "hidden_dropout": 0.25,
            "input_feeding": False,
        },
    }
    vocabularies = (
        Vocabulary(task.read_lines(data / f"{language}.vocab"), SPECIALS)
        for language in ("de", "en")
    )
    model = build_model(config, *vocabularies)
    _narrow(model)
    model.loss_function = ("crossentropy", task.LABEL_SMOOTHING)
    return model


def _narrow(model: Model) -> None:
    """Makes its attention and output as narrow as ours, which no setting of its own does."""
    attention = BahdanauAttention(task.UNITS // 2, key_size=2 * task.UNITS, query_size=task.UNITS)
    readout = torch.nn.Linear(task.UNITS, task.EMBEDDING_DIM, bias=False)
    for weight in (*attention.parameters(), readout.weight):
        torch.nn.init.xavier_uniform_(weight)
    tied = torch.nn.Linear(task.EMBEDDING_DIM, len(model.trg_vocab))
    tied.weight = model.trg_embed.lut.weight
    model.decoder.attention = attention
    model.decoder.output_layer = torch.nn.Sequential(readout, tied)


def make_batch(model: Model, sources: Pieces, targets: Pieces | None = None) -> Batch:
    source, lengths, _ = model.src_vocab.sentences_to_ids(sources, bos=False)
    return Batch(
        src=torch.tensor(source),
        src_length=torch.tensor(lengths),
        src_prompt_mask=None,
        trg=torch.tensor(model.trg_vocab.sentences_to_ids(targets)[0]) if targets else None,
        trg_prompt_mask=None,
        indices=torch.arange(len(sources)),
        device=torch.device("cpu"),
        pad_index=model.pad_index,
        eos_index=model.eos_index,
        is_train=bool(targets),
    )


def _bucketed(sources: Pieces, targets: Pieces, rng: random.Random) -> list[list[int]]:
    """One epoch of batches of like length. JoeyNMT's own sampler does not sort."""
    order = rng.sample(range(len(sources)), len(sources))
    # Its encoder skips padding and its decoder does not, so the target counts for more.
    order.sort(key=lambda i: max(len(targets[i]), round(0.8 * len(sources[i]))))
    batches: list[list[int]] = []
    tokens = task.BATCH_TOKENS
    for index in order:
        if tokens >= task.BATCH_TOKENS:
            batches.append([])
            tokens = 0
        batches[-1].append(index)
        tokens += len(targets[index]) + 1
    rng.shuffle(batches)
    return batches


def training_steps(model: Model, data: Path) -> Iterator[int]:
    """Trains without end, and yields each batch's real target tokens.

    These are the calls that its `TrainManager` makes for a batch, without the bookkeeping.
    """
    sources, targets = (
        [line.split(" ") for line in task.read_lines(data / f"train.pieces.{language}")]
        for language in ("de", "en")
    )
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True
    )
    seen, planned = 0, task.PLANNED_EPOCHS * sum(task.lengths(data, "en"))
    rng = random.Random(0)
    while True:
        for rows in _bucketed(sources, targets, rng):
            batch = make_batch(model, [sources[i] for i in rows], [targets[i] for i in rows])
            batch.sort_by_src_length()
            model.train()
            loss, *_ = model(return_type="loss", **vars(batch))
            batch.normalize(loss, "tokens").backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = PEAK_RATE * learning.rate_factor(seen / planned)
            optimizer.step()
            model.zero_grad()
            seen += batch.ntokens
            yield batch.ntokens
