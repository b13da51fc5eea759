"""The token ids that a decoder is trained on."""

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError, log
from ss_keras.tokens.special_tokens import PADDING_ID, START_ID

IDS = tf.TensorSpec([None, None], tf.int32)


def shifted(target: np.ndarray) -> np.ndarray:
    later = np.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=START_ID)
    return later * (target != PADDING_ID)


def report_skipped(num_pairs: int, num_kept: int, max_length: int) -> None:
    reason = f"more than {max_length} tokens on a side (`max_length`)"
    if not num_kept:
        raise InputError(f"Every pair has {reason}.")
    if num_kept < num_pairs:
        log.warning(
            "Skipped %d of %d pairs, which have %s.", num_pairs - num_kept, num_pairs, reason
        )


def training_batch(x: dict[str, np.ndarray], target: np.ndarray) -> tuple:
    """`(x, target, weights)`, in which `x` has gained the decoder's input."""
    return {**x, "decoder_input": shifted(target)}, target, target != PADDING_ID


def batch_specs(x: dict[str, tf.TensorSpec]) -> tuple:
    """The shapes and types of a `training_batch`."""
    return {**x, "decoder_input": IDS}, IDS, tf.TensorSpec([None, None], tf.float32)
