"""Trains several runs, and trains only once the steps that they have in common."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ss_keras.callbacks import checkpoint_file
from ss_keras.errors import log
from ss_keras.runs import building, run_folder, runner
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import LENGTHS, SAMPLING, SEQUENCE_LEVEL, VOCABULARY, Settings
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.tokens.corpus import Corpus


class Runs:
    """Run folders named after their settings and data, so that what is there is never run again.

    Its methods take settings as they were asked for, since the defaults depend on what is given.

    A run forks at two places: where its schedule leaves teacher forcing, and before its
    sequence-level training. A fork is a resume, so it gives the weights that the run has alone.
    """

    def __init__(self, folder: Path, data: tuple[Corpus, Corpus]) -> None:
        self._folder, self._data = folder, data
        self.planned: Sequence[Settings] = ()
        self._stored = {
            path.parent.name.partition("-until-")[0]: run_folder.read_manifest(path.parent)
            for path in sorted(folder.glob(f"seed-*/{run_folder.MANIFEST}"))
        }
        self._defaults: dict[str, Defaults] = {}

    def defaults(self, settings: Settings) -> Defaults:
        """Those of a stored run from the same start, so that a later run is a fair rival to it."""
        start = {name: getattr(settings, name) for name in ("preset", *VOCABULARY)}
        start["preset"] = None if settings.preset == "default" else settings.preset
        like = Settings(**start, **settings.given("init_from", *LENGTHS))
        if (key := repr(like)) not in self._defaults:
            inferred, alike = Defaults.infer(like, self._data[0]), []
            data = run_folder.describe(like, inferred, *self._data)["data"]
            for stored in self._stored.values():
                theirs = Defaults(**stored["defaults"])
                # Dropout that was chosen for one length does not suit another.
                same = start | (theirs.fill(like).given(*LENGTHS) if theirs.dropouts else {})
                is_alike = all(stored["settings"].get(name) == x for name, x in same.items())
                if stored["data"] == data and is_alike:
                    alike.append(theirs)
            self._defaults[key] = alike[-1] if alike and inferred not in alike else inferred
        return self._defaults[key]

    def filled(self, settings: Settings) -> Settings:
        return self.defaults(settings).fill(settings)

    def _describe(self, settings: Settings) -> dict[str, Any]:
        return run_folder.describe(settings, self.defaults(settings), *self._data)

    def folder(self, settings: Settings) -> Path:
        key = _key(self._describe(settings))
        new = f"seed-{settings.seed}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"
        return self._folder / next((n for n, x in self._stored.items() if _key(x) == key), new)

    def _train(self, settings: Settings, folder: Path, pause_after: float = 1.0) -> Seq2Seq:
        defaults, now = self.defaults(settings), time.monotonic()
        return runner.train(settings, defaults, folder, self._data, now, pause_after).model

    def train(self, settings: Settings) -> Seq2Seq:
        """The run's last model."""
        folder, pretraining = self.folder(settings), _without(settings, SEQUENCE_LEVEL)
        # On the clock, no two runs take the same steps.
        if not folder.exists() and not settings.minutes:
            if settings.sentence_steps:
                self.train(pretraining)
                self._fork(self.folder(pretraining), settings)
            elif start := self._shared_start(pretraining):
                self._fork(start, settings, new_sampling=True)
        return self._train(settings, folder)

    def _shared_start(self, settings: Settings) -> Path | None:
        """Trains the teacher-forced steps that this run shares with another, if there are any."""
        trunk = _teacher_forced(settings)
        shares = {
            self.folder(_without(other, SEQUENCE_LEVEL)): share
            for other in self.planned
            if _teacher_forced(other) == trunk and (share := self._teacher_forced_share(other))
        }
        if len(shares) < 2 or not self._teacher_forced_share(settings):
            return None
        share = min(shares.values())
        folder = self._folder / f"{self.folder(trunk).name}-until-{share}"
        log.info(f"The first {share:.0%} is teacher forcing. {len(shares)} runs resume from there.")
        with contextlib.suppress(runner.Paused):
            self._train(trunk, folder, pause_after=share)
        return folder

    def _teacher_forced_share(self, settings: Settings) -> float:
        schedule = building.schedule(self.filled(settings))
        return 1.0 if settings.schedule == "none" else getattr(schedule, "start", 0)

    def _fork(self, start: Path, settings: Settings, new_sampling: bool = False) -> None:
        folder = self.folder(settings)
        partial = folder.with_name(f".partial-{folder.name}")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(start, partial)
        run_folder.write_manifest(partial, self._describe(settings))
        if new_sampling:
            checkpoint_file.forget(partial, ("schedule", "feed"))
        partial.rename(folder)


def _key(manifest: dict[str, Any]) -> str:
    """Only what was chosen, so that it outlasts a release that adds a setting."""
    chosen = {k: v for k, v in manifest["settings"].items() if v != getattr(Settings, k, None)}
    return json.dumps([manifest["data"], chosen], sort_keys=True)


def _without(settings: Settings, names: Sequence[str]) -> Settings:
    return dataclasses.replace(settings, **dict.fromkeys(names))  # type: ignore[arg-type]


def _teacher_forced(settings: Settings) -> Settings:
    return dataclasses.replace(_without(settings, (*SAMPLING, *SEQUENCE_LEVEL)), schedule="none")
