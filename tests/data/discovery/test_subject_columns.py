"""Every other column of the tables is offered as a candidate for subjects."""

import os

import pytest

from ipu_train import UserError
from ipu_train.data.discovery.image_folder import ImageFolder
from ipu_train.data.discovery.merging.subjects import merged_subjects
from ipu_train.data.discovery.settings import FolderSettings
from tests.folders import load, sides, table, write


def candidates(**options):
    """Each column's kind, and the sets of images' stems that share a value."""
    settings = FolderSettings(**options)
    found = {}
    for each in merged_subjects(ImageFolder("data", settings, None).reports, settings.group_column):
        sets = {}
        for path, key in sorted(each.keys.items()):
            sets[key] = sets.get(key, "") + os.path.basename(path)[0]
        kind = "certain" if each.is_certain else "likely" if each.is_likely else "other"
        if each.column:
            found[each.column] = (kind, " ".join(sorted(sets.values())))
    return found


def test_each_column_that_can_group_is_a_candidate():
    write("data/{a,b,c,d,e}.png")
    table(
        "file,label,split,house,plant_id,patient,serial,country / a,x,train,Elm,007,p,1,UK / "
        "b,y,train,ELM,7.0,p,2,UK / c,x,train,Oak,\uff17,NA,3,UK / d,y,val,unknown,-1,q,4,UK / "
        "e,x,val,unknown,70,,5,UK"
    )
    assert candidates() == {
        "patient": ("certain", "ab d"),
        "plant_id": ("likely", "abc e"),
        "house": ("other", "ab c"),
    }
    assert candidates(group_column="House") == {"house": ("certain", "ab c")}
    assert candidates(group_column="none") == {}


def test_a_lone_column_beside_class_folders_is_a_candidate():
    write("data/x/{a,b}.png", "data/y/{c,d}.png")
    table("file,owner / a,ann / b,bob / c,ann / d,bob")
    assert candidates(folder_layout="classes") == {"owner": ("other", "ac bd")}


@pytest.mark.parametrize("header", ["Patient_ID", "Patient ID", "patientid", "patient"])
def test_a_header_may_be_spelled_otherwise_in_each_table(header):
    write("data/{a,b,c,d,e}.png")
    table("file,label,patient_id / a,x,01 / b,y,02 / c,x,03", "data/train.csv")
    table(f"file,label,{header} / d,x,1.0 / e,y,4.0", "data/val.csv")
    assert candidates() == {"patient_id": ("certain", "ad b c e")}
    assert sides() == [{"b.png", "c.png"}, {"d.png", "e.png"}]


@pytest.mark.parametrize("patients", ["7788", "4321"])
def test_numbers_of_studies_are_not_taken_for_the_images_that_they_fit(patients):
    write("data/{1,2,3,4}.png")
    table("file,label,study_id / 1.png,x,1 / 2.png,y,3 / 3.png,x,2 / 4.png,y,2")
    rows = (f"{study},{patient}" for study, patient in enumerate(patients, 1))
    table(" / ".join(["study_id,patient_id", *rows]), "data/studies.csv")
    assert candidates()["patient_id"][1] == ("134 2" if patients == "7788" else "1 2 34")


def test_the_group_column_applies_to_the_validation_folder():
    write("data/{a,b,c}.png", "other/{d,e}.png")
    table("file,label,owner / a,x,ann / b,y,bob / c,x,cy")
    table("file,label,Owner / d,x,Ann / e,y,di", "other/labels.csv")
    assert sides(validation_path="other", group_column="owner")[0] == {"b.png", "c.png"}
    table("file,label / d,x / e,y", "other/labels.csv")
    assert len(sides(validation_path="other", group_column="owner")[0]) == 3
    with pytest.raises(UserError, match="has the column house"):
        load(validation_path="other", group_column="house")


@pytest.mark.parametrize("options", [{}, {"labels": "labels.csv"}])
def test_tables_without_images_are_joined_by_their_headers(options):
    write("data/{a,b,c,d}.png")
    table("file,label,study_id,split / a,x,1,train / b,y,2,train / c,x,3,train / d,y,4,val")
    table("Studies / Study ID;patient_id / 01;p / 02;p / 03;q / 04;r / 05;s", "data/studies.csv")
    wards = [f'{{"patient_id": "{x}", "ward": "{y}"}}' for x, y in ("PN", "QS", "RS")]
    table(" / ".join(wards), "data/admissions.jsonl")
    table("ward,nurse / N,ann / N,bob / S,cy / S,ann", "data/rota.csv")
    table("colour,code / red,1 / blue,1", "data/unrelated.csv")
    assert candidates(**options) == {
        "study_id": ("certain", "a b c d"),
        "patient_id": ("certain", "ab c d"),
        "ward": ("other", "ab cd"),
    }
    assert candidates(group_column="ward", **options) == {"ward": ("certain", "ab cd")}
