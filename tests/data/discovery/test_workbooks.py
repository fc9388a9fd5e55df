"""What a spreadsheet shows is read, and what it could not calculate is refused."""

import zipfile

import openpyxl
import pytest

from ipu_train import UserError
from tests.folders import labelled, load, sides, table, write

HEADER = ["file", "label", "patient", "is_valid", "note"]
ROWS = [["a", "x", "p", 0], ["b", "y", "q", 0], ["c", "x", "r", 1], ["d", "y", "s", 1]]


def workbook(rows, merged=(), **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for name, value in cells.items():
        book.active[name] = value
    for reference in merged:
        book.active.merge_cells(reference)
    book.save("data/book.xlsx")


def rewrite(old, new):
    """Edits the workbook's XML, to give it what openpyxl does not write."""
    with zipfile.ZipFile("data/book.xlsx") as archive:
        parts = {x: archive.read(x).replace(b"<v />", b"<v></v>") for x in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile("data/book.xlsx", "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


def test_merged_cells_are_spread_over_their_rows():
    write(*(f"data/{n}.png" for n in range(40)))
    rows = [[f"p{n // 4}", f"{n}.png", "xy"[n // 20]] for n in range(40)]
    patients = [f"A{first}:A{first + 3}" for first in range(3, 43, 4)]
    merged = ["A1:C1", *patients, "C3:C22", "C23:C50"]
    workbook([["Our scans"], ["patient", "file", "label"], *rows], merged)
    assert labelled(load())[0] == {name: label for _, name, label in rows}
    trained, scored = ({int(x[:-4]) // 4 for x in side} for side in sides())
    assert (len(trained), len(scored)) == (8, 2)


@pytest.mark.parametrize("column", "ABCD")
@pytest.mark.parametrize(("value", "cause"), [("=E9", "a formula"), ("#VALUE!", "#VALUE!")])
def test_a_cell_without_a_value_is_refused_in_a_column_that_is_used(column, value, cause):
    write("data/{a,b,c,d}.png")
    workbook([HEADER, *ROWS], E2=value)
    assert sides() == [{"a.png", "b.png"}, {"c.png", "d.png"}]
    workbook([HEADER, *ROWS], **{f"{column}3": value})
    with pytest.raises(UserError, match=f"line 3: column {HEADER['ABCD'.index(column)]} .*{cause}"):
        load()


def test_a_column_of_images_that_is_all_formulas_is_named_as_the_cause():
    write("data/{a,b}.png")
    workbook([["file", "label"], ['="a"', "x"], ['="b"', "y"]])
    with pytest.raises(UserError, match="formulas with no value"):
        load()


def test_a_formulas_stored_value_is_read_unless_it_is_a_stand_in():
    write("data/{a,b,c}.png")
    workbook([["file", "label"], ["a", 1], ["b", "=1-1"], ["c", '=""']])
    rewrite(b'<c r="B4">', b'<c r="B4" t="str">')
    rewrite(b"1-1</f><v></v>", b"1-1</f><v>0</v>")
    with pytest.raises(UserError, match=r"line 3: .* a formula"):
        load()
    rewrite(b' fullCalcOnLoad="1"', b"")
    assert labelled(load())[0] == {"a.png": "1", "b.png": "0"}


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502"])
def test_an_error_stays_one_when_it_is_saved_as_text(error):
    write("data/{a,b,c}.png")
    table(f"file,label / a,x / b,y / c,{error}")
    with pytest.raises(UserError, match=r"line 4: .* error"):
        load()
