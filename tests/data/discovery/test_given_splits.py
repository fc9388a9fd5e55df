"""A split that the data gives is used, or refused with a remedy that works."""

import json
from pathlib import Path

import openpyxl
import pytest

from ipu_train import UserError
from tests.folders import counts, labelled, load, remedy, sides, table, write

PATHS = [f"{label}/{label}{number}.png" for label in ("cat", "dog") for number in range(5)]
SCORED = {x for x in PATHS if x[-5] in "01"}
TRAINED = set(PATHS) - SCORED


@pytest.fixture(autouse=True)
def _images(_in_empty_folder):
    write(*(f"data/{path}" for path in PATHS))


def column(title, scored, trained):
    rows = [f"{path},{scored if path in SCORED else trained}" for path in PATHS]
    table(" / ".join([f"file,{title}", *rows]), "data/meta.csv")


def refusal(**options):
    with pytest.raises(UserError) as raised:
        load(**options)
    return str(raised.value)


@pytest.mark.parametrize("marks", [(1, 0), (True, False), ("yes", "no"), ("1.0", "0.0")])
@pytest.mark.parametrize("title", ["test", "holdout", "held_out", "Is_Valid", "train"])
def test_a_column_of_yes_and_no(title, marks):
    column(title, *marks[:: -1 if title == "train" else 1])
    assert sides() == [TRAINED, SCORED]


@pytest.mark.parametrize("row", ["Total,4", "cat/cat2.png,ye", "cat/cat2.png,NA"])
def test_one_odd_cell_does_not_hide_a_column_of_yes_and_no(row):
    column("is_valid", 1, 0)
    Path("data/meta.csv").write_text(Path("data/meta.csv").read_text() + row)
    assert "line 12" in refusal()
    assert counts(load(split_column="none")) == (["cat", "dog"], 10, 0)


@pytest.mark.parametrize(
    "shape",
    [
        list,
        lambda paths: [{"image": x, "label": x[:3]} for x in paths],
        lambda paths: [[x, int(x[0] == "d"), x[:3]] for x in paths],
        lambda paths: {y: [x[:-4] for x in paths if x[:3] == y] for y in ("cat", "dog")},
        lambda paths: {x: x[:3] for x in paths},
    ],
)
def test_lists_in_json(shape):
    for name, paths in (("train", TRAINED), ("test", SCORED)):
        Path(f"data/{name}.json").write_text(json.dumps(shape(sorted(paths))))
    assert sides() == [TRAINED, SCORED]


def test_one_json_file_of_both_lists():
    Path("data/splits.json").write_text(json.dumps({"train": [*TRAINED], "val": [*SCORED], "v": 1}))
    assert sides() == [TRAINED, SCORED]


@pytest.mark.parametrize("by_sheets", [False, True])
def test_a_workbook(by_sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheets = {x: book.create_sheet(x) for x in (("train", "val") if by_sheets else ("all",))}
    for sheet in sheets.values():
        sheet.append(["file", "label", None if by_sheets else "split"])
    for path in PATHS:
        split = "val" if path in SCORED else "train"
        row = [path, path[:3], None if by_sheets else split]
        sheets[split if by_sheets else "all"].append(row)
    book.save("data/book.xlsx")
    assert sides() == sides(labels="book.xlsx") == [TRAINED, SCORED]


def test_a_column_of_folds_is_refused_until_one_is_named():
    table(" / ".join(["file,fold", *(f"{x},{x[-5]}" for x in PATHS)]))
    assert list(map(len, sides(**remedy(refusal(), "split-column")))) == [8, 2]
    table(" / ".join(["file,fold", *(f"{x},{int(x[-5]) // 2}" for x in PATHS)]))
    assert sides(split_column="fold=0") == [TRAINED, SCORED]
    assert counts(load(split_column="none")) == (["cat", "dog"], 10, 0)
    assert "It has 0, 1, 2" in refusal(split_column="fold=7")
    assert "column fold gives" in refusal(split_column="part=0")


def test_three_folds_can_be_training_validation_and_test():
    table(" / ".join(["file,fold", *(f"{x},{int(x[-5]) // 2}" for x in PATHS)]))
    proposed = remedy(refusal(), "split-column")
    assert proposed == {"split_column": "fold=1,test=2"}
    folds = [{x for x in PATHS if x[-5] in numbers} for numbers in ("01", "23", "4")]
    assert sides(**proposed) == folds[:2]
    assert labelled(load(known=["cat", "dog"], split="test", **proposed))[1].keys() == folds[2]
    assert "It has 0, 1, 2" in refusal(split_column="fold=1,test=7")
    assert "cannot both" in refusal(split_column="fold=1,test=01")


def test_a_split_by_the_ids_of_another_file():
    table(" / ".join(f"{n} {x}" for n, x in enumerate(PATHS, 1)), "data/images.txt")
    marks = (f"{n} {int(x in TRAINED)}" for n, x in enumerate(PATHS, 1))
    table(" / ".join(marks), "data/train_test_split.txt")
    assert sides(**remedy(refusal(), "split-column")) == [TRAINED, SCORED]


@pytest.mark.parametrize("form", ["labels/{}{}.txt", "folds/fold{1}/{0}.csv"])
def test_of_several_numbered_splits_one_has_to_be_named(form):
    for number in range(1, 11):
        scored = [x for x in PATHS if (int(x[-5]) - number + 1) % 5 < 2]
        table(" / ".join(scored), f"data/{form.format('test', number)}")
        table(" / ".join(sorted({*PATHS} - {*scored})), f"data/{form.format('train', number)}")
    assert sides(**remedy(refusal(), "labels")) == [TRAINED, SCORED]


@pytest.mark.parametrize("name", ["test_list.mat", "setid.mat", "val.parquet", "splits.yaml"])
def test_a_split_that_cannot_be_read_is_settled_by_the_inventory(cli, name):
    Path("data", name).write_bytes(b"MATLAB 5.0 MAT-file")
    assert name in refusal()
    cli.ok("inspect", "data", "--split-column", "none", "--output", "all.csv")
    header, *rows = (x.split(",") for x in Path("all.csv").read_text().split())
    rows = [[x[0], x[1], "val" if x[0] in SCORED else "train", x[3]] for x in rows]
    table(" / ".join(map(",".join, [header, *rows])), "all.csv")
    assert (header, sides(labels="all.csv")) == (
        ["path", "label", "split", "group"],
        [TRAINED, SCORED],
    )
    cli("inspect", "data", "--output", "all.csv").refused("exists already")


def test_an_image_in_both_lists_is_only_scored():
    table(" / ".join([*TRAINED, min(SCORED)]), "data/train.txt")
    table(" / ".join(SCORED), "data/test.txt")
    assert sides() == [TRAINED, SCORED]


def test_lists_split_a_table_that_is_named():
    table(" / ".join(["file,label", *(f"{x},{x[0]}" for x in PATHS)]), "mine.csv")
    table(" / ".join(SCORED), "data/val.txt")
    assert sides(labels="mine.csv") == [TRAINED, SCORED]


@pytest.mark.parametrize("text", [" / ".join(PATHS), "cat0 / 0"])
def test_a_list_that_cannot_be_followed_is_not_passed_over(text):
    write("data/{cat,dog}/0.png")
    table(text + " / cat/0.png / dog/0.png", "data/val.txt")
    assert refusal()
    assert counts(load(split_column="none"))[1:] == (12, 0)


def test_folders_of_folds_are_held_out_whole():
    write("folds/fold_{0,1,2}/{cat,dog}/{1,2,3}.png")
    _, validation = sides("folds")
    assert (len(validation), len({x[:6] for x in validation})) == (6, 1)


def test_versions_of_the_same_images_are_refused_with_remedies_that_work():
    write("both/{color,grayscale}/{cat,dog}/{1,2,3}.png")
    chosen = remedy(refusal(root="both"), "dataset-path")["dataset_path"]
    assert counts(load(chosen)) == (["cat", "dog"], 6, 0)
    assert set(labelled(load("both", folder_layout="groups"), "both")[0].values()) == {"cat", "dog"}


def test_a_misspelled_split_is_refused_even_beside_a_test_folder():
    write("data/test/{cat,dog}/1.png")
    column("split", "val", "train")
    Path("data/meta.csv").write_text(Path("data/meta.csv").read_text().replace("train", "trian", 1))
    assert "line 4: 'trian' is not train, val or test" in refusal()


@pytest.mark.parametrize(
    "texts",
    [
        {"train_patients.txt": "P1 / P2", "test_patients.txt": "P3"},
        {"patients.csv": "patient_id,split / P1,train / P3,test"},
        {
            "all.csv": " / ".join(
                ["n,part,file", *(f"{x}00,{x},{y}" for x in ("train", "test") for y in PATHS)]
            )
        },
    ],
)
def test_a_split_of_patients_or_of_repeated_rows_is_not_replaced(texts):
    for name, text in texts.items():
        table(text, f"data/{name}")
    assert "--split-column none" in refusal()
    assert counts(load(split_column="none")) == (["cat", "dog"], 10, 0)
