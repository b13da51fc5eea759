"""OpenNMT-tf's attentional GRU at our widths, and its training step."""

from collections.abc import Iterator
from pathlib import Path

import learning
import opennmt
import task
import tensorflow as tf
import tensorflow_addons as tfa

PEAK_RATE = 3e-3
# Its budget counts the longer side with padding. This much holds about 1,100 real target tokens.
BATCH_BUDGET, BUCKET_WIDTH = 1250, 1
CONSTANT_SAMPLING = {
    "scheduled_sampling_type": "constant",
    "scheduled_sampling_read_probability": task.EPSILON,
    "scheduled_sampling_k": 0,
}
RISING_SAMPLING = {
    "scheduled_sampling_type": "inverse_sigmoid",
    "scheduled_sampling_k": learning.SIGMOID_K,
}


class ScaledEmbedder(opennmt.inputters.WordEmbedder):
    """Scales embeddings as its Transformer does, so that the table can serve as the output's."""

    def call(self, features: dict, training: bool | None = None) -> tf.Tensor:
        return super().call(features, training=training) * self.embedding_size**0.5


class NarrowDecoder(opennmt.decoders.AttentionalRNNDecoder):
    """Its attention and output are as narrow as ours, which halves the vocabulary product."""

    def __init__(self) -> None:
        opennmt.decoders.RNNDecoder.__init__(
            self,
            num_layers=1,
            num_units=task.UNITS,
            bridge_class=opennmt.layers.DenseBridge,
            cell_class=tf.keras.layers.GRUCell,
            dropout=0.15,
        )
        self.first_layer_attention = False
        self.attention_mechanism = tfa.seq2seq.BahdanauAttention(task.UNITS // 2)
        self.cell = tfa.seq2seq.AttentionWrapper(
            self.cell,
            self.attention_mechanism,
            attention_layer=opennmt.layers.Dense(task.EMBEDDING_DIM, use_bias=False),
        )


def build(
    data: Path,
    folder: Path,
    sampling: dict | None = None,
    beam_size: int = 1,
    raw_text: bool = False,
) -> opennmt.models.Model:
    """A model that reads pieces or, with `raw_text`, tokenizes inside its graph."""
    model = opennmt.models.SequenceToSequence(
        ScaledEmbedder(task.EMBEDDING_DIM, dropout=0.2),
        ScaledEmbedder(task.EMBEDDING_DIM, dropout=0.2),
        opennmt.encoders.RNNEncoder(
            1, task.UNITS, bidirectional=True, dropout=0.2, cell_class=tf.keras.layers.GRUCell
        ),
        NarrowDecoder(),
        share_embeddings=opennmt.models.EmbeddingsSharingLevel.TARGET,
    )
    config: dict = {"source_sequence_controls": {"start": False, "end": True}}
    for side, language in (("source", "de"), ("target", "en")):
        vocabulary = folder / f"{language}.vocab"
        pieces = ["<blank>", "<s>", "</s>", *task.read_lines(data / f"{language}.vocab")]
        vocabulary.write_text("".join(piece + "\n" for piece in pieces), "utf-8")
        config[f"{side}_vocabulary"] = str(vocabulary)
    if raw_text:
        config["source_tokenization"] = {
            "type": "SentencePieceTokenizer",
            "params": {"model": str(data / "de.model")},
        }
        # With a second SentencePiece model, a loaded export uses the first for both sides.
        config["target_tokenization"] = {"type": "SpaceTokenizer"}
    params = {
        "label_smoothing": task.LABEL_SMOOTHING,
        "average_loss_in_time": True,
        **(sampling or {}),
        "beam_width": beam_size,
        "length_penalty": 1.0 if beam_size > 1 else 0.0,
        "maximum_decoding_length": task.MAX_OUTPUT_LENGTH,
    }
    model.initialize(config, params=params)
    model.create_variables()
    return model


def training_steps(model: opennmt.models.Model, data: Path) -> Iterator[int]:
    """Trains without end, and yields each batch's real target tokens."""
    dataset = model.examples_inputter.make_training_dataset(
        str(data / "train.pieces.de"),
        str(data / "train.pieces.en"),
        BATCH_BUDGET,
        batch_type="tokens",
        length_bucket_width=BUCKET_WIDTH,
        shuffle_buffer_size=-1,
    )
    rate = tf.Variable(0.0)
    optimizer = opennmt.optimizers.make_optimizer("Adam", rate, beta_2=0.98, global_clipnorm=1.0)

    # `Model.train` is the step of its `Trainer` without the pass that accumulates gradients.
    @tf.function(input_signature=[*dataset.element_spec, tf.TensorSpec([])])
    def step(source: dict, target: dict, factor: tf.Tensor) -> tf.Tensor:
        rate.assign(PEAK_RATE * factor)
        model.train(source, target, optimizer)
        return tf.reduce_sum(target["length"])

    seen, planned = 0, task.PLANNED_EPOCHS * sum(task.lengths(data, "en"))
    for source, target in dataset:
        tokens = int(step(source, target, learning.rate_factor(seen / planned)))
        seen += tokens
        yield tokens
