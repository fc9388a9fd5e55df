"""Folders as downloads really have them are read rightly or refused, never misread."""

import os
import random
from pathlib import Path

import pytest

from ipu_train import UserError
from ipu_train.data.discovery import walking
from ipu_train.data.holdout import hold_out
from ipu_train.data.loading import load_data
from tests.commands import settings_of, write_pictures
from tests.folders import accounted_for, count_files, counts, labelled, load, table, write

PETS = "{cat,dog}/{1,2,3}.png"
ONE_EACH = "{cat,dog}/1.png"


# Each has three training images of a cat and three of a dog, and then the validation images.
READ = {
    "affixes": ([f"seg_train/{PETS}", f"seg_test/{ONE_EACH}"], 2),
    "doubled": (
        [f"seg_train/seg_train/{PETS}", f"seg_test/seg_test/{ONE_EACH}", "seg_pred/seg_pred/1.png"],
        2,
    ),
    "gerunds": ([f"Training/{PETS}", f"Testing/{ONE_EACH}"], 2),
    "sets": (
        [
            f"dataset/training_set/{PETS}",
            f"dataset/test_set/{ONE_EACH}",
            "dataset/single_prediction/1.png",
        ],
        2,
    ),
    "glued": ([f"TRAINSET/{PETS}", f"valData/{ONE_EACH}"], 2),
    "validation before test": ([f"train/{PETS}", "valid/dog/1.png", f"test/{ONE_EACH}"], 1),
    "loose test": ([f"train/{PETS}", "test/{1,2}.png"], 0),
    "wrapped loose test": ([f"train/{PETS}", "test/test/{1,2}.png", "val/unknown/1.png"], 0),
    "val beside classes": ([PETS, f"val/{ONE_EACH}"], 2),
    "val of one class beside classes": ([PETS, "val/cat/1.png"], 1),
    "archive": ([f"archive/pets-v2/{PETS}", "archive/cover.png"], 0),
    "archive with docs": ([f"pets/{PETS}", "docs/figure.png"], 0),
    "archive twice": ([PETS, f"pets/{PETS}"], 0),
    "splits twice": ([f"train/{PETS}", f"val/{ONE_EACH}", f"pets/{{train,val}}/{ONE_EACH}"], 2),
    "splits inside classes": (["{cat,dog}/train/{1,2,3}.png", "{cat,dog}/test/1.png"], 2),
    "subfolders": (["cat/{2019,2020,2021}/1.png", "dog/images/{1,2,3}.png"], 0),
    "respelled": ([f"train/{PETS}", "val/{Cat,DOG}/1.png"], 2),
    "unlabelled": ([f"train/{PETS}", f"val/{ONE_EACH}", "{train,val}/Unlabeled/1.png"], 2),
    "only training": ([f"train/{PETS}", "examples/{1,2}.png"], 0),
}


@pytest.mark.parametrize("name", READ)
def test_a_layout_is_understood_and_every_file_is_accounted_for(name):
    paths, validation = READ[name]
    write(*(f"data/{path}" for path in paths), "data/.cache/1.png")
    Path("data/README.txt").write_text("Cats and dogs, see 1.png")
    data = load()
    assert counts(data) == (["cat", "dog"], 6, validation)
    assert all(name in path.lower() for side in labelled(data) for path, name in side.items())
    assert accounted_for(data) == count_files()


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "train"),
        ("bullet_train", "cat", "test_tube"),
        ("freight_train", "passenger_train"),
        ("invalid", "valid"),
        ("class_0", "class_1"),
        ("0", "1"),
        ("mask", "no_mask"),
    ],
)
def test_classes_may_have_names_like_splits(classes):
    write(*(f"data/{name}/1.png" for name in classes))
    assert counts(load()) == (list(classes), len(classes), 0)
    write(*(f"data/val/{name}/1.png" for name in classes))
    if "valid" not in classes:
        assert counts(load()) == (list(classes), len(classes), len(classes))


UNCLEAR = {
    "flat splits": (["{train,test}/{1,2}.png"], "--labels", None),
    "unknown splits": (
        [f"{{lernen,pruefen}}/{PETS}"],
        "--validation-path",
        {"root": "data/lernen", "validation_path": "data/pruefen"},
    ),
    "two trainings": (
        [f"train_{{a,b}}/{PETS}", f"val/{PETS}"],
        "--validation-path",
        {"root": "data/train_a", "validation_path": "data/val"},
    ),
    "two data sets": (
        [f"{{small,large}}/{{train,val}}/{PETS}"],
        "--dataset-path data/large",
        {"root": "data/large"},
    ),
    "loose test among classes": (
        [PETS, "test/1.png"],
        "--folder-layout splits",
        {"folder_layout": "splits"},
    ),
    "train or a class": (
        [f"train/{PETS}", "extra/{1,2}.png"],
        "--folder-layout splits",
        {"folder_layout": "splits"},
    ),
    "container": (
        [f"images/{PETS}", "masks/1.png"],
        "--dataset-path data/images",
        {"root": "data/images"},
    ),
    "two levels in a split": (
        ["{train,val}/{cat,dog}/{a,b,c}/1.png"],
        "--folder-layout splits",
        {"folder_layout": "splits"},
    ),
    "shards": (["images_part_{1,2}/1.png"], "--labels", None),
    "classes beside loose test": ([f"pets/{PETS}", "test/1.png"], "--folder-layout", None),
    "no training": ([f"{{val,test}}/{PETS}"], "--dataset-path", {"root": "data/val"}),
    "one class": (["cat/{1,2}.png"], "two or more", None),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_is_ambiguous_is_refused_with_the_flag_that_settles_it(name):
    paths, flag, settled = UNCLEAR[name]
    write(*(f"data/{path}" for path in paths))
    with pytest.raises(UserError, match=flag):
        load()
    if settled:
        assert counts(load(**settled))[:2] == (["cat", "dog"], 6)


def test_the_folders_can_be_declared_classes():
    write("data/{benign,malignant}/{40X,100X}/1.png", "other/{train,test}/1.png")
    assert counts(load(folder_layout="classes")) == (["benign", "malignant"], 4, 0)
    assert counts(load("other", folder_layout="classes")) == (["test", "train"], 2, 0)


def test_the_log_shows_how_a_tree_of_two_levels_is_read():
    write("data/animals/{cat,dog}/{1,2}.png", "data/plants/{oak,rose}/{1,2}.png")
    data = load()
    assert counts(data) == (["animals", "plants"], 8, 0)
    assert (
        "in 4 groups, such as data/animals/cat/1.png and" in hold_out(data, 0.2).provenance.notes[0]
    )


def test_links_give_each_image_once_or_a_refusal():
    write(f"data/{PETS}", "elsewhere/1.png", "data/dog/old/4.png")
    for name, target in {
        "cat/up": "..",
        "cat/top": "../..",
        "dog/new": "old",
        "dog/x": "x",
    }.items():
        Path("data", name).symlink_to(target)
    assert counts(load()) == (["cat", "dog"], 7, 0)
    Path("data/cat/dogs").symlink_to("../dog/old")
    with pytest.raises(UserError, match="classes cat and dog"):
        load()


def test_limits(monkeypatch):
    write("data/{a,b,c}/1.png")
    monkeypatch.setattr("ipu_train.tasks.reading.classes.MAX_CLASSES", 2)
    with pytest.raises(UserError, match=r"3 class.* at most 2"):
        load()
    monkeypatch.setattr(walking, "MAX_FILES", 4)
    with pytest.raises(UserError, match="over 4 files"):
        load()


class RandomDownload:
    """A data set in a random layout. `truth` has each split's classes by path."""

    CLASSES = (
        "cat",
        "Dog",
        "train",
        "bullet_train",
        "test_tube",
        "0",
        "12",
        "é f",
        "images",
        "val",
    )
    NAMES = (
        ("train", "Training", "train_set", "TrainImages", "train2017", "lernen"),
        ("val", "valid", "Validation", "dev", "test", "Testing", "test_data", "pruefen"),
    )

    def __init__(self, seed):
        self._random = draw = random.Random(seed)
        self.classes = draw.sample(self.CLASSES, draw.randint(2, 4))
        top = Path("data", *draw.sample(["archive", "pets v2", "dataset"], draw.randint(0, 2)))
        affix, case = draw.choice(["{}", "{}", "seg_{}", "{}-a"]), draw.choice([str, str.upper])
        splits = [case(affix.format(draw.choice(x))) for x in self.NAMES][: draw.randint(0, 2)]
        self.has_table = has_table = draw.random() < 0.4
        self.truth = [{}, {}]
        for side, split in enumerate(splits or [""]):
            place = top / split / draw.choice(["", "", split, "images"])
            for number, name in enumerate(self.classes * draw.randint(1, 2)):
                path = place / ("" if has_table else name) / f"{side}{number}.png"
                self.truth[side][os.path.relpath(*write(path), "data")] = name
        if has_table:
            self._write_table(top / draw.choice(["labels.csv", "annotations.tsv", "gt.txt"]))
        self.lists = 0
        if not splits and draw.random() < 0.5:
            self._write_lists(top / draw.choice(["", "meta"]))
        for clutter in ("__MACOSX/cat/1.png", ".git/x.png", "docs/figure.png")[
            : draw.randint(0, 3)
        ]:
            if splits or clutter[0] != "d":
                write(top / clutter)
        (top / "LICENSE").write_text("MIT")

    def _write_table(self, path):
        draw = self._random
        spell = draw.choice([str, os.path.basename, lambda x: Path(x).stem, lambda x: f"C:/my/{x}"])
        rows = [(spell(key), name) for side in self.truth for key, name in side.items()]
        rows = draw.choice([[], [("id", "label")], [("File Name", "kind")]]) + rows
        separator, step = draw.choice(",;\t"), draw.choice([1, 1, -1])
        path.write_text("".join(separator.join(row[::step]) + "\n" for row in rows), "utf-8")

    def _write_lists(self, folder):
        """They hold out the second image of each class."""
        paths = list(self.truth[0])[len(self.classes) :]
        self.truth[1] = {path: self.truth[0].pop(path) for path in paths}
        names = self._random.choice([("train", "val"), ("TrainImages", "TestImages")])
        for name, side in zip(names, self.truth if paths else ()):
            table("\n".join(side), folder / f"{name}.txt")
            self.lists += 1


@pytest.mark.slow
def test_random_layouts_are_read_rightly_or_refused(tmp_path, monkeypatch):
    for seed in range(400):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        download = RandomDownload(seed)
        try:
            data = load()
        except UserError:
            paths = " ".join([*download.truth[0], *download.truth[1]]).lower()
            is_odd = "lernen" in paths or "pruefen" in paths
            assert is_odd or {"train", "val", "images", "test_tube"} & set(download.classes), seed
            continue
        train, validation = labelled(data)
        # A split whose name means nothing may be taken for part of one pool, or left aside.
        expected = [download.truth]
        if any("lernen" in x.lower() or "pruefen" in x.lower() for y in download.truth for x in y):
            expected += [[{**download.truth[0], **download.truth[1]}, {}], [download.truth[0], {}]]
        assert [train, validation] in expected, seed
        used = len(train) + len(validation) + download.has_table
        assert (
            0 <= count_files() - used - sum(data.provenance.skipped.values()) <= download.lists
        ), seed
        assert labelled(load(known=data.classes)) == [{} if validation else train, validation], seed


@pytest.mark.parametrize("classes", ["", "train/"])
def test_a_folder_of_unlabelled_images_is_offered_as_such(tmp_path, classes):
    write_pictures(tmp_path / classes, count=3)
    write_pictures(tmp_path, ["unlabelled"], count=2, seed=1)
    examples = load_data(settings_of(dataset="folder", dataset_path=tmp_path).data)
    assert sorted(examples.provenance.unlabelled) == sorted(map(str, tmp_path.glob("unlabelled/*")))
