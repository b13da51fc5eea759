"""Merges the requests of an export's callers into batches, once each has been checked alone.

A server's own batching merges before the graph can look. One request of the wrong shape then fails
its whole batch, and an empty one waits for ever.
"""

from typing import Any

import tensorflow as tf

from ss_keras.row_parts import MAX_ROWS, Outputs, in_parts
from ss_keras.signatures import MAX_INPUT_BYTES

# How many batches run at once, over all the signatures.
_THREADS = 2
# No request waits for company: those that arrive while the threads are busy make the next batch.
_WAIT_MICROSECONDS = 0
# A caller has one part in the queue at a time, so the server's threads run out long before this.
_QUEUED_BATCHES = 100_000
# The most that a protocol buffer holds.
_MAX_REPLY_BYTES = 2**31 - 1


def merged(name: str, signature: Any) -> Any:
    """A `tf.function` like `signature`, for many threads to call at once."""
    batch = signature.get_concrete_function()
    examples = batch.structured_outputs
    row_bytes = sum(
        x.shape[1:].num_elements() * x.dtype.size for x in batch.outputs if x.dtype != tf.string
    )

    def enqueue(*columns: tf.Tensor) -> Outputs:
        outputs = tf.raw_ops.BatchFunction(
            f=batch,
            in_tensors=columns,
            captured_tensors=batch.captured_inputs,
            Tout=[x.dtype for x in batch.outputs],
            shared_name="requests",
            batching_queue=name,
            num_batch_threads=_THREADS,
            max_batch_size=MAX_ROWS,
            batch_timeout_micros=_WAIT_MICROSECONDS,
            max_enqueued_batches=_QUEUED_BATCHES,
        )
        return tf.nest.pack_sequence_as(examples, outputs)

    def answer(*columns: tf.Tensor) -> Outputs:
        with tf.control_dependencies(_checks(columns, _MAX_REPLY_BYTES // row_bytes)):
            # One byte more than is read, so that the row is still seen to be cut.
            rows = [tf.strings.substr(column, 0, MAX_INPUT_BYTES + 1) for column in columns]
        return in_parts(enqueue, rows, examples)

    return tf.function(answer, signature.input_signature, autograph=False)


def _checks(columns: tuple[tf.Tensor, ...], most_rows: int) -> list[tf.Operation]:
    # A server feeds any shape, whatever the signature says, and `tf.rank` would take its word.
    ranks = [tf.raw_ops.Rank(input=column) for column in columns]
    sizes = [tf.raw_ops.Size(input=column) for column in columns]
    rules = {
        'Each input must be a flat list of strings, such as ["a", "b"].': tf.equal(ranks, 1),
        "`text` and `translation` must have the same number of rows.": tf.equal(sizes, sizes[0]),
        f"The reply would be over 2 GiB. Send at most {most_rows} rows.": sizes[0] <= most_rows,
    }
    return [
        tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[message])
        for message, holds in rules.items()
    ]
