"""The run directory: its files, and the lock that keeps a second process out."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import zipfile
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

import yaml

from ipu_train.config.option import options_of
from ipu_train.config.recipes import Given, Overrides, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.files import remove_partial_files, reporting_write_errors, write_text
from ipu_train.runs import checkpoints, formats
from ipu_train.runs.legacy import options as legacy_options
from ipu_train.runs.legacy.headers import upgraded_manifest
from ipu_train.runs.lock import lock_folder

if TYPE_CHECKING:
    from ipu_train.runs.data_record import DataRecord

log = logging.getLogger(__name__)

DEFAULT_PARENT = Path("runs")
MODEL_FILES = ("model.keras", "model.h5")
_RESULTS = (
    "summary.json",
    "report.html",
    *MODEL_FILES,
    "final-weights.npz",
    "familiarity.npz",
    "predictions.csv",
    "predictions.npz",
    "suspect-labels.csv",
)


@dataclass(frozen=True)
class Manifest:
    """What a run decided and found, and must find again to resume. It is stored as `run.json`.

    Attributes:
        architecture: `Architecture.to_mapping()`.
        data_folder: `dataset-path` made absolute, for commands that are run from elsewhere.
        data_paths: The options `labels` and `validation-path`, likewise.
        model_fingerprint: Identifies a user's model.
        published_weights: The `WeightsVersion` of those that it began with, if it did.
        run_id: Marks the run's checkpoints.
        record_checksum: Marks its `DataRecord`.
        left_unset: The options whose stored values are defaults, which the user did not give.
        chosen_by: The images that choose its best checkpoint: `validation`, a share of those for
            `training`, or `none`.
        recalibrates_checkpoints: Whether each checkpoint gets its statistics as a final model does.
        generation: How many runs on the same folder have handed their split on to this one.
        began_in_format: The older format in which the run began, if it did.
        format_version: The one that it was read in.
    """

    architecture: dict[str, Any]
    training_examples: int
    data_folder: str | None = None
    model_fingerprint: dict[str, object] | None = None
    data_fingerprint: str | None = None
    data_paths: dict[str, str] | None = None
    run_id: str | None = None
    record_checksum: str | None = None
    left_unset: list[str] = field(default_factory=list)
    chosen_by: str = "validation"
    recalibrates_checkpoints: bool = True
    generation: int = 0
    began_in_format: int | None = None
    published_weights: Mapping[str, Any] | None = None
    format_version: int = formats.FORMAT_VERSION


class RunDirectory:
    """The paths of a run's files, and the reading and writing of those that describe it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yml"
        self.manifest = path / "run.json"
        self.data_record = path / "data-record.npz"
        self.labels = path / "given-labels.csv"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.profile = path / "profile.txt"
        self.predictions = path / "predictions.csv"
        self.prediction_arrays = path / "predictions.npz"
        self.familiarity = path / "familiarity.npz"
        self.suspect_labels = path / "suspect-labels.csv"
        # The gradient stages of `finetune`, each a run of its own.
        self.stages = path / "stages"
        # Under `tune-below`, the frozen model that a trial has to beat.
        self.tuning = path / "tuning.npz"
        self.checkpoints = path / "checkpoints"
        # For a model that brings its own layers, whose saved file Keras may not load alone, and
        # for a run that took no update, and so has no checkpoint.
        self.final_weights = path / "final-weights.npz"
        self._lock: contextlib.ExitStack | None = None

    @property
    def holds_run(self) -> bool:
        return os.path.isfile(self.manifest) and os.path.isfile(self.config)

    def stored_recipe(self) -> list[Overrides]:
        return legacy_options.upgraded_recipes(self.with_own_labels(read_recipe(str(self.config))))

    def stored_data_settings(self) -> DataSettings:
        own = options_of(DataSettings)
        recipes = [{k: x for k, x in recipe.items() if k in own} for recipe in self.stored_recipe()]
        return resolve(DataSettings, recipes)

    def with_own_labels(self, recipes: list[Overrides]) -> list[Overrides]:
        """Points `labels` at the table that the run keeps, wherever the run has been moved."""
        named = [str(recipe["labels"].raw) for recipe in recipes if "labels" in recipe]
        if not (named and self.labels.is_file() and Path(named[-1]).name == self.labels.name):
            return recipes
        own = Given(os.path.realpath(self.labels), str(self.config))
        return [{**recipe, "labels": own} if "labels" in recipe else recipe for recipe in recipes]

    def left_unset(self) -> list[str]:
        """The options that the run took from the defaults of its time."""
        unset = (
            x for recipe in read_recipe(str(self.config)) for x in legacy_options.left_unset(recipe)
        )
        return sorted({*self.read_manifest().left_unset, *unset})

    def saved_model(self) -> Path | None:
        return next((x for x in map(self.path.joinpath, MODEL_FILES) if x.is_file()), None)

    def read_manifest(self) -> Manifest:
        if not self.holds_run:
            raise UserError(
                f"{self.path} is not a run directory: it has no run.json and config.yml."
            )
        stored = self._read_json(self.manifest)
        try:
            formats.check_version(self.manifest, stored["format_version"])
            stored = upgraded_manifest(stored)
            if not isinstance(stored["architecture"]["classes"], list):
                raise TypeError
            return Manifest(
                **{x.name: stored[x.name] for x in fields(Manifest) if x.name in stored}
            )
        except (KeyError, TypeError):
            raise _damaged(self.manifest) from None

    def read_record(self) -> DataRecord:
        # These load NumPy and Pillow, for which `--help` must not wait.
        from ipu_train.runs.data_record import DataRecord
        from ipu_train.runs.legacy.records import has_fingerprint

        manifest = self.read_manifest()
        record = DataRecord.read(self.data_record, manifest.architecture["classes"])
        is_own = manifest.record_checksum == record.checksum
        if manifest.record_checksum is None:
            is_own = has_fingerprint(record.examples, manifest.data_fingerprint)
        if not is_own:
            raise UserError(
                f"{self.data_record} is another run's, so it is unknown which images this run was "
                "trained on. Restore its own. The run can still predict and export."
            )
        return record

    def read_summary(self) -> dict[str, Any] | None:
        """The result, if the run is finished."""
        if not self.summary.is_file():
            return None
        summary = self._read_json(self.summary)
        counts = map(summary.get, ("weight_updates", "skipped_updates", "validation_examples"))
        # Only a single label's summary may lack the name of its task.
        score = summary.get("validation_accuracy", None if "task" in summary else "")
        is_score = isinstance(score, (int, float, type(None)))
        if not (is_score and all(isinstance(count, int) for count in counts)):
            raise _damaged(self.summary)
        return summary

    def results(self) -> tuple[dict[str, Any] | None, Path | None]:
        """The summary, if there is a whole one, and a file of the results that is damaged."""
        try:
            summary = self.read_summary()
        except UserError:
            return None, self.summary
        files = (x for x in (self.saved_model(), self.final_weights) if x and x.is_file())
        return summary, next((x for x in files if summary and not _is_whole(x)), None)

    def write_summary(self, summary: dict[str, object]) -> None:
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")

    def write_architecture(self, architecture: dict[str, Any]) -> None:
        """Replaces the manifest's, as when the final weights have been calibrated."""
        manifest = replace(self.read_manifest(), architecture=architecture)
        write_text(self.manifest, json.dumps(asdict(manifest)))

    def start(
        self,
        options: Mapping[str, object],
        manifest: Manifest,
        record: DataRecord,
        table: str | None,
    ) -> None:
        """Records what is about to run, and sets the results of a shorter run aside.

        `table` holds labels that a program gave, which are in no file yet.
        """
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
            remove_partial_files(self.path, {x.name for x in self._own_files()}.__contains__)
            remove_partial_files(self.checkpoints, checkpoints.NAME.fullmatch)
            self.set_aside(*map(self.path.joinpath, _RESULTS))
        # A stored run stays whole until its manifest is replaced, and a new one is known as
        # ours from its first file on.
        if self.holds_run:
            record.write(self.data_record)
        manifest = replace(manifest, record_checksum=record.checksum)
        options = dict(options)
        if table:
            options["labels"] = labels = os.path.realpath(self.labels)
            manifest = replace(
                manifest, data_paths={**(manifest.data_paths or {}), "labels": labels}
            )
        write_text(self.manifest, json.dumps(asdict(manifest)))
        if not self.holds_run:
            record.write(self.data_record)
        if table:
            write_text(self.labels, table)
        del options["run-dir"]
        write_text(self.config, yaml.safe_dump(options, sort_keys=False))

    def set_aside(self, *paths: Path) -> None:
        """Moves those that exist to a new folder in `earlier/`, so that nothing overwrites them."""
        present = list(filter(os.path.lexists, paths))
        if present:
            names = (self.path / "earlier" / str(number) for number in itertools.count(1))
            archive = next(path for path in names if not os.path.lexists(path))
            archive.mkdir(parents=True)
            write_text(archive / self.config.name, self.config.read_text("utf-8"))
            for path in present:
                path.rename(archive / path.name)
            log.info("The earlier results are now in %s.", archive)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def obstacle(self, profiles: bool) -> str | None:
        """Why a new run cannot be written here, for a path that holds none."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            return f"{self.path} is a file, not a run directory."
        allowed = [] if profiles else [self.profile]
        if self._has_manifest():  # The run was killed before it wrote its config.yml.
            allowed += [self.manifest, self.data_record, self.labels]
        paths = [x for x in (*self._own_files(), self.checkpoints) if x not in allowed]
        if path := next(filter(os.path.lexists, paths), None):
            return f"{self.path} is not a run, and its {path.name} would be overwritten."
        return None

    def lock(self) -> None:
        """Locks the directory, until `release` or until the process ends in any way."""
        self._lock = lock_folder(self.path)

    def _own_files(self) -> list[Path]:
        named = [self.config, self.manifest, self.data_record, self.metrics, self.profile]
        named += [self.labels, self.stages, self.tuning]
        return [*named, *map(self.path.joinpath, _RESULTS)]

    def _has_manifest(self) -> bool:
        try:
            return {"format_version", "training_examples"} <= set(self._read_json(self.manifest))
        except UserError:
            return False

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError):
            raise _damaged(path) from None


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".h5":
            import h5py

            with h5py.File(path, "r"):
                return True
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged archive fails in any of a dozen ways.
        return False


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Restore it, or use another run directory.")
