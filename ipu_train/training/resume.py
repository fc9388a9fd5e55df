"""Which directory a command means, and whether its run starts, resumes or is finished."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import os
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Collection, NamedTuple

from ipu_train.config.option import filled, values_of
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import hugging_face
from ipu_train.rewrites.fingerprint import fingerprint, is_same_model
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import DEFAULT_PARENT, Manifest, RunDirectory
from ipu_train.runs.legacy import options as legacy_options
from ipu_train.runs.previous import previous_run
from ipu_train.runs.stored_data import read_record
from ipu_train.runtime.cluster import Cluster
from ipu_train.training.origin import weights_digest
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.sizing import sized, sized_options
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)

_PLAIN_FIELDS = ("run_id", "inherited", "summary", "generation")


@dataclass(frozen=True)
class ResumeState:
    """Whether a run starts, resumes or is finished, and what it goes on from.

    Attributes:
        inherited: The seed, and the values that a stored run gave to the options it left unset.
        summary: A finished run's.
        manifest: That of a run to resume, as is `checkpoint`.
        record: That of a run to resume, or for a new one, of the last run on the same folder.
        generation: As in `Manifest`.
    """

    directory: RunDirectory = field(default_factory=lambda: RunDirectory(Path()))
    run_id: str | None = None
    inherited: dict[str, object] = field(default_factory=dict)
    summary: dict[str, object] | None = None
    manifest: Manifest | None = None
    checkpoint: Checkpoint | None = None
    record: DataRecord | None = None
    generation: int = 0

    def shared(self, cluster: Cluster) -> ResumeState:
        """Returns the chief's state on every worker."""
        if cluster.size == 1:
            return self
        plain: dict[str, Any] = {x: getattr(self, x) for x in _PLAIN_FIELDS}
        plain["path"] = str(self.directory.path)
        plain["manifest"] = self.manifest and asdict(self.manifest)
        plain["classes"] = list(self.record.examples.classes) if self.record else []
        plain = cluster.share(plain)
        checkpoint, record = (
            cluster.broadcast(x.to_bytes() if x else b"") for x in (self.checkpoint, self.record)
        )
        if cluster.is_chief:
            return self
        return ResumeState(
            directory=RunDirectory(Path(plain["path"])),
            manifest=Manifest(**plain["manifest"]) if plain["manifest"] else None,
            checkpoint=Checkpoint.from_bytes(checkpoint, "The checkpoint") if checkpoint else None,
            record=DataRecord.from_bytes(record, plain["classes"]) if record else None,
            **{name: plain[name] for name in _PLAIN_FIELDS},
        )


def find_run(
    asked: Settings, recipe_name: str, finder: DataFinder, locks: contextlib.ExitStack
) -> ResumeState:
    """Finds and locks the directory that the command means, and tells where its run stands.

    Creates nothing.
    """
    comparison = _Comparison(asked, finder)
    if asked.run.run_dir:
        directory = RunDirectory(Path(asked.run.run_dir).expanduser())
        mismatch = comparison.mismatch(directory)
        if mismatch:
            raise UserError(mismatch.refusal)
    else:
        epochs = 0 if asked.run.num_epochs == "auto" else asked.run.epochs
        directory = _default_directory(recipe_name, comparison, epochs)
    locks.callback(directory.release)
    if directory.holds_run:
        directory.lock()
        state = _stored_state(directory, comparison.sized_for(directory))
    else:
        state = ResumeState(directory, secrets.token_hex(8), {"seed": secrets.randbelow(2**31)})
    if state.summary is not None:
        return state
    _check_output_folder(directory, asked, state.run_id)
    previous = None if state.checkpoint else previous_run(directory.path.parent, asked.data)
    if previous is None:
        return state
    return replace(state, record=previous.record, generation=previous.generation + 1)


def _stored_state(directory: RunDirectory, asked: Settings) -> ResumeState:
    stored = stored_settings(directory)
    manifest = directory.read_manifest()
    afresh = ResumeState(directory, secrets.token_hex(8), _inherited(directory, stored))
    today = values_of(asked.with_defaults())
    outdated = {x: afresh.inherited.get(x) for x in asked.left_unset if today[x] is not None}
    kept = [f"{x} {json.dumps(y)}" for x, y in outdated.items() if y not in (None, today[x])]
    if kept:
        log.info("%s keeps the defaults that it began with: %s.", directory.path, ", ".join(kept))
    if not asked.run.training:
        return afresh
    summary, damaged = directory.results()
    goes_on = asked.run.epochs > stored.run.epochs or (
        "stopped_at_epoch" in (summary or {}) and asked.scoring.patience != stored.scoring.patience
    )
    if summary is not None and not damaged and not goes_on:
        return replace(afresh, summary=summary)
    checkpoint = checkpoints.to_resume_from(directory.checkpoints, manifest.run_id)
    if damaged and summary and not (checkpoint or summary["weight_updates"]):
        log.warning("%s is damaged, so the model is made again.", damaged)
        return replace(afresh, run_id=manifest.run_id)
    if checkpoint is None and damaged:
        raise UserError(f"{damaged} is damaged, and no checkpoint is left to rebuild it from.")
    if checkpoint is None and summary is not None:
        raise UserError(
            f"{directory.path} kept no checkpoint to go on from. Use another --run-dir, with "
            f"--init-from {directory.path}."
        )
    if checkpoint is None:
        if asked.model.searches or asked.model.distill:
            log.info("%s was stopped, and is resumed. Finished work is reused.", directory.path)
        else:
            log.info(
                "%s was stopped before its first checkpoint, so training starts again.",
                directory.path,
            )
        return replace(afresh, run_id=manifest.run_id or afresh.run_id)
    if damaged:
        log.warning("%s is damaged, so the results are rebuilt from the last checkpoint.", damaged)
    return replace(
        afresh,
        run_id=manifest.run_id,
        manifest=manifest,
        checkpoint=checkpoint,
        record=read_record(directory, asked.data),
        generation=manifest.generation,
    )


def _inherited(directory: RunDirectory, stored: Settings) -> dict[str, object]:
    values = values_of(stored)
    return {name: values[name] for name in ("seed", *directory.left_unset())}


class _Mismatch(NamedTuple):
    """How a stored run differs from the one that the command asks for.

    `remark` describes a run with the same options but other inputs. `may_be_meant` is true if the
    user may want to resume it, not knowing that its inputs have changed.
    """

    refusal: str
    remark: str | None = None
    may_be_meant: bool = False


class _Comparison:
    """Compares stored runs with what is asked, and does each costly step of that once."""

    def __init__(self, asked: Settings, finder: DataFinder) -> None:
        self._asked = asked
        self._finder = finder
        self._fingerprints: dict[str, dict[str, object]] = {}
        self._digest_of = functools.lru_cache(weights_digest)

    def mismatch(self, directory: RunDirectory) -> _Mismatch | None:
        if not directory.holds_run:
            obstacle = directory.obstacle(self._asked.logs.profile)
            return _Mismatch(f"{obstacle} Use another --run-dir.") if obstacle else None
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
    ) -> _Mismatch | None:
        stored = stored_settings(directory)
        path = directory.path
        wanted = filled(asked, _inherited(directory, stored)).with_defaults()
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
        return _Mismatch(refusal) if changes else None

    def _other_model(self, directory: RunDirectory, manifest: Manifest) -> _Mismatch | None:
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
            return _Mismatch(refusal, remark, may_be_meant=True)
        return _Mismatch(
            f"{directory.path} holds a run of another model than {name} builds now. Use another "
            "--run-dir."
        )

    def _other_data(self, directory: RunDirectory) -> _Mismatch | None:
        change = self._finder.change_from(directory)
        path = directory.path
        if change is None:
            return None
        refusal = (
            f"The data has changed since {path} began: {change.description}. Restore it to "
            f"resume, or use another --run-dir, with --init-from {path} to keep its weights."
        )
        return _Mismatch(refusal, "was trained on other images", change.is_edit)

    def _other_start(self, directory: RunDirectory) -> _Mismatch | None:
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
    ) -> _Mismatch | None:
        version = manifest.published_weights
        if version and hugging_face.has_other_weights(version, self._asked.model.parameters):
            return _other_weights(version["source"], directory)
        return None


def _other_weights(source: str, directory: RunDirectory) -> _Mismatch:
    refusal = (
        f"{source} holds other weights than {directory.path} began with. To start from them, "
        f"use another --run-dir. To go on with that run, restore {source} or move it away."
    )
    return _Mismatch(refusal, "began with other weights", True)


def _default_directory(name: str, comparison: _Comparison, epochs: int) -> RunDirectory:
    """The first of runs/NAME, runs/NAME-2 and so on that is free or holds this run."""
    others: list[tuple[RunDirectory, _Mismatch]] = []
    for number in itertools.count(1):
        directory = RunDirectory(DEFAULT_PARENT / (f"{name}-{number}" if number > 1 else name))
        mismatch = comparison.mismatch(directory)
        if mismatch is None:
            break
        if mismatch.remark:
            others.append((directory, mismatch))
    if directory.holds_run:
        return directory
    for other, mismatch in others:
        # The user means to resume that run, and should not find a new one begun in silence.
        resumes = epochs > stored_settings(other).run.epochs or not other.summary.is_file()
        if resumes and mismatch.may_be_meant:
            raise UserError(mismatch.refusal)
        log.info("%s %s, so this is a new run.", other.path, mismatch.remark)
    return directory


def _check_output_folder(directory: RunDirectory, settings: Settings, run_id: str | None) -> None:
    given = settings.logs.checkpoint_output_dir
    if not (settings.run.training and given):
        return
    folder = checkpoints.kept_folder(given, worker=0)
    before = stored_settings(directory).logs.checkpoint_output_dir if directory.holds_run else None
    # Damaged files, and those of a run without an id, do not say whose they are.
    was_ours = before is not None and _is_same(checkpoints.kept_folder(before, 0), folder)
    is_taken = any(
        checkpoints.of_other_runs(x, run_id, trusts_unmarked=was_ours)
        for x in (folder, *folder.glob("worker-*"))
    )
    is_anothers = folder.name == "checkpoints" and RunDirectory(folder.parent).holds_run
    if (is_taken or is_anothers or folder.is_file()) and not _is_same(
        folder, directory.checkpoints
    ):
        raise UserError(
            f"checkpoint-output-dir {folder} is taken by another run's files. Use another."
        )


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
