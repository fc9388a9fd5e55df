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
from ipu_train.rewrites.fingerprint import fingerprint, is_same_model
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runtime.cluster import Cluster
from ipu_train.training.origin import weights_digest
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    """Where a run stands. A finished one has a `summary`, and one to resume the three after that.

    `inherited` has the seed, and the values that a stored run gave to the options it left unset.
    """

    directory: RunDirectory = field(default_factory=lambda: RunDirectory(Path()))
    run_id: str | None = None
    inherited: dict[str, object] = field(default_factory=dict)
    summary: dict[str, object] | None = None
    manifest: Manifest | None = None
    checkpoint: Checkpoint | None = None
    record: DataRecord | None = None

    def shared(self, cluster: Cluster) -> Standing:
        """Returns the chief's standing on every worker."""
        if cluster.size == 1:
            return self
        manifest = self.manifest and asdict(self.manifest)
        plain: list[Any] = [
            str(self.directory.path),
            manifest,
            self.run_id,
            self.inherited,
            self.summary,
        ]
        path, manifest, *rest = cluster.share(plain)
        checkpoint, record = (
            cluster.broadcast(x.to_bytes() if x else b"") for x in (self.checkpoint, self.record)
        )
        if cluster.is_chief:
            return self
        return replace(
            Standing(RunDirectory(Path(path)), *rest),
            manifest=Manifest(**manifest) if manifest else None,
            checkpoint=Checkpoint.from_bytes(checkpoint, "The checkpoint") if checkpoint else None,
            record=DataRecord.from_bytes(record) if record else None,
        )


def find_run(
    asked: Settings,
    recipe_name: str,
    finder: DataFinder,
    from_data: Collection[str],
    locks: contextlib.ExitStack,
) -> Standing:
    """Finds and locks the directory that the command means, and tells where its run stands.

    Creates nothing. `from_data` are the options that follow the size of the data.
    """
    comparison = _Comparison(asked, finder, from_data)
    if asked.run.run_dir:
        directory = RunDirectory(Path(asked.run.run_dir).expanduser())
        misfit = comparison.misfit(directory)
        if misfit:
            raise UserError(misfit.refusal)
    else:
        epochs = 0 if "num-epochs" in from_data else asked.run.epochs
        directory = _default_directory(recipe_name, comparison, epochs)
    locks.callback(directory.release)
    if directory.holds_run:
        directory.lock()
        standing = _stored_standing(directory, asked)
    else:
        standing = Standing(directory, secrets.token_hex(8), {"seed": secrets.randbelow(2**31)})
    if standing.summary is None:
        _check_output_folder(directory, asked, standing.run_id)
    return standing


def _stored_standing(directory: RunDirectory, asked: Settings) -> Standing:
    stored, manifest = stored_settings(directory), directory.read_manifest()
    afresh = Standing(directory, secrets.token_hex(8), _inherited(directory, stored))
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
    if checkpoint is None and damaged:
        raise UserError(f"{damaged} is damaged, and no checkpoint is left to rebuild it from.")
    if checkpoint is None and summary is not None:
        raise UserError(
            f"{directory.path} kept no checkpoint to go on from. Use another --run-dir, with "
            f"--init-from {directory.path}."
        )
    if checkpoint is None:
        log.info(
            "%s was stopped before its first checkpoint. No weight update is resumed.",
            directory.path,
        )
        return replace(afresh, run_id=manifest.run_id or afresh.run_id)
    if damaged:
        log.warning("%s is damaged, so the results are rebuilt from the last checkpoint.", damaged)
    record = directory.read_record() if manifest.has_record else None
    return Standing(
        directory, manifest.run_id, afresh.inherited, None, manifest, checkpoint, record
    )


def _inherited(directory: RunDirectory, stored: Settings) -> dict[str, object]:
    values = values_of(stored)
    return {name: values[name] for name in ("seed", *directory.left_unset())}


class _Misfit(NamedTuple):
    """Why a directory is not the command's.

    A run with the same options but other inputs has a `remark`. If it `may_be_meant`, the user may
    not know that its inputs have changed.
    """

    refusal: str
    remark: str | None = None
    may_be_meant: bool = False


class _Comparison:
    """Compares stored runs with what is asked, and does each costly step of that once."""

    def __init__(self, asked: Settings, finder: DataFinder, from_data: Collection[str]) -> None:
        self._asked, self._finder, self._from_data = asked, finder, from_data
        self._fingerprints: dict[str, dict[str, object]] = {}
        self._digest_of = functools.lru_cache(weights_digest)

    def misfit(self, directory: RunDirectory) -> _Misfit | None:
        if not directory.holds_run:
            obstacle = directory.obstacle(self._asked.logs.profile)
            return _Misfit(f"{obstacle} Use another --run-dir.") if obstacle else None
        manifest = directory.read_manifest()
        has_results = self._asked.run.training and bool(
            directory.summary.is_file() or checkpoints.list_checkpoints(directory.checkpoints)
        )
        # A change in the data is named ahead of the options that follow from it.
        return (
            self._other_options(directory, ignored=self._from_data)
            or self._other_model(directory, manifest)
            or (self._other_data(directory) if has_results else None)
            or self._other_options(directory, ignored=())
            or (self._other_start(directory) if has_results and manifest.has_record else None)
        )

    def _other_options(self, directory: RunDirectory, ignored: Collection[str]) -> _Misfit | None:
        stored, path = stored_settings(directory), directory.path
        wanted = filled(self._asked, _inherited(directory, stored)).with_defaults()
        before, after = values_of(stored), values_of(wanted)
        if wanted.run.epochs > stored.run.epochs:
            after["num-epochs"] = stored.run.num_epochs
        if stored.model.spec.is_users_code and wanted.model.spec.is_users_code:
            after["model-name"] = before["model-name"]  # The code may move. Its model is compared.
        changes = [
            f"{name} is {json.dumps(before[name])} there, not {json.dumps(after[name])}"
            for name, option in OPTIONS.items()
            if not option.may_change and name not in ignored and before[name] != after[name]
        ]
        refusal = (
            f"{path} holds a run with other options: {'; '.join(changes)}. Use another --run-dir, "
            f"or go on with that run by --config {directory.config}."
        )
        return _Misfit(refusal) if changes else None

    def _other_model(self, directory: RunDirectory, manifest: Manifest) -> _Misfit | None:
        if not self._asked.model.spec.is_users_code:
            return None
        name, key = self._asked.model.model_name, json.dumps(manifest.architecture)
        if key not in self._fingerprints:
            stored = Architecture.from_mapping(manifest.architecture, directory.manifest)
            self._fingerprints[key] = fingerprint(replace(stored, name=name))
        if is_same_model(manifest.model_fingerprint, self._fingerprints[key]):
            return None
        return _Misfit(
            f"{directory.path} holds a run of another model than {name} builds now. Use another "
            "--run-dir."
        )

    def _other_data(self, directory: RunDirectory) -> _Misfit | None:
        change, path = self._finder.change_from(directory), directory.path
        if change is None:
            return None
        refusal = (
            f"The data has changed since {path} began: {change.description}. Restore it to "
            f"resume, or use another --run-dir, with --init-from {path} to keep its weights."
        )
        return _Misfit(refusal, "was trained on other images", change.is_edit)

    def _other_start(self, directory: RunDirectory) -> _Misfit | None:
        """Compares `init-from` with the weights that the run began with, unless it is gone."""
        source = self._asked.model.init_from
        if not (source and Path(source).expanduser().exists()):
            return None
        before = directory.read_record().starting_weights
        if before and not self._digest_of(source):
            log.warning(
                "%s cannot be read, so it is unknown whether its weights are the run's.", source
            )
        if not before or self._digest_of(source) in (0, before):
            return None
        refusal = (
            f"{source} holds other weights than {directory.path} began with. To start from them, "
            f"use another --run-dir. To go on with that run, restore {source} or move it away."
        )
        return _Misfit(refusal, "began with other weights", True)


def _default_directory(name: str, comparison: _Comparison, epochs: int) -> RunDirectory:
    """The first of runs/NAME, runs/NAME-2 and so on that is free or holds this run."""
    others: list[tuple[RunDirectory, _Misfit]] = []
    for number in itertools.count(1):
        directory = RunDirectory(Path("runs", f"{name}-{number}" if number > 1 else name))
        misfit = comparison.misfit(directory)
        if misfit is None:
            break
        if misfit.remark:
            others.append((directory, misfit))
    for other, misfit in () if directory.holds_run else others:
        # The user means to resume that run, and should not find a new one begun in silence.
        resumes = epochs > stored_settings(other).run.epochs or not other.summary.is_file()
        if resumes and misfit.may_be_meant:
            raise UserError(misfit.refusal)
        log.info("%s %s, so this is a new run.", other.path, misfit.remark)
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
