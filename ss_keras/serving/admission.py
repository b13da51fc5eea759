"""Refuses requests that have queued for too long, so that their callers hear before they time out.

A server queues REST calls without limit once its threads are taken. So the export also counts the
requests that wait, and refuses some while threads are still free.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# In one queue. export/Dockerfile gives the server several times as many threads.
MAX_WAITING = 128
_NEVER = 1e18


class AdmissionControl:
    """The end of one queue. A request takes a ticket on joining it, and shows that at its turn.

    It counts only arrivals, so a request that is cancelled on the way leaves nothing behind.
    """

    def __init__(self, max_wait: float, max_waiting: int) -> None:
        self._max_wait, self._max_waiting = max_wait, max_waiting
        self._arrivals, self._warm_since = self.variables = [
            tf.Variable(value, trainable=False, dtype=tf.float64) for value in (0.0, _NEVER)
        ]

    def ticket(self) -> tf.Tensor:
        """Its number, from 1, and the time."""
        return tf.stack([self._arrivals.assign_add(1.0), tf.timestamp()])

    def admitted(self, tickets: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """`tensors`, unless `tickets`, `[n, 2]`, are refused. The graph then raises UNAVAILABLE."""
        behind = self._arrivals - tf.reduce_max(tickets[:, 0])
        # A graph's first run takes seconds, which says nothing of the load.
        waited = tf.timestamp() - tf.maximum(tf.reduce_min(tickets[:, 1]), self._warm_since)
        is_overloaded = (behind > self._max_waiting) | (waited > self._max_wait)
        # With constant rows, TensorFlow would try the refusal as it loads the graph, and log it.
        rows = tf.fill([2], tf.cast(waited, tf.float32))
        with tf.control_dependencies([tf.cond(is_overloaded, lambda: _refuse(rows), lambda: rows)]):
            return [tf.identity(x) for x in tensors]

    def finished(self, results: Any) -> Any:
        """`results`. The first ones start the clock."""
        with tf.control_dependencies(tf.nest.flatten(results)):
            now = tf.minimum(self._warm_since, tf.timestamp())
        with tf.control_dependencies([self._warm_since.assign(now, read_value=False)]):
            return tf.nest.map_structure(tf.identity, results)


def _refuse(rows: tf.Tensor) -> tf.Tensor:
    """Offers two rows to a queue with room for one.

    An assertion would be INVALID_ARGUMENT, which tells a caller not to try again.
    """
    unused = tf.function(lambda x: x, autograph=False).get_concrete_function(tf.TensorSpec([None]))
    (rows,) = tf.raw_ops.BatchFunction(
        f=unused,
        in_tensors=[rows],
        captured_tensors=[],
        Tout=[tf.float32],
        shared_name="overloaded",
        num_batch_threads=1,
        max_batch_size=2,
        allowed_batch_sizes=[1],
        enable_large_batch_splitting=True,
        max_enqueued_batches=1,
        batch_timeout_micros=0,
        name="overloaded",
    )
    return rows
