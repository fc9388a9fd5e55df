"""Which images a run trained on and which it held out, by their content."""

from __future__ import annotations

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.examples import SELECTION, Examples, Provenance
from ipu_train.data.images.base import Images
from ipu_train.data.lineage import Lineage
from ipu_train.errors import UserError
from ipu_train.files import write_bytes
from ipu_train.runs.formats import as_archive
from ipu_train.runs.legacy.records import upgraded_record
from ipu_train.tasks import TASKS

# A split is stored as its place here.
_SPLITS = (TRAIN, VALIDATION, SELECTION)
_COLUMNS = ("digests", "pixel_digests", "targets", "labels", "groups", "strata")


@dataclass(frozen=True)
class DataRecord:
    """A run's table of examples, without their paths and pixels, and its weights' lineage.

    `starting_weights` is a digest of those that `init-from` gave this run, or 0. `checksum` tells
    the record from those of other runs.
    """

    examples: Examples
    lineage: Lineage
    starting_weights: int
    checksum: str

    @classmethod
    def of(cls, examples: Examples, parent: Lineage, starting_weights: int = 0) -> DataRecord:
        """Records a run on these examples, which starts from weights of the lineage `parent`."""
        lineage = parent.after(examples)
        used = examples.subset(examples.is_used & (not examples.images.is_synthetic))
        parts = used.train.digests, used.validation.digests, lineage.trained
        checksum = hashlib.sha256(b"/".join(x.astype("<u8").tobytes() for x in parts)).hexdigest()
        return cls(used, lineage, starting_weights, checksum)

    def to_bytes(self) -> bytes:
        examples = self.examples
        provenance = self.examples.provenance
        splits = np.zeros(len(examples), np.uint8)
        splits[examples.splits == examples.scored_split] = _SPLITS.index(VALIDATION)
        splits[examples.splits == SELECTION] = _SPLITS.index(SELECTION)
        header = {
            "task": examples.task.name,
            "checksum": self.checksum,
            "starting_weights": self.starting_weights,
            "has_unknown_origin": self.lineage.has_unknown_origin,
            "is_held_out": provenance.is_held_out,
            "notes": list(provenance.notes),
            "warnings": list(provenance.warnings),
        }
        return as_archive(
            {
                "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
                "splits": splits,
                **{name: getattr(examples, name) for name in _COLUMNS},
                "lineage/trained": self.lineage.trained,
                "lineage/held_out": self.lineage.held_out,
                "lineage/thumbnails": self.lineage.thumbnails,
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes, classes: Sequence[str]) -> DataRecord:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays: Mapping[str, np.ndarray] = upgraded_record(dict(archive))
        header = json.loads(arrays["header"].tobytes())
        provenance = Provenance(
            sources={TRAIN: "", VALIDATION: ""},
            notes=header["notes"],
            warnings=header["warnings"],
            is_held_out=header["is_held_out"],
        )
        examples = Examples(
            classes,
            Images(arrays["digests"], arrays["pixel_digests"]),
            rows=np.arange(len(arrays["splits"])),
            splits=np.array(_SPLITS, object)[arrays["splits"]],
            provenance=provenance,
            task=TASKS[header["task"]],
            **{name: arrays[name] for name in _COLUMNS},
        )
        lineage = Lineage(
            trained=arrays["lineage/trained"],
            held_out=arrays["lineage/held_out"],
            thumbnails=arrays["lineage/thumbnails"],
            has_unknown_origin=header["has_unknown_origin"],
        )
        return cls(examples, lineage, header["starting_weights"], header["checksum"])

    def write(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())

    @classmethod
    def read(cls, path: Path, classes: Sequence[str]) -> DataRecord:
        try:
            return cls.from_bytes(path.read_bytes(), classes)
        except Exception:  # A damaged archive fails in any of a dozen ways.
            raise UserError(
                f"{path} is missing or damaged, so it is unknown which images the run was trained "
                "on. Restore it. The run can still predict and export."
            ) from None
