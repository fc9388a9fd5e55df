"""Which directory a command means, and whether its run starts, resumes or is finished."""

from __future__ import annotations

import itertools
import json
import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ipu_train.config.option import values_of
from ipu_train.config.resolve import resolve
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.rewrites.fingerprint import fingerprint, is_same_model
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.trainer import kept_checkpoints_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """What the chief finds in the run directory, and tells the other workers."""

    path: str
    seed: int
    training_examples: int | None = None
    finished_summary: dict[str, Any] | None = None


def claim_directory(settings: Settings, recipe_name: str) -> RunDirectory:
    """The directory for these settings, locked if it holds a run already. Creates nothing."""
    fingerprints: dict[str, Any] = {}
    if settings.run.run_dir:
        directory = RunDirectory(Path(settings.run.run_dir).expanduser())
        objection = _objection(directory, settings, fingerprints)
        if objection:
            raise UserError(f"{objection} Use another --run-dir.")
    else:
        names = itertools.chain([recipe_name], (f"{recipe_name}-{n}" for n in itertools.count(2)))
        candidates = (RunDirectory(Path("runs", name)) for name in names)
        directory = next(x for x in candidates if not _objection(x, settings, fingerprints))
    if directory.holds_run:
        directory.lock()
    return directory


def read_state(directory: RunDirectory, settings: Settings) -> tuple[RunState, Checkpoint | None]:
    """Also gives the checkpoint to resume from."""
    if not directory.holds_run:
        _check_output_folder_is_free(settings)
        seed = secrets.randbelow(2**31) if settings.run.seed is None else settings.run.seed
        return RunState(str(directory.path), seed), None
    stored, manifest = resolve(Settings, directory.stored_recipe()).run, directory.read_manifest()
    state = RunState(str(directory.path), stored.seed or 0, manifest.training_examples)
    summary = directory.read_summary()
    if not settings.run.training:
        return state, None
    if summary is not None and stored.num_epochs == settings.run.num_epochs:
        return replace(state, finished_summary=summary), None
    resumed = checkpoints.newest_whole(directory.checkpoints)
    if resumed is None and summary is not None:
        raise UserError(
            f"{directory.path} kept no checkpoint to go on from. Use another --run-dir, with "
            f"--init-from {directory.path}."
        )
    if resumed is None:
        log.info("%s has no checkpoint yet, so the run starts over.", directory.path)
    return state, resumed


def _objection(
    directory: RunDirectory, settings: Settings, fingerprints: dict[str, Any]
) -> str | None:
    """`fingerprints` keeps those of the user's model, by the architecture that it was built for."""
    if not directory.holds_run:
        return directory.obstacle(settings.logs.profile)
    changes = _forbidden_changes(resolve(Settings, directory.stored_recipe()), settings)
    if changes:
        return f"{directory.path} holds a run with other options: {'; '.join(changes)}."
    if settings.model.spec.is_users_code:
        manifest, name = directory.read_manifest(), settings.model.model_name
        key = json.dumps(manifest.architecture)
        if key not in fingerprints:
            stored = Architecture.from_mapping(manifest.architecture, directory.manifest)
            fingerprints[key] = fingerprint(replace(stored, name=name))
        if not is_same_model(manifest.model_fingerprint, fingerprints[key]):
            return f"{directory.path} holds a run of another model than {name} builds now."
    return None


def _forbidden_changes(stored: Settings, wanted: Settings) -> list[str]:
    before, after = values_of(stored), values_of(wanted)
    if wanted.run.seed is None:
        after["seed"] = stored.run.seed
    if wanted.run.num_epochs > stored.run.num_epochs:
        after["num-epochs"] = stored.run.num_epochs
    if stored.model.spec.is_users_code and wanted.model.spec.is_users_code:
        after["model-name"] = before["model-name"]  # The code may move. Its model is compared.
    return [
        f"{name} is {json.dumps(before[name])} there, not {json.dumps(after[name])}"
        for name, option in OPTIONS.items()
        if not option.may_change and before[name] != after[name]
    ]


def _check_output_folder_is_free(settings: Settings) -> None:
    if settings.run.training and settings.logs.checkpoint_output_dir:
        folder = kept_checkpoints_folder(settings.logs.checkpoint_output_dir, worker=0)
        if checkpoints.list_checkpoints(folder) or folder.is_file():
            raise UserError(
                f"checkpoint-output-dir {folder} is taken by another run's files. Use another."
            )
