"""Images in DICOM or Parquet files are never left out in silence."""

import ast
from pathlib import Path

import pytest

from ipu_train import UserError
from tests.folders import counts, labelled, load, table, write


def dicoms(*paths):
    """Their preamble may be anything, and is often a TIFF's header."""
    for path in write(*paths):
        Path(path).write_bytes(b"II*\0" + bytes(124) + b"DICM" + bytes(8))


def parquet(footer, size=1000, name="train-00000-of-00001.parquet"):
    Path("data").mkdir(exist_ok=True)
    length = len(footer).to_bytes(4, "little")
    Path("data", name).write_bytes(b"PAR1" + bytes(size) + footer + length + b"PAR1")


@pytest.mark.parametrize("name", ["{1,2,3}.dcm", "IM000{1,2,3}", "1.2.840.{1,2,3}"])
@pytest.mark.parametrize("beside", [[], ["data/{a,b}/x.png"]], ids=["alone", "beside"])
def test_dicom_files_are_refused_until_each_has_its_png(name, beside):
    write(*beside)
    dicoms(f"data/{{a,b}}/{name}")
    with pytest.raises(UserError, match=r"(?s)6 files are DICOM.* \{\} \{\}\.png"):
        load()
    write(f"data/{{a,b}}/{name}.png")
    assert counts(load()) == (["a", "b"], 6 + 2 * len(beside), 0)


def test_dicom_files_may_be_twins_or_strays_but_no_class():
    write("data/{a,b}/png/{1,2}.png")
    dicoms("data/{a,b}/dicom/{1,2}.dcm", "data/a/stray.dcm", "data/DICOMDIR")
    assert counts(load()) == (["a", "b"], 4, 0)
    write("other/{a,b}/{1,2}.png")
    dicoms("other/c/1.dcm")
    with pytest.raises(UserError, match=r"other/c/1\.dcm"):
        load("other")


@pytest.mark.parametrize("cell", ["{}", "{}.dcm"])
@pytest.mark.parametrize("image", ["{a,b}.png", "{a,b}.dcm.png"])
def test_a_table_of_dicom_files_finds_their_pngs(cell, image):
    dicoms("data/{a,b}.dcm")
    first, second = write(f"data/{image}")
    table(f"file,label / {cell.format('a')},x / {cell.format('b')},y")
    assert labelled(load(), ".")[0] == {first: "x", second: "y"}


@pytest.mark.parametrize("beside", [[], ["data/{a,b}/1.png"]], ids=["alone", "beside"])
def test_parquet_files_of_images_are_refused_with_a_program(beside):
    write(*beside)
    parquet(b"\x18\x05image\x18\x05bytes")
    with pytest.raises(UserError, match="holds images in Parquet") as raised:
        load()
    assert ast.parse(str(raised.value).partition("\n\n")[2]).body


@pytest.mark.parametrize(
    "footer", [b"\x18\x05price", b"\x18\x05bytes(\x051.png"], ids=["no images", "twins"]
)
def test_a_parquet_file_that_adds_no_images_is_left_aside(footer):
    write("data/{a,b}/{1,2}.png")
    parquet(footer, size=200, name="all.parquet")
    assert counts(load()) == (["a", "b"], 4, 0)
