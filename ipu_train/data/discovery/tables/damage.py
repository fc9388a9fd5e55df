"""Cells that do not hold what their author meant: a spreadsheet's errors, and garbled text."""

from __future__ import annotations

import re
from typing import Collection, Sequence

from ipu_train.errors import UserError

#: Stands for a formula whose value the workbook does not store.
UNCALCULATED = "#UNCALCULATED!"
RECALCULATE = "Open it in a spreadsheet program, recalculate it, and save it."
NAME_ENCODING = (
    "Save the table as UTF-8, or give --encoding with the name of its own, such as windows-1252 "
    "(Western), windows-1251 (Cyrillic) or cp932 (Shift JIS)."
)

# In any language, as `#DIV/0!`, `#WERT!` and `#¡VALOR!`. LibreOffice also has `Err:502`.
_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z]{2,}(?:/0)?[!?]|Err:\d{3}")


def located(path: str, error: UserError) -> UserError:
    """Puts a table's path before an error in it."""
    return type(error)(f"{path}{',' if str(error).startswith('line') else ':'} {error}")


def is_error(cell: str) -> bool:
    return bool(_ERROR.fullmatch(cell))


def spreadsheet_error(cells: Sequence[str], numbers: Sequence[int], title: str) -> UserError | None:
    """Gives the error for a column's first cell without a value. `numbers` are the lines."""
    cell = next(filter(is_error, dict.fromkeys(cells)), None)
    if cell is None:
        return None
    where = f"line {numbers[cells.index(cell)]}: column {title} has"
    if cell == UNCALCULATED:
        return UserError(f"{where} a formula, whose value the file does not store. {RECALCULATE}")
    return UserError(f"{where} the spreadsheet's error {cell}. Correct that cell, or empty it.")


def garbled_text(
    cells: Sequence[str | None],
    numbers: Sequence[int],
    is_guessed: bool,
    confirmed: Collection[str] = (),
) -> UserError | None:
    """Gives the error for the first cell that could not be decoded, or that rests on a guess.

    A few names are too little for a detector to tell code pages apart, whatever its confidence.
    So if the encoding `is_guessed`, only plain ASCII and the `confirmed` names are trusted.
    """
    for cell in filter(None, dict.fromkeys(cells)):
        is_plain = cell.isascii() and cell.isprintable()
        if "\ufffd" in cell or (is_guessed and not is_plain and cell not in confirmed):
            return UserError(
                f"line {numbers[cells.index(cell)]}: the table's encoding is unclear, so {cell!r} "
                f"may be garbled. {NAME_ENCODING}"
            )
    return None
