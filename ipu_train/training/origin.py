"""Finding the run that some starting weights come from."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping

from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.digests import digest
from ipu_train.errors import UserError
from ipu_train.model.spec import PUBLISHED
from ipu_train.model.starting.reading import read_run, read_weights_file
from ipu_train.runs import checkpoints
from ipu_train.runs.directory import MODEL_FILES, RunDirectory


@dataclass(frozen=True)
class Origin:
    """What is known of the run that some starting weights come from.

    Attributes:
        directory: That run, if it is found.
        is_ours: Whether ipu-train wrote the weights, which a checkpoint tells by itself.
        is_unmarked: Whether they are a checkpoint that does not name its run.
    """

    source: str | None = None
    directory: RunDirectory | None = None
    is_ours: bool = False
    is_unmarked: bool = False
    pixel_range: PixelRange | None = None
    architecture: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, source: str | Path | None) -> Origin:
        """Looks for the run of a directory or a file of weights. Damage is no error here."""
        if source is None or source in PUBLISHED:
            return cls()
        path = Path(source).expanduser().resolve()
        header = None
        places = [path]
        if path.suffix == ".npz":
            with contextlib.suppress(checkpoints.DamagedCheckpointError):
                header = checkpoints.read_header(path)
                places = [*list(path.parents)[:3], Path(header.get("run_path") or path)]
        elif path.name in MODEL_FILES:
            is_set_aside = path.parts[-3:-2] == ("earlier",)
            places = [path.parent, path.parents[2]] if is_set_aside else [path.parent]
        for directory in (x for x in map(RunDirectory, places) if x.holds_run):
            manifest = directory.read_manifest()
            if header is None or header.get("run_id") == manifest.run_id:
                return cls(str(source), directory, True)._with_inputs(manifest.architecture)
        if header is None:
            return cls(str(source))
        origin = cls(str(source), is_ours=True, is_unmarked=not header.get("run_id"))
        return origin._with_inputs(header["architecture"])

    def _with_inputs(self, architecture: dict[str, Any]) -> Origin:
        return replace(self, pixel_range=_range(architecture), architecture=architecture)

    @property
    def is_unknown(self) -> bool:
        """Whether no run tells which images the weights were trained on."""
        return self.source is not None and self.directory is None


def weights_digest(source: str | None) -> int:
    """Identifies the weights that `init-from` names. It is 0 if there are none to read."""
    if source is None or source in PUBLISHED:
        return 0
    path = Path(source).expanduser()
    try:
        weights = (
            read_run(RunDirectory(path))[1] if path.is_dir() else read_weights_file(path).weights
        )
    except (UserError, OSError):
        return 0
    return digest(x for name in sorted(weights) for x in (name.encode(), weights[name].tobytes()))


def _range(architecture: dict[str, Any]) -> PixelRange | None:
    stored = architecture.get("pixel_range")
    return (stored[0], stored[1]) if stored else None
