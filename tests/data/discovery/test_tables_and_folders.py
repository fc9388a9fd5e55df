"""Downloads whose classes and splits are spread over folders and several tables."""

import pytest

from ipu_train import UserError
from ipu_train.data.overview import overview
from tests.folders import count_files, counts, labelled, load, table, write

PETS = "{cat,dog}/{1,2,3}.png"


def tables(texts):
    for name, text in texts.items():
        table(text, f"data/{name}")


def listing(numbers, form="{0}/{1}.png", header=""):
    rows = [form.format(name, number) for name in ("cat", "dog") for number in numbers]
    return " / ".join([header, *rows])


def with_column(title, *values):
    rows = (listing([n], f"{{0}}/{{1}}.png,4,{x}") for n, x in enumerate(values, 1))
    return {"meta.csv": f"path,width,{title}" + "".join(rows)}


def test_a_model_is_scored_on_a_lone_folder_with_a_table():
    write("data/img/{a,b}.png", "other/img/c.png")
    table("file,label / a.png,x / b.png,y")
    table("file,label / c.png,y", "other/labels.csv")
    assert labelled(load(known=["x", "y"])) == labelled(load())
    assert counts(load(validation_path="other")) == (["x", "y"], 2, 1)


@pytest.mark.parametrize("has_table", [False, True])
def test_scoring_says_which_splits_it_leaves_aside(has_table):
    write(f"data/{{train,val,test}}/{PETS.replace('/', '_') if has_table else PETS}")
    for split in ("train", "val", "test") * has_table:
        table(listing("123", "{0}_{1},{0}"), f"data/{split}/labels.csv")
    lines = overview(load(known=["cat", "dog"], split="test"), None)
    assert lines[1].startswith("Scored: 6 images (3 a class) from data/test")
    assert all(x.startswith("Skipped 6") for x in lines[2:4])
    assert sorted(x.split()[-2] for x in lines[2:4]) == ["training", "validation"]


SPLIT_BY_TABLES = {
    "column": with_column("split", "train", "val", "test"),
    "short": with_column("part", "tr", "va", "te"),
    "usage": with_column("Usage", "Training", "PublicTest", "PrivateTest"),
    "flags": with_column("is_val,is_test", "0,0", "1,0", "0,1"),
    "no header": {
        "all.csv": "".join(
            listing([n], x + ",gs://pets/{0}/{1}.png,{0}")
            for n, x in enumerate(["UNASSIGNED", "VALIDATION", "TEST"], 1)
        )
    },
    "tables": {
        f"{x}.csv": listing([n], "{1},{0}/{1}.png,{0}", ",Filename,ClassName")
        for n, x in enumerate(["train", "validation", "test"], 1)
    },
    "lists": {
        **{f"meta/{x}.txt": listing([n], "{0}/{1}") for n, x in enumerate(["train", "val"], 1)},
        "meta/trainval.txt": listing("12", "{0}/{1}"),
        "meta/test.txt": listing("3", "{0}/{1}"),
        "meta/classes.txt": "cat / dog",
    },
    "held-out lists": {"val.txt": listing("2"), "test.txt": listing("3")},
}


@pytest.mark.parametrize("name", SPLIT_BY_TABLES)
def test_tables_split_class_folders(name):
    write(f"data/images/{PETS}")
    tables(SPLIT_BY_TABLES[name])
    train, validation, test = ({f"images/{x}/{n}.png": x for x in ("cat", "dog")} for n in "123")
    data = load()
    assert labelled(data) == [train, validation]
    assert "Test: 2 images" in overview(data, None)[3]
    assert labelled(load(known=data.classes, split="test")) == [{}, test]
    assert counts(load("data/images", folder_layout="classes")) == (["cat", "dog"], 6, 0)


def test_lists_split_a_table_of_all_images():
    write("data/{a,b,c,d}.png")
    table("file,label / a,x / b,y / c,y / d,x")
    tables({"train.txt": "a.png / b.png", "val.txt": "c.png"})
    data = load()
    assert labelled(data) == [{"a.png": "x", "b.png": "y"}, {"c.png": "y"}]
    assert data.provenance.skipped["in no split's list"] == 1


def test_a_table_for_training_and_validation_together():
    write("data/{a,b,c,d}.png")
    tables({"train.txt": "a x / b y", "val.txt": "c y", "test.txt": "d x"})
    table("a x / b y / c y", "data/trainval.txt")
    assert [sorted(x) for x in labelled(load())] == [["a.png", "b.png"], ["c.png"]]
    assert labelled(load(labels="trainval.txt")) == [
        {"a.png": "x", "b.png": "y", "c.png": "y"},
        {"d.png": "x"},
    ]


def test_folds_are_not_merged():
    write("data/{a,b,c,d}.png")
    one, other = "a x / b y", "c x / d y"
    tables({"train_0.txt": one, "val_0.txt": other, "train_1.txt": other, "val_1.txt": one})
    with pytest.raises(UserError, match="--labels"):
        load()
    assert list(map(sorted, labelled(load(labels="train_1.txt")))) == [
        ["c.png", "d.png"],
        ["a.png", "b.png"],
    ]


@pytest.mark.parametrize("masks", ["annotations/trimaps", "annotations", "annotations/other"])
def test_annotations_with_masks_and_a_list_of_all(masks):
    write(f"data/{{images,{masks}}}/{{a,b,c,d}}.png")
    comment = "#Image CLASS-ID SPECIES BREED ID / #ID: 1:37 Class ids / #SPECIES: 1:Cat 2:Dog"
    table(f"{comment} / a 1 1 1 / b 2 1 2 / c 2 1 2 / d 3 2 1", "data/annotations/list.txt")
    tables({"annotations/trainval.txt": "a 1 1 1 / b 2 1 2", "annotations/test.txt": "c 2 1 2"})
    with pytest.raises(UserError, match="columns 2, 3, 4 could be the label"):
        load()
    expected = [{"images/a.png": "1", "images/b.png": "2"}, {"images/c.png": "2"}]
    assert labelled(load(label_column="2")) == expected
    assert labelled(load(label_column="2", labels="annotations/trainval.txt"))[0] == expected[0]


def test_a_name_in_two_folders_means_the_one_beside_the_table():
    write("data/{one,two}/images/{a,b}.png")
    table("file,label / a,x / b,y")
    with pytest.raises(UserError, match="line 2: a could be"):
        load(labels="labels.csv")
    table("file,label / a,y / b,x", "data/two/labels.csv")
    assert labelled(load(labels="two/labels.csv"))[0] == {
        "two/images/a.png": "y",
        "two/images/b.png": "x",
    }


@pytest.mark.parametrize("folders", [("train/", "test/"), ("", "")])
@pytest.mark.parametrize(
    ("name", "labels"),
    [("test", (-1, -1)), ("test", (0, 0)), ("sample", (0, 1)), ("sample_solution", (1, 0))],
)
def test_placeholders_are_no_labels(folders, name, labels):
    write(f"data/{folders[0]}{{a,b}}.png", f"data/{folders[1]}{{c,d}}.png")
    table("id,label / a,0 / b,1")
    table("id,label / c,{} / d,{}".format(*labels), f"data/{name}.csv")
    data = load()
    assert counts(data) == (["0", "1"], 2, 0)
    assert 3 + sum(data.provenance.skipped.values()) == count_files()


@pytest.mark.parametrize("rows", ["cat/1.png,dog", listing("123").replace(".png", ".png,dog", 3)])
def test_a_table_that_names_another_class_folder_is_not_ignored(rows):
    write(f"data/{PETS}")
    table("file,label / " + rows)
    with pytest.raises(UserError, match="not those of the folders"):
        load()


def test_a_named_column_goes_before_class_folders():
    write(f"data/{PETS}")
    with pytest.raises(UserError, match="No table of the images in data has the column age"):
        load(label_column="age")
    table(listing("123", "{0}/{1}.png,{0},{1}", "file,label,age"))
    assert counts(load()) == (["cat", "dog"], 6, 0)
    assert counts(load(label_column="age")) == (["1", "2", "3"], 6, 0)
    with pytest.raises(UserError, match="no column is named size"):
        load(label_column="size")


@pytest.mark.parametrize("options", [{}, {"labels": "train.csv"}])
def test_folders_of_patients_are_no_classes(options):
    write("data/train/patient{1,2,3}/study1/view.png", "data/valid/patient{4,5}/study1/view.png")
    for split, rows in (
        ("train", ["1,1.0,", "2,0.0,1.0", "3,,-1.0"]),
        ("valid", ["4,0,1", "5,1,1"]),
    ):
        lines = [f"Chest-v1/{split}/patient{x[0]}/study1/view.png,Male{x[1:]}" for x in rows]
        table(" / ".join(["Path,Sex,Edema,Fracture", *lines]), f"data/{split}.csv")
    with pytest.raises(UserError, match="--label-column"):
        load(**options)
    train, validation = labelled(load(label_column="Edema", **options))
    assert train == {"train/patient1/study1/view.png": "1", "train/patient2/study1/view.png": "0"}
    assert validation == {
        "valid/patient4/study1/view.png": "0",
        "valid/patient5/study1/view.png": "1",
    }


def test_numbered_folders_and_a_table_without_leading_zeros():
    write("data/Training/{00000,00001}/1.png", "data/Test/{7,8}.png")
    table("Filename;Width;Roi.X1;ClassId / 7.png;4;1;1 / 8.png;4;2;0", "data/GT-final_test.csv")
    assert labelled(load())[1] == {"Test/7.png": "00001", "Test/8.png": "00000"}


@pytest.mark.parametrize("form", ["{kind}/{split}", "{split}/{kind}"])
def test_data_for_detection_is_named_as_such(form):
    for split in ("train", "val"):
        write(f"data/{form.format(kind='images', split=split)}/{{0,1}}.png")
        for name in "01":
            path = f"data/{form.format(kind='labels', split=split)}/{name}.txt"
            table("0 0.5 0.5 0.2 0.2 / 1 0.1 0.4 0.1 0.1", path)
    with pytest.raises(UserError, match="object detection"):
        load()


def test_a_table_for_training_beside_class_folders_for_validation():
    write("data/train/{a,b}.png", "data/val/{x,y}/1.png")
    table("file,label / a,x / b,y")
    assert labelled(load())[1] == {"val/x/1.png": "x", "val/y/1.png": "y"}
