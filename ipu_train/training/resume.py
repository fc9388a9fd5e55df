"""Which directory a command means, and whether its run starts, resumes or is finished."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ipu_train.config.option import values_of
from ipu_train.errors import UserError
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import DEFAULT_PARENT, Manifest, RunDirectory
from ipu_train.runs.previous import previous_run
from ipu_train.runs.stored_data import read_record
from ipu_train.runtime.cluster import Cluster
from ipu_train.training.run_comparison import Mismatch, RunComparison, inherited_options
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import Settings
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
    comparison = RunComparison(asked, finder)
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
    afresh = ResumeState(directory, secrets.token_hex(8), inherited_options(directory, stored))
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


def _default_directory(name: str, comparison: RunComparison, epochs: int) -> RunDirectory:
    """The first of runs/NAME, runs/NAME-2 and so on that is free or holds this run."""
    others: list[tuple[RunDirectory, Mismatch]] = []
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
