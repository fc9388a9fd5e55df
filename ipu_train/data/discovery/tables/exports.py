"""What the readers of labelling tools' exports share: a record for each image, and their sheet."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from ipu_train.data.discovery.tables.sheets import Sheet, numbered
from ipu_train.errors import UserError


class Record(NamedTuple):
    """One image of an export. `labels` has its classes for each question that was asked of it."""

    image: object
    labels: Mapping[str, Iterable[object]]
    split: object = None
    fields: Mapping[str, object] = {}


def sheet_of(records: Sequence[Record]) -> Sheet:
    """Makes a row of each record, in which several classes are tags joined by `|`."""
    questions = list({name: None for x in records for name in x.labels})
    named = {name: None for x in records for name, value in x.fields.items() if _is_plain(value)}
    fields = [name for name in named if name not in questions]
    rows: list[list[object]] = [["image", *questions, "split", *fields]]
    for record in records:
        tags = [_tags(record.labels.get(name, ())) for name in questions]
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


def _tags(classes: Iterable[object]) -> str:
    return "|".join(sorted({str(x) for x in classes if x is not None}))


def _is_plain(value: object) -> bool:
    return isinstance(value, (str, int, float))
