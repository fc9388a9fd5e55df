"""Upgrading `run.json` and the headers of checkpoints."""

from __future__ import annotations

from typing import Any, Mapping


def upgraded_manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the content of `run.json`. An older run keeps the rules that it began with."""
    version = stored["format_version"]
    if version > 3:
        return dict(stored)
    architecture = _upgraded_architecture(stored["architecture"])
    # A run that a later release has resumed has that release's version.
    began_in = architecture["pixels_of_format"] if stored.get("run_id") else 1
    upgraded = {**stored, "architecture": architecture, "began_in_format": began_in}
    if version < 3:
        upgraded.update(chosen_by="validation", recalibrates_checkpoints=False)
    return upgraded


def upgraded_header(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's header. In format 1, the accuracy alone chooses the best."""
    if stored["format_version"] > 3:
        return dict(stored)
    history = dict(stored["history"])
    if history.get("validations"):
        history["validations"] = [{"score": x["accuracy"], **x} for x in history["validations"]]
    architecture = _upgraded_architecture(stored["architecture"])
    return {**stored, "architecture": architecture, "history": history}


def _upgraded_architecture(stored: Mapping[str, Any]) -> dict[str, Any]:
    architecture = dict(stored)
    architecture["pixels_of_format"] = 3 if architecture.pop("decodes_directly", False) else 2
    return architecture
