"""What the readers of labelling tools' exports share: a record for each image, and their sheet."""

from __future__ import annotations

import contextlib
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from ipu_train.data.discovery.tables.sheets import Sheet, numbered
from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import as_list


class Record(NamedTuple):
    """One image of an export. `labels` has its classes for each question that was asked of it.

    `is_finished` tells whether it has been annotated, so that no class means no tag.
    """

    image: object
    labels: Mapping[str, Collection[object]]
    split: object = None
    fields: Mapping[str, object] = {}
    is_finished: bool = False


def sheet_of(records: Sequence[Record]) -> Sheet:
    """Makes a row of each record, in which several classes are a list of tags."""
    questions = list({name: None for x in records for name in x.labels})
    named = {name: None for x in records for name, value in x.fields.items() if _is_plain(value)}
    fields = [name for name in named if name not in questions]
    rows: list[list[object]] = [["image", *questions, "split", *fields]]
    of_tags = {name for x in records for name in x.labels if len(_tags(x, name)) > 1}
    for record in records:
        tags = [_cell(record, name, name in of_tags) for name in questions]
        values = [record.fields.get(name) for name in fields]
        rows.append([record.image, *tags, record.split or "unassigned", *values])
    return Sheet(numbered(enumerate(rows)), class_columns=range(1, 1 + len(questions)))


@contextlib.contextmanager
def read_as(name: str) -> Iterator[None]:
    """Refuses a file that starts as the format of this name, but lacks a part of it."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"it looks like {name}, but cannot be read as that ({error!r}). Export it again, or "
            "give a CSV table of the images and their classes as --labels."
        ) from None


def _tags(record: Record, question: str) -> list[str]:
    return sorted({str(x) for x in record.labels.get(question, ()) if x is not None})


def _cell(record: Record, question: str, holds_tags: bool) -> str:
    tags = _tags(record, question)
    return as_list(tags) if tags or (holds_tags and record.is_finished) else ""


def _is_plain(value: object) -> bool:
    return isinstance(value, (str, int, float))
