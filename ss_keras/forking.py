"""Trains several runs, and trains only once the steps that they have in common."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from ss_keras import checkpoint, recipes, run_folder, training
from ss_keras.corpus import Corpus
from ss_keras.model import Seq2Seq
from ss_keras.settings import LAST_PHASE, SAMPLING, Settings

_log = logging.getLogger("ss_keras")


class Runs:
    """Run folders named after their settings and data, so that what is there is never run again.

    A run forks at two places: where its schedule leaves teacher forcing, and before its last
    phase. A fork is a resume, so it gives the weights that the run would have had alone.
    """

    def __init__(
        self, folder: Path, data: tuple[Corpus, Corpus], planned: Sequence[Settings]
    ) -> None:
        self._folder, self._data, self._planned = folder, data, planned

    def folder(self, settings: Settings) -> Path:
        manifest = run_folder.describe(settings, *self._data)
        # Only what was chosen, so that a name outlasts a release that adds a setting.
        defaults = dataclasses.asdict(Settings())
        chosen = {k: v for k, v in manifest["settings"].items() if v != defaults[k]}
        text = json.dumps([manifest["data"], chosen], sort_keys=True)
        return (
            self._folder / f"seed-{settings.seed}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
        )

    def train(self, settings: Settings) -> Seq2Seq:
        """The run's last model."""
        folder, first_phase = self.folder(settings), _without(settings, LAST_PHASE)
        # On the clock, no two runs take the same steps.
        if not folder.exists() and not settings.minutes:
            if settings.sentence_steps:
                self.train(first_phase)
                self._fork(self.folder(first_phase), settings)
            elif start := self._shared_start(first_phase):
                self._fork(start, settings, new_sampling=True)
        return training.train(settings, folder, self._data, time.monotonic()).model

    def _shared_start(self, settings: Settings) -> Path | None:
        """Trains the teacher-forced steps that this run shares with another, if there are any."""
        trunk = _teacher_forced(settings)
        shares = {
            self.folder(_without(other, LAST_PHASE)): share
            for other in self._planned
            if _teacher_forced(other) == trunk and (share := _teacher_forced_share(other))
        }
        if len(shares) < 2 or not _teacher_forced_share(settings):
            return None
        share = min(shares.values())
        folder = self._folder / f"{self.folder(trunk).name}-until-{share}"
        _log.info(f"The first {share:.0%} is teacher forcing, and is shared by {len(shares)} runs.")
        with contextlib.suppress(training.Paused):
            training.train(trunk, folder, self._data, time.monotonic(), pause_after=share)
        return folder

    def _fork(self, start: Path, settings: Settings, new_sampling: bool = False) -> None:
        folder = self.folder(settings)
        partial = folder.with_name(f".partial-{folder.name}")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(start, partial)
        run_folder.write_manifest(partial, run_folder.describe(settings, *self._data))
        if new_sampling:
            checkpoint.forget(partial, ("schedule", "feed"))
        partial.rename(folder)


def _without(settings: Settings, names: Sequence[str]) -> Settings:
    return dataclasses.replace(settings, **dict.fromkeys(names))  # type: ignore[arg-type]


def _teacher_forced(settings: Settings) -> Settings:
    return dataclasses.replace(_without(settings, (*SAMPLING, *LAST_PHASE)), schedule="none")


def _teacher_forced_share(settings: Settings) -> float:
    return 1.0 if settings.schedule == "none" else getattr(recipes.schedule(settings), "start", 0)
