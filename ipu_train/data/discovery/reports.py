"""What a reader reports: the classes, splits and subjects that one source gives the images."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection, NamedTuple, Sequence

from ipu_train.errors import UserError
from ipu_train.tasks import DEFAULT_TASK, Task


class UnclearError(UserError):
    """A source can be read in several ways. Another may still tell what is needed."""


class Expected(NamedTuple):
    """The task to read labels for, if it is settled, and the training images' `names` if known."""

    task: Task | None = None
    names: Sequence[str] = ()


class LabelRow(NamedTuple):
    """The label and split that a table's row, or a folder, gives one image.

    `images` are all that a table's `cell` may mean, so a sound row has one.
    """

    images: Sequence[str]
    label: str | None
    split: str | None
    line: int = 0
    cell: str = ""


class Subjects(NamedTuple):
    """A way to group images by subject, such as a table's column or the folders.

    Attributes:
        keys: Each image's subject, by its path.
        is_certain: Whether the user, or a header such as `patient`, says that these are subjects.
        column: The header of the column that gives the keys, if one does.
        is_likely: Whether its name only suggests subjects.
    """

    name: str
    keys: dict[str, str]
    is_certain: bool = True
    column: str | None = None
    is_likely: bool = False


class Column(NamedTuple):
    """A table's column. `is_chosen` tells whether the option `group-column` names it.

    `fault` tells of a cell that cannot be read. It matters if the column names subjects.
    """

    title: str
    cells: Sequence[str]
    is_chosen: bool = False
    fault: UserError | None = None


class Metadata(NamedTuple):
    """A table's columns other than those of its images, classes and splits.

    `images` are each row's. It is None for a table that is only joined to others by a column.
    `image_title` is the header of the images' column.
    """

    images: Sequence[Sequence[str]] | None
    columns: Sequence[Column]
    image_title: str = ""


@dataclass
class Report:
    """The labels, splits and subjects that one table, or the folders' names, give the images.

    Attributes:
        path: The table or the top folder.
        subjects: For the folders, the candidates for subjects.
        metadata: For a table, the columns that are such candidates.
        names_subjects: Whether a table has a column such as `patient` or `plant_id`.
        split: The one that the table's name or folder gives.
        columns: Those that give the images and classes, in words. Empty if it gives no classes.
        task: The one that its labels are for.
        categories: For a labelling tool's export, all classes that it names.
        is_sure: False if a column gives the classes only for want of any other.
        splits_by_column: Whether its splits stand in its rows, and so overrule the folders'.
        ids: Each image by its number, for a table that only numbers them.
        label_fault: What is wrong with its classes. It matters once they are needed.
        split_fault: Why its split cannot be read. An unclear one matters if there is no other.
        places: For the folders, where each split's classes are.
        holders: For the folders, the subjects that they may be if a table gives the classes.
        skipped: The reason for each file that it rules out.
    """

    path: str
    rows: list[LabelRow] = field(default_factory=list)
    subjects: list[Subjects] = field(default_factory=list)
    metadata: Metadata | None = None
    names_subjects: bool = False
    split: str | None = None
    columns: str = ""
    task: Task = DEFAULT_TASK
    categories: Collection[str] | None = None
    is_sure: bool = True
    splits_by_column: bool = False
    ids: dict[str, Sequence[str]] = field(default_factory=dict)
    label_fault: UserError | None = None
    split_fault: UserError | None = None
    places: dict[str, str] = field(default_factory=dict)
    holders: list[Subjects] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def ambiguity(self, row: LabelRow, root: str) -> UserError:
        return UserError(
            f"{self.path}, line {row.line}: {row.cell} could be {row.images[0]} or "
            f"{row.images[1]}. Write its path from {root} on, or give one folder as "
            "--dataset-path."
        )
