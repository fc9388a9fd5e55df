"""The checkpoint that `--checkpoint` means."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Dict, Sequence

from ipu_train.errors import UserError
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory

#: The scores after an update: `update`, `epoch`, `seconds`, `loss`, `objective`, and those that the
#: task tracks. `score` chooses the best, and is None if no images may choose.
Validation = Dict[str, Any]


def best_validation(validations: Sequence[Validation]) -> Validation | None:
    """Returns the first validation with the highest `score`, or the last if none may choose."""
    if any(x["score"] is None for x in validations):
        return validations[-1]
    return max(validations, key=lambda x: x["score"] or 0, default=None)


def chosen_checkpoint(directory: RunDirectory, choice: str | os.PathLike[str]) -> Checkpoint:
    """Reads the `best` or the `last` checkpoint, or a file, whose path may start in the run."""
    run_id = directory.read_manifest().run_id
    if choice not in ("best", "last"):
        return _named_checkpoint(directory, Path(choice).expanduser(), run_id)
    foreign = checkpoints.of_other_runs(directory.checkpoints, run_id)
    last = checkpoints.newest_whole(directory.checkpoints, foreign)
    if last is None and directory.final_weights.is_file():
        final = Checkpoint.read(directory.final_weights)
        if final.update == 0:  # A run that only fitted its head has had no other model.
            return final
    if last is None:
        raise UserError(f"{directory.path} has kept no checkpoint. Leave checkpoint out.")
    if choice == "last":
        return last
    summary = directory.results()[0] or {}
    if "tuning" in summary:
        # Only a checkpoint of the last update holds the chosen model. Others hold the trial's.
        if last.update != summary["weight_updates"] + summary["skipped_updates"]:
            raise UserError(
                f"The best model of {directory.path} is its final one. Leave checkpoint out."
            )
        return last
    kept = checkpoints.list_checkpoints(directory.checkpoints)
    best = best_validation([x for x in last.history["validations"] if x["update"] in kept])
    if best is None:
        raise UserError(f"No checkpoint of {directory.path} was validated, so none is the best.")
    return Checkpoint.read(kept[best["update"]])


def _named_checkpoint(directory: RunDirectory, given: Path, run_id: str | None) -> Checkpoint:
    places = (given, directory.path / given, directory.checkpoints / given)
    path = next(filter(os.path.isfile, places), None)
    if path is None:
        raise UserError(f"checkpoint: there is no file {given}. Give best, last or a file.")
    if checkpoints.is_another_runs(path, run_id):
        raise UserError(f"{path} is not a checkpoint of {directory.path}. Name its own run.")
    return Checkpoint.read(path)
