"""A label table, however it was saved, gives the same result or a message that names the line."""

import os
from pathlib import Path

import pytest

from ipu_train import UserError
from ipu_train.data.discovery.tables import sheets
from tests.folders import counts, labelled, load, table, write

CLASSES = {"images/007.png": "café", "images/8.png": "dog, small", "images/Äb c.png": "café"}


def saved(separator=",", header=("filename", "label"), spell=str, above="", below="", end="\n"):
    rows = [header] * bool(header) + [(spell(path), name) for path, name in CLASSES.items()]
    cells = [[f'"{x}"' if separator.strip() in x else x for x in row] for row in rows]
    return (above + "\n".join(map(separator.join, cells)) + "\n" + below).replace("\n", end)


SAVED = {
    "clean": saved().encode(),
    **{f"separator {x!r}": saved(x).encode() for x in (";", "\t", "|", ", ", " ")},
    **{x: saved().encode(x) for x in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    **{f"line end {x!r}": saved(end=x).encode() for x in ("\r\n", "\r", "\r\r\n", "\n,\n")},
    "backslashes": saved(spell=lambda x: ".\\" + x.replace("/", "\\")).encode(),
    "another machine's": saved(spell=lambda x: f"C:\\Users\\me\\pets\\{x}").encode(),
    "the root's name": saved(spell=lambda x: f"data/{x}").encode(),
    "names": saved(spell=os.path.basename).encode(),
    "upper case": saved(spell=str.upper).encode(),
    "ids": saved(header=("id", "breed"), spell=lambda x: Path(x).stem.lstrip("0")).encode(),
    "decomposed": saved().replace("é", "e\u0301").replace("Ä", "A\u0308").encode(),
    "no header": saved(header=None).encode(),
    "shouting header": saved(header=(" Image File ", "CLASS_NAME")).encode(),
    "foreign header": saved(";", header=("Datei", "Tierart")).encode(),
    "title": saved(above="Pets of 2024, checked\n\n").encode(),
    "title, foreign": saved(";", ("Datei", "Art"), above="Tiere;\nStand;Mai\n;\n").encode(),
    "hint and comment": saved(
        ";", above="sep=;\n# by hand; twice\n", below="\nExported\n"
    ).encode(),
    "commented header": saved(above="# ").encode(),
    "spaces, comment": saved(
        " ", None, above="#Image CLASS-ID\n#ID: 1 or 2, as in 8.png\n"
    ).encode(),
    "spaces, title": saved(" ", None, above="All my pets of 2024\n").encode(),
    "spaces, no quotes": saved(" ", spell=lambda x: x)
    .replace('"dog, small"', "dog, small")
    .encode(),
    "row names": b"".join(
        number + line
        for number, line in zip((b"", b"7 ", b"8 ", b"9 "), saved(" ").encode().splitlines(True))
    ),
    "two lines in a cell": saved().replace("\n", ',"a,\n8,b"\n').encode(),
    "empty columns": saved().replace("\n", ",,\n").encode(),
    "header again": (saved() + saved()).encode(),
    "more columns": b"".join(
        b"%s,%s,640\n" % (number, line)
        for number, line in zip((b"", b"7", b"8", b"9"), saved().encode().splitlines())
    ),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("options", [{}, {"labels": "labels.csv"}], ids=["found", "named"])
def test_any_way_of_saving_it_gives_the_same_classes(name, options):
    write(*(f"data/{path}" for path in CLASSES))
    Path("data/labels.csv").write_bytes(SAVED[name])
    assert labelled(load(**options)) == [CLASSES, {}]


@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize("name", ["labels.csv", "trainLabels.csv"])
def test_a_competitions_download(name, suffix):
    write("data/train/{1,2,3}.png", "data/test/{1,2,3,4}.png")
    table(f"id,label / 1{suffix},2 / 2{suffix},1 / 3{suffix},2", f"data/{name}")
    table("id,label / 1,1 / 2,1 / 3,1 / 4,1", "data/sample_submission.csv")
    table("id,width / 1,4 / 2,4 / 3,4 / 4,4", "data/test.csv")
    data = load()
    assert labelled(data) == [{"train/1.png": "2", "train/2.png": "1", "train/3.png": "2"}, {}]
    assert data.provenance.skipped["in data/test, where nothing gives them a class"] == 4


def test_a_one_hot_table_in_each_split():
    write("data/{train,valid,test}/{a,b,c}.png")
    table(
        "filename, dog, cat, Unlabeled / a.png, 1, 0, 0 / b.png, 0, 1, 0 / c.png, 0, 0, 1",
        "data/train/_classes.csv",
    )
    table("filename, cat, dog / a.png, 1, 0", "data/valid/_classes.csv")
    table("filename, cat, dog / a.png, 1, 1", "data/test/_classes.csv")
    data = load()
    assert labelled(data) == [{"train/a.png": "dog", "train/b.png": "cat"}, {"valid/a.png": "cat"}]
    assert data.provenance.skipped["without a class in the table"] == 1


def test_validation_images_that_a_text_file_labels():
    write(
        "data/train/{n01,n02}/images/1.png",
        "data/val/images/val_{0,1}.png",
        "data/test/images/0.png",
    )
    table("n01\tcat / n02\tdog", "data/words.txt")
    table("val_0.png\tn02\t0\t3\t4\t4 / val_1.png\tn01\t1\t1\t2\t2", "data/val/val_annotations.txt")
    assert labelled(load())[1] == {"val/images/val_0.png": "n02", "val/images/val_1.png": "n01"}


@pytest.mark.parametrize(
    "tables",
    [
        {"all.csv": "path,label,set / a,x,train / b,y,Train / c,y,val / d,x,test"},
        {"all.csv": "name,label,is_valid / a,x,False / b,y,False / c,y,True"},
        {"train.txt": "a.png x / b.png y", "val.txt": "c.png y", "test.txt": "d.png x"},
        {"all.csv": "image_id,label,label_name,split / a,0,x,train / b,1,y,train / c,1,y,test"},
    ],
)
def test_tables_may_give_the_splits(tables):
    write("data/{a,b,c,d}.png")
    for name, text in tables.items():
        table(text, f"data/{name}")
    assert labelled(load()) == [{"a.png": "x", "b.png": "y"}, {"c.png": "y"}]


def test_a_table_and_class_folders():
    write("data/{monday,tuesday}/{a,b}.png")
    rows = "path,label{} / monday/a.png,{}{} / monday/b.png,x{} / tuesday/a.png,y{}"
    table(rows.format("", "x", *[""] * 3))
    assert counts(load()) == (["monday", "tuesday"], 4, 0)
    table(rows.format(",probability", "y", *[",0.9"] * 3))  # What `predict` prints.
    assert counts(load()) == (["monday", "tuesday"], 4, 0)
    table(rows.format("", "y", *[""] * 3))
    with pytest.raises(UserError, match=r"line 3: .* --labels data/labels.csv .* --folder-layout"):
        load()
    assert counts(load(labels="data/labels.csv")) == (["x", "y"], 3, 0)
    assert counts(load(folder_layout="classes")) == (["monday", "tuesday"], 4, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label / a.png,x / gone.png,y / b.png,y", "line 3: there is no image 'gone.png'"),
        ("id,label / gone,y / a,x / b,y", "line 2: there is no image 'gone'"),
        ("gone,y / a,x / b,y", "line 1: there is no image 'gone'"),
        ("file,label / a.png,x / b.png,y / two/a.png,y", "line 4: there is no image"),
        ("file,label / a.png,x / b.png,y / c.png,y", "line 4: c.png could be"),
        ("file,label / a.png,x / b.png,y / a.png,y", "line 4: a.png is y here, but x .* line 2"),
        ("file,label / a.png,Cat / b.png,cat", "line 3: .* spelled 'Cat' on line 2"),
        ("file,label / a.png,1 / b.png,\uff11", "line 3: .* spelled '1' on line 2"),
        ("file,label / a.png,x / b.png,dog, small", "line 3: it has 3 cells"),
        ('file,label / a.png,"x / b.png,y / one/c.png,y', "line 2: a quotation mark"),
        ("file,colour,shape / a.png,red,round / b.png,blue,flat", "line 2: .* --label-column"),
        ("file,age,height_cm / a.png,1.5,3 / b.png,2.25,4", "line 2: .* --label-column"),
        ("file,label,split / a.png,x,train / b.png,y,trian", "line 3: 'trian' is not"),
        (
            "file,label,split / a.png,x,train / b.png,y,train / one/c.png,z,val",
            "line 4: .* no class z",
        ),
        ('file,label / a.png,x / b.png," / one/c.png,y', "line 3: a quotation mark"),
        ("file,x,y,z / a.png,1,0,0 / b.png,0,l,0 / one/c.png,0,0,1", "line 3: no class is marked"),
        ("file,y,kind / a.png,1,p / b.png,2,q", "line 2: .* y, kind .* --label-column"),
        ("Pets with class / a.png 1 2 / b.png 2 2", "line 2: .* --label-column"),
        ("a.png big dog train / b.png cat val", "line 2: it has 3 cells"),
        ("file,label,colour / a.png,,red / b.png,,blue", "not a label table"),
        ("just,words", "not a label table"),
        ('file,note,label / a.png,"old,p / b.png,",q', "line 2: a quotation mark"),
        ("file,x,y,kind / a.png,3,1,p / b.png,4,2,q", "x, y, kind .* --label-column"),
    ],
)
def test_a_fault_in_a_table_names_its_line(text, message):
    write("data/one/{a,b,c}.png", "data/two/c.png")
    table(text)
    with pytest.raises(UserError, match=message):
        load(labels="labels.csv")


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("file,xmin,width,kind / a,3,1,p / b,4,2,q", "p q"),
        ("file,bus,train / a,1,0 / b,0,1", "bus train"),
        ("file,person / a,ann / b,bob", "ann bob"),
        ("file,patient,kind / a,ann,p / b,bob,q", "p q"),
        ("file,label / a,p / b,q / c, / d, / c, / d,", "p q"),
        ("file,y / a,1 / b,2", "1 2"),
        ("file,label,is_blurred / a,1,0 / b,0,1", "1 0"),
        ("file,target,arrow,bow / a,1,0,0 / b,0,0,1", "target bow"),
        ("file;label / a;1,000 / b;1,0", "1,000 1"),
        ("file,p,q / a,1.000,0.000 / b,0.000,1.000", "p q"),
        ("file,label / a,p / b,q / c,NA / d,?", "p q"),
        ("file,label / a,+ / b,- / c,? / d,Unlabeled", "+ - ?"),
        ("file,p,q,Unlabeled / a,1,0,0 / b,0,1,0 / c,0,0,1", "p q"),
        ('"p" "q" "r" / "a" 1 0 0 / "b" 0 1 0', None),
    ],
)
def test_which_cells_are_the_classes(text, classes):
    write("data/{a,b,c,d}.png")
    table(text)
    if classes is None:  # Its header could be a title.
        with pytest.raises(UserError, match="--label-column"):
            load()
        assert counts(load(label_column="q"))[0] == ["0", "1"]
    else:
        assert labelled(load())[0] == {f"{x}.png": y for x, y in zip("abcd", classes.split())}


@pytest.mark.parametrize("header", ["id,filename,label", ",image,label", "n,Datei,Art", ""])
def test_row_numbers_do_not_stand_in_for_names_that_are_not_found(header):
    write("data/{0,1,2}.png")
    suffix = "" if "image" in header else ".jpg"
    table(f"{header} / 0,p{suffix},x / 1,q{suffix},y / 2,r{suffix},y")
    with pytest.raises(UserError, match=r"names such as 'p.* not there"):
        load()


def test_the_source_names_the_columns():
    write("data/{0,1}.png")
    table(
        "id,image,label,colour / 0,https://a.example/p.jpg,x,red / 1,https://a.example/q.jpg,y,tan"
    )
    assert load().provenance.sources["training"] == (
        "data/labels.csv (images in column id, classes in column label; --label-column may pick "
        "image, colour)"
    )


@pytest.mark.parametrize(("trained", "scored"), [("1", "-1"), ("A", "A-"), ("12", "1-2")])
def test_a_sign_makes_another_class(trained, scored):
    write("data/{a,b,c,d}.png")
    table(f"file,label,split / a,{trained},train / b,z,train / c,z,val / d,{scored},val")
    with pytest.raises(UserError, match=f"line 5: there is no class {scored} "):
        load()


def test_json_lines_are_read_and_another_format_is_named():
    write("data/{a,b}.png")
    Path("data/labels.ods").touch()
    with pytest.raises(UserError, match=r"data/labels.ods .* save it as CSV"):
        load()
    rows = '{"file_name": "a.png", "label": 3} / {"label": 5, "file_name": "b.png"}'
    table(rows, "data/metadata.jsonl")
    assert labelled(load()) == [{"a.png": "3", "b.png": "5"}, {}]
    table(rows + " / {cut", "data/metadata.jsonl")
    with pytest.raises(UserError, match="line 3"):
        load()


def test_the_column_can_be_named_and_missing_images_skipped():
    write("data/{a,b}.png")
    table("file,colour,shape / a.png,red,round / b.png,blue,flat / c.png,red,flat", "outside.csv")
    for column in ("Shape", "3"):
        data = load(labels="outside.csv", label_column=column, skip_unreadable=True)
        assert labelled(data) == [{"a.png": "round", "b.png": "flat"}, {}]
    with pytest.raises(UserError, match="Did you mean colour"):
        load(labels="outside.csv", label_column="color")


def test_too_many_rows(monkeypatch):
    write("data/{a,b}.png")
    table("file,label / a.png,x / b.png,y")
    monkeypatch.setattr(sheets, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="over 2 rows"):
        load()
