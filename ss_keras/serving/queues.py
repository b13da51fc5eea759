"""Queues the requests of an export's callers, once each has been checked alone.

Dynamic batching is on only if the user asks. TensorFlow runs a batch as part of its newest request,
so that caller's deadline cancels the whole batch.

TF Serving's batching would come before the graph's checks. One request of the wrong shape then
fails its whole batch, and an empty one waits for ever.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ss_keras.errors import MAX_WAIT, InputError, check_number
from ss_keras.serving import requests
from ss_keras.serving.admission import MAX_WAITING, AdmissionControl
from ss_keras.serving.cores import Cores
from ss_keras.serving.row_parts import MAX_ROWS, Outputs, in_parts, row_bytes

# The least that run at once, over all the signatures: batches of several requests, batches of one
# request, and the work that `one_by_one` is given.
THREADS = {"merged": 2, "alone": 2, "whole": 8}
# A queue's threads are fixed in the graph, so a request takes the least of these that has one for
# each core. Even an idle thread wakes a thousand times a second, so there should be few to spare.
_POOL_SIZES = (2, 4, 16, 64)
# No request waits for others: those that arrive while the threads are busy make the next batch.
_WAIT_MICROSECONDS = 0
# The `AdmissionControl` refuses long before this.
_QUEUED_BATCHES = 100_000
# Of numbers. A reply is copied some times on its way out, and is larger still as JSON.
_MAX_REPLY_BYTES = 2**27
MAX_REQUEST_ROWS = 100_000
_TICKETS = tf.TensorSpec([None, 2], tf.float64)


class Queues:
    """Where the requests to one export wait.

    Args:
        max_wait: The seconds after which a request that still waits is refused.
        batch_requests: Whether the rows of different requests may run as one batch.

    Attributes:
        variables: What has to be saved with the functions.
    """

    def __init__(self, max_wait: float = MAX_WAIT, batch_requests: bool = False) -> None:
        if not isinstance(batch_requests, bool):
            raise InputError(
                f"`batch_requests` must be True or False. Received: {batch_requests!r}"
            )
        self.max_wait, self.batch_requests = check_number("max_wait", max_wait, 0.1), batch_requests
        self._cores = Cores()
        self.variables: list[tf.Variable] = [self._cores.variable]

    def _admission(self, max_waiting: int = MAX_WAITING) -> AdmissionControl:
        admission = AdmissionControl(self.max_wait, max_waiting)
        self.variables += admission.variables
        return admission

    def queued(
        self,
        name: str,
        signature: Any,
        checked: Callable[..., list[tf.Tensor]] = lambda *columns: list(columns),
        max_rows: int = MAX_ROWS,
        max_bytes: int = 2**31 - 1,
        axis_names: Sequence[str] = (),
    ) -> Any:
        """A `tf.function` like `signature`, for many threads at once.

        A request is queued a batch at a time, so that a large one lets others have their turn.

        Args:
            name: That of its queue.
            signature: Its inputs and outputs have the rows first.
            checked: From inputs of the right shapes to those that are queued. It may refuse them.
            max_rows: The most rows that run at once.
            max_bytes: The most bytes of strings that run at once, unless they are one row.
            axis_names: What a refusal calls the axes of an input after its rows.
        """
        examples = signature.get_concrete_function().structured_outputs
        specs = signature.input_signature
        queue = functools.partial(self._queue, "merged" if self.batch_requests else "alone", name)
        if self.batch_requests:
            enqueue = _batched(queue, signature, self._admission(), max_rows, max_bytes)
        else:
            # It takes as large a burst as a batching queue, whose next batch does not count.
            admission = self._admission(MAX_WAITING + MAX_ROWS)
            enqueue = _unbatched(queue, signature.python_function, specs, admission)
        numbers = (x for x in examples.values() if x.dtype != tf.string)
        reply_bytes = sum(x.shape[1:].num_elements() * x.dtype.size for x in numbers)
        most = _MAX_REPLY_BYTES // max(reply_bytes, 1)
        why = "The reply would be over 128 MiB." if most < MAX_REQUEST_ROWS else ""
        limit = min(most, MAX_REQUEST_ROWS), why

        def rows_that_fit(longest_bytes: tf.Tensor) -> tf.Tensor:
            return tf.minimum(max_rows, max_bytes // tf.maximum(longest_bytes, 1))

        def answer(*columns: tf.Tensor) -> Outputs:
            rows = checked(*requests.checked(specs, columns, *limit, axis_names))
            return in_parts(enqueue, rows, examples, rows_that_fit)

        return tf.function(answer, specs, autograph=False)

    def one_by_one(self, name: str, function: Callable, specs: list[tf.TensorSpec]) -> Callable:
        """Like `function`, for work that cannot be batched. It queues for separate threads."""
        queue = functools.partial(self._queue, "whole", name)
        return _unbatched(queue, function, specs, self._admission())

    def _queue(self, pool: str, name: str, batch: Any, inputs: list, max_rows: int) -> Any:
        """Queues `inputs` for `batch`. The queues of one `pool` must agree in `max_rows`."""

        def join(threads: int) -> list[tf.Tensor]:
            return tf.raw_ops.BatchFunction(
                f=batch,
                in_tensors=inputs,
                captured_tensors=batch.captured_inputs,
                Tout=[x.dtype for x in batch.outputs],
                shared_name=f"{pool}_{threads}",
                batching_queue=name,
                num_batch_threads=threads,
                max_batch_size=max_rows,
                batch_timeout_micros=_WAIT_MICROSECONDS,
                max_enqueued_batches=_QUEUED_BATCHES,
            )

        sizes = sorted({max(size, THREADS[pool]) for size in _POOL_SIZES})
        too_small = tf.reduce_sum(tf.cast(self._cores.count() > sizes[:-1], tf.int32))
        outputs = tf.switch_case(too_small, [functools.partial(join, size) for size in sizes])
        outputs = tf.nest.flatten(outputs)
        for output, made in zip(outputs, batch.outputs, strict=True):
            output.set_shape([None, *made.shape[1:]])
        return tf.nest.pack_sequence_as(batch.structured_outputs, outputs)


def _unbatched(
    queue: Callable, function: Callable, specs: Sequence[tf.TensorSpec], admission: AdmissionControl
) -> Callable:
    """Like `function`, but it waits its turn. Its inputs travel as the one row of a full batch."""

    def run(ticket: tf.Tensor, *inputs: tf.Tensor) -> Any:
        outputs = admission.finished(function(*(x[0] for x in admission.admitted(ticket, inputs))))
        return tf.nest.map_structure(lambda x: x[None], outputs)

    as_one_row = [tf.TensorSpec([None, *x.shape], x.dtype) for x in specs]
    batch = tf.function(run, [_TICKETS, *as_one_row], autograph=False).get_concrete_function()

    def enqueue(*inputs: tf.Tensor) -> Any:
        row = [x[None] for x in (admission.ticket(), *inputs)]
        return tf.nest.map_structure(lambda x: x[0], queue(batch, row, 1))

    return enqueue


def _batched(
    queue: Callable, signature: Any, admission: AdmissionControl, max_rows: int, max_bytes: int
) -> Callable[..., Outputs]:
    """A function that queues one batch's rows at most, and waits for their results.

    A queue counts only rows. So long strings bring padding rows with them, which have no ticket.
    """

    def run(tickets: tf.Tensor, *columns: tf.Tensor) -> Outputs:
        is_row = tickets[:, 0] > 0
        places = tf.where(is_row)[:, 0]
        rows = admission.admitted(
            tf.gather(tickets, places), [tf.gather(x, places) for x in columns]
        )
        owners = tf.cumsum(tf.cast(is_row, tf.int32)) - 1
        # A server takes longer to load for each function that holds the search.
        outputs = admission.finished(signature.python_function(*rows))
        return {key: tf.gather(x, owners) for key, x in outputs.items()}

    bytes_a_row = max_bytes // max_rows
    specs = [_TICKETS, *signature.input_signature]
    batch = tf.function(run, specs, autograph=False).get_concrete_function()

    def enqueue(*columns: tf.Tensor) -> Outputs:
        lengths = row_bytes(columns)
        count = tf.size(lengths)
        size = tf.clip_by_value(-(-tf.reduce_sum(lengths) // bytes_a_row), count, max_rows)
        padded = [
            tf.pad(x, [[0, size - count]] + [[0, 0]] * (x.shape.rank - 1))
            for x in (tf.tile(admission.ticket()[None], [count, 1]), *columns)
        ]
        return {k: x[:count] for k, x in queue(batch, padded, max_rows).items()}

    return enqueue
