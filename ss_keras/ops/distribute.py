"""Strategies, and what the workers of one job have to agree on."""

import contextlib
import functools
import json
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

from ss_keras.errors import InputError

T = TypeVar("T")
# Either shows an NVIDIA driver: on Linux, and under WSL2.
_NVIDIA_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
_ROLES = ("chief", "worker")


def choose_strategy() -> tf.distribute.Strategy:
    """The workers in `TF_CONFIG` if it is set, and otherwise all the GPUs of this machine."""
    if config := os.environ.get("TF_CONFIG"):
        _check_job(config)
        return _strategy(None)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) > 1:
        return _strategy(tuple(device.name for device in devices))
    return tf.distribute.get_strategy()


@functools.cache
def _strategy(devices: tuple[str, ...] | None) -> tf.distribute.Strategy:
    """One for the process: a second would number its collectives as the first did."""
    if devices is None:
        # TensorFlow would send gradients round a gRPC ring. Logical devices cannot be listed yet.
        kinds = tf.distribute.experimental.CommunicationImplementation
        kind = kinds.NCCL if tf.config.list_physical_devices("GPU") else kinds.AUTO
        options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    return tf.distribute.MirroredStrategy(list(devices))


def _check_job(config: str) -> None:
    try:
        job = json.loads(config)
        role, index = job["task"]["type"], job["task"]["index"]
        roles = [role, *job["cluster"]]
        if set(roles) <= set(_ROLES) and index not in range(len(job["cluster"][role])):
            raise IndexError(index)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            'TF_CONFIG must be JSON such as {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            f'"task": {{"type": "worker", "index": 0}}}}. Received: {config}'
        ) from error
    for role in roles:
        _check_role(role)


@contextlib.contextmanager
def job() -> Iterator[tf.distribute.Strategy]:
    """The strategy of a whole process. A lost worker raises `ConnectionError`."""
    strategy = choose_strategy()
    if not has_workers(strategy):
        yield strategy
        return
    # TensorFlow has taken SIGTERM over, and would ignore it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    errors = tf.errors
    try:
        yield strategy
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError) as error:
        raise ConnectionError(
            "A worker was lost, so the job has ended. Start every worker again to resume."
        ) from error


def _check_role(role: str | None) -> None:
    if role not in (None, *_ROLES):
        raise InputError(
            f"TF_CONFIG has the role {role!r}. Every process trains, and the chief also validates, "
            'so the only roles are "worker" and "chief".'
        )


def has_workers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    if not has_workers(strategy):
        return True
    # TensorFlow would make an evaluator a second chief.
    _check_role(getattr(strategy.cluster_resolver, "task_type", None))
    return bool(strategy.extended.should_checkpoint)


def greatest(strategy: tf.distribute.Strategy, values: Sequence[float]) -> list[float]:
    """The greatest of each value over the workers, all of which have to call this together."""
    if not has_workers(strategy):
        return list(values)
    return _gather(strategy)(tf.constant([values], tf.float64)).numpy().max(0).tolist()


def all_equal(strategy: tf.distribute.Strategy, value: float) -> bool:
    """Whether every worker has the same `value`. All of them have to call this together."""
    highest, negated_lowest = greatest(strategy, [value, -value])
    return highest == -negated_lowest


@functools.cache
def _gather(strategy: tf.distribute.Strategy) -> Callable[[tf.Tensor], tf.Tensor]:
    return tf.function(
        lambda row: strategy.gather(strategy.run(tf.identity, (row,)), axis=0), autograph=False
    )


def outside_strategy(function: Callable[[], T]) -> T:
    """Calls `function` where no strategy's scope applies. Scopes belong to a thread."""
    if not tf.distribute.has_strategy():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def unused_gpu_hint() -> str:
    """TensorFlow falls back on the CPU without a word if a CUDA library does not load."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(map(os.path.exists, _NVIDIA_FILES))
    if is_hidden or not has_driver or tf.config.list_physical_devices("GPU"):
        return ""
    return (
        ' This machine has an NVIDIA GPU that TensorFlow cannot use. Install "ss-keras[gpu]", or '
        "set TF_CPP_MIN_LOG_LEVEL=0 to see what fails to load."
    )


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    kind = "GPU" if has_gpu() else "CPU"
    count = strategy.num_replicas_in_sync
    return kind if count == 1 else f"{count} {kind} replicas"
