"""No subject and no copy is on both sides of a split, under default settings."""

import csv
import io
import itertools
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from ipu_train import UserError
from ipu_train.data import holdout
from ipu_train.data.grouping import grouped, with_known_groups
from ipu_train.data.lineage import Lineage
from tests.folders import load, photo, save, sides, table, write

ALTERATIONS = {
    "the same": lambda x: x,
    "smaller": lambda x: x.resize((40, 40)),
    "larger and wider": lambda x: x.resize((150, 100)),
    "recompressed": lambda x: _as_jpeg(x, 35),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "turned": lambda x: x.resize((80, 50)).rotate(90, expand=True),
    "turned and flipped": lambda x: _as_jpeg(x.transpose(Image.Transpose.TRANSVERSE), 60),
    "darker": lambda x: ImageEnhance.Brightness(x).enhance(0.8),
    "grey": ImageOps.grayscale,
}


def _as_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def photos(folder, seeds):
    for seed in seeds:
        save(photo(seed), f"{folder}/{'ab'[seed % 2]}/{seed}.png")


def keys(paths, key):
    return {key(Path(path)) for path in paths}


def lesions(title="lesion_id"):
    rows = [f"L{n},{n}_{view},{'ab'[n % 2]}" for n in range(20) for view in range(3)]
    write(*(f"data/{row.split(',')[1]}.png" for row in rows))
    table(" / ".join([f"{title},image_id,label", *rows]))
    return lambda path: path.name.partition("_")[0]


@pytest.mark.parametrize("title", ["lesion_id", "Patient ID", "video", "group", "plant_id"])
def test_a_column_of_subjects_keeps_each_on_one_side(title):
    lesion = lesions(title)
    train, validation = sides()
    assert (len(validation), keys(train, lesion) & keys(validation, lesion)) == (12, set())


def test_the_column_of_subjects_can_be_named_or_denied():
    lesion = lesions("Herkunft")
    train, validation = sides(group_column="herkunft")
    assert not keys(train, lesion) & keys(validation, lesion)
    with pytest.raises(UserError, match="has the column origin"):
        load(group_column="origin")
    lesions()
    assert len(set(grouped(load(group_column="none")).groups)) == 60


def test_a_table_gives_subjects_to_class_folders():
    paths = write("data/{a,b}/{0,1,2,3,4}_{x,y}.png")
    table(" / ".join(["file,patient", *(f"{x[5:]},{x[7]}" for x in paths)]))
    _, validation = sides()
    assert (len(validation), len(keys(validation, lambda x: x.name[0]))) == (4, 1)


@pytest.mark.parametrize(
    "form",
    ["{0}/{0}{1}/{2}", "{0}/patient{1}/{2}", "{0}/images/{0}{1}/day{2}/1", "case_{1}/{0}/{2}"],
)
def test_a_folder_of_a_patient_stays_on_one_side(form):
    cells = list(itertools.product("ab", range(5), range(4)))
    paths = write(*(f"data/{form.format(*cell)}.png" for cell in cells))
    patient = {path[5:]: cell[:2] for path, cell in zip(paths, cells)}
    train, validation = sides()
    assert len(validation) == 8
    assert {patient[x] for x in train}.isdisjoint(patient[x] for x in validation)


def test_a_class_of_one_subfolder_of_unlike_images_is_split_by_image():
    write("data/a/monday/{0,1,2,3,4}.png", "data/b/{p,q,r,s,t}/{0,1}.png")
    _, validation = sides()
    assert sorted(x[0] for x in validation) == ["a", "b", "b"]
    assert len({x[:3] for x in validation}) == 2


@pytest.mark.parametrize("form", ["{}_jpg.rf.{:032x}.png", "a_original_{}.jpg_{:036x}.png"])
def test_an_exports_names_tell_the_source_image(form):
    names = [form.format(f"p{n}", 10 * n + copy) for n in range(10) for copy in range(3)]
    write(*(f"data/{label}/{name}" for label in "ab" for name in names))
    train, validation = (
        keys(x, lambda y: (y.parent, re.search(r"p\d", y.name)[0])) for x in sides()
    )
    assert (len(train), len(validation)) == (16, 4)


@pytest.mark.parametrize("name", ALTERATIONS)
def test_a_copy_under_any_name_is_in_its_originals_group(name):
    photos("data", range(20))
    for seed in range(20):
        save(ALTERATIONS[name](photo(seed)), f"data/{'ab'[seed % 2]}/other {seed}.bmp")
    train, validation = (keys(x, lambda y: y.stem.split()[-1]) for x in sides())
    assert (len(train), len(validation)) == (16, 4)


def test_copies_with_other_prices_are_in_one_group():
    rows = ["file,price"]
    for seed in range(60):
        save(photo(seed), f"data/{seed}.png")
        save(photo(seed).resize((40, 40)), f"data/{1000 + 7 * seed % 60}.png")
        rows += [f"{seed}.png,{seed}.5", f"{1000 + 7 * seed % 60}.png,{seed + 20}.5"]
    table(" / ".join(rows))
    assert len(set(with_known_groups(load()).groups)) == 60


def test_classes_that_mirror_each_other_are_no_copies():
    for seed, split in itertools.product(range(8), ["train"]):
        save(photo(seed), f"data/{split}/left/{seed}.png")
        save(ImageOps.mirror(photo(seed + 4)), f"data/{split}/right/{seed}.png")
    save(ImageOps.mirror(photo(0)), "data/val/right/0.png")
    assert list(map(len, sides())) == [16, 1]


def test_images_that_are_all_alike_still_get_their_share():
    """As from a fixed camera. Taking them for copies would leave nothing to score."""
    generator = np.random.default_rng(0)
    for number in range(40):
        noisy = np.asarray(photo(0)) * 0.9 + generator.uniform(0, 9, (64, 64, 3))
        save(Image.fromarray(np.uint8(noisy)), f"data/{'ab'[number % 2]}/{number}.png")
    assert list(map(len, sides())) == [32, 8]


def test_matches_do_not_chain_through_pictures_that_change_little_by_little():
    for step in range(30):
        blend = Image.blend(photo(step // 10), photo(step // 10 + 1), step % 10 / 10)
        save(blend, f"data/a/{step}.png")
    save(photo(9), "data/b/0.png")
    assert np.bincount(with_known_groups(load()).groups).max() <= 3


@pytest.mark.parametrize("scored", ["val", "test"])
def test_copies_of_scored_images_leave_training_and_are_counted(cli, scored):
    photos("data/train", range(20))
    photos("data/val", range(20, 24))
    photos("data/test", range(24, 28))
    shutil.copy("data/train/a/0.png", f"data/{scored}/b/exact.png")
    save(photo(1).resize((48, 48)), f"data/{scored}/b/near.jpg")
    train, validation = sides()
    assert train == {f"train/{'ab'[x % 2]}/{x}.png" for x in range(2, 20)}
    assert len(validation) == (6 if scored == "val" else 4)
    assert (
        f"Skipped 2 files: kept out of training, as copies of {scored}"
        in cli.ok("inspect", "data").out
    )


def test_a_validation_folder_that_repeats_all_of_training_is_refused():
    photos("data/train", range(10))
    shutil.copytree("data/train", "data/val")
    with pytest.raises(UserError, match="--split-column none"):
        sides()
    assert list(map(len, sides(split_column="none"))) == [16, 4]


def test_a_subject_of_a_given_validation_image_leaves_training():
    write("data/{1,2,3,4,5,6,7}.png")
    rows = "1,a,p,train / 2,a,q,train / 3,b,r,train / 4,b,s,train / 5,a,p,val / 6,b,t,val"
    table(f"id,label,patient_id,split / {rows}")
    assert sides() == [{"2.png", "3.png", "4.png"}, {"5.png", "6.png"}]


def test_what_an_earlier_stage_trained_on_leaves_the_score():
    photos("first", range(20))
    earlier = Lineage().after(load("first"))
    photos("data/train", range(20, 30))
    photos("data/val", range(30, 34))
    save(photo(0).resize((50, 40)), "data/val/a/near.jpg")
    shutil.copy("first/b/1.png", "data/val/b/exact.png")
    data = holdout.hold_out(load(), 0.2, earlier)
    assert (len(data.train), len(data.validation)) == (10, 4)
    third = holdout.for_scoring(load("data/val", ["a", "b"]), data, earlier.after(data))
    assert len(third.validation) == 4


def random_layout(draw):
    """Writes a data set with subjects and copies. Gives what must stay together, by path."""
    by_table, is_split = draw.random() < 0.5, draw.random() < 0.4
    together, rows, seeds = (
        {},
        [["patient", "file", "label"]],
        itertools.count(draw.randrange(10**6)),
    )
    for label, patient in itertools.product("abc"[: draw.randint(2, 3)], range(draw.randint(6, 8))):
        for image in (photo(next(seeds), 32) for _ in range(draw.randint(1, 2))):
            # A copy may have been filed under another patient, or in another split.
            owners = [patient, *[draw.choice([patient, 20 + patient])] * (draw.random() < 0.3)]
            for owner in owners:
                split = "" if not is_split else "val" if owner in (0, 21, 22) else "train"
                name = f"{next(seeds)}.png"
                path = Path(split, *(() if by_table else (label, f"{label}{owner}")), name)
                save(image, "data" / path)
                together[str(path)] = {(label, owner), (label, patient)}
                rows.append([f"{label}{owner}", str(path), label])
                image = draw.choice(list(ALTERATIONS.values()))(image)
    if by_table:
        table(" / ".join(map(",".join, rows)))
    return together


def test_random_layouts_have_no_group_on_both_sides_and_read_back_from_their_table(
    cli, monkeypatch
):
    for seed in range(25):
        Path(str(seed)).mkdir()
        monkeypatch.chdir(str(seed))
        together = random_layout(random.Random(seed))
        train, validation = found = sides()
        marks = [set().union(*map(together.get, side)) for side in found]
        assert not marks[0] & marks[1], seed
        assert {x for x, _ in marks[0]} == {x for x, _ in marks[1]}, seed
        assert len(train) + len(validation) > 0.7 * len(together), seed
        cli.ok("inspect", "data", "--output", "all.csv")
        rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
        assert len({(x["group"], x["split"]) for x in rows}) == len({x["group"] for x in rows})
        assert sides(labels="all.csv") == sides(labels=rows) == found, seed
        monkeypatch.chdir("..")


def patients(header, cells):
    """Twenty patients, each with two images of each class. `cells(patient, view)` has the rest."""
    rows = [f"p{x}/{y}.png,{'ab'[y % 2]},{cells(x, y)}" for x in range(20) for y in range(4)]
    write(*(f"data/{row.partition(',')[0]}" for row in rows))
    table(" / ".join([f"file,label,{header}", *rows]))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("view_id,patient_id", lambda x, y: f"{y // 2},{'pP'[y % 2]}{x}"),
        ("site_id,MRN", lambda x, y: f"{x % 2},{x}"),
        ("note", lambda x, y: ""),
    ],
)
def test_patients_are_held_out_whole_whatever_else_the_table_has(caplog, header, cells):
    patients(header, cells)
    _, validation = sides(labels="labels.csv")
    assert (len(validation), len(keys(validation, lambda x: x.parent)), caplog.text) == (16, 4, "")


def test_a_given_split_through_every_patient_is_refused():
    patients("patient,split", lambda x, y: f"{x},{'train' if y < 2 else 'val'}")
    with pytest.raises(UserError, match=r"--split-column none.* --group-column none"):
        sides(labels="labels.csv")
    assert len(sides(labels="labels.csv", split_column="none")[1]) == 16
    assert len(sides(labels="labels.csv", group_column="none")[1]) == 40


def test_unknown_patients_are_not_one_patient():
    patients("patient,split", lambda x, y: f"{x if x % 2 else 'Unknown'},{'train' if x else 'val'}")
    assert list(map(len, sides(labels="labels.csv"))) == [76, 4]


def test_a_lone_column_of_subjects_gives_the_classes_only_if_nothing_else_does(caplog):
    paths = write("data/{1,2,3,4,5,6,7,8}.png", "folders/{a,b}/{1,2,3,4}.png")
    rows = [f"{Path(x).name},w{n % 2},{'val' if n < 2 else 'train'}" for n, x in enumerate(paths)]
    table(" / ".join(["image,individual_id,split", *rows[:8]]))
    assert (load().classes, list(map(len, sides())), caplog.text) == (["w0", "w1"], [6, 2], "")
    rows = [{"path": x[8:], "group": number // 2} for number, x in enumerate(paths[8:])]
    assert load("folders", labels=rows).classes == ["a", "b"]
