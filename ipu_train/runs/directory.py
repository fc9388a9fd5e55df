"""The run directory: its files, and the lock that keeps a second process out."""

from __future__ import annotations

import fcntl
import itertools
import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping

import yaml

from ipu_train.config.recipes import Overrides, read_recipe
from ipu_train.errors import UserError
from ipu_train.files import remove_partial_files, reporting_write_errors, write_text
from ipu_train.runs.checkpoints import newer_format

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MODEL_FILES = ("model.keras", "model.h5")
_RESULTS = ("summary.json", "report.html", *_MODEL_FILES)


@dataclass(frozen=True)
class Manifest:
    """What a run learned from its data and starting weights, and must find again to resume.

    `architecture` is `Architecture.to_mapping()`. `data_folder` is `dataset-path` made absolute,
    for commands that are run from elsewhere. `model_fingerprint` identifies a user's model.
    """

    architecture: dict[str, Any]
    training_examples: int
    data_folder: str | None = None
    model_fingerprint: dict[str, Any] | None = None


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
        # For a model that brings its own layers, whose saved file Keras may not load alone.
        self.final_weights = path / "final-weights.npz"
        self._lock: int | None = None

    @property
    def holds_run(self) -> bool:
        return os.path.isfile(self.manifest) and os.path.isfile(self.config)

    def stored_recipe(self) -> list[Overrides]:
        return read_recipe(str(self.config))

    def saved_model(self) -> Path | None:
        return next((x for x in map(self.path.joinpath, _MODEL_FILES) if x.is_file()), None)

    def read_manifest(self) -> Manifest:
        if not self.holds_run:
            raise UserError(
                f"{self.path} is not a run directory: it has no run.json and config.yml."
            )
        stored = self._read_json(self.manifest)
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise newer_format(self.manifest, stored["format_version"])
            optional = map(stored.get, ("data_folder", "model_fingerprint"))
            return Manifest({**stored["architecture"]}, stored["training_examples"], *optional)
        except (KeyError, TypeError):
            raise _damaged(self.manifest) from None

    def read_summary(self) -> dict[str, Any] | None:
        """The result, if the run is finished."""
        return self._read_json(self.summary) if self.summary.is_file() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")

    def start(self, options: Mapping[str, Any], manifest: Manifest) -> None:
        """Records what is about to run, and sets the results of a shorter run aside."""
        if self._lock is None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(
                    f"Cannot create {self.path}: {error.strerror}. Use another --run-dir."
                ) from None
            self.lock()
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
                for result in (*map(self.path.joinpath, _RESULTS), self.final_weights):
                    if result.exists():
                        result.rename(earlier / result.name)
                log.info("The earlier results are now in %s.", earlier)
        stored = asdict(manifest)
        write_text(self.manifest, json.dumps({"format_version": FORMAT_VERSION, **stored}))
        recipe = {name: value for name, value in options.items() if name != "run-dir"}
        write_text(self.config, yaml.safe_dump(recipe, sort_keys=False))

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def obstacle(self, profiles: bool) -> str | None:
        """Why a new run cannot be written here, for a path that holds none."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            return f"{self.path} is a file, not a run directory."
        paths = [self.config, self.metrics, self.checkpoints, self.final_weights]
        paths += [*map(self.path.joinpath, _RESULTS), *([self.profile] if profiles else [])]
        for path in filter(os.path.lexists, paths):
            return f"{self.path} is not a run, and its {path.name} would be overwritten."
        return None

    def lock(self) -> None:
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
