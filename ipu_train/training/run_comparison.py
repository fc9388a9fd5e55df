"""Whether a stored run is the one that a command asks for, and if not, how it differs."""

from __future__ import annotations

import functools
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Collection, NamedTuple

from ipu_train.config.option import filled, values_of
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import hugging_face
from ipu_train.rewrites.fingerprint import fingerprint, is_same_model
from ipu_train.runs import checkpoints
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runs.legacy import options as legacy_options
from ipu_train.runs.stored_data import read_record
from ipu_train.training.origin import weights_digest
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.sizing import sized, sized_options
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


def inherited_options(directory: RunDirectory, stored: Settings) -> dict[str, object]:
    """Gives the seed, and the values that a stored run gave to the options it left unset."""
    values = values_of(stored)
    return {name: values[name] for name in ("seed", *directory.left_unset())}


class Mismatch(NamedTuple):
    """How a stored run differs from the one that the command asks for.

    `remark` describes a run with the same options but other inputs. `may_be_meant` is true if the
    user may want to resume it, not knowing that its inputs have changed.
    """

    refusal: str
    remark: str | None = None
    may_be_meant: bool = False


class RunComparison:
    """Compares stored runs with what is asked, and does each costly step of that once."""

    def __init__(self, asked: Settings, finder: DataFinder) -> None:
        self._asked = asked
        self._finder = finder
        self._fingerprints: dict[str, dict[str, object]] = {}
        self._digest_of = functools.lru_cache(weights_digest)

    def mismatch(self, directory: RunDirectory) -> Mismatch | None:
        if not directory.holds_run:
            obstacle = directory.obstacle(self._asked.logs.profile)
            return Mismatch(f"{obstacle} Use another --run-dir.") if obstacle else None
        manifest = directory.read_manifest()
        # A change in the data is named ahead of the options that follow from it.
        mismatch = self._other_options(directory, self._asked, sized_options(self._asked))
        mismatch = mismatch or self._other_model(directory, manifest)
        if mismatch or not self._has_results(directory):
            return mismatch
        return (
            self._other_data(directory)
            or self._other_options(directory, self.sized_for(directory), ignored=())
            or self._other_start(directory)
            or self._other_published_weights(directory, manifest)
        )

    def sized_for(self, directory: RunDirectory) -> Settings:
        """What is asked, with the options that follow the data's size as they are for this run."""
        manifest = directory.read_manifest()
        count = manifest.training_examples
        if sized_options(self._asked) and self._has_results(directory):
            record = read_record(directory, self._asked.data)
            count = len(self._finder.for_resumed_run(0, directory, manifest, record).examples.train)
        return sized(self._asked, count)

    def _has_results(self, directory: RunDirectory) -> bool:
        is_begun = directory.summary.is_file() or checkpoints.list_checkpoints(
            directory.checkpoints
        )
        return self._asked.run.training and bool(is_begun)

    def _other_options(
        self, directory: RunDirectory, asked: Settings, ignored: Collection[str]
    ) -> Mismatch | None:
        stored = stored_settings(directory)
        path = directory.path
        wanted = filled(asked, inherited_options(directory, stored)).with_defaults()
        before, after = values_of(stored), values_of(wanted)
        if "num-epochs" not in ignored and wanted.run.epochs > stored.run.epochs:
            after["num-epochs"] = stored.run.num_epochs
        if stored.model.spec.is_users_code and wanted.model.spec.is_users_code:
            after["model-name"] = before["model-name"]  # The code may move. Its model is compared.
        if not wanted.data.chosen_task:
            after["task"] = before["task"]  # The data is read for the run's task, and compared.
        if directory.read_manifest().began_in_format:
            after = legacy_options.without_later_choices(after, before)
        changes = [
            f"{name} is {json.dumps(before[name])} there, not {json.dumps(after[name])}"
            for name, option in OPTIONS.items()
            if not option.may_change and name not in ignored and before[name] != after[name]
        ]
        refusal = (
            f"{path} holds a run with other options: {'; '.join(changes)}. Use another --run-dir, "
            f"or go on with that run by --config {directory.config}."
        )
        return Mismatch(refusal) if changes else None

    def _other_model(self, directory: RunDirectory, manifest: Manifest) -> Mismatch | None:
        if not self._asked.model.spec.is_users_code:
            return None
        name = self._asked.model.model_name
        key = json.dumps(manifest.architecture)
        if key not in self._fingerprints:
            stored = Architecture.from_mapping(manifest.architecture, directory.manifest)
            self._fingerprints[key] = fingerprint(replace(stored, name=name))
        began = manifest.model_fingerprint
        built = self._fingerprints[key]
        if began is None or is_same_model(began, built):
            return None
        if began["versions"] != built["versions"]:
            remark = (
                f"began with {began['versions']}, and with {built['versions']}, {name} cannot be "
                "shown to train the same model"
            )
            refusal = (
                f"{directory.path} {remark}. Install those versions to resume, or use another "
                f"--run-dir, with --init-from {directory.path} to keep its weights."
            )
            return Mismatch(refusal, remark, may_be_meant=True)
        return Mismatch(
            f"{directory.path} holds a run of another model than {name} builds now. Use another "
            "--run-dir."
        )

    def _other_data(self, directory: RunDirectory) -> Mismatch | None:
        change = self._finder.change_from(directory)
        path = directory.path
        if change is None:
            return None
        refusal = (
            f"The data has changed since {path} began: {change.description}. Restore it to "
            f"resume, or use another --run-dir, with --init-from {path} to keep its weights."
        )
        return Mismatch(refusal, "was trained on other images", change.is_edit)

    def _other_start(self, directory: RunDirectory) -> Mismatch | None:
        """Compares `init-from` with the weights that the run began with, unless it is gone."""
        source = self._asked.model.init_from
        if not (source and Path(source).expanduser().exists()):
            return None
        record = read_record(directory, self._asked.data)
        before = record.starting_weights if record else 0
        if before and not self._digest_of(source):
            log.warning(
                "%s cannot be read, so it is unknown whether its weights are the run's.", source
            )
        if not before or self._digest_of(source) in (0, before):
            return None
        return _other_weights(source, directory)

    def _other_published_weights(
        self, directory: RunDirectory, manifest: Manifest
    ) -> Mismatch | None:
        version = manifest.published_weights
        if version and hugging_face.has_other_weights(version, self._asked.model.parameters):
            return _other_weights(version["source"], directory)
        return None


def _other_weights(source: str, directory: RunDirectory) -> Mismatch:
    refusal = (
        f"{source} holds other weights than {directory.path} began with. To start from them, "
        f"use another --run-dir. To go on with that run, restore {source} or move it away."
    )
    return Mismatch(refusal, "began with other weights", True)
