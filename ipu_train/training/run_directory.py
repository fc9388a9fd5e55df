"""The run directory: which one a command means, whether it may go on there, and its files."""

from __future__ import annotations

import fcntl
import itertools
import json
import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ipu_train.config.recipes import Layer, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.config.settings import OPTIONS, Settings
from ipu_train.errors import UserError
from ipu_train.files import remove_partial_files, reporting_write_errors, write_text
from ipu_train.model.catalog import Architecture
from ipu_train.training.checkpoints import newer_format

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RESULTS = ("summary.json", "report.html", "model.keras", "model.h5")


@dataclass(frozen=True)
class Manifest:
    """What a run learned from its data and starting weights, and must find again to resume.

    `data_folder` is `dataset-path` made absolute, for commands that are run from elsewhere.
    """

    architecture: Architecture
    training_examples: int
    data_folder: str | None = None


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yml"
        self.manifest = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.profile = path / "profile.txt"
        self.checkpoints = path / "checkpoints"
        self._lock: int | None = None

    @classmethod
    def claim(cls, settings: Settings, recipe_name: str) -> RunDirectory:
        """The directory for these settings, locked if it holds a run already. Creates nothing."""
        if settings.run_dir:
            directory = cls(Path(settings.run_dir).expanduser())
            objection = directory._objection(settings)
            if objection:
                raise UserError(f"{objection} Use another --run-dir.")
        else:
            names = itertools.chain(
                [recipe_name], (f"{recipe_name}-{n}" for n in itertools.count(2))
            )
            candidates = (cls(Path("runs", name)) for name in names)
            directory = next(x for x in candidates if not x._objection(settings))
        if directory.holds_run:
            directory._acquire_lock()
        return directory

    @property
    def holds_run(self) -> bool:
        return os.path.isfile(self.manifest) and os.path.isfile(self.config)

    def stored_recipe(self) -> list[Layer]:
        return read_recipe(str(self.config))

    def stored_settings(self) -> Settings:
        return resolve(self.stored_recipe())

    def read_manifest(self) -> Manifest:
        stored = self._read_json(self.manifest)
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise newer_format(self.manifest, stored["format_version"])
            architecture = Architecture.from_mapping(stored["architecture"])
            return Manifest(architecture, stored["training_examples"], stored.get("data_folder"))
        except (KeyError, TypeError):
            raise _damaged(self.manifest) from None

    def read_summary(self) -> dict[str, Any] | None:
        """The result, if the run is finished."""
        return self._read_json(self.summary) if self.summary.is_file() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")

    def start(self, settings: Settings, manifest: Manifest) -> None:
        """Records what is about to run, and sets the results of a shorter run aside."""
        if self._lock is None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(
                    f"Cannot create {self.path}: {error.strerror}. Use another --run-dir."
                ) from None
            self._acquire_lock()
            if self.holds_run:
                raise UserError(
                    f"Another process has just used {self.path}. Use another --run-dir."
                )
        with reporting_write_errors(self.path):
            remove_partial_files(self.path)
            remove_partial_files(self.checkpoints)
            if self.summary.is_file():
                names = (self.path / "earlier" / str(number) for number in itertools.count(1))
                earlier = next(path for path in names if not path.exists())
                earlier.mkdir(parents=True)
                write_text(earlier / self.config.name, self.config.read_text("utf-8"))
                for name in filter(lambda name: (self.path / name).exists(), _RESULTS):
                    (self.path / name).rename(earlier / name)
                log.info("The earlier results are now in %s.", earlier)
        options = replace(settings, run_dir=None).as_mapping()
        del options["run-dir"]
        write_text(
            self.manifest, json.dumps({"format_version": FORMAT_VERSION, **asdict(manifest)})
        )
        write_text(self.config, yaml.safe_dump(options, sort_keys=False))

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _objection(self, settings: Settings) -> str | None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            return f"{self.path} is a file, not a run directory."
        if not self.holds_run:
            names = [self.config.name, self.metrics.name, self.checkpoints.name, *_RESULTS]
            if settings.profile:
                names.append(self.profile.name)
            taken = [name for name in names if os.path.lexists(self.path / name)]
            return (
                f"{self.path} is not a run, and its {taken[0]} would be overwritten."
                if taken
                else None
            )
        changes = _forbidden_changes(self.stored_settings(), settings)
        if changes:
            return f"{self.path} holds a run with other options: {'; '.join(changes)}."
        return None

    def _acquire_lock(self) -> None:
        with reporting_write_errors(self.path):
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # The system releases it when the process ends, however that happens.
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise UserError(
                f"{self.path} is in use by another process. Wait for it, or use another --run-dir."
            ) from None
        except OSError:
            log.warning("This file system has no locks: keep other runs out of %s.", self.path)

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError):
            raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Restore it, or use another run directory.")


def _forbidden_changes(stored: Settings, wanted: Settings) -> list[str]:
    before, after = stored.as_mapping(), wanted.as_mapping()
    if wanted.seed is None:
        after["seed"] = stored.seed
    if wanted.num_epochs > stored.num_epochs:
        after["num-epochs"] = stored.num_epochs
    return [
        f"{name} is {json.dumps(before[name])} there, not {json.dumps(after[name])}"
        for name, option in OPTIONS.items()
        if not option.may_change and before[name] != after[name]
    ]
