"""The callback that lets a run be killed, and go on exactly as if it had not been."""

import contextlib
import io
import json
import logging
import math
import os
import signal
import threading
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ss_keras import distribute, migrations, storage
from ss_keras.errors import InputError, check_number, check_unchanged, check_version, local_path
from ss_keras.optimizer import updaters
from ss_keras.run_length import RunLength

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.keras"
_STATE = "ss_keras_checkpoint.json"
# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember from one epoch to the next.
_STOCK_STATE = ("best", "wait", "best_epoch", "stopped_epoch", "cooldown_counter")

_log = logging.getLogger("ss_keras")


class Checkpoint(keras.callbacks.Callback):
    """Saves a `Seq2Seq`'s run as it goes, and resumes it when the same program starts again.

    It restores the weights, the optimizer, ε, the random draws, the place in the data, and the
    best score and patience of the other callbacks. SIGTERM and Ctrl-C save, and then raise
    `SystemExit` or `KeyboardInterrupt`. A loss that is not finite puts the last saved weights back
    and raises `FloatingPointError`. Give `fit` more epochs to extend a finished run.

    >>> model.fit(dataset, epochs=12, callbacks=[ScheduledSampling(), Checkpoint("run")])

    Args:
        folder: Where `checkpoint.keras` is kept. Several workers must all see the same folder.
        every_minutes: How often to save, besides at the end of each epoch.
    """

    _rank = 1
    _subject = "The run"

    def __init__(self, folder: str | os.PathLike[str], every_minutes: float = 3) -> None:
        super().__init__()
        check_number("every_minutes", every_minutes, 0)
        self.folder, self.every_minutes = local_path("folder", folder), every_minutes
        self._path = self.folder / FILE_NAME

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model, "_batches_to_skip"):
            raise InputError("Checkpoint needs an ss_keras.Seq2Seq.")
        self._run: RunLength = self.model._run_length
        if self._run.fixed_epoch_steps or not self._run.epoch_steps:
            raise InputError(
                "Checkpoint needs each epoch to be one pass over a dataset of known size, as "
                "`make_dataset` gives. In place of `steps_per_epoch`, use RunLength(steps=...) "
                "and TranslationScore(every_steps=...)."
            )
        self._signal = 0
        self._metrics: list[Any] = []
        self._identity = self._identify()
        if distribute.is_chief(self.model.distribute_strategy):
            self._run.cleanup.enter_context(storage.locking(self.folder / ".checkpoint.lock"))
        self._run.cleanup.enter_context(self._catching_signals())
        state = read_state(self.folder)
        self._check_workers_agree(state)
        if state and state["step"]:
            self._resume(state)
        else:
            self._save()
        self._saved_at = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # `fit` has just reset the metrics, and a resumed epoch's averages have to go on.
        for variable, value in zip(self.model.metrics_variables, self._metrics, strict=False):
            variable.assign(value)
        self._metrics = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.load_weights(self._path)
            raise storage.DivergedError(
                f"The loss is {logs['loss']} at step {self._run.step}, so the run has stopped. "
                f"{self._path} holds the last good state. A resume would repeat this: start from "
                "that file (--init-from) with a lower learning rate, in another folder."
            )
        # Otherwise the epoch's end comes next, and saves what the other callbacks make of it.
        if self._run.batch < self._run.epoch_steps and not self.model.stop_training:
            self._save_if(time.monotonic() - self._saved_at >= 60 * self.every_minutes)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save_if(True)

    def _save_if(self, due: bool) -> None:
        agreed = distribute.greatest(self.model.distribute_strategy, [due, self._signal])
        if any(agreed):
            self._save()
        self._stop_on(int(agreed[1]))

    def _stop_on(self, number: int) -> None:
        if number:
            _log.warning("Stopped at step %d, and saved. Start it again to go on.", self._run.step)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Notes a signal for the end of the step. A second Ctrl-C does not wait."""

        def note(number: int, frame: Any) -> None:
            if self._signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, note)
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield
        # One that came during the last save, or after it, has had no step's end to act at.
        self._stop_on(self._signal)

    def _identify(self) -> dict[str, Any]:
        """What must not change within a run, by the names that a refusal gives."""
        model, run, optimizers = self.model, self._run, updaters(self.model.optimizer)
        configs = [{"optimizer": type(x).__name__, **x.get_config()} for x in optimizers]
        identity = {
            **(run.origin.identity() if run.origin else {"batches in an epoch": run.epoch_steps}),
            **model.get_config(),
            **{
                name + f" of optimizer {index + 1}" * bool(index): value
                for index, config in enumerate(configs)
                for name, value in config.items()
                if name != "name"
            },
            "loss_weights": model._loss_weight,
            "loss": keras.saving.serialize_keras_object(model.loss),
            "feed": keras.saving.serialize_keras_object(model.decoder.feed),
            "schedule": None,
        }
        for callback in self._run.callbacks:
            if hasattr(callback, "_describe"):
                identity |= callback._describe()
        for name in ("source_tokenizer", "target_tokenizer"):
            identity[name] = f"checksum {zlib.crc32(identity[name].encode()):08x}"
        del identity["name"], identity["format_version"]
        return json.loads(json.dumps(identity))

    def _check_workers_agree(self, state: dict[str, Any] | None) -> None:
        step = state["step"] if state else 0
        values = [step, zlib.crc32(json.dumps(self._identity, sort_keys=True).encode())]
        extremes = distribute.greatest(
            self.model.distribute_strategy, [*values, *(-value for value in values)]
        )
        if extremes[0] != -extremes[2]:
            raise InputError(
                f"The workers see different checkpoints: all must share {self.folder}."
            )
        if extremes[1] != -extremes[3]:
            raise InputError("The workers were given different data or settings.")

    def _callbacks(self) -> dict[str, keras.callbacks.Callback]:
        """The run's callbacks, under names that hold when one of another class is added."""
        named: dict[str, keras.callbacks.Callback] = {}
        for callback in self._run.callbacks:
            kind = type(callback).__name__
            named[f"{kind}_{sum(type(c).__name__ == kind for c in named.values())}"] = callback
        return named

    def _length(self) -> list[Any]:
        return [self._run.epochs, self._run.steps, self._run.minutes]

    def _save(self) -> None:
        states, members = {}, {}
        for name, callback in self._callbacks().items():
            states[name] = {
                "stock": {k: v for k, v in vars(callback).items() if k in _STOCK_STATE},
                "own": callback._get_state() if hasattr(callback, "_get_state") else None,
            }
            if weights := getattr(callback, "best_weights", None):
                np.savez(buffer := io.BytesIO(), *weights)
                members[f"{name}.npz"] = buffer.getvalue()
        state = {
            "format_version": FORMAT_VERSION,
            "step": self._run.step,
            "identity": self._identity,
            "length": self._length(),
            "stopped_early": self.model.stop_training and not self._run._is_over,
            "metrics": [variable.numpy() for variable in self.model.metrics_variables],
            "callbacks": states,
        }
        members[_STATE] = json.dumps(state, default=lambda array: array.tolist()).encode()
        storage.save_model(self.model, self._path, members)
        self._saved_at = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        def rates() -> list[float]:
            return [float(x.learning_rate.numpy()) for x in updaters(self.model.optimizer)]

        before, has_run = rates(), bool(self.model.optimizer.iterations.numpy())
        for callback in self._run.callbacks:
            if hasattr(callback, "_adopt"):
                callback._adopt(state["identity"])
        self._identity = self._identify()
        if has_run:
            # This optimizer has been running, so a callback may have moved its rate.
            stored = state["identity"].items()
            self._identity |= {k: v for k, v in stored if k.startswith("learning_rate")}
        check_unchanged(self.folder, state["identity"], self._identity)
        with storage.opening(self._path, _remedy(self.folder)) as archive:
            self.model.load_weights(self._path)
            for name, callback in self._callbacks().items():
                if saved := state["callbacks"].get(name):
                    vars(callback).update(saved["stock"])
                    if saved["own"] is not None:
                        callback._set_state(saved["own"])
                if f"{name}.npz" in archive.namelist():
                    callback.best_weights = list(np.load(archive.open(f"{name}.npz")).values())
        run = self._run
        if has_run and rates() != before:
            _log.warning("The learning rate is the checkpoint's again, and not %g.", before[0])
        if not run.origin:
            _log.warning(
                "The dataset is not straight from `make_dataset`, so a change of data goes "
                "unnoticed, and a shuffle of your own is not replayed."
            )
        stays_stopped = state["stopped_early"] and state["length"] == self._length()
        if stays_stopped or run._is_over or run.epoch >= run.epochs:
            _log.warning(
                "%s in %s had already finished, at step %d.", self._subject, self.folder, run.step
            )
            self.model._initial_epoch = run.epochs
            return
        _log.warning("Resuming from step %d, in epoch %d.", run.step, run.epoch + 1)
        self.model._initial_epoch, self.model._batches_to_skip = run.epoch, run.first_batch
        self._metrics = state["metrics"] if run.first_batch else []


def _remedy(folder: Path) -> str:
    return f"Restore it from a copy, or delete it to start the run in {folder} anew."


def read_state(folder: Path, remedy: str = "") -> dict[str, Any] | None:
    """What the checkpoint in `folder` says of its run, if there is one."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    with storage.opening(path, remedy or _remedy(folder)) as archive:
        state = dict(json.loads(archive.read(_STATE)))
        check_version(str(path), state.get("format_version"), FORMAT_VERSION)
        return migrations.checkpoint_state(state)


def forget(folder: Path, names: Collection[str]) -> None:
    """Lets the run in `folder` resume with other values of some settings."""
    path = folder / FILE_NAME
    with (
        storage.replacing(path) as partial,
        storage.opening(path) as old,
        zipfile.ZipFile(partial, "w") as new,
    ):
        state = json.loads(old.read(_STATE))
        state["identity"] = {k: v for k, v in state["identity"].items() if k not in names}
        for member in old.namelist():
            new.writestr(member, json.dumps(state) if member == _STATE else old.read(member))
