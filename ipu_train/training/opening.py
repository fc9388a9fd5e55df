"""Which directory a command means, and whether its run starts, resumes or is finished."""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Collection, Union

from ipu_train.config.option import values_of
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.rewrites.fingerprint import fingerprint, is_same_model
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.training.origin import weights_digest
from ipu_train.training.run_data import Change, DataFinder
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """What the chief finds in the run directory, and tells the other workers.

    `run_id` is None for a run that began in stored format 1. `manifest` is that of a run to resume.
    """

    path: str
    seed: int
    run_id: str | None
    manifest: dict[str, Any] | None = None
    finished_summary: dict[str, Any] | None = None


@dataclass(frozen=True)
class _OtherStart:
    """The run began with other weights than `source`, its `init-from`, holds now."""

    source: str


_Misfit = Union[str, Change, _OtherStart, None]


def claim_directory(
    settings: Settings, recipe_name: str, finder: DataFinder, from_data: Collection[str]
) -> RunDirectory:
    """The directory for these settings, locked if it holds a run already. Creates nothing.

    The options `from_data` follow its size, so a change in the data is named ahead of theirs.
    """
    fingerprints: dict[str, Any] = {}
    digest_of = functools.lru_cache(weights_digest)

    def misfit(directory: RunDirectory) -> _Misfit:
        return (
            _objection(directory, settings, fingerprints, ignored=from_data)
            or _data_change(directory, settings, finder)
            or _objection(directory, settings, fingerprints, ignored=())
            or _start_change(directory, settings, digest_of)
        )

    if settings.run.run_dir:
        directory = RunDirectory(Path(settings.run.run_dir).expanduser())
        found = misfit(directory)
        if isinstance(found, Change):
            raise _other_data(directory, found)
        if isinstance(found, _OtherStart):
            raise _other_start(directory, found)
        if found:
            raise UserError(f"{found} Use another --run-dir.")
    else:
        epochs = 0 if "num-epochs" in from_data else settings.run.epochs
        directory = _default_directory(recipe_name, misfit, epochs)
    if directory.holds_run:
        directory.lock()
    return directory


def read_state(directory: RunDirectory, settings: Settings) -> tuple[RunState, Checkpoint | None]:
    """Also gives the checkpoint to resume from."""
    fresh = RunState(str(directory.path), settings.run.seed or 0, secrets.token_hex(8))
    if not directory.holds_run:
        _check_output_folder(directory, settings, fresh.run_id)
        seed = secrets.randbelow(2**31) if settings.run.seed is None else fresh.seed
        return replace(fresh, seed=seed), None
    stored, manifest = stored_settings(directory), directory.read_manifest()
    state = replace(fresh, seed=stored.run.seed or 0)
    if not settings.run.training:
        return state, None
    summary, damaged = directory.results()
    goes_on = settings.run.epochs > stored.run.epochs or (
        "stopped_at_epoch" in (summary or {})
        and settings.scoring.patience != stored.scoring.patience
    )
    if summary is not None and not damaged and not goes_on:
        return replace(state, finished_summary=summary), None
    for path in checkpoints.of_other_runs(directory.checkpoints, manifest.run_id):
        raise UserError(f"{path} is another run's checkpoint. Move it out of this run's folder.")
    resumed = checkpoints.newest_whole(directory.checkpoints)
    for update, path in checkpoints.list_checkpoints(directory.checkpoints).items():
        if update > (resumed.update if resumed else 0) and checkpoints.is_renamed(path, update):
            raise UserError(f"{path} is a copy of another checkpoint. Give it another name.")
    if resumed and manifest.format_version > 1:
        directory.read_record()  # Refuses one that is another run's.
    if resumed is None and damaged:
        raise UserError(f"{damaged} is damaged, and no checkpoint is left to rebuild it from.")
    if resumed is None and summary is not None:
        raise UserError(
            f"{directory.path} kept no checkpoint to go on from. Use another --run-dir, with "
            f"--init-from {directory.path}."
        )
    if damaged:
        log.warning("%s is damaged, so the results are rebuilt from the last checkpoint.", damaged)
    if resumed is None:
        log.info("%s has no checkpoint yet, so the run starts over.", directory.path)
        state = replace(state, run_id=manifest.run_id or state.run_id)
    else:
        state = replace(state, run_id=manifest.run_id, manifest=vars(manifest))
    _check_output_folder(directory, settings, state.run_id)
    return state, resumed


def _default_directory(
    name: str, misfit: Callable[[RunDirectory], _Misfit], epochs: int
) -> RunDirectory:
    others: list[tuple[RunDirectory, Change | _OtherStart]] = []
    for number in itertools.count(1):
        directory = RunDirectory(Path("runs", f"{name}-{number}" if number > 1 else name))
        found = misfit(directory)
        if found is None:
            break
        if isinstance(found, (Change, _OtherStart)):
            others.append((directory, found))
    for other, change in () if directory.holds_run else others:
        extends = epochs > stored_settings(other).run.epochs
        # The user means to resume that run, and should not find a new one begun in silence.
        resumes = extends or not other.summary.is_file()
        if isinstance(change, _OtherStart):
            if resumes:
                raise _other_start(other, change)
            log.info("%s began with other weights, so this is a new run.", other.path)
        elif change.is_edit and resumes:
            raise _other_data(other, change)
        else:
            log.info("%s was trained on other images, so this is a new run.", other.path)
    return directory


def _has_results(directory: RunDirectory) -> bool:
    return directory.holds_run and bool(
        directory.summary.is_file() or checkpoints.list_checkpoints(directory.checkpoints)
    )


def _data_change(directory: RunDirectory, settings: Settings, finder: DataFinder) -> Change | None:
    is_compared = settings.run.training and _has_results(directory)
    return finder.change_from(directory) if is_compared else None


def _start_change(
    directory: RunDirectory, settings: Settings, digest_of: Callable[[str], int]
) -> _OtherStart | None:
    """A run has no more need of its starting weights, so they may be gone."""
    source = settings.model.init_from
    if not (source and settings.run.training and _has_results(directory)):
        return None
    if directory.read_manifest().format_version == 1 or not Path(source).expanduser().exists():
        return None
    before = directory.read_record().starting_weights
    if before and not digest_of(source):
        log.warning(
            "%s cannot be read, so it is unknown whether its weights are the run's.", source
        )
    return _OtherStart(source) if before and digest_of(source) not in (0, before) else None


def _other_start(directory: RunDirectory, change: _OtherStart) -> UserError:
    return UserError(
        f"{change.source} holds other weights than {directory.path} began with. To start from "
        f"them, use another --run-dir. To go on with that run, restore {change.source} or move it "
        "away."
    )


def _other_data(directory: RunDirectory, change: Change) -> UserError:
    return UserError(
        f"The data has changed since {directory.path} began: {change.description}. Restore it to "
        f"resume, or use another --run-dir, with --init-from {directory.path} to keep its weights."
    )


def _objection(
    directory: RunDirectory,
    settings: Settings,
    fingerprints: dict[str, Any],
    ignored: Collection[str],
) -> str | None:
    """`fingerprints` keeps those of the user's model, by the architecture that it was built for."""
    if not directory.holds_run:
        return directory.obstacle(settings.logs.profile)
    manifest = directory.read_manifest()
    changes = _forbidden_changes(stored_settings(directory), settings, ignored)
    if changes:
        return f"{directory.path} holds a run with other options: {'; '.join(changes)}."
    if settings.model.spec.is_users_code:
        name, key = settings.model.model_name, json.dumps(manifest.architecture)
        if key not in fingerprints:
            stored = Architecture.from_mapping(manifest.architecture, directory.manifest)
            fingerprints[key] = fingerprint(replace(stored, name=name))
        if not is_same_model(manifest.model_fingerprint, fingerprints[key]):
            return f"{directory.path} holds a run of another model than {name} builds now."
    return None


def _forbidden_changes(stored: Settings, wanted: Settings, ignored: Collection[str]) -> list[str]:
    before, after = values_of(stored), values_of(wanted)
    if wanted.run.seed is None:
        after["seed"] = stored.run.seed
    if wanted.run.epochs > stored.run.epochs:
        after["num-epochs"] = stored.run.num_epochs
    if stored.model.spec.is_users_code and wanted.model.spec.is_users_code:
        after["model-name"] = before["model-name"]  # The code may move. Its model is compared.
    return [
        f"{name} is {json.dumps(before[name])} there, not {json.dumps(after[name])}"
        for name, option in OPTIONS.items()
        if not option.may_change and name not in ignored and before[name] != after[name]
    ]


def _check_output_folder(directory: RunDirectory, settings: Settings, run_id: str | None) -> None:
    given = settings.logs.checkpoint_output_dir
    if not (settings.run.training and given):
        return
    folder = checkpoints.kept_folder(given, worker=0)
    before = stored_settings(directory).logs.checkpoint_output_dir if directory.holds_run else None
    # Format 1 and damaged files do not say whose they are.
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
