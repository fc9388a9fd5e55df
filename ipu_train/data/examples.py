"""`Examples`: the table of a data set's images, which all code after a source takes."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Mapping, Sequence

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.reports import Subjects
from ipu_train.data.images.base import ArrayImages, Images
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.lazy import np, tf
from ipu_train.tasks import DEFAULT_TASK, Task

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

#: The split of images that were given for training, and instead decide when it stops.
SELECTION = "selection"
#: The target of a record whose label is inside it, and so covered by its digest.
UNREAD_LABEL = -1
COLUMNS = ("rows", "digests", "pixel_digests", "targets", "labels", "groups", "strata", "splits")


@dataclass(frozen=True)
class Provenance:
    """Where a table's images come from, and what was noticed on the way.

    Attributes:
        sources: Where each split was found.
        skipped: How many other files there are, by the reason.
        unlabelled: The paths of those that are images with no label.
        subjects: What the tables, folders and options offer to group the images by.
        seeks_subjects: Whether to look for more of them, since the user has not settled them.
        notes: What was grouped, for the log.
        warnings: What qualifies a score on these images.
        unjoined: The subjects that give labels away, and that the groups cannot follow too.
        units: Each column's currency or unit, if the table of numbers states any.
        is_held_out: Whether we chose the validation images, since the data gave none.
    """

    sources: Mapping[str, str] = field(default_factory=dict)
    skipped: Mapping[str, int] = field(default_factory=dict)
    unlabelled: Sequence[str] = ()
    subjects: Sequence[Subjects] = ()
    seeks_subjects: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    unjoined: Sequence[str] = ()
    units: Sequence[str] = ()
    is_held_out: bool = False


@dataclass(frozen=True, eq=False)
class Examples:
    """A frozen table with a row for each image. A subset is such a table too, and loses nothing.

    Attributes:
        classes: The names of the classes, tags or columns of numbers.
        images: The paths and pixels, which all subsets share.
        rows: Each example's index in `images`.
        digests: Of each file's bytes, which no release of a decoder changes.
        pixel_digests: The same for copies in other formats, or with other metadata.
        targets: What the model is to answer.
        labels: The class, or what the task has in its place, within which an image is compared
            and held out.
        groups: Images with one number, as copies or those of a patient, stay on one side.
        strata: Images with one number, as those of a camera, are spread over both sides.
        splits: `TRAIN`, `SELECTION`, `VALIDATION` or `TEST`.
        task: The kind of the targets, not yet fitted to them.
    """

    classes: Sequence[str]
    images: Images
    rows: np.ndarray
    digests: np.ndarray
    pixel_digests: np.ndarray
    targets: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    strata: np.ndarray
    splits: np.ndarray
    provenance: Provenance = field(default_factory=Provenance)
    task: Task = DEFAULT_TASK

    def __post_init__(self) -> None:
        for name in COLUMNS:
            getattr(self, name).setflags(write=False)

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        images: Images,
        targets: ArrayLike,
        splits: Sequence[str] | np.ndarray,
        sources: Mapping[str, str] | None = None,
        task: Task = DEFAULT_TASK,
    ) -> Examples:
        """Makes a table of all `images`, in which none are grouped yet."""
        count = len(splits)
        values = np.array(targets, np.int32 if np.ndim(targets) == 1 else np.float32)
        return cls(
            classes,
            images,
            rows=np.arange(count, dtype=np.int32),
            digests=images.digests,
            pixel_digests=images.pixel_digests,
            targets=values,
            labels=np.array(task.strata(values), np.int32),
            groups=np.arange(count),
            strata=np.zeros(count, np.int32),
            splits=np.array(splits, object),
            provenance=Provenance(sources or {}),
            task=task,
        )

    @classmethod
    def of_arrays(
        cls,
        classes: Sequence[str],
        parts: Mapping[str, tuple[np.ndarray, np.ndarray]],
        sources: Mapping[str, str] | None = None,
    ) -> Examples:
        """Makes a table of images in memory, from each split's pixels and targets."""
        pixels, targets = (np.concatenate(column) for column in zip(*parts.values()))
        splits = [split for split, (own, _) in parts.items() for _ in range(len(own))]
        return cls.of(classes, ArrayImages(pixels), targets, splits, sources)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_classes(self) -> bool:
        """Whether the targets say no more than the labels do."""
        return np.array_equal(self.labels, self.targets)

    def subset(self, selection: np.ndarray) -> Examples:
        """Selects rows by a mask, or by indices, in their order."""
        return replace(self, **{name: getattr(self, name)[selection] for name in COLUMNS})

    def of_split(self, split: str) -> Examples:
        return self.subset(self.splits == split)

    @functools.cached_property
    def train(self) -> Examples:
        return self.of_split(TRAIN)

    @functools.cached_property
    def validation(self) -> Examples:
        """The images that are scored."""
        return self.of_split(self.scored_split)

    @property
    def scored_split(self) -> str:
        """`VALIDATION`, or `TEST` for data that has no other images to score."""
        sources = self.provenance.sources
        return TEST if TEST in sources and VALIDATION not in sources else VALIDATION

    @property
    def is_split(self) -> bool:
        """Whether it has a part to score, even an empty one."""
        return self.scored_split in self.provenance.sources

    @property
    def is_used(self) -> np.ndarray:
        """Whether a run reads each image, which it does not for test images beside others."""
        return (self.splits != TEST) | (self.scored_split == TEST)

    @property
    def counts(self) -> np.ndarray:
        """How many images each of the `classes` has."""
        return self.task.reader.counts(self.targets, len(self.classes))

    def check_units(self, task: Task) -> None:
        """Refuses targets in other units than those of a model's `task`."""
        task.in_units(self.provenance.units, self.classes)

    def label_text(self, index: int) -> str:
        return self.task.describe(self.targets[index], self.classes)

    def name(self, index: int) -> str:
        """An image's path, or how else a message refers to it."""
        return self.images.name(int(self.rows[index]))

    def decode(self, index: tf.Tensor, preprocessing: Preprocessing) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives an image as uint8, large enough for `preprocessing` to finish, and its target."""
        row = tf.gather(self.rows, index)
        return self.images.decode(row, tf.gather(self.targets, index), preprocessing)

    def levels(self) -> np.ndarray:
        """The `Levels` of the images that a run trains on or scores. Spare ones choose nothing."""
        return self.images.levels(self.rows[self.is_used])

    @property
    def all_digests(self) -> np.ndarray:
        return np.union1d(self.digests, self.pixel_digests)

    def are_among(self, digests: np.ndarray) -> np.ndarray:
        return np.isin(self.digests, digests) | np.isin(self.pixel_digests, digests)

    def fingerprint(self) -> str:
        """A digest of the images that are trained on and scored, whatever their names and order."""
        parts = self.subset(np.isin(self.splits, [TRAIN, SELECTION])), self.validation
        state = hashlib.sha256(json.dumps([list(self.classes), len(parts[0])]).encode())
        if not self.task.is_implied:
            state.update(self.task.name.encode())
        for part in parts:
            order = np.lexsort((*np.atleast_2d(part.targets.T), part.digests))
            state.update(part.digests[order].astype("<u8").tobytes())
            state.update(part.targets[order].astype(f"<{part.targets.dtype.kind}4").tobytes())
        return state.hexdigest()

    def moving(self, is_moved: np.ndarray, split: str, source: str) -> Examples:
        """Puts some rows into another split, and says where that comes from."""
        splits = self.splits.copy()
        splits[is_moved] = split
        provenance = replace(self.provenance, sources={**self.provenance.sources, split: source})
        return replace(self, splits=splits, provenance=provenance)

    def leaving(self, is_left: np.ndarray, reason: str) -> Examples:
        """Drops some rows, and counts them as skipped for this reason."""
        counts = {**self.provenance.skipped, reason: int(is_left.sum())}
        return replace(self.subset(~is_left), provenance=replace(self.provenance, skipped=counts))

    def noting(self, notes: Sequence[str] = (), warnings: Sequence[str] = ()) -> Examples:
        before = self.provenance
        after = replace(before, notes=[*before.notes, *notes])
        return replace(self, provenance=replace(after, warnings=[*before.warnings, *warnings]))
